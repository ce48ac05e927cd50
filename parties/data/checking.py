"""Checks an owner's table against a job, and finds which rows the job uses and which it holds out."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mpc_service.common.reading.cells import Cells, Flags, Index
from mpc_service.common.spool import Spool
from mpc_service.contract.errors import DataError, required
from mpc_service.contract.job.declarations import (
    PARTY,
    Rule,
)
from mpc_service.contract.job.expressions.expression import Expression
from mpc_service.contract.job.resolved import (
    EncodedFeature,
    ResolvedArray,
    ResolvedCategory,
)
from mpc_service.contract.levels import Level, fold
from mpc_service.contract.models.cards import LEAST_GAP, LOG_CODE_SCALE
from mpc_service.contract.plan.changes import Change, changes_of, is_derived
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.aimed_counts import can_aim_change, can_aim_incomplete_rows
from mpc_service.contract.privacy.expression_sets import expression_sets
from mpc_service.contract.results.account import described
from parties.data import faults, identifiers, selection
from parties.data.columns import Checker, Column
from parties.data.derivation import Derivation, as_cells
from parties.data.embedding import EmbeddingOptions, embed_column
from parties.data.labels import check_label
from parties.data.snapshot import Snapshot
from parties.data.texts import check_text
from parties.learning.inputs import Floats


class CheckedTable:
    """One party's columns of a job, checked against the job's declarations.

    A fault that does not depend on the job's rules, such as an absent column, is raised together with all others. One
    that does depend on them is kept as `fault`, since it must wait for the disclosure limits. Under differential
    privacy it is only noted, and its rows are left out.

    Args:
        plan: The job.
        party: This party's name.
        snapshot: Its table.
        secret: The seed of a random holdout, unless the job has a seed of its own.
        effort: How to embed texts and images. With None they are not embedded, and their vectors are zero.
        enforced_count: The owner's `least_count` if it enforces the disclosure limits, and otherwise 0. A column is
            then checked in all rows that pass the rules on that same column, so that whether the job fails says
            nothing of one person's other columns.

    Attributes:
        features: This party's features, by name.
        label: Its columns of the label, by name.
        weights: Its column of the rows' weights, by name, if it has that.
        passes: For each entry of `data.where` in order, the rows that pass it. All pass one on another party's column.
        complete: Which rows have all the values that the job needs.
        propensity: The same rows as any propensity model reads them. A row needs the values of both.
        usable: Which rows the job uses, for training or in the holdout.
        held: Which rows are in the holdout, if they are usable.
        ids: The columns by which its rows are matched, if the job does that.
        groups: The number of each row's group, if this party has the job's column of groups.
        changes: For each change that the job can make to this party's columns, how many of each row's values it makes.
        notes: Lines for the owner's log, which may hold private values.
    """

    def __init__(
        self,
        plan: Plan,
        party: str,
        snapshot: Snapshot,
        secret: str,
        effort: EmbeddingOptions | None,
        enforced_count: int = 0,
    ) -> None:
        self._plan = plan
        self._party = party
        self._snapshot = snapshot
        self._data = plan.job.data
        self._own_columns = set(map(fold, plan.columns_of(party)))
        derived = self._data.derived_columns
        self._own_columns |= {
            fold(name) for name, expression in derived.items() if fold(expression.columns[0]) in self._own_columns
        }
        self._enforced_count = 0 if plan.job.privacy else enforced_count
        self._spool = Spool() if plan.is_large else None
        self._faults: list[DataError] = []
        self._is_fatal = False  # Whether a fault cannot wait for the disclosure limits.
        self._faulty = np.zeros(len(snapshot), bool)
        self._included = np.ones(len(snapshot), bool)  # The rows that pass all the rules on this party's columns.
        self._passing: dict[str, Flags] = {}  # By column, the rows that pass the rules on it.
        self._reported: set[tuple[str, str]] = set()  # The faults in the columns that expressions read.
        self._undefined: dict[str, Flags] = {}  # By derived column or rule.
        self._misfits: dict[str, Flags] = {}  # By derived column, the rows whose values do not fit its declaration.
        self.passes: list[Flags] = []
        self.notes: list[str] = []
        self.features: dict[str, Column] = {}
        self.label: dict[str, Column] = {}
        self.weights: dict[str, Column] = {}
        self.ids: identifiers.IdColumns | None = None
        self.groups: Index | None = None
        self.held = np.zeros(len(snapshot), bool)

        self._apply_rules()
        self._read_columns(effort)
        self._read_identifiers()
        self._apply_holdout_rule()
        if self._is_fatal:
            raise required(self.fault)

        self.propensity: CheckedTable | None = None
        if plan.propensity:
            self.propensity = CheckedTable(plan.propensity, party, snapshot, secret, effort, enforced_count)
            self._faults += self.propensity._faults
            self._faulty |= self.propensity._faulty
        self.usable = self._usable()
        if self.propensity:
            self.propensity.usable = self.usable
        if plan.job.trains and plan.model.kind.bins_features and not self._faults:
            self._check_bin_resolution()
        self.holdout_secret = secret + " holdout" if self._data.seed is None else f"{self._data.seed} {party}"
        self._sample_holdout()
        self.changes = self._account_for_changes()
        self._note_changes()

    @property
    def fault(self) -> DataError | None:
        """The faults that were found as one error, to be raised once the disclosure limits have passed."""
        return faults.combine(self._faults)

    @property
    def faulty_rows(self) -> int:
        """How many rows are at fault. A private job leaves them out."""
        return int(self._faulty.sum())

    @functools.cached_property
    def expression_sets(self) -> dict[str, Flags]:
        """For each of this party's columns that has `expression_sets`, whether each row is in each of them."""
        everyone = np.ones(len(self._snapshot), bool)
        # Any fault in these columns has been reported already.
        derivation = Derivation(self._data, self.cells, len(everyone), lambda _: ~everyone, self._on_fault, set())
        return {
            column: derivation.members(sets, lambda name: self._passing.get(name, everyone))
            for column, sets in expression_sets(self._plan).items()
            if fold(column) in self._own_columns
        }

    def is_blurred(self, change: Change) -> bool:
        """Tell whether a change must be reported as touching at most a few values, even if it touches none.

        That is so if the analyst can aim it at one person's values of several columns, as by clamping `age + 99 * hiv`.
        """
        if not self._enforced_count or change not in self.changes:
            return False
        published = self._snapshot.published
        return can_aim_change(self._data, change, lambda name: getattr(published.find(name), "range", None))

    def raw(self, rows: Index) -> Floats:
        """Return the inputs and then the label of some rows, from this party's columns and in their raw units."""
        columns = (self.features | self.label).values()
        return np.concatenate([np.zeros((len(rows), 0)), *(column.raw(rows) for column in columns)], axis=1)

    def cells(self, name: str) -> Cells:
        """Return a raw or a derived column of single values. `party`, unless the table has it, is this party's name."""
        if expression := self._data.expression_of(name):
            return as_cells(expression, self._evaluate(name, expression), self._snapshot.lines)
        if fold(name) == PARTY and name not in self._snapshot:
            own = pa.array([self._party], pa.large_string())
            return Cells(own, np.zeros(len(self._snapshot), np.int32), self._snapshot.lines)
        column = self._snapshot[name]
        if not isinstance(column, Cells):
            raise DataError(f"column {name!r} holds arrays; give it type: array")
        return column.verbatim() if self._data.is_verbatim(name) else column

    def _evaluate(self, name: str, expression: Expression) -> Floats:
        """Return an expression's value in each row, and keep under its name the rows in which it is undefined."""
        # It is not kept, since a cycle of references would hold a large table's memory and its spool for long.
        rows = len(self._snapshot)
        derivation = Derivation(self._data, self.cells, rows, self._checked_rows, self._on_fault, self._reported)
        values, is_undefined = derivation.evaluate(expression)
        self._note_undefined(name, is_undefined, expression.columns)
        return values

    def _note_undefined(self, name: str, rows: Flags, columns: list[str]) -> None:
        counted = rows & self._checked_rows(columns[0] if len(columns) == 1 else "")
        self._undefined[fold(name)] = self._undefined.get(fold(name), False) | counted

    def _apply_rules(self) -> None:
        """Find the rows that pass each rule of `data.where`, all the rules on each column, and all the rules."""
        for rule in self._data.where:
            columns = self._data.columns_of_rule(rule)
            passes = np.ones(len(self._snapshot), bool)
            if fold(columns[0]) in self._own_columns:
                with self._collecting_faults():
                    passes = self._rows_passing(rule)
            if len(columns) == 1:
                self._passing[fold(columns[0])] = self._passing.get(fold(columns[0]), True) & passes
            self._included = self._included & passes
            self.passes.append(passes)

    def _apply_holdout_rule(self) -> None:
        rule = self._data.holdout_rule
        if rule and (not self._plan.by_columns or self._plan.owner(rule.column) == self._party):
            with self._collecting_faults():
                self.held = self._rows_passing(rule)

    def _rows_passing(self, rule: Rule | str) -> Flags:
        if isinstance(rule, str):
            return np.asarray(self._evaluate(rule, self._data.rule_expressions[rule]) == 1)
        cells = self.cells(rule.column)
        return selection.rows_passing(rule, cells, self._data, self._checked_rows(rule.column), self._on_fault)

    def _sample_holdout(self) -> None:
        """Hold out rows at random, unless a rule does. In a vertical split, at most one party chooses for all."""
        plan = self._plan
        data = self._data
        chooses = not plan.by_columns or (
            plan.layout.flags_holdout and plan.owner(data.group or data.labels[0]) == self._party
        )
        if chooses and not data.holdout_rule:
            choose = selection.bernoulli_holdout if plan.job.privacy else selection.fixed_size_holdout
            self.held = choose(self.usable, self.groups, data.holdout_fraction, self.holdout_secret)

    def _account_for_changes(self) -> dict[Change, NDArray[Any]]:
        """Match what encoding did to each column with the job's list of changes, which must have all of it."""
        columns = self.features | self.label | self.weights
        unlisted = {(name, kind) for name, column in columns.items() for kind in column.changed}
        changes = {}
        for change in changes_of(self._plan):
            if change.kind == "undefined":
                if change.column in columns or fold(change.column) in self._undefined:
                    changes[change] = self._undefined.get(fold(change.column), np.zeros(len(self._snapshot), bool))
            elif column := columns.get(change.column):
                unlisted.discard((change.column, change.kind))
                if change.kind in ("imputed", "omitted"):
                    changes[change] = column.missing
                else:
                    changes[change] = column.changed.get(change.kind, np.zeros(len(self._snapshot), bool))
        if unlisted:
            raise RuntimeError(f"encoding makes changes that the job does not account for: {sorted(unlisted)}")
        return changes

    def _note_changes(self) -> None:
        """Tell the owner how many values of the usable rows were changed, by column and however few they are."""
        counts = {
            change: int((by_row if change.kind == "undefined" else by_row[self.usable]).sum())
            for change, by_row in self.changes.items()
        }
        amounts = {change: f"{count:,}" for change, count in counts.items() if count}
        self.notes += [what for what, _ in described(self._plan, amounts, most_columns=len(amounts))]

    def _read_columns(self, effort: EmbeddingOptions | None) -> None:
        for name, feature in self._plan.job.encoded_features.items():
            if fold(name) in self._own_columns:
                with self._collecting_faults():
                    if given := self._data.embedded.get(name):
                        self.features[name] = embed_column(self._checker(name), given, self._snapshot, effort)
                    else:
                        self.features[name] = self._with_misfits_missing(name, self._feature(name, feature))
        if (prompt := self._data.prompt) and fold(prompt) in self._own_columns:
            with self._collecting_faults():
                self.features[prompt] = check_text(self._checker(prompt), self.cells(prompt))
        if self._plan.job.imputes_multiply:
            self.features = {name: column.with_gaps() for name, column in self.features.items()}
        for name in self._data.labels:
            if fold(name) in self._own_columns:
                with self._collecting_faults():
                    column = check_label(self._plan, self._checker(name), self.cells)
                    self.label[name] = self._with_misfits_missing(name, column)
        if (weights := self._data.weight_column) and fold(weights.column) in self._own_columns:
            name = weights.column
            with self._collecting_faults():
                column = self._checker(name).weights(self.cells(name), weights.range)
                self.weights[name] = self._with_misfits_missing(name, column)

    def _with_misfits_missing(self, name: str, column: Column) -> Column:
        """Take a derived value that its declaration has no place for, such as a negative time, as undefined."""
        if name not in self._misfits:
            return column
        self._note_undefined(name, self._misfits[name], self._data.raw_columns([name]))
        return column._replace(missing=column.missing | self._misfits[name])

    def _read_identifiers(self) -> None:
        data = self._data
        if self._plan.matches_ids:
            with self._collecting_faults():
                keys = {key: self.cells(key) for key in data.matched_columns}
                if self._plan.job.privacy:
                    # No codes apply. A job that called one person's ID missing would learn from the number of matches
                    # whether they are there.
                    self.ids = identifiers.IdColumns(data, keys, [], self._on_fault)
                else:
                    self.ids = identifiers.IdColumns(data, keys, self._common_codes(list(keys.values())), faults.refuse)
                self.notes += self.ids.notes
        if data.group and fold(data.group) in self._own_columns:
            with self._collecting_faults():
                cells = self.cells(data.group)
                codes = self._common_codes([cells])
                checked = self._checked_rows(data.group)
                self.groups = identifiers.group_numbers(data.group, cells, codes, checked, self._on_fault)

    def _common_codes(self, columns: list[Cells]) -> list[Level]:
        """Return the job's codes for a missing ID, except those so rare that an error would confirm a person's ID."""
        common = []
        for code in self._data.missing:
            rows = max(cells.counts[cells.among([code])].sum() for cells in columns)
            if rows >= self._enforced_count:
                common.append(code)
            elif rows:
                self.notes.append(
                    f"The missing code {code!r} is too rare among your IDs or groups for the job to apply it, so it "
                    "links or groups rows as a real one does. If it is not one, blank it in your file."
                )
        return common

    def _usable(self) -> Flags:
        """Return the rows that pass the rules, have the values that the job needs, and are not duplicates.

        Without differential privacy a row that is at fault counts as usable, so that the disclosure limits see it.
        """
        is_complete = self.propensity.complete.copy() if self.propensity else np.ones(len(self._snapshot), bool)
        for name, column in (self.features | self.label | self.weights).items():
            if name in self._data.required or self._plan.job.drops_incomplete_rows:
                is_complete &= ~column.missing
        if self.ids and self._data.distinct:
            is_complete &= ~self.ids.is_left_out
        self.complete: Flags = is_complete
        checked = self._checked_rows("")
        has_none = checked.any() and not (is_complete & checked).any()
        could_tell_of_one = self._enforced_count and can_aim_incomplete_rows(self._plan)
        if has_none and not could_tell_of_one and not self._faults and not self._plan.job.predicts:
            self._on_fault(
                checked, "no row has a label and, under incomplete: drop, every feature; check those columns", ""
            )
        if self._plan.job.privacy:
            usable = self._included & is_complete & ~self._faulty
        else:
            usable = self._included & (is_complete | self._faulty)
        return np.asarray(usable & ~self._repeated(usable))

    def _check_bin_resolution(self) -> None:
        """Record a fault for each number whose values lie so close that binning would merge an eighth of them."""
        for group in self._plan.design.features:
            if group.kind != "number" or group.column not in self.features:
                continue
            rows = self._checked_rows(group.column) if self._enforced_count else self.usable
            values = self.features[group.column].raw(np.flatnonzero(rows))
            distinct = np.unique(values[np.isfinite(values)])
            if len(distinct) < 2:
                continue
            codes = group.log_code((distinct - group.origin) / group.unit) * LOG_CODE_SCALE
            run = min(len(distinct) - 1, max(8, len(distinct) // 8))
            if (codes[run:] - codes[:-run]).min() < LEAST_GAP:
                message = (
                    f"many values of {group.column!r} agree in their first seven digits, and trees cannot tell those "
                    "apart; declare a range that starts near them, or offer them less what they have in common"
                )
                self._faults.append(DataError(message))

    def _checked_rows(self, column: str) -> Flags:
        """Return the rows in which a value of this column can be at fault."""
        if self._enforced_count:
            return self._passing.get(fold(column), np.ones(len(self._snapshot), bool))
        return self._included

    def _repeated(self, usable: Flags) -> Flags:
        """Return the rows that are left out as duplicates, by the job's `distinct` or by the owner's own setting.

        Under differential privacy a row is compared only with those of its own privacy unit. Otherwise one unit's
        presence could take any number of others out.
        """
        job = self._plan.job
        count = len(self._snapshot)
        if self.ids and job.data.distinct:
            return ~self.ids.first_rows(usable)
        units = self.groups if job.privacy else np.zeros(count, np.int64)
        if job.predicts or self._plan.by_columns or units is None:
            return np.zeros(count, bool)
        # Each row that is already left out becomes a unit of its own, so that no other row counts as its duplicate.
        return self._snapshot.repeats(np.where(usable, units, count + np.arange(count)))

    def _on_fault(self, rows: Flags, message: str, private: str) -> None:
        """Record rows that are at fault: in a note under differential privacy, and otherwise as a deferred error."""
        self._faulty |= rows
        if self._plan.job.privacy:
            self.notes.append(f"{rows.sum():,} rows were left out: {message}. {private}")
        else:
            self._faults.append(DataError(message, private))

    @contextlib.contextmanager
    def _collecting_faults(self) -> Iterator[None]:
        """Record a raised fault as fatal and go on, so that one error can report all the table's faults."""
        try:
            yield
        except DataError as fault:
            self._faults.append(fault)
            self._is_fatal = True

    def _checker(self, name: str) -> Checker:
        """Make a column's checker. A derived value that does not fit its declaration is a misfit, and no fault."""

        def on_misfit(rows: Flags, message: str, private: str) -> None:
            self._misfits[name] = self._misfits.get(name, False) | rows

        derived = is_derived(self._data, name)
        return Checker(
            name=name,
            codes=self._data.missing_codes(name),
            included=np.ones(len(self._snapshot), bool) if derived else self._checked_rows(name),
            imputes=self._data.incomplete == "impute",
            for_statistics=bool(self._plan.job.statistics),
            on_fault=on_misfit if derived else self._on_fault,
            spool=self._spool,
        )

    def _feature(self, name: str, feature: EncodedFeature) -> Column:
        if isinstance(feature, ResolvedArray):
            return self._checker(name).array(self._snapshot[name], feature)
        if isinstance(feature, ResolvedCategory):
            return self._checker(name).category(self.cells(name), feature)
        return self._checker(name).number(self.cells(name), feature)
