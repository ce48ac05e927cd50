"""Reading a job, and completing it from the published schemas."""

import json
import random

import pytest
from support.cluster import plan_of
from support.oracles import job

from mpc_service.contract.errors import JobError
from mpc_service.contract.job.schema import Column, Schema
from mpc_service.contract.validation.draft import EXAMPLE, parse_job

GOOD = """\
data:
  features:
    age: {type: number, range: [0, 120]}
  label: {column: ill, type: binary, negative: [NO, 2020-01-01], positive: [yes]}
model: {kind: logistic, l2: 1e-3}
"""
BOMB = "a0: &a0 [x, x, x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30))


@pytest.mark.parametrize(
    "saved", [GOOD.encode(), GOOD.replace("\n", "\r\n").encode("utf-8-sig"), GOOD.encode("utf-16")]
)
def test_yaml_means_what_it_says_however_it_was_saved(saved):
    parsed = parse_job(saved, is_json=False)
    assert (parsed.data.label.negative, parsed.data.label.positive) == (["NO", "2020-01-01"], ["yes"])
    assert parsed.model.l2 == 0.001


def test_json_from_a_windows_editor_is_the_same_job():
    text = json.dumps(EXAMPLE, indent="\t").replace("\n", "\r\n")
    assert (
        len({parse_job(text.encode(way), is_json=True).model_dump_json() for way in ("ascii", "utf-8-sig", "utf-16")})
        == 1
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("features", "featurs", r"data.featurs: .*no such key.*did you mean 'features'"),
        ("[0, 120]", "[120, 0]", r"data.features.age.range: .*low below high"),
        ("[0, 120]", "[0, 1e300]", r"data.features.age.range: .*could overflow"),
        ("[0, 120]", "[0, .inf]", r"data.features.age.range.1: .*finite"),
        ("type: number", "type: integer", r"data.features.age.type: set it to number, category, array, text or image"),
        ("logistic", "forest", r"model.kind: .*'linear', 'logistic', .* 'trees', .* or 'language'"),
        ("logistic", "linear", r"model: kind linear cannot learn a binary label; use logistic or trees"),
        ("l2: 1e-3", "hidden: [4]", r"model.hidden: this belongs to kind: mlp or cnn"),
        ("[yes]", "[' no']", r"data.label: a value is listed twice"),
        ("age:", "ILL:", r"data: the label 'ill' is also a feature"),
        ("model:", "privacy: {epsilon: 1, detla: 0}\nmodel:", r"privacy.detla: .* no such key.*'delta'"),
        ("model:", "release: everyone\nmodel:", r"release: write analyst, none, or a list of parties"),
        ("model:", "training: {epochs: 0}\nmodel:", r"training.epochs: .*greater than or equal to 1"),
        ("model: {kind: logistic, l2: 1e-3}", "", r"model: this is required"),
        ("model:", "data: {}\nmodel:", r"job: .*line 5.*duplicate key"),
        ("120]}", "120}", r"job: it is not valid YAML: line 3"),
        ("1e-3", "!!python/object/apply:os.getcwd []", r"job: it is not valid YAML"),
        ("  label", "  where: [{column: a}]\n  label", r"data.where.0: give in, not_in"),
        (
            "  label",
            "  holdout: {column: a, at_most: 1/2/2020}\n  label",
            r"data.holdout.at_most: give a number, or a date",
        ),
        ("  label", "  holdout: 2\n  label", r"data.holdout: it should be less"),
        ("  label", "  split: columns\n  label", r"data: split: columns and id"),
        ("  label", "  group: AGE\n  label", r"data: 'AGE' is the id, the group or the unit"),
        ("120]", "120], bins: [5, 3]", r"data.features.age: give bins as rising edges"),
        (GOOD, "", r"job: write this as keys with values"),
        (GOOD, BOMB, r"job: .*more than 200,000 values"),
        (GOOD, "[" * 5000, r"job: .*more than 16 levels"),
        (GOOD, "#" * (2**20 + 1), r"job: .*limit of 1,048,576 bytes"),
    ],
    ids=range(27),
)
def test_a_wrong_job_names_the_key_and_the_mend(old, new, message):
    with pytest.raises(JobError, match=message):
        parse_job(GOOD.replace(old, new).encode(), is_json=False)


