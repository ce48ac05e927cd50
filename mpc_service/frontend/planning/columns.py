"""Works out which columns a job uses, and finds each in the parties' schemas.

`column_completion` then fills in each column's declaration.
"""

import math

from mpc_service.contract.job.declarations import PARTY, Rule, SurvivalLabel
from mpc_service.contract.job.parsing import near
from mpc_service.contract.job.schema import Column, Schema, marks_among_numbers, pooled_type
from mpc_service.contract.levels import ALWAYS_MISSING, fold, level_key
from mpc_service.contract.stats.kinds import STATISTICS
from mpc_service.contract.validation.draft import Job
from mpc_service.contract.validation.expressions import place_of
from mpc_service.frontend.planning.column_completion import ColumnCompletion, Remarks, Spec
from mpc_service.frontend.planning.derived_columns import DerivedColumns

_MAX_CODES = 20  # To a statistic, a numeric column with no more published values than this is a category.
_NAMED_COLUMNS = 12  # The columns that one note names.
_DEFAULT_TIMES = 400  # About how many steps a survival label's range is divided into, at most.


class Columns:
    """Resolves the columns of one job against the parties' schemas, and collects faults and notes in `remarks`.

    A declaration that a fault leaves incomplete can be None.
    """

    def __init__(self, job: Job, schemas: dict[str, Schema]) -> None:
        self._infers_verbatim = job.data.verbatim is None and not (job.model and job.model.id)
        if self._infers_verbatim:
            # A number has no spelling, so a job that gives codes as numbers compares them as numbers.
            verbatim = [name for name in _columns_of_codes(schemas) if not job.data.lists_numbers(name)]
            job = job.model_copy(update={"data": job.data.model_copy(update={"verbatim": verbatim})})
        self._job = job
        self._data = job.data
        self._looked_up: set[str] = set()
        self._statistics = list(job.statistics.values())
        self._schemas = schemas
        self._by_columns = job.data.split == "columns"
        self._owners: dict[str, str] = {}
        self.remarks = Remarks()
        self._derived = DerivedColumns(job, schemas, self.remarks, self._find, self._check_rule)

    def features(self) -> dict[str, Spec | None] | None:
        """Give the complete declaration of each feature, whether the job declares it or only implies it."""
        declared = self._data.features or {}
        specs = {name: feature.model_dump() for name, feature in declared.items()}
        if self._statistics:
            specs = self._with_statistics_columns(specs)
        elif not (specs or self._job.formula or self._data.text_label):
            specs = self._default_features()
        self._add_marks({name: spec for name, spec in specs.items() if name not in declared})
        return {name: self._complete(f"data.features.{name}", name, spec) for name, spec in specs.items()} or None

    def label(self) -> Spec | None:
        """Give the complete declaration of the label, if the job has one."""
        label = self._data.label
        if not label:
            return None
        if isinstance(label, SurvivalLabel):
            return self._survival_label(label)
        spec = self._complete("data.label", label.column, label.model_dump())
        # A formula has no place to list them. An owner refuses a class that none publishes, but not under privacy.
        is_left_to_owners = self._job.formula and not self._job.privacy
        if spec and spec.pop("other", False) and not is_left_to_owners:
            self.remarks.fault("data.label.values", "the schemas leave out rare values of the label; list them all")
        return spec

    def numbers_by_role(self) -> dict[str, Spec | None]:
        """Give the complete declarations of the exposure, the offset and the weights, as far as the job has them."""
        specs: dict[str, Spec | None] = {}
        for role, given in self._data.numbers_by_role.items():
            spec = self._complete(f"data.{role}", given.column, {"type": "number", "range": given.range})
            specs[role] = spec and {"column": given.column, "range": spec["range"]}
        return specs

    def owners(self) -> dict[str, str]:
        """Check the columns of the ID, the group and the rules, and then tell which party brings each column.

        Only a column split has owners, and the ID's columns have none. Call this last, since it knows only of the
        columns that have been looked up.
        """
        data = self._data
        for name in data.keys:
            self._find("data.id", name)
        for name in data.distinct or []:
            self._find("data.distinct", name)
        if data.group:
            self._find("privacy.unit" if self._job.privacy else "data.group", data.group)
        for index, rule in enumerate(data.where):
            if isinstance(rule, str):
                self._derived.look_up(f"data.where.{index}", data.rule_expressions[rule])
            else:
                self._check_rule(f"data.where.{index}", rule)
        if data.holdout_rule:
            self._check_rule("data.holdout", data.holdout_rule)
        return self._owners

    def operands(self) -> dict[str, Spec] | None:
        """Give the complete declarations of the columns that the expressions read. Call this after `owners`."""
        return self._derived.operands()

    def verbatim(self) -> list[str] | None:
        """List the job's columns of codes. Call this last, as `owners`."""
        if not self._infers_verbatim:
            return self._data.verbatim
        used = self._looked_up - set(map(fold, self._data.identifiers))
        return [name for name in self._data.verbatim or [] if fold(name) in used] or None

    def _add_marks(self, undeclared: dict[str, Spec]) -> None:
        """Have the features that the job does not declare take the published marks, such as `?`, as missing."""
        listed = set(map(level_key, self._data.missing))
        added = {}
        for name, spec in undeclared.items():
            if marks := [mark for mark in marks_among_numbers(self._published(name).values()) if mark not in listed]:
                spec["missing"] = added[name] = marks
        if added:
            shown = " and ".join(dict.fromkeys(repr(mark) for marks in added.values() for mark in marks))
            more = f" and {len(added) - _NAMED_COLUMNS:,} more" if len(added) > _NAMED_COLUMNS else ""
            self.remarks.note(f"{shown} counts as missing in {', '.join(map(repr, [*added][:_NAMED_COLUMNS]))}{more}.")

    def _check_rule(self, key: str, rule: Rule) -> None:
        """Check that a rule suits its column's type, and note any value of the rule that no party has."""
        self._check_wanted_values(key, rule)
        found = self._find(key, rule.column)
        for party, column in found.items():
            has_wrong_bounds = rule.bounds is not None and (column.type == "date") != rule.is_on_dates
            if column.type == "array" or has_wrong_bounds:
                self.remarks.fault(key, f"column {rule.column!r} is {column.type} at {party}; change the rule")

        all_values_are_published = all(column.values and not column.other for column in found.values())
        if not found or not all_values_are_published:
            return
        level = self._data.key_of(rule.column)
        known = [value for column in found.values() for value in column.values or []]
        for value in [*(rule.among or []), *(rule.not_in or [])]:
            if level(value) not in map(level, known):
                self.remarks.note(f"{key}: no party publishes {value!r} for {rule.column!r}{near(str(value), known)}.")

    def _check_wanted_values(self, key: str, rule: Rule) -> None:
        """Refuse a rule that asks for a missing value, which no rule lets through."""
        level = self._data.key_of(rule.column)
        codes = set(map(level, self._data.missing_codes(rule.column)))
        for value in rule.among or []:
            if level_key(value) in ALWAYS_MISSING:
                fix = "have the owners give those cells a code of their own with `data add --map`"
            elif level(value) in codes:
                fix = (
                    f"take {value!r} out of data.missing and of this column's own missing, and list it as `missing` "
                    "under each other feature that has it"
                )
            else:
                continue
            message = f"{value!r} counts as missing in {rule.column!r}, and a missing value passes no rule"
            self.remarks.fault(key, f"{message}; to select such rows, {fix}")

    def _survival_label(self, label: SurvivalLabel) -> Spec | None:
        spec = label.model_dump()
        self._complete("data.label.event", label.event, spec | {"type": "binary"})  # Only for its checks.
        strata = {name: self._complete("model.strata", name, stratum) for name, stratum in spec["strata"].items()}
        time = self._complete("data.label", label.column, {"type": "number", "range": label.range})
        if not time or not time["range"]:
            return None
        if label.start:
            self._complete("data.label.start", label.start, {"type": "number", "range": time["range"]})  # Its checks.
        step = label.step
        if not step and self._job.privacy:
            step = _default_step(*time["range"])
            self.remarks.note(
                f"Times in {label.column!r} are rounded up to multiples of {step:g}. data.label.step sets that."
            )
        return spec | {"range": time["range"], "step": step, "strata": strata}

    def _complete(self, key: str, name: str, spec: Spec) -> Spec | None:
        found = self._find(key, name)
        if not found or not self._derived.suits(key, name, spec):
            return None
        empty_at = [party for party, column in found.items() if column.type == "empty"]
        if empty_at and self._job.imputes_multiply and key.startswith("data.features"):
            reason = f"{name!r} has no value at {', '.join(empty_at)}, and each site imputes from its own rows alone"
            self.remarks.fault(key, f"{reason}; leave out the column or the party")
            return None
        return ColumnCompletion(self._job, key, name, found, self.remarks).complete(spec)

    def _published(self, name: str) -> dict[str, Column]:
        return {party: column for party, schema in self._schemas.items() if (column := schema.find(name))}

    def _find(self, key: str, name: str) -> dict[str, Column]:
        """Give the column at each party that brings it. If the wrong parties have it, record a fault and give none."""
        self._looked_up.add(fold(name))
        if self._data.expression_of(name):
            return self._derived.find(key, name)
        found = self._published(name)
        if not found and fold(name) == PARTY and not self._by_columns:
            return {party: Column(type="category", values=[party]) for party in self._schemas}
        if not found and fold(name) == PARTY and self._job.only_counts:
            first = self._owners[PARTY] = next(iter(self._schemas))
            return {first: Column(type="category", values=[first])}

        all_must_have_it = not self._by_columns or fold(name) in map(fold, self._data.keys)
        lacking = [party for party in self._schemas if party not in found]
        if lacking and (all_must_have_it or not found):
            self._report_absent(key, name, lacking)
            return {}
        if all_must_have_it:
            return found
        if len(found) > 1:
            message = f"{' and '.join(found)} each have a column {name!r}; leave it out, or have an owner rename it"
            self.remarks.fault(key, f"{message} (`data update --rename`)")
            return {}
        self._owners[fold(name)] = next(iter(found))
        return found

    def _report_absent(self, key: str, name: str, lacking: list[str]) -> None:
        if self._job.model and self._job.model.id:
            fix = "have it offered"
        elif self._data.features or self._statistics or not key.startswith("data.features"):
            fix = "correct the name"
        else:
            fix = "add it to data.exclude"
        known = [column for party in lacking for column in self._schemas[party].columns]
        hint = near(name, [*known, *(self._data.derive or {})])
        if place := place_of(self._job, name):
            key, pointer = place
            fix = "have it offered" if self._job.model and self._job.model.id else "correct the name"
            hint += f" {pointer}"
        if self._job.imputes_multiply and self._published(name):
            fix = "each site imputes from its own rows alone, so leave out the column or the party"
        self.remarks.fault(key, f"there is no column {name!r} at {', '.join(lacking)}; {fix}{hint}")

    def _with_statistics_columns(self, declared: dict[str, Spec]) -> dict[str, Spec]:
        """Add the columns that the statistics name and the job does not declare."""
        specs = dict(declared)
        for statistic in self._statistics:
            for name in [*statistic.measured, statistic.by]:
                if name and fold(name) not in map(fold, specs):
                    specs[name] = {"type": self._type_for_statistics(name)}
        if specs:
            return specs
        if self._by_columns and not self._job.only_counts:
            self.remarks.fault("data.features", "linking needs a column of each party; declare one of each")
            return {}
        return {PARTY: {"type": "category"}}  # A bare count still needs a column to hold its rows.

    def _type_for_statistics(self, name: str) -> str:
        """Take a numeric column of a few codes as a category, unless a statistic needs its numbers."""
        found = self._find(f"data.features.{name}", name)
        for statistic in self._statistics:
            if STATISTICS[statistic.kind].needs_numbers and fold(name) in map(fold, statistic.measured):
                return "number"
        for column in found.values():
            if column.type == "number" and (not column.values or len(column.values) > _MAX_CODES):
                return "number"
        return "category"

    def _default_features(self) -> dict[str, Spec]:
        """Take every column that has no other role and is not excluded, with the type that the parties give it."""
        data = self._data
        # The first party that has a column decides its position and its spelling.
        names: dict[str, str] = {}
        for schema in self._schemas.values():
            for key, name in {fold(name): name for name in schema.columns}.items():
                names.setdefault(key, name)
        for name in data.exclude:
            if fold(name) not in names and not data.expression_of(name):
                self.remarks.fault("data.exclude", f"no party has a column {name!r}{near(name, names.values())}")

        left_out = {fold(name) for name in [*data.exclude, *data.required, *data.identifiers, *data.matched_columns]}
        for name in data.raw_columns(filter(data.expression_of, data.labels)):
            if fold(name) not in left_out:
                self.remarks.note(f"The column {name!r} was left out: the label is derived from it.")
                left_out.add(fold(name))
        specs: dict[str, Spec] = {}
        for key, name in names.items():
            if key in left_out:
                continue
            found = self._published(name)
            if reason := _reason_to_leave_out(found):
                self.remarks.note(f"The column {name!r} was left out: {reason}.")
            elif spec := pooled_type(found.values()):
                specs[name] = spec
            else:
                types = ", ".join(f"{column.type} at {party}" for party, column in found.items())
                message = f"column {name!r} is {types}; declare the features, or add it to data.exclude"
                self.remarks.fault("data.features", message)
        for name in data.derive or {}:
            if fold(name) not in left_out and fold(name) not in map(fold, data.labels):
                self.remarks.note(
                    f"The derived column {name!r} is no feature. To have it as one, declare the features."
                )
        if not specs and not self.remarks.faults:
            self.remarks.fault("data.features", "no column is left to learn from; declare some")
        return specs


