"""An owner's table, checked against a job: which rows it uses, which are held out, and their raw inputs."""

import contextlib
import logging
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mpc_service.contract.declarations import (
    PARTY,
    ArrayFeature,
    CategoryFeature,
    NumberFeature,
    PlainFeature,
    SurvivalLabel,
)
from mpc_service.contract.design import declared
from mpc_service.contract.errors import DataError
from mpc_service.contract.levels import fold
from mpc_service.contract.plan import Plan
from mpc_service.contract.reading.cells import Cells, Flags, Index
from parties.data import selection
from parties.data.columns import Checker, Column
from parties.data.embedding import Effort, embedded
from parties.data.snapshot import Snapshot
from parties.learning.inputs import Floats

_MOST_FAULTS = 20

_log = logging.getLogger(__name__)


class CheckedTable:
    """The party's columns of the job. All their faults are raised together.

    Under privacy, a fault that depends on the rows is only logged, and those rows are left out.
    """

    def __init__(self, plan: Plan, party: str, snapshot: Snapshot, secret: str, effort: Effort) -> None:
        self._party, self._snapshot, self._faults = party, snapshot, list[DataError]()
        self._data = data = plan.job.data
        self._plan, self._faulty = plan, np.zeros(len(snapshot), bool)
        own = set(map(fold, plan.columns_of(party)))
        self._included = np.ones(len(snapshot), bool)
        for rule in data.where:
            if fold(rule.column) in own:
                with self._noting():
                    self._included &= selection.holds(rule, self.cells(rule.column), data, self._included, self._blame)

        self.features: dict[str, Column] = {}
        self.label: dict[str, Column] = {}
        for name, feature in plan.job.encoded_features.items():
            if fold(name) in own:
                with self._noting():
                    if given := data.embedded.get(name):
                        self.features[name] = embedded(self._checker(name), given, snapshot, effort)
                    else:
                        self.features[name] = self._feature(name, feature)
        for name in data.labels:
            if fold(name) in own:
                with self._noting():
                    self.label[name] = self._label(name, plan)

        self.ids: list[bytes | None] = []
        self.groups: Index | None = None
        self.held = np.zeros(len(snapshot), bool)
        # A job that called one person's ID missing would learn from the number of matches whether they are there.
        codes = [] if plan.job.privacy else data.missing
        if plan.by_columns:
            with self._noting():
                self.ids = selection.linking_ids({key: self.cells(key) for key in data.keys}, codes, self._blame)
        if data.group and fold(data.group) in own:
            with self._noting():
                names = selection.identities(
                    data.group, self.cells(data.group), data.missing, self._included, self._blame
                )
                self.groups = pc.dictionary_encode(names).indices.to_numpy().astype(np.int64)
        if (period := data.holdout_rule) and (not plan.by_columns or plan.owner(period.column) == party):
            with self._noting():
                self.held = selection.holds(period, self.cells(period.column), data, self._included, self._blame)
        if faults := self._faults[:_MOST_FAULTS]:
            raise DataError(
                ". Also, ".join(map(str, faults)), "\n".join(f"{fault}: {fault.private}" for fault in faults)
            )

        self.gaps = sum((column.missing for column in self.features.values()), np.zeros(len(snapshot), np.int64))
        self.usable = self._included & ~self._faulty & ((self.gaps == 0) | (data.incomplete == "impute"))
        for name, column in (self.features | self.label).items():
            if name in data.required:
                self.usable &= ~column.missing
        self.usable &= ~self._repeated()
        if self._included.any() and not self.usable.any() and plan.job.task != "predict":
            message = "no row has a label and, under incomplete: drop, every feature; check those columns"
            self._blame(self._included, message, "")
        for name, feature in plan.job.encoded_features.items() if plan.trains and plan.model.kind == "trees" else ():
            if name in self.features and isinstance(feature, NumberFeature) and not feature.bins:
                _check_spread(name, self.features[name].raw(np.flatnonzero(self.usable)))
        self.holdout_secret = secret + " holdout" if data.seed is None else f"{data.seed} {party}"
        chooses = not plan.by_columns or (plan.flags_holdout and plan.owner(data.group or data.labels[0]) == party)
        if chooses and not data.holdout_rule:
            choose = selection.tossed_holdout if plan.job.privacy else selection.drawn_holdout
            self.held = choose(self.usable, self.groups, data.holdout_share, self.holdout_secret)
        self.clamped = np.zeros(len(snapshot), np.int64)
        for name, column in (self.features | self.label).items():
            self.clamped += column.clamped
            if count := int(column.clamped[self.usable].sum()):
                _log.warning(
                    f"{count} values of {name!r} lie outside its range, and were clamped.", extra={"job": plan.id}
                )

    def raw(self, rows: Index) -> Floats:
        columns = (self.features | self.label).values()
        return np.concatenate([np.zeros((len(rows), 0)), *(column.raw(rows) for column in columns)], axis=1)

    def _repeated(self) -> Flags:
        """Under privacy only within a unit. Across units, one's presence could take any number of others out."""
        job, count = self._plan.job, len(self._snapshot)
        units = self.groups if job.privacy else np.zeros(count, np.int64)
        if job.task == "predict" or self._plan.by_columns or units is None:
            return np.zeros(count, bool)
        return self._snapshot.repeats(np.where(self.usable, units, count + np.arange(count)))  # No dropped row counts.

    def _blame(self, rows: Flags, message: str, private: str) -> None:
        if not self._plan.job.privacy:
            raise DataError(message, private)
        self._faulty |= rows
        _log.warning(f"{rows.sum():,} rows were left out: {message}. {private}", extra={"job": self._plan.id})

    @contextlib.contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except DataError as fault:
            self._faults.append(fault)

    def _checker(self, name: str) -> Checker:
        imputes = self._data.incomplete == "impute"
        return Checker(name, self._data.missing_codes(name), self._included, imputes, self._blame)

    def _feature(self, name: str, feature: PlainFeature) -> Column:
        if isinstance(feature, ArrayFeature):
            return self._checker(name).array(self._snapshot[name], feature)
        if isinstance(feature, CategoryFeature):
            return self._checker(name).category(self.cells(name), feature)
        return self._checker(name).number(self.cells(name), feature)

    def _label(self, name: str, plan: Plan) -> Column:
        if label := plan.design.label:
            return self._feature(name, NumberFeature(type="number", range=label.bounds))
        checker, cells, given = self._checker(name), self.cells(name), self._data.label
        if not isinstance(given, SurvivalLabel):
            return checker.classes(cells, plan.design.class_values)
        if name == given.column:
            return checker.steps(cells, given, len(declared(plan.design.survival).times))
        if name == given.event:
            event = checker.classes(cells, [given.negative, given.positive])
            return event._replace(raw=lambda rows: event.raw(rows)[:, 1:])
        stratum = given.strata[name]
        checker = checker._replace(codes=[*checker.codes, *stratum.missing])
        return checker.classes(cells, [[value] for value in declared(stratum.values)], stratum.other)

    def cells(self, name: str) -> Cells:
        if fold(name) == PARTY and name not in self._snapshot:
            own = pa.array([self._party], pa.large_string())
            return Cells(own, np.zeros(len(self._snapshot), np.int32), self._snapshot.lines)
        if not isinstance(column := self._snapshot[name], Cells):
            raise DataError(f"column {name!r} holds arrays; give it type: array")
        return column


def _check_spread(name: str, values: Floats) -> None:
    """Trees cannot part values that lie within 2^-14 deviations of each other."""
    values = values[np.isfinite(values)]
    if (
        len(distinct := np.unique(values)) > 2
        and np.ptp(np.quantile(distinct, [0.25, 0.75], method="lower")) < values.std() * 2.0**-12
    ):
        raise DataError(
            f"a few far values in {name!r} leave the rest too close together for trees; declare a narrower range, "
            "list those values as missing, or set transform: log"
        )
