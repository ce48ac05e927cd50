"""The owners' rows of a horizontal split on shares, with each person counted once.

The IDs of all offered rows are matched, whatever the job's rules select, so the matcher's counts tell nothing of any
other column. Which of a person's rows is used is then decided on shares, and no owner learns it.
"""

from mpc_service.contract.plan.changes import counted_changes
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.expression_sets import expression_sets
from parties.learning.local.blocks import VALUE_PRECISION
from parties.learning.local.progress import Report
from parties.learning.local.rows import linked_flags, linked_values
from parties.learning.owners import Asked, Owners
from parties.learning.table.shared_rows import FLAGS, Deduplicated, RawRows
from parties.tensor import SecretBuffer, SecretTensor


class DistinctRows:
    """All owners' slots in their order. A row is usable unless an earlier owner has a usable one of the same person.

    Its columns are those of `linked_rows`, but every owner brings them all.
    """

    def __init__(self, plan: Plan, owners: Owners, report: Report) -> None:
        design = plan.design
        sizes = list(plan.rows.values())
        self._nullable = len(design.nullable)
        self._first_change = self._nullable + len(FLAGS)
        self._first_member = self._first_change + len(counted_changes(plan))
        flags = self._first_member + sum(map(len, expression_sets(plan).values()))
        values = sum(group.width for group in design.main_effects) + design.label_width
        self._values = owners.runs(Asked(linked_values, (values,), VALUE_PRECISION, (0, values)), sizes)
        self._flags = owners.runs(Asked(linked_flags, (flags,), 0, (0, flags)), sizes)

        asked = Asked(linked_flags, (len(FLAGS),), 0, (self._nullable, self._first_change))
        by_owner = {place: owners.rows_of(party, asked) for place, party in enumerate(plan.parties) if sizes[place]}
        self._kept = SecretBuffer(sum(sizes), 1, 0)
        before = []
        after = []
        for done, (owner, own_flags) in enumerate(by_owner.items()):
            report("finding duplicates", done, len(by_owner))
            is_kept = own_flags[:, :1]
            for earlier in list(by_owner)[:done]:
                is_kept = is_kept * (owners.partners(owner, earlier, by_owner[earlier][:, :1]).neg() + 1)
            self._kept[sum(sizes[:owner]) : sum(sizes[: owner + 1])] = is_kept
            sides = SecretTensor.cat([own_flags[:, 1:].neg() + 1, own_flags[:, 1:]], 1)
            before.append(own_flags[:, :1].t() @ sides)
            after.append(is_kept.t() @ sides)
        self.counts = Deduplicated(SecretTensor.cat(before), SecretTensor.cat(after))

    def read(self, index: slice) -> RawRows:
        """Secret-share a run of the slots."""
        flags = self._flags(index)
        return RawRows(
            values=self._values(index),
            present=flags[:, : self._nullable],
            usable=self._kept[index][:, 0],
            held=flags[:, self._nullable + FLAGS.index("held")],
            changes=flags[:, self._first_change : self._first_member],
            members=flags[:, self._first_member :] if flags.size(1) > self._first_member else None,
        )
