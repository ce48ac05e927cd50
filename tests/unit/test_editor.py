"""The console's editor, without a browser: what its form offers, and the jobs and studies that it writes."""

import lxml.html
import numpy as np
import pandas as pd
import pytest
from support.cluster import enrol_with_data
from support.in_process import InProcess
from support.language import restaurants

from mpc_service.common.clock import SYSTEM_CLOCK
from mpc_service.common.pages.serving import Fields
from mpc_service.contract.job.parsing import load_document
from mpc_service.contract.kinds import KINDS
from mpc_service.contract.stats.kinds import STATISTICS
from mpc_service.contract.tasks import TASKS
from mpc_service.contract.validation.draft import Job
from mpc_service.frontend.console.drafts import Draft
from mpc_service.frontend.routes.catalogue import list_datasets
from mpc_service.frontend.settings import Settings

MARKUP = '</textarea>"><marquee>: #{x}'


@pytest.fixture(scope="module")
def consortium(tmp_path_factory):
    random = np.random.default_rng(0)
    table = pd.DataFrame({name: random.integers(0, 2, 200) for name in ("ill", "smoker")})
    table = table.assign(age=random.normal(60, 9, 200), weeks=random.integers(1, 50, 200))
    table = table.assign(stage=random.integers(0, 3, 200), **{MARKUP: random.uniform(1, 2, 200)})
    table = table.assign(prompt=restaurants(200).prompt, text=restaurants(200).text)
    homes = enrol_with_data(tmp_path_factory.mktemp("editor"), table, table)
    with InProcess(homes, Settings(), SYSTEM_CLOCK) as made:
        yield made


class Editor:
    """Fills the form in as a browser does. It can set only the fields that the page has, to values that they offer."""

    def __init__(self, consortium, query=""):
        consortium.turn()
        self.http = consortium.http
        self._show(self.http.get(f"/pages/new{query}"))

    def _show(self, response):
        assert response.status_code == 200, response.text
        self.page = lxml.html.fromstring(response.text)
        assert not self.page.xpath("//marquee")
        self.form = self.page.get_element_by_id("choices")
        for area in self.form.xpath(".//textarea"):
            area.text = area.text.removeprefix("\n")

    def fill(self, values=None, pressed=""):
        for name, value in (values or {}).items():
            if isinstance(value, list):
                self.form.inputs[name].value = value
            else:
                self.page.get_element_by_id(name).value = value
        fields = {"pressed": [pressed]}
        for name, value in self.form.form_values():
            fields.setdefault(name, []).append(value)
        self._show(self.http.post("/pages/draft", data=fields))
        return self

    def options(self, name):
        return self.page.get_element_by_id(name).value_options

    @property
    def text(self):
        return self.page.get_element_by_id("job").value

    @property
    def written(self):
        return load_document(self.text.encode(), is_json=False)

    @property
    def faults(self):
        return [fault.text_content().strip() for fault in self.page.find_class("fault")]

    @property
    def valid(self):
        assert self.faults == [] and self.page.find_class("fine"), self.text
        return self.written


def test_the_form_offers_all_that_the_registries_have(consortium):
    editor = Editor(consortium)
    assert [*editor.options("own.task"), "serve"] == list(TASKS)  # An endpoint is for programs.
    offered = set(editor.options("own.model"))
    offered |= set(editor.fill({"own.task": "evaluate"}).options("own.model"))
    assert offered == {"", *KINDS}
    assert editor.fill({"own.task": "statistics"}).options("own.statistic.0.kind") == list(STATISTICS)


