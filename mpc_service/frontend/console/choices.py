"""What the editor's form has chosen for one job or analysis: its task, its model and its statistics."""

from functools import cached_property
from typing import NamedTuple

from mpc_service.common.drafting import Drafter
from mpc_service.common.pages.serving import Fields
from mpc_service.contract import limits
from mpc_service.contract.kinds import KINDS, kinds_for
from mpc_service.contract.kinds.base import ModelKind
from mpc_service.contract.stats.kinds import STATISTICS
from mpc_service.contract.stats.tables import StatisticKind
from mpc_service.contract.tasks import TASKS
from mpc_service.contract.tasks.with_model import ModelTask
from mpc_service.frontend.console.settings import Subject

STORED = "stored:"  # Before a stored model's ID, in the list that has the kinds too.

_MOST_NAMED_COLUMNS = 2  # Under a statistic's key `column`.

_TASK_TEXTS = {
    "train": "Fit a model",
    "statistics": "Describe the rows",
    "evaluate": "Evaluate a model",
    "predict": "Predict, for the owners",
    "release": "Release a secret model",
}
_STATISTIC_TEXTS = {
    "table_one": "Table 1: baseline characteristics",
    "survival": "Kaplan-Meier curves",
    "incidence": "Cumulative incidence, with competing risks",
}
# An endpoint is for programs, and the form has no fields for its terms.
TASK_OPTIONS = {name: _TASK_TEXTS.get(name, name) for name in TASKS if name != "serve"}
STATISTIC_OPTIONS = {name: _STATISTIC_TEXTS.get(name, name.capitalize()) for name in STATISTICS}


class Catalogue(NamedTuple):
    """What a form can choose from."""

    drafter: Drafter
    columns: list[str]  # The numbers and categories, with the derived ones and any `party`.
    every_column: list[str]  # Those, and the IDs and texts too.
    stored_models: dict[str, str]  # Each one's kind, by its ID.


class ChosenStatistic(NamedTuple):
    """One statistic of the form."""

    kind: StatisticKind
    columns: list[str]
    by: str = ""
    at: str = ""

    @property
    def lists_columns(self) -> bool:
        """Whether it takes any number of columns, under the key `columns`."""
        return _lists_columns(self.kind)


