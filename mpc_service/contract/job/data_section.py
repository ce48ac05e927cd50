"""A job's `data` section, and the columns, rules and expressions that follow from its keys."""

from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Literal, Self

from pydantic import (
    Discriminator,
    Field,
    Tag,
    field_validator,
    model_validator,
)

from mpc_service.contract import limits
from mpc_service.contract.job.declarations import (
    PARTY,
    BinaryLabel,
    EmbeddedFeature,
    Exposure,
    Feature,
    Label,
    NamedNumber,
    NumberColumn,
    Operand,
    Prompt,
    PropensityWeights,
    Rule,
    SurvivalLabel,
    TextLabel,
    weights_tag,
)
from mpc_service.contract.job.expressions.compiler import Definitions, compile_definitions, compile_rule
from mpc_service.contract.job.expressions.expression import Expression
from mpc_service.contract.job.expressions.syntax import Source
from mpc_service.contract.job.fields import (
    ONE_OR_MORE,
    Codes,
    ColumnName,
    Formula,
    Parties,
    Section,
    added_key,
    one_message,
)
from mpc_service.contract.job.matching import Matching, default_agreement
from mpc_service.contract.levels import Level, fold, level_key, verbatim_key
from mpc_service.contract.members.roster import Name

Weights = Annotated[
    Annotated[NamedNumber, Tag("given")] | Annotated[PropensityWeights, Tag("modelled")], Discriminator(weights_tag)
]
RuleOrExpression = Annotated[
    Annotated[Rule, Tag("rule")] | Annotated[Formula, Tag("expression")],
    Discriminator(lambda value: "expression" if isinstance(value, str) else "rule"),
]

DERIVED_COLUMNS = 500  # The most that a job has, with those that its formula adds.
_NO_OPERAND = Operand()
_IdColumns = Annotated[list[ColumnName], Field(min_length=1, max_length=limits.ID_COLUMNS)]


def _once(names: Iterable[str]) -> list[str]:
    return list({fold(name): name for name in names}.values())


