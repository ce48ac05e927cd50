"""Which keys go with matching people across parties, whether to link their rows or to count each once."""

from mpc_service.contract.errors import Faults
from mpc_service.contract.job.sections import BaseJob
from mpc_service.contract.levels import fold


def matching_faults(job: BaseJob) -> Faults:
    """Find what is wrong with `match`, `agree`, `unlinkable` and `distinct`."""
    data = job.data
    if data.distinct:
        yield from _distinct_faults(job)
    inherits_columns = bool(job.model and job.model.id and not data.features and job.reads_rows)
    if not data.matched_columns and not inherits_columns:
        for key in ("match", "agree", "unlinkable"):
            if getattr(data, key):
                yield f"data.{key}", "this goes with split: columns, or with data.distinct; remove it"
    if not data.matched_columns or (inherits_columns and not data.match):
        return  # This is checked once a stored model has given its keys.

    if not data.is_approximate:
        if data.agree:
            yield "data.agree", "this is for match: approximate; add that, or remove this"
        return
    if len(set(map(fold, data.matched_columns))) < len(data.matched_columns):
        yield "data.distinct" if data.distinct else "data.id", "a column is listed twice, and would count twice"
    if data.matching.agree > data.matching.columns:
        yield "data.agree", f"there are only {data.matching.columns} columns to agree on; lower it"
    if data.unlinkable:
        yield "data.unlinkable", "approximate matching allows empty and repeated IDs; remove this"
    if job.privacy and not data.distinct:
        yield (
            "data.match",
            "approximate matching lets one person's ID change who else is matched, and can put one person's values in "
            "several rows, so no epsilon would hold; use exact, or remove privacy",
        )


def _distinct_faults(job: BaseJob) -> Faults:
    data = job.data
    if data.split == "columns":
        yield "data.distinct", "linked rows are one for each person already; remove this"
    elif job.privacy:
        yield (
            "data.distinct",
            "one person's row could then take another out of the job, so no epsilon would hold; set this to [], and "
            "privacy.sites to the most parties that a person can be at",
        )
    elif not job.describes_rows:
        yield "data.distinct", f"task: {job.task} has no use for this; remove it"
    for key, is_given in {"data.group": data.group, "data.weights": data.weights, "by_party": job.by_party}.items():
        if is_given:
            yield (
                key,
                "this needs each owner to know which of its rows are used, which data.distinct hides; set that to []",
            )
