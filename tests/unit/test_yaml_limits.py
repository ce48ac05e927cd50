"""YAML that would take long to parse is refused as soon as it passes a limit.

Each document of 380 KB ends in a syntax error, so a refusal for its size shows that the parser stopped early.
"""

import json

import pytest
from support.clock import ManualClock
from support.cluster import enrol_with_data
from support.deployment import TABLE, call
from support.in_process import InProcess
from support.problems import assert_problem

from mpc_service.contract import limits
from mpc_service.contract.errors import JobError
from mpc_service.contract.job.parsing import read_section_file
from mpc_service.contract.validation.draft import Job, parse_job
from mpc_service.contract.wire.channels import address_of, reserve_port
from mpc_service.frontend.settings import Settings

FLAT_LIST = "a: [" + "1," * 190_000 + "}"
SHORT_LISTS = "a: [" + ("[" + "1," * 50 + "],") * 3700 + "}"


@pytest.fixture
def small_limit(monkeypatch):
    monkeypatch.setattr(limits, "LIST_ITEMS", 100)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FLAT_LIST, "line 1: a list has more than 20,000 items; shorten it$"),
        (SHORT_LISTS, "more than 40,000 values; shorten it, or write it as JSON"),
    ],
    ids=["flat list", "short lists"],
)
def test_a_body_of_380_kb_is_refused_before_its_end(text, message):
    with pytest.raises(JobError, match=message):
        parse_job(text.encode(), is_json=False)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("%YAML 1.1\n---\na: 1" + ":1" * 3000, "line 3: a number has more than 4,300 characters"),
        ("%YAML 1.1\n---\na: 1" + ":1" * 300 + ".5", "not valid YAML: .*a number that cannot be read"),
        ("%YAML 1.3\n---\na: 1", "not valid YAML: it has a version"),
        ("a: !!bool maybe", "not valid YAML: .*a tag"),
    ],
    ids=["long base 60", "huge base 60", "version", "tag"],
)
def test_what_the_parser_cannot_build_is_refused(text, message):
    with pytest.raises(JobError, match=message):
        parse_job(text.encode(), is_json=False)


def test_a_list_may_be_as_long_as_the_limit(small_limit):
    def excluding(count):
        document = {"data": {"exclude": [f"c{n}" for n in range(count)]}, "task": "statistics"}
        return json.dumps(document | {"statistics": {"rows": {"kind": "count"}}}).encode()

    assert len(parse_job(excluding(100), is_json=False).data.exclude) == 100
    with pytest.raises(JobError, match="a list has more than 100 items"):
        parse_job(excluding(101), is_json=False)


def test_an_alias_counts_as_one_value_of_a_body():
    features = "".join(f"    c{n}: *levels\n" for n in range(200))
    levels = f"    first: &levels {{type: category, values: {list(range(300))}}}\n"
    text = f"model: {{kind: linear}}\ndata:\n  label: {{column: y, type: number}}\n  features:\n{levels}{features}"
    assert len(parse_job(text.encode(), is_json=False).data.features) == 201


@pytest.mark.slow
def test_a_file_may_have_more_values_than_a_body(tmp_path):
    features = {f"c{n}": {"type": "category", "values": list(range(300))} for n in range(135)}
    document = {"model": {"kind": "linear"}, "data": {"label": {"column": "y", "type": "number"}, "features": features}}
    (path := tmp_path / "job.yaml").write_text(json.dumps(document))
    assert read_section_file(path, Job) == parse_job(path.read_bytes(), is_json=True)


@pytest.mark.slow
def test_every_route_that_takes_yaml_refuses_a_long_list(small_limit, tmp_path):
    homes = enrol_with_data(tmp_path, TABLE[:120], TABLE[120:])
    with InProcess(homes, Settings(), ManualClock()) as consortium:
        http = consortium.http_with(consortium.issue("operator", admin=True))
        routes = [
            (method, path)
            for path, methods in http.get("/openapi.json").json()["paths"].items()
            for method, operation in methods.items()
            if "application/yaml" in operation.get("requestBody", {}).get("content", {})
        ]
        assert len(routes) >= 4
        for method, path in routes:
            assert_problem(http.request(method, path, content=FLAT_LIST), 422, "a list has more than 100 items")


@pytest.mark.slow
@pytest.mark.parametrize("command", ["submit", "invite --out=invitations"])
def test_a_command_refuses_a_long_list_before_it_calls_the_front_end(tmp_path, command):
    (path := tmp_path / "long.yaml").write_text(FLAT_LIST)
    with reserve_port() as closed:
        options = [f"--url=http://{address_of(closed)}", "--token=none"]
        printed = call("mpc-service", *command.split(), path, *options, status=2, cwd=tmp_path)
    assert "a list has more than 20,000 items" in printed
