"""Turns the editor's form into the YAML of a job or a study.

The form shows one analysis at a time. Its fields begin with `own.`, and those of a study's other analyses travel in
hidden fields, so the server keeps nothing between two requests.
"""

import contextlib
import io
import itertools
from typing import Any
from urllib.parse import urlencode

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq

from mpc_service.common.drafting import Choices, Drafter
from mpc_service.common.pages.serving import Fields, parse_fields
from mpc_service.contract import limits
from mpc_service.contract.errors import InputError, JobError
from mpc_service.contract.job.declarations import PARTY
from mpc_service.contract.wire.views import Dataset
from mpc_service.frontend.console import settings
from mpc_service.frontend.console.choices import AnalysisChoices, Catalogue, ChosenStatistic
from mpc_service.frontend.console.settings import Group, Setting, applicable

OWN = "own."

Written = dict[str, Any]

_COLUMNS_WITH_A_ROLE = ("data.label.event", "data.weights", "data.group", "data.exposure.column")
_QUANTILES = Setting("statistics", "At", "values")


class Draft:
    """The state of the editor's form, and the job or study that it stands for.

    Attributes:
        analyses: The one job, or each analysis of the study.
        current: The index of the analysis that the form shows.
        text: The job or study in YAML.
        faults: What is wrong in the fields themselves. Such a field is left out of `text`.
    """

    def __init__(self, fields: Fields, dataset: Dataset, stored_models: dict[str, str]) -> None:
        self.fields = fields
        self.dataset = dataset
        self.is_study = fields.get("form") == "study"
        self.drafter = Drafter(dataset)
        self.faults: list[tuple[str, str]] = []
        columns = self._columns()
        published = [name for schema in dataset.parties.values() for name in schema.columns]
        self.catalogue = Catalogue(self.drafter, columns, list(dict.fromkeys([*columns, *published])), stored_models)
        own_fields, self.current = _analyses_after_press(fields) if self.is_study else ([_own_fields(fields)], 0)
        self.analyses = [AnalysisChoices(own, self.catalogue, self.is_study) for own in own_fields]
        self.text = _dumped(self._study() if self.is_study else self._job(self.shown))

    @property
    def shown(self) -> AnalysisChoices:
        """The analysis that the form shows."""
        return self.analyses[self.current]

    @property
    def hidden_analyses(self) -> list[str]:
        """The fields of each of a study's analyses, as the value of one hidden field."""
        return [urlencode(analysis.fields.multi_items()) for analysis in self.analyses]

    def shared(self, group: Group) -> Group:
        """Keep those of a group's settings that apply to the job, or to some analysis of the study."""
        subjects = [analysis.subject for analysis in self.analyses if analysis.task.name != "release"]
        if group in (settings.PURPOSE, settings.ROLES):
            subjects = [self.shown.subject]
        used = [setting for setting in group.settings if any(applicable([setting], own) for own in subjects)]
        return Group(group.title, used)

    def _columns(self) -> list[str]:
        derived: dict[str, str] = {}
        with contextlib.suppress(JobError):  # It is reported when the setting is written.
            derived = settings.DERIVE.read(self.fields.get(settings.DERIVE.key, ""))
        party = [] if self.drafter.key else [PARTY]
        return list(dict.fromkeys([*self.drafter.labels, *derived, *party]))

    def _job(self, analysis: AnalysisChoices) -> Written:
        job = self._analysis(analysis)
        shared = self._shared()
        shared_data = shared.pop("data", {})
        for key, value in reversed(shared_data.items()):
            if key not in job.setdefault("data", CommentedMap()):
                job["data"].insert(0, key, value)
        for key in ("privacy", "compute"):
            if section := shared.pop(key, None):
                job[key] = section
        for place, (key, value) in enumerate(shared.items()):
            job.insert(place, key, value)
        return job

    def _study(self) -> Written:
        study = self._shared()
        study["analyses"] = {}
        for analysis in self.analyses:
            if analysis.name in study["analyses"]:
                self.faults.append(("analyses", f"two are called {analysis.name!r}; rename one"))
            study["analyses"][analysis.name] = self._analysis(analysis)
        return study

    def _shared(self) -> Written:
        """Write what a study has once: its title and purpose, the rows that it is about, its privacy and its roles."""
        written: Written = {}
        self._write(written, self.shared(settings.PURPOSE).settings, self.fields)
        if cohort := self.shared(settings.COHORT).settings:
            written["data"] = {"dataset": self.dataset.name}
            if self.drafter.key:
                written["data"] |= {"split": "columns", "id": self.drafter.key}
            self._write(written, cohort, self.fields)
        if privacy := self.shared(settings.PRIVACY).settings:
            if owners_default := self.drafter.privacy(self._epsilon):
                written["privacy"] = owners_default
            self._write(written, privacy, self.fields)
        self._write(written, settings.ROLES.settings, self.fields)
        return written

    @property
    def _epsilon(self) -> float | None:
        try:
            epsilon = float(self.fields.get("privacy.epsilon", ""))
        except ValueError:
            return None
        return epsilon if 0 < epsilon < float("inf") else None

    def _analysis(self, analysis: AnalysisChoices) -> CommentedMap:
        """Write what a job, or one analysis of a study, has for itself."""
        subject = analysis.subject
        job = CommentedMap(task=analysis.task.name)
        if analysis.has_new_model and not analysis.has_formula:
            job = self._with_label_and_features(analysis)
        if analysis.has_formula and not analysis.fields.get(settings.FORMULA.key):
            self.faults.append(("formula", f"write one, like {settings.FORMULA.example}"))
        if analysis.has_formula and subject.fits_regression:  # Its purpose is the estimates, as in `Client.train`.
            _put(job, "data.holdout", 0)
        if subject.has_survival_label:
            _put(job, "data.label.type", "survival")
        self._write(job, applicable(settings.OUTCOME, subject), analysis.fields)

        if analysis.stored_model:
            job["model"] = {"id": analysis.stored_model}
        elif analysis.named_kind:
            _put(job, "model.kind", analysis.named_kind.name)
        elif analysis.statistics:
            job["statistics"] = self._statistics(analysis.statistics)
        elif not analysis.has_new_model:
            self.faults.append(("model.id", "you have no stored model yet; train one first"))

        for group in settings.groups_of(subject):
            self._write(job, group.settings, analysis.fields)
        _complete(job, analysis.fields)
        return job

    def _with_label_and_features(self, analysis: AnalysisChoices) -> CommentedMap:
        """Start from the drafter's job, with its comments, and take out of it what `_shared` writes."""
        in_use = [*settings.OUTCOME, *(own for group in settings.groups_of(analysis.subject) for own in group.settings)]
        keys = {setting.key for setting in applicable(in_use, analysis.subject)}
        taken = [analysis.fields.get(key) for key in _COLUMNS_WITH_A_ROLE if key in keys]
        features = [name for name in analysis.features if name not in (*taken, self.fields.get("privacy.unit"))]
        try:
            text = self.drafter.text(Choices(analysis.label, analysis.model or None, features, self._epsilon))
        except InputError as error:
            self.faults.append(("data", str(error)))
            return CommentedMap(task=analysis.task.name)
        job: CommentedMap = _yaml().load(text)
        job["task"] = analysis.task.name
        job.pop("privacy", None)
        data = job["data"]
        for key in ("dataset", "split", "id"):
            data.pop(key, None)
        if analysis.subject.has_no_use_for("data.holdout"):
            del data["holdout"]
            job["model"].pop("l2", None)
        if "missing" in data:  # The label's own codes must not displace those of the form.
            codes = settings.MISSING.read(self.fields.get(settings.MISSING.key, ""))
            data["missing"].extend(code for code in codes if code not in data["missing"])
        return job

    def _statistics(self, chosen: list[ChosenStatistic]) -> Written:
        """Write the statistics, each named after its kind."""
        statistics: Written = {}
        for statistic in chosen:
            written: Written = {"kind": statistic.kind.name}
            if statistic.lists_columns:
                written["columns"] = statistic.columns or None
            elif statistic.columns:
                written["column"] = statistic.columns if statistic.columns[1:] else statistic.columns[0]
            if statistic.by:
                written["by"] = statistic.by
            if statistic.at:
                written["at"] = self._read(_QUANTILES, statistic.at)
            numbered = (f"{statistic.kind.name}_{number}" for number in itertools.count(2))
            name = next(name for name in itertools.chain([statistic.kind.name], numbered) if name not in statistics)
            statistics[name] = on_one_line = CommentedMap(written)
            on_one_line.fa.set_flow_style()
        return statistics

    def _write(self, written: Written, own: list[Setting], fields: Fields) -> None:
        """Set the key of each setting whose field is filled in."""
        for setting in own:
            typed = fields.get(setting.key, "").strip()
            value = self._read(setting, typed) if typed else None
            if value is None:
                continue
            if isinstance(value, list) and setting.syntax != "lines":
                value = CommentedSeq(value)
                value.fa.set_flow_style()
            try:
                _put(written, setting.key, value)
            except JobError as error:
                self.faults += error.faults

    def _read(self, setting: Setting, typed: str) -> Any:
        try:
            return setting.read(typed)
        except JobError as error:
            self.faults += error.faults
            return None


