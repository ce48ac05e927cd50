"""An owner's side of a job on shares: it answers requests for arrays, which the program shares or sums.

A request is data. It names one of the functions that are listed here, and nothing else can be asked for. To let the
program ask for more, write the function in this package and add it to its list. One name must always mean one array,
so a function may read only its holding and its arguments, and may draw only from the holding's streams.

A function gives real numbers, which are encoded at the request's precision, or integers, which are words already.
None stands for zeros. A function of slots may leave out the last ones of a run, which are then zeros too.
"""

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, NonNegativeInt, ValidationError

from mpc_service.contract.errors import ServiceError
from mpc_service.contract.plan.plan import Plan
from parties.engine.ring import Array, Ring, encode
from parties.engine.stays_behind import StaysBehind
from parties.engine.tags import Identifiers
from parties.learning.inputs import Inputs
from parties.learning.local import (
    counts,
    derived,
    factors,
    faults,
    groups,
    heterogeneity,
    lookups,
    measured,
    rows,
    summaries,
)
from parties.learning.local.holding import Holding
from parties.workers.hosts import WorkerLostError

Function = Callable[..., Array | None]
Derivation = Callable[..., tuple[Plan, Inputs]]
Argument = int | str | tuple[int, ...] | None


def _by_name(*functions: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    return {function.__name__: function for function in functions}


# Each takes a holding and the request's arguments, and gives one array.
ARRAYS: dict[str, Function] = _by_name(
    counts.changes,
    counts.donor_counts,
    counts.flow,
    counts.identifiers,
    counts.lookalikes,
    counts.overlapping,
    counts.row_census,
    counts.thresholds,
    counts.training_census,
    counts.tallies,
    counts.unlisted,
    factors.expansion,
    factors.highest_leverage,
    factors.square_factor,
    faults.fault_text,
    heterogeneity.site_figures,
    measured.extremes,
    measured.measure_sums,
    rows.contributed_shares,
    rows.model_words,
    rows.upload_states,
    summaries.balance_cells,
    summaries.scaling_summary,
    summaries.typical_spreads,
)
# Each takes a holding, a run of the owner's slots and the arguments, and gives a row for each slot.
SLOTS: dict[str, Function] = _by_name(
    derived.is_in_fold,
    factors.basis,
    groups.ends_first,
    groups.has_group,
    groups.order_by_group,
    lookups.entry_keys,
    lookups.order_of_entries,
    rows.encoded_column,
    rows.encoded_inputs,
    rows.encoded_values,
    rows.flags_and_label,
    rows.linked_flags,
    rows.linked_values,
    rows.presence,
    rows.row_weights,
    rows.weight_and_label,
)
# Each takes a holding and the arguments, and gives the plan and the inputs of another holding.
DERIVATIONS: dict[str, Derivation] = _by_name(
    derived.completed,
    derived.filled_with_medians,
    derived.for_propensity,
    derived.suspects,
    derived.without_fold,
)


class Call(BaseModel):
    """A listed function with its public arguments."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    function: str
    arguments: tuple[Argument, ...] = ()


class Request(BaseModel):
    """What the program asks of the owners. Its JSON is its name, and follows from the plan alone.

    Attributes:
        path: The derivations that lead from the job's own holding to the one that answers.
        call: What works the answer out.
        shape: That of the one array, or of the row for each slot.
        precision: The fractional bits of the words.
        owner: The one owner who is asked, if not all are.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    path: tuple[Call, ...]
    call: Call
    shape: tuple[NonNegativeInt, ...]
    precision: NonNegativeInt
    owner: str | None = None

    @property
    def is_listed(self) -> bool:
        """Whether an owner has every function that it names."""
        has_path = all(step.function in DERIVATIONS for step in self.path)
        return has_path and (self.call.function in ARRAYS or self.call.function in SLOTS)


class Site(StaysBehind):
    """One owner's answers in one job. Its random draws follow from `secret`, or else from a fresh one.

    An owner outside the core answers before any disclosure limit is checked, so an error could tell what a limit would
    hide. With `defers_errors` it answers zeros instead, and the job fails at its end. See `Owners.raise_faults`.
    """

    def __init__(
        self, name: str, plan: Plan, inputs: Inputs, secret: bytes | None = None, defers_errors: bool = False
    ) -> None:
        self._own = Holding(name, plan, inputs, secret or os.urandom(32))
        self._defers_errors = defers_errors
        self.deferred_errors = self._own.deferred_errors

    @property
    def ids(self) -> Identifiers | None:
        """The ID in each of the owner's slots, if the job matches IDs."""
        columns = self._own.inputs.columns
        return columns.ids if columns else None

    def answer(self, name: str, known: tuple[float, ...] | None = None) -> Callable[[slice], Ring]:
        """Give the function from a run of this owner's rows of an array to their words. One array is one row.

        Nothing is worked out until a run is read. `known` has any opened values that the array depends on.
        """
        request = _parsed(name)
        arguments = request.call.arguments if known is None else (*request.call.arguments, known)

        @functools.cache
        def whole() -> Ring:
            values = ARRAYS[request.call.function](self.holding(request.path), *arguments)
            return _words(request, None if values is None else np.asarray(values)[None], 1)

        def of_slots(run: slice) -> Ring:
            values = SLOTS[request.call.function](self.holding(request.path), run, *arguments)
            return _words(request, values, run.stop - run.start)

        def words(run: slice) -> Ring:
            try:
                return of_slots(run) if request.call.function in SLOTS else whole()[run]
            except (MemoryError, OSError, WorkerLostError):
                raise  # These may not come again, and a resumed job would then go on from what the zeros gave.
            except Exception as error:
                if not self._defers_errors:
                    raise
                if not self.deferred_errors:
                    self.deferred_errors.append(error)
                if SLOTS.get(request.call.function) in (
                    groups.order_by_group,
                    groups.ends_first,
                    lookups.order_of_entries,
                ):
                    return np.arange(run.start, run.stop)  # The holders would see that zeros are no permutation.
                return _words(request, None, run.stop - run.start)

        return words

    def holding(self, path: Sequence[Call] = ()) -> Holding:
        """Give the holding at the end of a path."""
        own = self._own
        for step in path:
            own = own.latest(step.function, step.arguments, functools.partial(_derived, own, step))
        return own


def _parsed(name: str) -> Request:
    try:
        request = Request.model_validate_json(name)
    except ValidationError:
        request = None
    if not (request and request.is_listed):
        raise ServiceError("the job asks for an input that this node does not know; all members must run one release")
    return request


def _derived(own: Holding, step: Call) -> Holding:
    plan, inputs = DERIVATIONS[step.function](own, *step.arguments)
    return replace(own, plan=plan, inputs=inputs, secret=own.stream(step.model_dump_json()).key())


def _words(request: Request, values: Array | None, count: int) -> Ring:
    """Encode the leading rows of a run, and fill it up with zeros."""
    if values is None:
        return np.zeros((count, *request.shape), np.int64)
    if values.shape[1:] != request.shape or len(values) > count:
        raise ServiceError("the job asks for an input in another shape than this node gives; all must run one release")
    words = values.astype(np.int64, copy=False) if values.dtype.kind == "i" else encode(values, request.precision)
    if len(words) == count:
        return words
    return np.concatenate([words, np.zeros((count - len(words), *request.shape), np.int64)])