@pytest.mark.parametrize(
    ("kind", "label", "fields"),
    [
        ("", "age", {}),
        ("poisson", "weeks", {"own.data.exposure.column": MARKUP}),
        ("cox", "weeks", {"own.data.label.event": "ill", "own.model.ties": "efron", "own.model.strata": "party"}),
        ("ordinal", "stage", {"title": MARKUP, "reference": "007"}),
        ("logistic", "ill", {"compute.dealer": "dealer", "compute.holders": "north, south"}),
        ("trees", "ill", {"own.model.depth": "2", "own.release": "none"}),
        ("mlp", "ill", {"own.model.hidden": "8, 4", "own.training.epochs": "2", "privacy.epsilon": "3"}),
    ],
)
def test_it_writes_a_valid_job_of_each_kind_with_every_field_that_was_filled_in(consortium, kind, label, fields):
    job = Editor(consortium).fill({"own.model": kind, "own.label": label}).fill(fields).valid
    assert job["model"]["kind"] == (kind or "linear") and job["data"]["label"]["column"] == label
    for name, typed in fields.items():
        value = job
        for key in name.removeprefix("own.").split("."):
            value = value[key]
        assert (", ".join(map(str, value)) if isinstance(value, list) else str(value)) == typed


def test_it_writes_the_jobs_of_a_language_model(consortium, monkeypatch):
    monkeypatch.setattr("mpc_service.frontend.submission.check_memory", lambda *_: None)
    editor = Editor(consortium).fill({"own.model": "language"})
    assert "gradients reveal" in editor.faults[0]
    job = editor.fill({"privacy.epsilon": "3", "own.training.steps": "5"}).valid
    assert (job["data"]["label"]["column"], job["data"]["features"]) == ("text", {"prompt": {"type": "text"}})
    assert job["training"] == {"steps": 5}
    editor.fill({"own.task": "evaluate"}).fill({"own.model.examples": "{Mill: A mill.}", "own.feature": []})
    assert "documents have no prompts" in editor.faults[0]
    assert editor.fill({"own.feature": ["prompt"]}).valid["model"]["examples"] == {"Mill": "A mill."}


def test_it_writes_every_statistic_in_one_job(consortium):
    editor = Editor(consortium).fill({"own.task": "statistics"})
    for place, kind in enumerate(STATISTICS):
        editor.fill({f"own.statistic.{place}.kind": kind})
    survival = {"own.data.label.column": "weeks", "own.data.label.event": "stage", "own.data.label.positive": "1, 2"}
    table = f"own.statistic.{list(STATISTICS).index('table_one')}"
    editor.fill(survival | {f"{table}.column": ["age", "ill"], f"{table}.by": "party"})
    statistics = editor.valid["statistics"]
    assert [own["kind"] for own in statistics.values()] == list(STATISTICS)
    assert statistics["table_one"] == {"kind": "table_one", "columns": ["ill", "age"], "by": "party"}


def test_a_field_that_no_longer_applies_is_not_written(consortium):
    editor = Editor(consortium).fill({"own.model": "logistic"})
    editor.fill({"own.model.errors": "robust", "own.data.weights": MARKUP})
    assert editor.valid["model"]["errors"] == "robust" and MARKUP not in editor.written["data"]["features"]
    job = editor.fill({"own.model": "trees"}).valid
    assert job["model"] == {"kind": "trees"} and "weights" not in job["data"]


@pytest.mark.parametrize("task", ["evaluate", "predict", "release"])
def test_a_task_on_a_stored_model_names_it(consortium, task):
    dataset = list_datasets(consortium.service)[0]
    job = load_document(Draft(Fields({"own.task": task}), dataset, {"model-1": "mlp"}).text.encode(), is_json=False)
    assert Job.model_validate(job).model.id == "model-1" and job["task"] == task