def _columns_of_codes(schemas: dict[str, Schema]) -> list[str]:
    """List the columns that every party with values in them publishes as codes."""
    columns = [(name, column) for schema in schemas.values() for name, column in schema.columns.items()]
    plain = {fold(name) for name, column in columns if not column.verbatim and column.type != "empty"}
    return list({fold(name): name for name, column in columns if column.verbatim and fold(name) not in plain}.values())


def _reason_to_leave_out(found: dict[str, Column]) -> str | None:
    """Say why a column cannot be a feature unless the job declares it, or return None if it can."""
    types = {column.type for column in found.values()} - {"empty"}
    if "date" in types:
        return "it holds dates"
    if "id" in types:
        return "it looks like an ID"
    if types <= {"text"}:
        return "it is empty, or holds names or text with few repeated values"
    if any("detection_limits" in column.doubts for column in found.values()):
        return "it has values beyond a detection limit, which its owner settles with `data update --detection-limits`"
    if "image" in types:
        return "images need declaring, with an encoder"
    return None


def _default_step(low: float, high: float) -> float:
    """Choose the smallest step of 1, 2 or 5 times a power of ten that covers the range in `_DEFAULT_TIMES` steps."""
    minimum = max(high - low, 1e-50) / _DEFAULT_TIMES
    decade = math.floor(math.log10(minimum))
    candidates = [float(f"{digit}e{decade}") for digit in (1, 2, 5, 10)]
    return next(step for step in candidates if step >= minimum)
