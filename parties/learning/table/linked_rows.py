"""Joining the owners' columns on shares.

An owner brings its columns of `RawRows.values`, and as flags those of `RawRows.present`, then FLAGS, and then those of
`RawRows.changes` and `RawRows.members`.
"""

import functools

import numpy as np

from mpc_service.contract.errors import InputError
from mpc_service.contract.plan.changes import counted_changes, owner_of
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.expression_sets import expression_sets
from parties.learning.local.blocks import VALUE_PRECISION, column_blocks
from parties.learning.local.progress import Report
from parties.learning.local.rows import linked_flags, linked_values
from parties.learning.owners import Asked, Owners
from parties.learning.table.shared_rows import FLAGS, RawRows
from parties.tensor import SecretBuffer, SecretTensor


class LinkedRows:
    """The rows of a vertical split, matched by private set intersection and joined on shares.

    `plan` is the job's plan at the number of matches, and `join` the secret matching.
    """

    def __init__(self, plan: Plan, owners: Owners, seed: bytes, report: Report) -> None:
        design = plan.design
        report("linking", 0, len(plan.sources))
        self.join = owners.join(seed)
        self.plan = plan.linked(self.join.matches)
        minimum_rows = 2 if plan.job.trains else 1
        if self.plan.layout.slots("training") < minimum_rows:
            raise InputError(
                f"the parties have {'too few IDs' if self.join.matches else 'no ID'} in common; check that data.id "
                "names the same thing at each, in the same spelling"
            )
        main_owners = [plan.owner(group.column) for group in design.main_effects]
        value_owners = [
            owner for owner, group in zip(main_owners, design.main_effects, strict=True) for _ in range(group.width)
        ]
        labels = design.survival.columns if design.survival else plan.job.data.labels * design.label_width
        value_owners += map(plan.owner, labels)
        flag_owners = [main_owners[place] for place in design.nullable]
        flag_owners += [party for party in plan.sources for _ in FLAGS]
        self._nullable = len(design.nullable)
        self._first_change = len(flag_owners)
        flag_owners += [owner_of(plan, change) for change in counted_changes(plan)]
        self._first_member = len(flag_owners)
        flag_owners += [plan.owner(column) for column, sets in expression_sets(plan).items() for _ in sets]
        self._values = SecretBuffer(self.join.matches, len(value_owners), VALUE_PRECISION)
        self._flags = SecretBuffer(self.join.matches, len(flag_owners), 0)
        for done, party in enumerate(plan.sources, 1):
            for buffer, by_column, function in (
                (self._values, value_owners, linked_values),
                (self._flags, flag_owners, linked_flags),
            ):
                places = np.flatnonzero(np.array(by_column) == party)
                for block in column_blocks(plan.rows[party], len(places)):
                    asked = Asked(function, (len(places[block]),), buffer.precision, (block.start, block.stop))
                    buffer[:, places[block]] = owners.matched(self.join, party, asked)
            report("linking", done, len(plan.sources))

    def read(self, index: slice) -> RawRows:
        """Read some linked rows, with the owners' flags combined.

        A row is usable if it is so at every owner. One owner at most says that it is held out.
        """
        flags = self._flags[index]
        by_owner = flags[:, self._nullable : self._first_change].reshape(len(flags), -1, len(FLAGS))
        usable = functools.reduce(SecretTensor.__mul__, (by_owner[:, owner, 0] for owner in range(by_owner.size(1))))
        held = by_owner.sum(1)[:, 1]
        changes = flags[:, self._first_change : self._first_member]
        members = flags[:, self._first_member :] if flags.size(1) > self._first_member else None
        return RawRows(self._values[index], flags[:, : self._nullable], usable, held, changes, members)
