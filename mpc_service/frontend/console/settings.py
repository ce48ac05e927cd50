"""The keys of a job that the editor's form has a field for, and how the text in a field becomes the key's value."""

import re
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, get_args, get_origin

from mpc_service.contract.errors import JobError
from mpc_service.contract.job.base_models import USUAL_BASE
from mpc_service.contract.job.parsing import load_document
from mpc_service.contract.job.sections import ModelSettings
from mpc_service.contract.kinds.base import ModelKind
from mpc_service.contract.kinds.layered import LayeredKind
from mpc_service.contract.kinds.regression import Regression
from mpc_service.contract.tasks.base import Task

Syntax = Literal[
    "text",  # One line, as it is.
    "paragraph",  # Several lines, as they are.
    "formula",  # As a paragraph, in a fixed-width font.
    "names",  # Texts between commas.
    "lines",  # One text on each line.
    "definitions",  # One `NAME = TEXT` on each line.
    "value",  # YAML, such as a number.
    "values",  # YAML values between commas.
    "column",  # One of the data set's columns.
    "choice",  # One of the setting's options, as YAML.
    "file",  # The name that an uploaded file was given.
]

_DEFINITION = re.compile(r"([^=<>!]+)=(?!=)(.+)")


class Subject(NamedTuple):
    """The choices that decide which settings a job has a use for."""

    task: Task
    kind: ModelKind | None = None  # None for statistics, and for a stored model.
    has_formula: bool = False
    has_survival_label: bool = False
    is_in_study: bool = False

    @property
    def fits_regression(self) -> bool:
        """Whether the job trains a new regression."""
        return self.task.name == "train" and isinstance(self.kind, Regression)

    @property
    def trains_network(self) -> bool:
        """Whether the job trains layers that are no regression, and so by gradient descent."""
        return self.task.name == "train" and isinstance(self.kind, LayeredKind) and not self.fits_regression

    @property
    def reads_texts(self) -> bool:
        """Whether the job's new model is a language model."""
        return bool(self.kind and self.kind.is_pretrained)

    def has_no_use_for(self, key: str) -> bool:
        """Tell whether the task refuses this key, or the section that it is in."""
        return any(f"{key}.".startswith(f"{unused}.") for unused in self.task.unused_keys)


class Setting(NamedTuple):
    """One field of the form. `key` is the path of the job's key that it sets, such as `data.where`."""

    key: str
    label: str
    syntax: Syntax = "value"
    hint: str = ""
    example: str = ""
    options: tuple[tuple[str, str], ...] = ()  # Each value with its text. The empty value leaves the key out.
    applies: Callable[[Subject], bool] = lambda _: True

    @property
    def defines_columns(self) -> bool:
        """Whether it adds to the columns that other fields offer."""
        return self.key == DERIVE.key

    def read(self, typed: str) -> Any:
        """Convert what was typed. Raises `JobError` if it does not have the field's syntax."""
        match self.syntax:
            case "names":
                return [name.strip() for name in typed.split(",") if name.strip()]
            case "lines":
                return _lines(typed)
            case "definitions":
                return self._definitions(typed)
            case "value" | "choice":
                return self._yaml(typed)
            case "values":
                return self._yaml(typed if typed.startswith("[") else f"[{typed}]")
            case _:
                return "\n".join(typed.splitlines())

    def _definitions(self, typed: str) -> dict[str, str]:
        definitions: dict[str, str] = {}
        for line in _lines(typed):
            found = _DEFINITION.fullmatch(line)
            if not found:
                raise JobError((self.key, f"write each line as NAME = EXPRESSION, like {self.example}"))
            name = found[1].strip()
            if name in definitions:
                raise JobError((self.key, f"{name!r} is defined twice; keep one"))
            definitions[name] = found[2].strip()
        return definitions

    def _yaml(self, typed: str) -> object:
        try:
            return load_document(typed.encode(), is_json=False)
        except JobError as error:
            raise JobError(*((self.key, message) for _, message in error.faults)) from None


class Group(NamedTuple):
    """Settings that the form shows under one heading."""

    title: str
    settings: list[Setting]


def _lines(typed: str) -> list[str]:
    return [line.strip() for line in typed.splitlines() if line.strip()]