def test_it_writes_a_study_whose_analyses_can_be_opened_again(consortium):
    editor = Editor(consortium, "?form=study")
    shared = {"data.derive": "old = age >= 65\n", "data.where": "age >= 35\nweeks > 1", "data.incomplete": "drop"}
    editor.fill(shared | {"title": MARKUP, "purpose": f"One.\n{MARKUP}", "own.name": "crude", "own.style": "formula"})
    editor.fill({"own.formula": "ill ~ smoker"}).fill(pressed="add")
    editor.fill(
        {"own.name": "by_age", "own.formula": "ill ~ smoker*old", "own.model.contrasts": "old = smoker + smoker:old"}
    )
    editor.fill(pressed="0").fill(pressed="add")
    editor.fill({"own.name": "weighted", "own.data.weights.propensity": "smoker ~ age"}).fill(pressed="0")
    editor.fill(pressed="add").fill({"own.name": "imputed", "own.data.imputations": "5"}).fill(pressed="0")
    sites = {"own.name": "sites", "own.model.heterogeneity": "smoker", "own.model.site_estimates": "true"}
    editor.fill(pressed="add").fill(sites).fill(pressed="add")
    editor.fill(pressed="remove").fill(pressed="0").fill({"own.data.folds": "party"})
    logistic = {"kind": "logistic"}
    crude = {"task": "train", "formula": "ill ~ smoker", "model": logistic, "data": {"holdout": 0}}
    assert editor.valid == {
        "title": MARKUP,
        "purpose": f"One.\n{MARKUP}",
        "data": {
            "dataset": "data",
            "derive": {"old": "age >= 65"},
            "where": ["age >= 35", "weeks > 1"],
            "incomplete": "drop",
        },
        "analyses": {
            "crude": crude | {"data": {"folds": "party"}},
            "by_age": crude
            | {"formula": "ill ~ smoker*old", "model": logistic | {"contrasts": {"old": "smoker + smoker:old"}}},
            "weighted": crude | {"data": {"holdout": 0, "weights": {"propensity": "smoker ~ age"}}},
            "imputed": crude | {"data": {"imputations": 5, "incomplete": "multiple"}},
            "sites": crude | {"model": logistic | {"heterogeneity": "smoker", "site_estimates": True}},
        },
    }
    submitted = {"job": editor.text, "key": "once"}
    pages = {editor.http.post("/pages/submit", data=submitted).headers["Page"] for _ in range(2)}
    assert pages == {f"/studies/{editor.http.get('/v1/studies').json()['items'][0]['id']}"}
    stranger = consortium.http_with(consortium.issue("ben"))
    for end in ("", "/result.json", "/report.html"):
        assert stranger.get(f"/pages{min(pages)}{end}").status_code == 404


def test_a_wrong_formula_is_marked_at_its_place(consortium):
    editor = Editor(consortium).fill({"own.style": "formula"}).fill({"own.formula": "ill ~ smokr + I(age<<3)"})
    assert len(editor.faults) == 1 and ">><<<" in editor.faults[0]
    assert not editor.page.xpath("//mark")  # Its own signs could be taken for the pointer's.
    editor.fill({"own.formula": "ill ~ age + smokr + weeks"})
    assert "did you mean 'smoker'" in editor.faults[0] and "At character 13: ill ~ age + smokr + w" in editor.faults[0]
    assert [mark.text for mark in editor.page.xpath("//mark")] == ["smokr"]


@pytest.mark.parametrize(
    ("fields", "fault"),
    [
        ({"data.derive": "age >= 65"}, "data.derive: write each line as NAME = EXPRESSION"),
        ({"data.derive": "a = 1\na = 2"}, "data.derive: 'a' is defined twice"),
        ({"own.data.holdout": "[0.2"}, "data.holdout: it is not valid YAML"),
        ({"own.data.holdout": "!!python/name:os.system"}, "data.holdout: it is not valid YAML"),
        ({"privacy.epsilon": "nan"}, "privacy.epsilon: it should be"),
        ({"own.data.weights": "age", "own.data.weights.propensity": "ill ~ age"}, "data.weights: two fields set this"),
        ({"own.task": "predict"}, "model.file: "),
        ({"own.task": "release"}, "model.id: you have no stored model yet"),
    ],
)
def test_a_wrong_field_is_named_and_keeps_its_text(consortium, fields, fault):
    editor = Editor(consortium).fill(fields)
    assert any(own.startswith(fault) for own in editor.faults), editor.faults
    assert {name: editor.page.get_element_by_id(name).value for name in fields} == fields
