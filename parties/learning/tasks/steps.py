"""The steps that several tasks share."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

from mpc_service.contract.job.design import Design, Survival
from mpc_service.contract.models.scaling import fewest_rows, padded_size
from mpc_service.contract.plan.layout import Part
from mpc_service.contract.plan.outputs import EVENTS
from mpc_service.contract.plan.plan import Plan
from parties.engine.ring import Ring
from parties.learning.disclosure.counts import Counts
from parties.learning.disclosure.guard import Flags, Guard, is_negative
from parties.learning.disclosure.metrics import protected_metrics
from parties.learning.disclosure.thresholds import check_row_sets
from parties.learning.evaluation import scoring
from parties.learning.kinds import learner_of
from parties.learning.owners import Owners
from parties.learning.progress import JobProgress
from parties.learning.table.pooled import Outputs, Table, total
from parties.learning.table.pooling import pool_table
from parties.learning.table.sums import Sums
from parties.tensor import Join, SecretTensor


@dataclass(frozen=True)
class Work:
    """What a task runs on.

    Attributes:
        plan: The plan, at the size that any linking gave.
        sums: The owners' own rows and the shared ones, to be summed or pooled.
        join: How the owners' rows were linked, under a vertical split.
        progress: Where to report progress and hold checkpoints.
        timed: What to enter around the training steps or the scoring, so that their cost is measured.
        public_model: The words of a stored model that has no holders. The dealer may lack them.
    """

    plan: Plan
    sums: Sums
    join: Join | None
    progress: JobProgress
    timed: AbstractContextManager[object]
    public_model: Ring | None = None

    @property
    def owners(self) -> Owners:
        """The owners of the rows."""
        return self.sums.owners


class CheckedRows(NamedTuple):
    """The state of a job whose rows have passed the disclosure limits."""

    guard: Guard
    counts: Outputs  # The tallies, the changes and the flow, as far as they may be shown.
    small_counts: SecretTensor  # The flags of the limit `counts`.


def check_rows(work: Work) -> CheckedRows:
    """Apply the disclosure limits to a job without privacy. They come before every other error, an owner's own too."""
    owners = work.owners
    guard = Guard(work.plan, owners, work.progress.tell_owner)
    counts = Counts(guard, owners, work.sums.shared)
    is_small = check_row_sets(guard, owners, work.sums.shared, counts)
    owners.raise_faults("rows")
    return CheckedRows(guard, *counts.protected(guard, is_small))


def check_identifiers(work: Work) -> Outputs:
    """Apply the one limit of a job that describes no set of rows, and then raise any owner's error."""
    guard = Guard(work.plan, work.owners, work.progress.tell_owner)
    guard.withhold_if({"identifier": guard.reports("identifier").gt(0)})
    work.owners.raise_faults("rows")
    return guard.outputs


def verdicts(work: Work, checked: CheckedRows, flags: Flags) -> Outputs:
    """Open which limits hid a part of the result, and give the outputs that report every limit."""
    guard = checked.guard
    if "counts" in guard.checks:
        flags = {"counts": checked.small_counts, **flags}
    guard.note(flags | {"differencing": guard.reports("differencing")})
    return guard.outputs


def metrics_and_verdicts(work: Work, checked: CheckedRows, sums_by_scope: dict[str, Outputs]) -> Outputs:
    """Hide the metrics that describe too few rows, and give the rest with the verdicts of all limits."""
    shown = Outputs()
    flags: Flags = {}
    if sums_by_scope:
        shown, flags = protected_metrics(checked.guard, sums_by_scope)
    return checked.counts | shown | verdicts(work, checked, flags)


def standardised(work: Work, values: Outputs, part: Part) -> Table:
    """Pool one part of the rows on shares, under the means and inverse scales among a model's values."""
    groups = slice(len(work.plan.design.groups))  # Rows to predict for have no label.
    scaling = values["means"][groups], values["gains"][groups]
    return pool_table(work.plan, work.owners, work.sums.shared, scaling, part, work.progress.report)


def score_stored_model(work: Work) -> tuple[Outputs, Table, scoring.Scored]:
    """Give a stored model's values, the table under its scaling, and its scores for that."""
    values = scoring.scoring_values(work.plan, work.owners, work.public_model)
    with work.timed:
        table = standardised(work, values, "training")
        scored = scoring.score(work.plan.model.card, values, table, work.progress.report)
    return values, table, scored


def _label_counts(design: Design, label: SecretTensor) -> SecretTensor:
    """Count the rows of each class among some labels, or else their events."""
    if design.survival:
        return (label[:, [Survival.WITHIN]].at(0) * label[:, [Survival.EVENT]].at(0)).sum(0)
    return label.sum(0)


def find_table_faults(plan: Plan, labels: Iterable[SecretTensor], outputs: Outputs) -> Outputs:
    """Test whether the table has too few rows, or a label that leaves nothing to learn or to score.

    `labels` has the label's columns in blocks. It is not read if the label is a number. Otherwise the count of the last
    class, or of the events, comes with the faults.
    """
    design = plan.design
    needed = 1 + design.inputs if plan.model.by_newton and not plan.model.settings.l2 else int(plan.job.trains)
    if plan.is_large:
        needed = max(needed, fewest_rows(padded_size(plan.layout.size)) - 1)
    rows = outputs["tallies"][:1]
    if design.label:
        faults = {"fault:rows": is_negative(rows[0] - needed - 1)}
        if plan.job.trains:
            learner = learner_of(plan.model.card)
            faults["fault:label"] = learner.has_constant_label(plan, outputs["means"], outputs["gains"])
        return faults

    counts = total(_label_counts(design, label) for label in labels)
    tests = is_negative(SecretTensor.cat([rows - needed, counts, rows - counts]).at(0) - 1)
    if design.survival:
        return {"fault:rows": tests[0], "fault:events": tests[1], EVENTS: counts[-1]}
    is_absent = tests[1 : 1 + design.classes]
    has_all_rows = tests[1 + design.classes :]
    faults = {"fault:rows": tests[0], "fault:label": has_all_rows.sum(), EVENTS: counts[-1]}
    if plan.model.by_newton:
        faults["fault:class"] = is_absent
    return faults


def labels_of(table: Table) -> Iterator[SecretTensor]:
    """Yield a table's label in blocks."""
    for chunk in table:
        yield chunk.label