class Data(Section):
    """The `data` section: whose rows a job reads, how they are selected and split, and what each column is."""

    dataset: Name = "data"
    parties: Parties | None = None
    split: Literal["rows", "columns"] = "rows"
    id: Annotated[ColumnName | _IdColumns | None, one_message(f"name a column, or list up to {limits.ID_COLUMNS}")] = (
        None
    )
    contributions: bool = True
    missing: Codes = []
    incomplete: Literal["impute", "drop", "multiple"] = "impute"
    where: Annotated[list[RuleOrExpression], Field(max_length=limits.RULES)] = []
    group: ColumnName | None = None
    holdout: Annotated[
        Annotated[float, Field(ge=0, le=0.9), Tag("share")] | Annotated[Rule, Tag("rule")],
        Discriminator(lambda value: "rule" if isinstance(value, dict | Rule) else "share"),
    ] = 0.2
    seed: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    features: Annotated[Mapping[ColumnName, Feature], Field(min_length=1, max_length=limits.COLUMNS)] | None = None
    exclude: Annotated[list[ColumnName], Field(max_length=limits.COLUMNS)] = []
    interactions: Annotated[list[tuple[ColumnName, ColumnName]], Field(max_length=limits.INTERACTIONS)] = []
    label: Label | None = None
    exposure: Exposure | None = None
    offset: NamedNumber | None = added_key()
    weights: Weights | None = added_key()
    verbatim: Annotated[list[ColumnName], Field(max_length=limits.COLUMNS)] | None = added_key()
    imputations: Annotated[int, Field(ge=2, le=limits.IMPUTATIONS)] | None = added_key()
    folds: Annotated[
        Annotated[int, Field(ge=2, le=limits.FOLDS)] | Literal["party"] | None,
        one_message(f"give a number from 2 to {limits.FOLDS}, or party"),
    ] = added_key()
    derive: Annotated[Mapping[ColumnName, Formula], Field(max_length=DERIVED_COLUMNS)] | None = added_key()
    operands: Annotated[Mapping[ColumnName, Operand], Field(max_length=limits.COLUMNS)] | None = added_key()
    scored_rows: Annotated[int, Field(ge=1, le=limits.ROWS)] | None = added_key()
    distinct: Annotated[list[ColumnName] | None, Field(max_length=limits.ID_COLUMNS), ONE_OR_MORE] = added_key()
    match: Literal["exact", "approximate"] | None = added_key()
    agree: Annotated[int, Field(ge=1, le=limits.ID_COLUMNS)] | None = added_key()
    unlinkable: Literal["fail", "drop"] | None = added_key()

    @property
    def keys(self) -> list[str]:
        """The ID columns, on which rows are linked under a column split."""
        if isinstance(self.id, str):
            return [self.id]
        return self.id or []

    @property
    def matched_columns(self) -> list[str]:
        """The columns by which rows are matched across parties: to link them, or to count each person once."""
        return self.keys if self.split == "columns" else self.distinct or []

    @property
    def is_approximate(self) -> bool:
        """Whether IDs match despite their accents and punctuation, and when only some of their columns agree."""
        return self.match == "approximate"

    @property
    def matching(self) -> Matching:
        """How many of `matched_columns` must agree. Results are verified by the default, so it is fixed."""
        columns = len(self.matched_columns)
        return Matching(columns, self.agree or (default_agreement(columns) if self.is_approximate else columns))

    @property
    def identifiers(self) -> list[str]:
        """The columns that link or group rows, from which no model may learn."""
        if self.group:
            return [*self.keys, self.group]
        return list(self.keys)

    @property
    def labels(self) -> list[str]:
        """The label's columns."""
        if isinstance(self.label, SurvivalLabel):
            return self.label.columns
        return [self.label.column] if self.label else []

    @property
    def required(self) -> list[str]:
        """The columns without which a row is dropped."""
        return [*self.labels, *(given.column for given in self.numbers_by_role.values())]

    @property
    def numbers_by_role(self) -> dict[str, Exposure | NumberColumn]:
        """The exposure, the offset and the weights, as far as the job has them, by their keys."""
        given = {"exposure": self.exposure, "offset": self.offset, "weights": self.weight_column}
        return {role: column for role, column in given.items() if column}

    @property
    def weight_column(self) -> NumberColumn | None:
        """The column that holds the rows' weights, if one does."""
        return self.weights if isinstance(self.weights, NumberColumn) else None

    @property
    def propensity(self) -> str | None:
        """The formula of the propensity model that gives the rows their weights, if one does."""
        return self.weights.propensity if isinstance(self.weights, PropensityWeights) else None

    @property
    def imputation_count(self) -> int:
        """How often a multiple imputation completes the table. Results are verified by the default, so it is fixed."""
        return self.imputations or 20

    @property
    def declarations(self) -> dict[str, Section]:
        """The declaration of each feature and of each column in `required`. An event's is that of a binary label."""
        declarations: dict[str, Section] = dict(self.features or {})
        declarations |= {given.column: given for given in self.numbers_by_role.values()}
        label = self.label
        if isinstance(label, SurvivalLabel):
            declarations |= dict.fromkeys(label.columns, label.model_copy(update={"negative": [], "positive": []}))
            event = BinaryLabel(column=label.event, type="binary", negative=label.negative, positive=label.positive)
            declarations |= {label.event: event, **label.strata}
        elif label:
            declarations[label.column] = label
        return declarations

    @property
    def has_fixed_term(self) -> bool:
        """Whether the model's first input is an offset or the logarithm of an exposure, whose coefficient is 1."""
        return bool(self.exposure or self.offset)

    @property
    def holdout_rule(self) -> Rule | None:
        """The rule that selects the holdout, or None if the holdout is random."""
        return self.holdout if isinstance(self.holdout, Rule) else None

    @property
    def holdout_fraction(self) -> float:
        """The fraction of rows that is held out at random, which is 0 if a rule selects the holdout."""
        return 0 if isinstance(self.holdout, Rule) else self.holdout

    @property
    def rules(self) -> list[Rule]:
        """The job's rules on one column: those of `where` that are no expressions, and any that selects the holdout."""
        return [rule for rule in [*self.where, self.holdout_rule] if isinstance(rule, Rule)]

    @property
    def definitions(self) -> Definitions:
        """The name and the text of each derived column."""
        return tuple((self.derive or {}).items())

    @property
    def rule_expressions(self) -> dict[str, Expression]:
        """The expressions of `where`, compiled, by their texts."""
        return {
            rule: compile_rule(Source(f"data.where.{place}", rule), self.definitions)
            for place, rule in enumerate(self.where)
            if isinstance(rule, str)
        }

    @property
    def named_columns(self) -> list[str]:
        """The columns, raw or derived, that are features, have a role, or are the subject of one of `rules`."""
        names = [*(self.features or {}), *self.required, *(rule.column for rule in self.rules), *self.identifiers]
        return _once([*names, *self.matched_columns])

    @property
    def derived_columns(self) -> dict[str, Expression]:
        """The derived ones among `named_columns`, compiled. The job reads nothing for any other derived column."""
        compiled = compile_definitions(self.definitions)
        return {name: compiled[fold(name)] for name in self.named_columns if fold(name) in compiled} if compiled else {}

    @property
    def expressions(self) -> list[Expression]:
        """All that the owners work out: the derived columns that the job uses, and the expressions of `where`."""
        return [*self.derived_columns.values(), *self.rule_expressions.values()]

    @property
    def columns(self) -> list[str]:
        """Every column of the owners' tables that the job reads, once."""
        in_rules = [name for expression in self.rule_expressions.values() for name in expression.columns]
        return _once([*self.raw_columns(self.named_columns), *in_rules])

    def expression_of(self, column: str) -> Expression | None:
        """Give a column's compiled expression, if it is derived."""
        return compile_definitions(self.definitions).get(fold(column)) if self.derive else None

    def raw_columns(self, columns: Iterable[str]) -> list[str]:
        """List the owners' columns that some columns are, or are derived from."""
        compiled = compile_definitions(self.definitions)
        return _once(raw for name in columns for raw in getattr(compiled.get(fold(name)), "columns", [name]))

    def columns_of_rule(self, rule: Rule | str) -> list[str]:
        """List the owners' columns that an entry of `where` reads."""
        return self.rule_expressions[rule].columns if isinstance(rule, str) else self.raw_columns([rule.column])

    def operand(self, column: str) -> Operand:
        """Give what `operands` says of a column, which may be nothing."""
        return next((own for name, own in (self.operands or {}).items() if fold(name) == fold(column)), _NO_OPERAND)

    def declared_range(self, column: str) -> tuple[float, float] | None:
        """Give the range that a column has as an operand or else as a feature."""
        feature = next((own for name, own in (self.features or {}).items() if fold(name) == fold(column)), None)
        return self.operand(column).range or getattr(feature, "range", None)

    @property
    def embedded(self) -> Mapping[str, EmbeddedFeature]:
        """The features that are texts or images, by column."""
        return {name: own for name, own in (self.features or {}).items() if isinstance(own, EmbeddedFeature)}

    @property
    def text_label(self) -> TextLabel | None:
        """The label, if it is one that a language model predicts."""
        return self.label if isinstance(self.label, TextLabel) else None

    @property
    def prompt(self) -> str | None:
        """The column that a language model reads before its label, if it has one."""
        return next((name for name, own in (self.features or {}).items() if isinstance(own, Prompt)), None)

    @property
    def text_columns(self) -> list[str]:
        """The columns that a language model reads: any prompt, and then the label."""
        return [name for name in (self.prompt, self.text_label and self.text_label.column) if name]

    def is_verbatim(self, column: str) -> bool:
        """Tell whether a column holds codes, among which `0389` and `389` differ."""
        return fold(column) in map(fold, self.verbatim or [])

    def lists_numbers(self, column: str) -> bool:
        """Tell whether a level, a class or a rule gives a value of this column as a number, and so unspelt."""
        declared: list[tuple[str, object]] = [(rule.column, rule) for rule in self.rules]
        declared += (self.features or {}).items()
        if isinstance(self.label, SurvivalLabel):
            declared += [(self.label.event, self.label), *self.label.strata.items()]
        elif self.label:
            declared.append((self.label.column, self.label))
        keys = ("among", "not_in", "values", "negative", "positive")
        sections = [section for name, section in declared if fold(name) == fold(column)]
        listed = [value for section in sections for key in keys for value in getattr(section, key, None) or []]
        steps = [step for expression in self.expressions for step in expression.steps]
        listed += [value for step in steps if fold(step.column) == fold(column) for value in step.values]
        return not all(isinstance(value, str) for value in listed)

    def key_of(self, column: str) -> Callable[[Level], str]:
        """Return the function that gives the form in which a column's values are compared."""
        return verbatim_key if self.is_verbatim(column) else level_key

    def missing_codes(self, column: str) -> list[Level]:
        """List the values that mean "missing" in a column: those of the whole job, and then its own.

        The job's codes are for the owners' cells, so a derived value that happens to equal one is not missing.
        """
        codes = [*([] if self.expression_of(column) else self.missing), *self.operand(column).missing]
        for name, feature in (self.features or {}).items():
            if fold(name) == fold(column):
                return [*codes, *getattr(feature, "missing", [])]
        return codes

    @field_validator("holdout", mode="before")
    @classmethod
    def _check_holdout_is_no_expression(cls, value: object) -> object:
        if isinstance(value, str) and any(sign in value for sign in "<=>"):
            raise ValueError("it cannot be an expression; write a rule like {column: year, at_least: 2020}")
        return value

    @model_validator(mode="after")
    def _check_column_roles(self) -> Self:
        names = [fold(name) for name in self.features or {}]
        if both := [name for name in self.labels if fold(name) in names]:
            raise ValueError(f"the label {both[0]!r} is also a feature; take it out of features")
        for role, given in self.numbers_by_role.items():
            if [*names, *map(fold, self.required)].count(fold(given.column)) > 1:
                raise ValueError(f"the {role} {given.column!r} is also a feature or the label; take it out there")
        if self.exposure and self.offset:
            raise ValueError("an exposure is an offset already; give one of the two")
        if len(set(names)) < len(names):
            raise ValueError("two features differ only in letter case or spaces; keep one")
        if "intercept" in (self.features or {}):
            raise ValueError("a feature cannot be called intercept, which names the model's own; leave it out")
        if used := [name for name in self.identifiers if fold(name) in [*names, *map(fold, self.required)]]:
            raise ValueError(f"{used[0]!r} is the id, the group or the unit, so it cannot be learnt from; take it out")
        if len({frozenset(map(fold, pair)) for pair in self.interactions}) < len(self.interactions):
            raise ValueError("an interaction is listed twice; keep one")
        if self.features and self.exclude:
            raise ValueError("exclude applies only when features is left out; give one of the two")
        return self

    @model_validator(mode="after")
    def _check_derived_names(self) -> Self:
        for key, names in (("derive", self.derive or {}), ("operands", self.operands or {})):
            if len(_once(names)) < len(names):
                raise ValueError(f"two names under {key} differ only in letter case or spaces; keep one")
        texts = [*self.embedded, *self.text_columns]
        identifying = [PARTY, *self.identifiers, *self.matched_columns]
        reserved = {fold(name) for name in [*identifying, *texts, *(self.verbatim or [])]}
        if taken := [name for name in self.derive or {} if fold(name) in reserved]:
            raise ValueError(
                f"{taken[0]!r} cannot be derived, as it is the party, an ID, a group, codes, a text or an image; give "
                "the derived column another name"
            )
        return self