def _complete(job: Written, fields: Fields) -> None:
    """Write the keys that follow from the fields, and take out the drafted defaults that go against them."""
    data = job.get("data", {})
    if "imputations" in data:
        data["incomplete"] = "multiple"
    if ("folds" in data or "imputations" in data) and not fields.get("data.holdout"):
        data.pop("holdout", None)  # These use all rows by default.
    model = job.get("model", {})
    has_options = bool(set(model) - {"kind", "l2"} or set(data) & {"weights", "imputations"})
    if has_options and not fields.get("model.l2"):
        model.pop("l2", None)  # The drafter's, for few rows. Most options need a fit without a penalty.
    if job.get("release") in (["analyst"], ["none"]):
        job["release"] = job["release"][0]


def _put(written: Written, key: str, value: object) -> None:
    """Set a key by its path, and make the sections that lead to it."""
    *path, last = key.split(".")
    for place, section in enumerate(path):
        written = written.setdefault(section, CommentedMap())
        if not isinstance(written, dict):
            raise JobError((".".join(path[: place + 1]), "two fields set this; empty one of them"))
    written[last] = value


def _own_fields(fields: Fields) -> Fields:
    """Give the fields of the analysis that the form showed, without their prefix."""
    own = [(name.removeprefix(OWN), value) for name, value in fields.multi_items() if name.startswith(OWN)]
    return Fields(own)