@pytest.mark.parametrize("is_json", [False, True])
def test_damaged_text_is_a_job_or_a_job_error(is_json):
    text, chance, refused = (json.dumps(EXAMPLE) if is_json else GOOD).encode(), random.Random(0), 0
    for _ in range(400):
        damaged = bytearray(text)
        for _ in range(chance.randint(1, 3)):
            place = chance.randrange(len(damaged))
            damaged[place : place + chance.randint(0, 4)] = chance.choices(b"[]{}:,&*!?-'\"\n 01e.\xff\0", k=2)
        try:
            parsed = parse_job(bytes(damaged), is_json)
        except JobError:
            refused += 1
        else:
            assert parse_job(parsed.model_dump_json().encode(), is_json=True) == parsed
    assert 200 < refused < 400


def offers(rows=100, south=None, **more):
    columns = {"age": Column(type="number", range=(20, 80)), "y": Column(type="number", range=(0, 1)), **more}
    schemas = {"north": columns, "south": {name: kept for name, kept in (columns | (south or {})).items() if kept}}
    return {party: {"data": Schema(rows=rows, columns=columns)} for party, columns in schemas.items()}


def test_features_come_from_all_the_schemas():
    south = {
        "age": None,
        "AGE": Column(type="number", range=(0, 70)),
        "ward": Column(type="category", values=["?", "a", "B"], other=True),
    }
    published = offers(south=south, ward=Column(type="category", values=["b", "c"]), name=Column(type="text"))
    plan = plan_of(job("logistic", missing=["?"]), published)
    assert plan.job.data.features["age"].range == (0, 80)
    assert plan.design.input_names == ["age", "ward=b", "ward=c", "ward=(other)", "ward=(missing)"]
    assert "'name' was left out" in plan.notes[0]


@pytest.mark.parametrize(
    ("spec", "published", "message"),
    [
        (job("logistic", dataset="hart"), offers(), "data.dataset: no party offers 'hart'; choose from: data"),
        (job("logistic", parties=["north", "east"]), offers(), "data.parties: .*not offered by east"),
        (job("logistic"), offers(south={"age": None}), "data.features.age: there is no column 'age' at south"),
        (job("logistic", features={"agee": {"type": "number"}}), offers(), "north, south.*did you mean 'age'"),
        (job("logistic"), offers(south={"age": Column(type="text")}), "'age' is number at north, text at south"),
        (job("logistic") | {"release": ["east"]}, offers(), "release: only the job's parties"),
        (job("logistic", holdout=0.2), offers(rows=1_100_000), "data: .*2,200,000 rows.*could overflow"),
        (job("mlp", model={"hidden": [4096, 4096]}), offers(), "model: .*parameters and the limit is 2,000,000"),
    ],
    ids=range(8),
)
def test_a_job_that_does_not_fit_the_schemas(spec, published, message):
    with pytest.raises(JobError, match=message):
        plan_of(spec, published)


def test_sites_with_nothing_in_common_and_rules_that_match_nothing_are_noted():
    south = {"age": Column(type="number", range=(240, 960)), "sex": Column(type="category", values=["f", "m"])}
    published = offers(south=south, sex=Column(type="category", values=["female", "male"]))
    notes = plan_of(job("logistic", where=[{"column": "sex", "not_in": ["femal"]}]), published).notes
    assert ["'age' in common" in notes[0], "'sex' in common" in notes[1], "did you mean 'female'" in notes[2]] == [
        True
    ] * 3


def test_an_expression_as_the_holdout_says_how_to_write_a_rule():
    with pytest.raises(JobError, match=r"data.holdout: .*cannot be an expression; write a rule"):
        parse_job(GOOD.replace("data:\n", "data:\n  holdout: age > 60\n").encode(), is_json=False)