def _switch(key: str, label: str, hint: str = "") -> Setting:
    return Setting(key, label, "choice", hint, options=(("", "No"), ("true", "Yes")))


def _in_study(subject: Subject) -> bool:
    return subject.is_in_study


def _regression(subject: Subject) -> bool:
    return subject.fits_regression


def _survival(subject: Subject) -> bool:
    return subject.has_survival_label


def _network(subject: Subject) -> bool:
    return subject.trains_network


def _language(subject: Subject) -> bool:
    return subject.reads_texts


def _descends(subject: Subject) -> bool:
    return subject.trains_network or subject.reads_texts


def _trains_on_table(subject: Subject) -> bool:
    return subject.task.name == "train" and not subject.reads_texts


# What a whole study has once, and a single job has for itself.
PURPOSE = Group(
    "Title and purpose",
    [
        Setting("title", "Title", "text"),
        Setting("purpose", "Purpose", "paragraph", "The owners read it before they approve."),
        Setting("reference", "Reference", "text", "An ethics or contract number."),
        Setting("adds_to", "Add to the study", "text", "The ID of an approved one.", "study-...", applies=_in_study),
    ],
)
DERIVE = Setting("data.derive", "New columns", "definitions", "One on each line.", "old = age >= 65")
MISSING = Setting("data.missing", "Codes for a missing value", "names", example="?, -9")
COHORT = Group(
    "Rows and new columns",
    [
        Setting("data.parties", "Parties", "names", "By default, all that offer the data set.", "north, south"),
        DERIVE,
        Setting("data.where", "Rules that a row must meet", "lines", "One on each line.", "age >= 18"),
        MISSING,
        Setting(
            "data.incomplete",
            "Rows with a missing value",
            "choice",
            "In those that it keeps, a model fills in the mean.",
            options=(("", "Keep them"), ("drop", "Drop them: complete cases")),
        ),
    ],
)
PRIVACY = Group(
    "Differential privacy",
    [
        Setting(
            "privacy.epsilon",
            "Epsilon",
            hint="A lower one adds more noise, and hides each person better. Empty: none, unless an owner asks for it.",
            example="1",
        ),
        Setting("privacy.unit", "The column that names a person", "column", "If a person has several rows."),
    ],
)
ROLES = Group(
    "Who computes",
    [
        Setting("compute.dealer", "The dealer", "text", "A member, or none. By default the roster decides.", "west"),
        Setting("compute.holders", "The holders of shares", "names", "Two parties, or all.", "north, south"),
    ],
)

