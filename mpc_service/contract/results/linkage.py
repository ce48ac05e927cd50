"""What a job says of how its rows were matched: the rule, the strength of the matches, and how many may be false."""

import itertools

import numpy as np

from mpc_service.contract.job.data_section import Data
from mpc_service.contract.models.cards import Opened, Output
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.disclosure_limits import HIDDEN
from mpc_service.contract.results.result import Linkage, MatchStrength, Result

STRENGTHS = "strengths"  # For each strength but the weakest, the linked rows whose matches are at least that strong.
LOOKALIKES = "lookalikes"  # The pairs of rows within one table that the rule would match, summed over the tables.

_ESTIMATE_STEPS = 50
_RELATIVES = (
    "The estimate misses relatives and people at one address who are in different tables. To keep them apart, more "
    "columns must agree than they would share. data.agree sets how many."
)


def linkage_outputs(plan: Plan) -> dict[str, Output]:
    """Lay out what a job opens of its approximate matching. A count that is too small is HIDDEN."""
    data = plan.job.data
    if not data.is_approximate:
        return {}
    stronger = len(data.matching.strengths) - 1 if plan.by_columns else 0
    return {STRENGTHS: Output((stronger,)), LOOKALIKES: Output(())}


def rule_of(data: Data) -> str:
    """Say when two rows are taken for one person."""
    columns = ", ".join(data.matched_columns)
    if not data.is_approximate:
        return f"they agree on {columns}"
    matching = data.matching
    how_many = "" if matching.agree == matching.columns else f"at least {matching.agree} of "
    return f"they agree on {how_many}{columns}, whatever their accents, punctuation and spaces"


def linkage_lines(plan: Plan, matchers: str) -> list[str]:
    """Tell an owner what matching opens, and what those who match the IDs learn."""
    data = plan.job.data
    lines = []
    if plan.by_columns:
        lines.append(
            "How many IDs the parties have in common, but not which. Every member learns that number, and "
            f"{matchers} also how many any two or more parties share."
        )
    if data.distinct:
        lines.append(
            f"To {matchers}: how many people any two or more parties share, but not who. No party learns which of its "
            "rows are left out as duplicates."
        )
    if data.is_approximate:
        by_strength = "How many matches agree on each number of ID columns, and how" if plan.by_columns else "How"
        lines.append(
            f"{by_strength} many pairs of rows within a table look alike, unless that is fewer than an owner's "
            f"least_count. For each pair of rows, without knowing whose, {matchers} can see which ID columns agree."
        )
    return lines


def add_linkage(result: Result, plan: Plan, opened: Opened) -> None:
    """Announce the rule of matching, and add the figures of an approximate one."""
    data = plan.job.data
    if data.unlinkable == "drop":
        result.warnings.append(
            "Rows whose ID is empty, or has lost digits, were left out."
            if data.distinct
            else "Rows whose ID is empty, rounded or repeated in a table were left out. Only their owners are told."
        )
    if data.distinct:
        result.warnings.append(
            f"Rows are one person's if {rule_of(data)}. Of those that the job could use, the first was kept, in the "
            f"order {', '.join(plan.sources)}. data.parties sets that order. An ID like UNKNOWN is one person too, "
            "unless data.missing lists it and data.unlinkable: drop leaves it out."
        )
    if not data.is_approximate:
        return

    lookalikes = int(opened[LOOKALIKES])
    estimate = None if lookalikes == HIDDEN else round(_false_matches(plan, lookalikes), 1)
    result.linkage = Linkage(agree=data.matching.agree, false_matches=estimate)
    how_many = "fewer than an owner's least_count" if estimate is None else f"about {estimate:,.0f}"
    if not plan.by_columns:
        result.warnings.append(
            "Within one party's table, rows are one person's only if they agree on all those columns. A person with "
            "several IDs there is counted for each, and may be counted again at another party. If there is no such "
            f"person, an estimate is that {how_many} of the rows left out were other people's. {_RELATIVES}"
        )
        return
    counts = [plan.layout.shared_rows, *map(int, opened[STRENGTHS])]
    result.linkage.by_strength = [
        MatchStrength(columns=columns, matches=None if count == HIDDEN else count)
        for columns, count in zip(data.matching.strengths, counts, strict=True)
    ]
    result.warnings.append(
        f"Rows were linked if {rule_of(data)}. A person with several rows in one table is as a rule not linked. By an "
        f"estimate, {how_many} of the {counts[0]:,} matches are false. {_RELATIVES}"
    )


def _false_matches(plan: Plan, lookalikes: int) -> float:
    """Estimate the false matches from how often two different people within one table would be matched.

    That is the u-probability of Fellegi and Sunter. It holds across tables if all are samples of one population. Only
    a row without a true partner is likely to be matched falsely, and the false matches are among those rows too.
    """
    sizes = sorted(plan.rows[party] for party in plan.sources)
    chance = lookalikes / max(1, sum(size * (size - 1) / 2 for size in sizes))
    if not plan.by_columns:
        return min(chance * sum(first * second for first, second in itertools.combinations(sizes, 2)), sum(sizes[:-1]))
    matches = plan.layout.shared_rows
    estimate = 0.0
    for _ in range(_ESTIMATE_STEPS):
        anchor, *others = np.subtract(sizes, matches - estimate)
        estimate = min(matches, chance * anchor * sum(others))
    return float(estimate)
