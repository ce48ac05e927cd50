"""The registries of model kinds and tasks, and the page that shows how to add a model."""

import json
import re
import typing
from pathlib import Path

import pytest
from support.cluster import plan_of
from support.oracles import NUMBER, job

from mpc_service.contract.errors import JobError
from mpc_service.contract.job.schema import Column, Schema
from mpc_service.contract.job.sections import ModelSettings, TaskName
from mpc_service.contract.kinds import KINDS
from mpc_service.contract.kinds.base import TableKind
from mpc_service.contract.tasks import TASKS
from mpc_service.contract.validation.draft import Job
from mpc_service.frontend.models import brought_models
from parties.learning.kinds import LEARNERS
from parties.learning.tasks import RUNNERS
from parties.node.admission import read_plan

ROOT = Path(__file__).parents[2]


def test_each_kind_and_each_task_has_both_its_halves():
    assert LEARNERS.keys() == {name for name, kind in KINDS.items() if isinstance(kind, TableKind)}
    assert RUNNERS.keys() == TASKS.keys() == set(typing.get_args(TaskName))


def test_the_jobs_schema_lists_the_registered_kinds():
    kind = Job.model_json_schema()["$defs"]["Model"]["properties"]["kind"]
    assert kind["anyOf"][0]["enum"] == list(KINDS)


def test_each_key_of_a_model_is_common_or_belongs_to_a_kind():
    own_keys = {key for kind in KINDS.values() for key in kind.keys}
    assert own_keys == ModelSettings.model_fields.keys() - {"kind", "id", "l2", "class_weight"}
    for kind in KINDS.values():
        assert kind.defaults.keys() <= set(kind.keys)


def test_the_page_names_all_the_files_of_its_model_and_quotes_them():
    page = (ROOT / "docs/add-a-model.md").read_text()
    listed = {ROOT / name for name in re.findall(r"`((?:mpc_service|parties|tests)/\S+\.py)`", page)}
    sources = [*ROOT.glob("mpc_service/**/*.py"), *ROOT.glob("parties/**/*.py")]
    naming = {path for path in sources if re.search('NegativeBinomial|"negative_binomial"', path.read_text())}
    assert naming == listed - {ROOT / "tests/models/test_negative_binomial.py"}

    lines = {line for path in listed for line in path.read_text().splitlines()}
    quoted = {line for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL) for line in block.splitlines()}
    assert quoted <= lines


def planned(kind):
    columns = {name: Column(type="number", range=(0, 100)) for name in ("x", "y")}
    return plan_of(job(kind, NUMBER), {party: {"data": Schema(rows=100, columns=columns)} for party in ("a", "b")})


@pytest.mark.parametrize(
    ("section", "change", "message"),
    [
        ("model", {"kind": "spline"}, "model.kind: it should be"),
        ("model", {"depth": 3}, "model.depth: this belongs to kind: trees"),
        ("training", {"iterations": None, "early_stopping": None}, "does not say how to train"),
        ("data", {"label": NUMBER | {"range": [-1, 5]}}, "a count lies from 0"),
    ],
)
def test_a_node_checks_a_plan_against_its_kind_and_its_task(section, change, message):
    document = json.loads(planned("poisson").model_dump_json())
    read_plan(json.dumps(document))
    document["job"][section] |= change
    with pytest.raises(JobError, match=message):
        read_plan(json.dumps(document))


def test_the_front_end_leaves_out_a_partys_card_of_an_unknown_kind():
    sound = planned("mlp").model.card.model_copy(update={"id": "a.sound", "holders": ["a"]})
    unknown = sound.job.model_copy(update={"model": ModelSettings(kind="spline")})
    odd = sound.model_copy(update={"id": "a.odd", "job": unknown})
    assert list(brought_models({"a": {"a.sound": sound, "a.odd": odd}})) == ["a.sound"]
