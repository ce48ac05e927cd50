"""A compiled expression: a list of steps on the owners' raw columns."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from mpc_service.contract.job.expressions.operations import TESTS, Step, is_partial
from mpc_service.contract.levels import fold

Type = Literal["number", "truth", "text", "null"]


@dataclass(frozen=True)
class Expression:
    """An expression whose last step gives its value. That of a text is its place among `levels`."""

    steps: tuple[Step, ...]
    type: Type
    levels: tuple[str, ...] = ()
    # The derived columns that it uses, directly or not, each with the place of its step if it has one.
    derived: tuple[tuple[str, int | None], ...] = ()

    @classmethod
    def of(
        cls,
        steps: Sequence[Step],
        last: int,
        kind: Type | None = None,
        levels: tuple[str, ...] = (),
        derived: Sequence[tuple[str, int]] = (),
    ) -> "Expression":
        """Take the step at `last`, and those that it rests on. Equal expressions get their steps in one order."""
        places: dict[int, int] = {}
        pending = [last]
        while pending:
            waiting = [own for own in steps[pending[-1]].inputs if own not in places]
            if waiting:
                pending.append(waiting[0])
            else:
                places[pending.pop()] = len(places)
        kept = tuple(steps[old]._replace(inputs=tuple(places[own] for own in steps[old].inputs)) for old in places)
        kind = kind or ("truth" if steps[last].operation in TESTS else "number")
        return cls(kept, kind, levels, tuple((name, places.get(place)) for name, place in derived))

    @functools.cached_property
    def columns(self) -> list[str]:
        """The raw columns that it reads."""
        return list({fold(step.column): step.column for step in self.steps if step.column}.values())

    @functools.cached_property
    def columns_by_step(self) -> list[frozenset[str]]:
        """The folded names of the raw columns that each step rests on."""
        columns: list[frozenset[str]] = []
        for step in self.steps:
            own = frozenset([fold(step.column)] if step.column else [])
            columns.append(own.union(*(columns[place] for place in step.inputs)))
        return columns

    @property
    def has_null(self) -> bool:
        """Whether it can give a missing value on purpose."""
        return any(step.operation == "constant" and math.isnan(step.values[0]) for step in self.steps)

    @functools.cached_property
    def is_partial(self) -> bool:
        """Whether it can be undefined in a row that has all its values."""
        return any(is_partial(step, self.steps) for step in self.steps)

    def part(self, place: int, instead: Step | None = None) -> "Expression":
        """Give the expression that ends with the step at `place`, or with another `instead` of that one."""
        return Expression.of([*self.steps[:place], instead or self.steps[place]], place)

    def then(self, step: Step, constant: float | None = None) -> "Expression":
        """Give the expression that applies one more step to this one's value, and to any `constant`."""
        steps = list(self.steps)
        if constant is not None:
            steps.append(Step("constant", values=(float(constant),)))
        inputs = tuple(range(len(self.steps) - 1, len(steps)))
        return Expression.of([*steps, step._replace(inputs=inputs)], len(steps))

    def below(self, bound: float) -> "Expression":
        """Give the test of whether this one's value is below a bound."""
        return self.then(Step("<"), bound)

    def clamped(self, low: float, high: float) -> "Expression":
        """Give the expression that clamps this one's value to a range."""
        return self.then(Step("max"), low).then(Step("min"), high)
