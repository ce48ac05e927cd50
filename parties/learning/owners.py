"""The owners, as the program on shares sees them. Every private input enters here, as a request to `local.site`.

An owner in the core answers from the request's text, just as one outside it does.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from mpc_service.contract.errors import required
from mpc_service.contract.job.matching import Matching
from mpc_service.contract.plan.plan import Plan
from parties import tensor
from parties.engine.private import Private
from parties.engine.ring import Ring, Shape
from parties.engine.storage import InputRows
from parties.engine.tags import Identifiers
from parties.learning.local import faults
from parties.learning.local.site import Argument, Call, Derivation, Function, Request, Site
from parties.tensor import Join, OwnedRowStore, SecretTensor


class Asked(NamedTuple):
    """A function of `local.site` with its arguments, the shape of its array or of a slot's row, and their precision."""

    function: Function
    shape: Shape
    precision: int
    arguments: tuple[Argument, ...] = ()


@dataclass(frozen=True)
class Owners:
    """The job's parties, in their order. Every node makes the same requests, whether or not it is one of them.

    Attributes:
        plan: The job's own plan.
        site: What answers for this node, if it is an owner. A dry run has none, and gives zeros.
        path: The derivations that lead to the rows in question, such as those without one fold.
    """

    plan: Plan
    site: Site | None = None
    path: tuple[Call, ...] = ()

    def derived(self, derivation: Derivation, *arguments: Argument) -> Self:
        """Give the same owners, with the rows that each derives from these."""
        return replace(self, path=(*self.path, Call(function=derivation.__name__, arguments=arguments)))

    def each(self, asked: Asked) -> SecretTensor:
        """Share one array from each owner, stacked in their order."""
        return tensor.shared_rows(self._private(asked, [1] * len(self.plan.rows)), asked.precision)

    def summed(self, asked: Asked, known: tuple[float, ...] | None = None) -> SecretTensor:
        """Share the sum of one array from each owner, which takes no round. It may depend on opened values."""
        return tensor.summed_over_owners(self._private(asked, [1] * len(self.plan.rows), known=known), asked.precision)

    def rows(self, asked: Asked, slots: Sequence[int]) -> SecretTensor:
        """Share a row for each of that many slots of each owner, stacked in their order."""
        return tensor.shared_rows(self._private(asked, slots), asked.precision)

    def runs(self, asked: Asked, slots: Sequence[int]) -> Callable[[slice], SecretTensor]:
        """Give the function that shares any run of those stacked rows."""
        return functools.partial(tensor.shared_rows, self._private(asked, slots), asked.precision)

    def stored(self, asked: Asked, slots: Sequence[int], size: int) -> OwnedRowStore:
        """Take those stacked rows in the form that makes products with them cheap."""
        return OwnedRowStore(self._private(asked, slots), asked.precision, size)

    def kept(self, asked: Asked, slots: Sequence[int]) -> InputRows:
        """Give the store that takes those stacked rows as they are input. Every owner must hold shares."""
        return tensor.input_rows(self._private(asked, slots))

    def rows_of(self, owner: str, asked: Asked, slots: int | None = None) -> SecretTensor:
        """Share a row for each published slot of one owner, or for that many `slots`."""
        return tensor.shared_rows(self._of_one(owner, asked, slots), asked.precision)

    def permutation(
        self, owner: str, order: Function, slots: int | None = None
    ) -> Callable[[SecretTensor], SecretTensor]:
        """Give the function that permutes secret rows by an order of one owner's slots, which no other node learns."""
        return tensor.private_permutation(self._of_one(owner, Asked(order, (), 0), slots))

    def join(self, seed: bytes) -> Join:
        """Link the owners' rows by their IDs. `seed` is a secret of this node's that is the same in every attempt."""
        return Join(*self._ids_to_match(), seed)

    def partners(self, target: int, source: int, rows: SecretTensor) -> SecretTensor:
        """Match two owners' IDs, and give each slot of the first the row of its match among the second's, or zeros."""
        return tensor.partners_rows(*self._ids_to_match(), target, source, rows)

    def matched(self, join: Join, owner: str, asked: Asked) -> SecretTensor:
        """Share a row for each slot of one owner that the join has matched."""
        return join.matched(self._of_one(owner, asked), asked.precision)

    def raise_faults(self, stage: faults.Stage) -> None:
        """End the job if an owner's rows have a fault. The disclosure limits that could hide it must have passed.

        An owner in the core raises its own. The others may have gone, so the public text of theirs is opened.
        """
        if self.site and (fault := faults.fault_at(self.site.holding(self.path), stage)):
            raise fault
        absent = self.plan.topology.input_only
        if not absent:
            return
        counts = [int(owner in absent) for owner in self.plan.parties]
        texts = self.rows(Asked(faults.fault_text, (faults.TEXT_WORDS,), 0, (stage,)), counts)
        messages = zip(absent, map(faults.text_in, tensor.opened_to_core("faults", texts)), strict=True)
        if found := {owner: message for owner, message in messages if message}:
            raise faults.AbsentOwnerError(found)

    def _ids_to_match(self) -> tuple[Identifiers | None, Matching, list[int]]:
        return self.site.ids if self.site else None, self.plan.job.data.matching, list(self.plan.rows.values())

    def _of_one(self, owner: str, asked: Asked, slots: int | None = None) -> Private:
        count = self.plan.rows[owner] if slots is None else slots
        return self._private(asked, [count * (party == owner) for party in self.plan.parties], owner)

    def _private(
        self, asked: Asked, counts: Sequence[int], owner: str | None = None, known: tuple[float, ...] | None = None
    ) -> Private:
        call = Call(function=asked.function.__name__, arguments=asked.arguments)
        request = Request(path=self.path, call=call, shape=asked.shape, precision=asked.precision, owner=owner)
        assert request.is_listed
        name = request.model_dump_json(exclude_defaults=True)
        answer = functools.cache(lambda: required(self.site).answer(name, known))

        def own(run: slice) -> Ring:
            if not self.site and tensor.is_dry_run():
                return np.zeros((run.stop - run.start, *asked.shape), np.int64)
            return answer()(run)

        return Private(name, tuple(counts), asked.shape, own, known)