class AnalysisChoices:
    """The fields of one job or analysis, with a default for each that is missing or no longer fits the others."""

    def __init__(self, fields: Fields, catalogue: Catalogue, is_in_study: bool) -> None:
        self.fields = fields
        self._catalogue = catalogue
        self._drafter = catalogue.drafter
        self._is_in_study = is_in_study
        self._prefers_formula = fields.get("style") == "formula" or not self._drafter.labels
        usual_task = "train" if self._drafter.labels else "statistics"
        self.task = TASKS.get(fields.get("task", ""), TASKS[usual_task])

    @property
    def name(self) -> str:
        """Its name in a study."""
        return self.fields.get("name", "").strip()

    @cached_property
    def model_options(self) -> dict[str, str]:
        """The kinds and stored models that the task can use, as the text for each value of the field `model`."""
        if not isinstance(self.task, ModelTask):
            return {}
        options = {}
        if self.task.name == "train" and not self._prefers_formula:  # The drafter chooses it by the label's type.
            options[""] = "The usual regression"
        for kind in KINDS.values():
            if self._can_start_from(self.task, kind):
                options[kind.name] = kind.menu_text or kind.title[0].upper() + kind.title[1:]
        for model_id, kind_name in self._catalogue.stored_models.items():
            options[STORED + model_id] = f"The stored {model_id} ({kind_name})"
        return options

    @property
    def model(self) -> str:
        """The chosen one of `model_options`. By default a task that trains nothing takes the newest stored model."""
        chosen = self.fields.get("model", "")
        if chosen in self.model_options:
            return chosen
        if self.task.name == "train":
            return kinds_for("binary")[0].name if self._prefers_formula else ""
        stored = [option for option in self.model_options if option.startswith(STORED)]
        return next(iter(stored or self.model_options), "")

    @property
    def stored_model(self) -> str | None:
        """The ID of the stored model that it uses, if any."""
        return self.model.removeprefix(STORED) if self.model.startswith(STORED) else None

    @property
    def named_kind(self) -> ModelKind | None:
        """The kind of the new model, unless that is left to the outcome."""
        return KINDS.get(self.model)

    @property
    def has_new_model(self) -> bool:
        """Whether the job must say what its model predicts, and from what."""
        return bool(self.model_options) and not self.stored_model

    @property
    def has_formula(self) -> bool:
        """Whether a formula says that, in place of a label and features."""
        return self.has_new_model and self._prefers_formula and not self.reads_texts

    @property
    def reads_texts(self) -> bool:
        """Whether the new model is a language model."""
        return bool(self.named_kind and self.named_kind.is_pretrained)

    @property
    def label_options(self) -> list[str]:
        """The columns that the model could predict."""
        return self._drafter.texts if self.reads_texts else self._drafter.labels

    @property
    def feature_options(self) -> list[str]:
        """The columns that it could learn from."""
        columns = self._drafter.texts if self.reads_texts else self._drafter.features
        return [name for name in columns if name != self.label]

    @property
    def label(self) -> str:
        """The column to predict, for a job without a formula."""
        chosen = self.fields.get("label", "")
        if self._has_just_chosen_texts:
            chosen = ""
        return chosen if chosen in self.label_options else next(iter(self.label_options), "")

    @property
    def features(self) -> list[str]:
        """The ticked columns. A change of label resets them to the usual ones."""
        if self.fields.get("drafted_label") == self.label and not self._has_just_chosen_texts:
            return self.fields.getlist("feature")
        if self.reads_texts:
            return self._drafter.usual_prompt(self.label)
        return self._drafter.usual_features(self.label)

    @cached_property
    def statistics(self) -> list[ChosenStatistic]:
        """The statistics of a job that describes rows. It has at least one."""
        if isinstance(self.task, ModelTask):
            return []
        prefixes = [f"statistic.{place}" for place in range(limits.STATISTICS)]
        chosen = [self._statistic(prefix) for prefix in prefixes if self.fields.get(f"{prefix}.kind") in STATISTICS]
        return chosen or [ChosenStatistic(STATISTICS["count"], [])]

    @cached_property
    def subject(self) -> Subject:
        """What decides which further settings apply."""
        kind = self.named_kind
        if self.has_new_model and not kind:
            kind = kinds_for("number")[0]  # It has the settings that all regressions share.
        learns_survival = bool(kind and "survival" in kind.label_types) and not self.has_formula
        describes_survival = any(statistic.kind.is_of_label for statistic in self.statistics)
        return Subject(self.task, kind, self.has_formula, learns_survival or describes_survival, self._is_in_study)

    @property
    def _has_just_chosen_texts(self) -> bool:
        """Whether the form's label and features are still those that it showed for a table."""
        return self.reads_texts and self.fields.get("drafted_model", self.model) != self.model

    def _statistic(self, prefix: str) -> ChosenStatistic:
        """Read one statistic, with as many columns as its kind takes."""
        kind = STATISTICS[self.fields[f"{prefix}.kind"]]
        offered = self._catalogue.columns
        columns = [name for name in self.fields.getlist(f"{prefix}.column") if name in offered]
        if not _lists_columns(kind):  # Its lists of columns then always show a choice.
            lacking = max(0, min(kind.column_counts) - len(columns))
            columns += [name for name in offered if name not in columns][:lacking]
            columns = columns[: max(kind.column_counts)]
        by = self.fields.get(f"{prefix}.by", "")
        at = self.fields.get(f"{prefix}.at", "") if kind.has_ranks else ""
        return ChosenStatistic(kind, columns, by if by in offered else "", at.strip())

    @staticmethod
    def _can_start_from(task: ModelTask, kind: ModelKind) -> bool:
        if kind.is_baseline:
            return task.name == "evaluate"
        if kind.is_pretrained:
            return task.name in ("train", "evaluate")
        return not task.needs_stored_model(kind)


def _lists_columns(kind: StatisticKind) -> bool:
    return max(kind.column_counts) > _MOST_NAMED_COLUMNS