# What each analysis has for itself.
FORMULA = Setting(
    "formula", "Formula", "formula", example="ill ~ smoker + age + sex", applies=lambda subject: subject.has_formula
)
OUTCOME = [
    FORMULA,
    Setting(
        "data.label.column",
        "Time to the event",
        "column",
        applies=lambda subject: subject.has_survival_label and not subject.kind,
    ),
    Setting("data.label.event", "The column of events", "column", applies=_survival),
    Setting("data.label.positive", "The values that mean an event", "values", example="1", applies=_survival),
    Setting("data.label.step", "Round times up to steps of", hint="By default they are exact.", applies=_survival),
]
_WEIGHTS = Group(
    "Weights and imputation",
    [
        Setting("data.weights", "Sampling weights", "column", applies=_regression),
        Setting(
            "data.weights.propensity",
            "Or a model of the propensity",
            "formula",
            "For inverse-probability weights.",
            "treated ~ age + sex",
            applies=_regression,
        ),
        Setting(
            "data.imputations",
            "Multiple imputations",
            hint="How many. They are pooled by Rubin's rules.",
            example="10",
            applies=_regression,
        ),
        Setting(
            "data.group",
            "Clusters",
            "column",
            "The column that names a person of several rows.",
            applies=_trains_on_table,
        ),
        Setting(
            "data.exposure.column",
            "Exposure",
            "column",
            "The time or size to which a count is proportional.",
            applies=lambda subject: bool(subject.kind and subject.kind.takes_exposure),
        ),
    ],
)
_VALIDATION = Group(
    "Validation",
    [
        Setting(
            "data.holdout",
            "The part of the rows to hold out",
            hint="By default 0.2, but 0 for a regression with a formula.",
        ),
        Setting(
            "data.folds", "Folds", hint="A number, or party to leave each site out in turn.", applies=_trains_on_table
        ),
        Setting("data.scored_rows", "About how many rows to score", example="1000", applies=_language),
        _switch("by_party", "Metrics for each party too")._replace(applies=lambda subject: not subject.reads_texts),
    ],
)
_TRAINING = Group(
    "Training",
    [
        Setting("training.epochs", "Epochs", applies=_network),
        Setting("training.steps", "Steps", applies=_language),
        Setting("training.batch_size", "Batch size", applies=_descends),
        Setting("training.learning_rate", "Learning rate", applies=_descends),
    ],
)
_SCOPE = Group(
    "Rows and recipients of this analysis",
    [
        Setting("data.parties", "Its own parties", "names", "In place of the study's.", applies=_in_study),
        Setting("data.where", "Its further rules", "lines", "One on each line.", "sex == 1", applies=_in_study),
    ],
)
RELEASE = Setting(
    "release",
    "Who gets the result",
    "names",
    "The analyst, some parties, or none to keep a model secret.",
    "analyst",
)
_MODEL_KEYS = {
    setting.key: setting
    for setting in [
        Setting("model.errors", "Standard errors", "choice", options=(("", "From the model"), ("robust", "Robust"))),
        Setting("model.contrasts", "Contrasts", "definitions", "One on each line.", "men = smoker + smoker:sex"),
        Setting("model.heterogeneity", "Heterogeneity between sites", "text", "The term to compare.", "smoker"),
        _switch("model.site_estimates", "Each site's own estimate too", "Only if its owner allows it."),
        _switch("model.firth", "Firth's penalty", "For rare events and separation."),
        Setting("model.strata", "Strata", "names", example="party"),
        Setting("model.hidden", "The widths of the hidden layers", "values", example="64, 32"),
        Setting("model.convolutions", "Convolutions", "values", example="{channels: 16, kernel: 3}"),
        Setting("model.examples", "Examples of each class", example="{spam: [Win a prize], ham: [See you at six]}"),
        Setting("model.file", "The ONNX file", "file"),
        Setting("model.base", "The base model", "text", "Each owner's policy must list it.", USUAL_BASE),
        Setting("model.pin", "Its pin", hint="As `mpc-party base-model` prints it. SmolLM2-135M needs none."),
    ]
}
_FEW_SHOTS = Setting(
    "model.examples",
    "Public examples",
    hint="Each prompt with its completion.",
    example="{Hello: Good morning}",
    applies=lambda subject: subject.task.name == "evaluate",
)


def applicable(settings: list[Setting], subject: Subject) -> list[Setting]:
    """Keep the settings that the job has a use for. The form neither shows nor writes any other."""
    return [setting for setting in settings if setting.applies(subject) and not subject.has_no_use_for(setting.key)]


def groups_of(subject: Subject) -> list[Group]:
    """List the groups of an analysis's own settings that have anything to set."""
    scope = Group(_SCOPE.title if subject.is_in_study else "Recipients", [*_SCOPE.settings, RELEASE])
    model = Group("The model's settings", list(_model_settings(subject)))
    groups = [Group(title, applicable(own, subject)) for title, own in (model, _TRAINING, _WEIGHTS, _VALIDATION, scope)]
    return [group for group in groups if group.settings]


def _model_settings(subject: Subject) -> Iterator[Setting]:
    """Yield a field for each key that the kind takes. A key without words of its own here is shown by its name."""
    if not subject.kind:
        return
    for key in subject.kind.keys:
        if key == "examples" and subject.reads_texts:
            yield _FEW_SHOTS
            continue
        if known := _MODEL_KEYS.get(f"model.{key}"):
            yield known
            continue
        setting = Setting(f"model.{key}", key.replace("_", " ").capitalize())
        if choices := _literals(ModelSettings.model_fields[key].annotation):
            options = (("", "The default"), *((choice, choice) for choice in choices))
            yield setting._replace(syntax="choice", options=options)
        else:
            yield setting._replace(example=str(subject.kind.defaults.get(key, "")))
    yield Setting("model.l2", "Ridge penalty", hint="0 is none.", applies=_trains_on_table)


def _literals(annotation: object) -> list[str]:
    """List the values of an optional `Literal`, or none for any other type."""
    return [value for part in get_args(annotation) if get_origin(part) is Literal for value in get_args(part)]