def _analyses_after_press(fields: Fields) -> tuple[list[Fields], int]:
    """Give the fields of a study's analyses and the index of the one to show, once any button has had its effect."""
    analyses = [parse_fields(text) for text in fields.getlist("analysis")[: limits.ANALYSES]] or [Fields()]
    places = {str(place): place for place in range(len(analyses))}
    current = places.get(fields.get("current", ""), 0)
    analyses[current] = _own_fields(fields)
    pressed = fields.get("pressed", "")
    if pressed == "add" and len(analyses) < limits.ANALYSES:  # It starts as a copy, since it is usually a variant.
        analyses.append(Fields([item for item in analyses[current].multi_items() if item[0] != "name"]))
        current = len(analyses) - 1
    elif pressed == "remove" and len(analyses) > 1:
        del analyses[current]
        current = max(current - 1, 0)
    else:
        current = places.get(pressed, current)

    taken = {own.get("name") for own in analyses}
    free = (name for number in itertools.count(1) if (name := f"analysis_{number}") not in taken)
    return [own if own.get("name") else Fields([*own.multi_items(), ("name", next(free))]) for own in analyses], current


def _yaml() -> YAML:
    """Make a reader and writer that keeps comments, and builds nothing but plain data."""
    yaml = YAML(typ="rt", pure=True)
    yaml.width = limits.JOB_BYTES
    yaml.preserve_quotes = True
    yaml.indent(mapping=2, sequence=4, offset=2)
    return yaml


def _dumped(written: Written) -> str:
    text = io.StringIO()
    _yaml().dump(written, text)
    return text.getvalue()
