"""The Python client, drafts of jobs, and the job's JSON Schema."""

import subprocess
import sys
from pathlib import Path
from unittest import mock

import httpx
import jsonschema
import numpy as np
import pandas as pd
import pytest
from ruamel.yaml import YAML
from sqlalchemy import event, insert
from support.cluster import plan_of
from support.oracles import assert_pooled, job, pooled_fit
from support.programs import shared_fork_server

from mpc_service import Client, Finished, InputError, JobError
from mpc_service.common.drafting import Choices, Drafter
from mpc_service.common.home import Home
from mpc_service.contract import receipts
from mpc_service.contract.job.schema import Budget, Column, Schema
from mpc_service.contract.validation.draft import Job, parse_job
from mpc_service.contract.wire.views import Dataset
from mpc_service.frontend.database import open_database
from mpc_service.frontend.routes.jobs import list_jobs
from mpc_service.frontend.service import Service
from mpc_service.frontend.settings import Settings
from mpc_service.frontend.tables import AskRow, JobRow, TokenRow

_RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame({"age": _RANDOM.integers(20, 90, 400), "ward": pd.Categorical(_RANDOM.choice(["a", "b"], 400))})
TABLE["ill"] = np.where((TABLE.age - 55) / 15 + _RANDOM.logistic(size=400) > 0, "yes", "no")


@pytest.fixture(scope="module")
def client():
    with shared_fork_server(), Client.local({"north": TABLE[:250], "south": TABLE[250:]}) as started:
        yield started


def test_importing_it_loads_no_torch():
    script = "import sys; from mpc_service import Client, load_model; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_a_model_behaves_as_scikit_learns_do(client):
    model = client.train("ill", data={"holdout": 0})
    values, errors, fit = pooled_fit(
        "logistic", pd.DataFrame({"age": TABLE.age, "ward=b": TABLE.ward == "b"}), TABLE.ill == "yes"
    )
    assert_pooled(model.result.model, values, errors)
    assert {"intercept": model.intercept_, **model.coef_} == pytest.approx(values, abs=1e-4)
    assert model.coefficients["std. error"].to_dict() == pytest.approx(errors, rel=0.02)
    assert (model.coefficients.low < model.coefficients.high).all() and "ill: yes, against no" in model.summary()

    shuffled = TABLE[["ill", "ward", "age"]].rename(columns=str.upper)
    np.testing.assert_allclose(model.predict_proba(shuffled)[:, 1], fit.predict(), atol=1e-5)
    assert model.predict(TABLE).tolist() == np.where(fit.predict() > 0.5, "yes", "no").tolist()
    assert model.score(TABLE, TABLE.ill) == (model.predict(TABLE) == TABLE.ill).mean()
    parts = TABLE.astype({"ward": "string[pyarrow]"})
    assert (model.predict(pd.concat([parts[:9], parts[9:]])) == model.predict(TABLE)).all()
    gaps = model.predict_proba(pd.DataFrame({"age": [None, "NA", TABLE.age.mean()], "ward": "a"}))
    np.testing.assert_allclose(gaps, gaps[[2, 2, 2]], atol=1e-6)
    for table, message in (
        (TABLE[["ward"]], "no column 'age'"),
        (TABLE.assign(age="old"), "holds text"),
        ([[1]], "names"),
        (TABLE.iloc[0], "names"),
        ({"age": 1, "ward": "a"}, "one column"),
        ({"age": [[1]], "ward": ["a"]}, "holds lists"),
    ):
        with pytest.raises(InputError, match=message):
            model.predict(table)


def test_errors_say_the_mend(client):
    with pytest.raises(InputError, match="did you mean 'ill'"):
        client.train("il")
    with pytest.raises(JobError, match="did you mean 'hidden'") as caught:
        client.train("ill", "mlp", hiden=[4])
    assert caught.value.faults[0][0] == "model.hiden"
    with pytest.raises(JobError, match=r"privacy\.epsilon"):
        client.train("ill", epsilon=0)
    with pytest.raises(JobError, match="no party has a column 'wrad'"):
        client.train("ill", data={"exclude": ["wrad"]})
    with pytest.raises(JobError, match="no column 'aeg'"):
        client.check(job("linear", {"column": "aeg", "type": "number"}))


def test_a_submission_whose_answer_is_lost_is_made_once(client):
    before, send, lost = len(list(client.jobs())), httpx.HTTPTransport.handle_request, []

    def lossy(transport, request):
        response = send(transport, request)
        if len(lost) < 2:
            lost.append(response.read())
            raise httpx.ReadError("cut off")
        return response

    with mock.patch.object(httpx.HTTPTransport, "handle_request", lossy):
        status = client.submit(job("linear", {"column": "age", "type": "number"}))
    assert all(status.id.encode() in answer for answer in lost) and len(list(client.jobs())) == before + 1


@pytest.mark.parametrize("seed", range(20))
def test_a_draft_is_a_valid_job_whatever_the_columns_are_called(seed):
    random = np.random.default_rng(seed)
    pieces = [*"a:#-'\"{}[],&*!|>%@`\\\n\t\x85\u2028é😀 1", "null", "NO", "1e3", ": "]
    names = list(
        dict.fromkeys(f"{''.join(random.choice(pieces, random.integers(1, 4)))}".strip() or "a" for _ in range(9))
    )
    columns = {name: Column(type="number", range=(0, 9)) for name in names[3:]}
    columns[names[0]] = Column(type="category", values=names[1:3])
    schema = Schema(rows=100, columns=columns, budget=Budget(epsilon=3) if seed % 2 else None)
    text = Drafter(Dataset(name="1e3", parties={"north": schema, "south": schema})).text(Choices(names[0]))
    plan = plan_of(parse_job(text.encode(), False), {party: {"1e3": schema} for party in ("north", "south")})
    assert (list(plan.job.data.features), plan.job.data.label.column) == (names[3:], names[0])
    assert bool(plan.job.privacy) == bool(seed % 2)


def test_a_draft_sees_a_rare_outcome_and_names_what_it_leaves_out():
    common = {"id": Column(type="id"), "age": Column(type="number", range=(0, 100))}
    own = [{f"{site}{place}": common["age"] for place in range(4)} for site in "ab"]
    rare = Column(type="number", range=(0, 1), values=["0"], other=True)
    parties = {f"site{rank}": Schema(rows=900, columns=common | own[rank] | {"ill": rare}) for rank in range(2)}
    text = Drafter(Dataset(name="data", parties=parties), "ill").text(Choices("ill", positive=0))
    data = parse_job(text.encode(), False).data
    assert (data.split, data.label.negative, data.label.positive, list(data.features)) == ("rows", [1], [0], ["age"])
    assert "# Left out: [id, a0," in text


def test_a_summary_is_plain_text_where_colour_is_forced(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")  # As a notebook's kernel does.
    text = Finished((Path(__file__).parents[1] / "stored/1/result.json").read_bytes(), b"").summary()
    assert "coefficient" in text and "\x1b" not in text


def test_an_old_result_still_verifies_once_it_is_saved_again(tmp_path):
    (tmp_path / "model.onnx").write_bytes(b"another job's")
    Finished((Path(__file__).parents[1] / "stored/1/result.json").read_bytes(), b"").save(tmp_path)
    assert receipts.verify((tmp_path / "result.json").read_bytes()).plan.format == 1
    assert [path.name.partition("-")[0] for path in tmp_path.glob("*.onnx")] == ["earlier"]


def test_the_json_schema_takes_the_reference_jobs_and_refuses_a_wrong_key(reference):
    validator = jsonschema.Draft202012Validator(Job.model_json_schema())
    unbuilt = {"e2e-private.yaml", "febrl-linked.yaml", "heart-study.yaml"}  # These use keys that do not exist yet.
    for path in (path for path in (reference / "jobs").glob("*.yaml") if path.name not in unbuilt):
        validator.validate(document := YAML(typ="safe").load(path))
        assert not validator.is_valid(document | {"data": {"holdot": 0}})


def test_a_page_of_jobs_takes_no_more_work_when_there_are_10_000(tmp_path):
    """The work is counted in SQLite's own steps."""
    database, steps = open_database(Home(tmp_path), None), []
    event.listen(database.kw["bind"], "checkout", lambda own, *_: own.set_progress_handler(lambda: steps.append(1), 10))
    work = []
    for numbers in (range(200), range(200, 10_000)):
        with database.begin() as session:
            same = {"request": "", "plan": "", "state": "succeeded", "created": 1, "expires": 2}
            session.execute(insert(JobRow), [same | {"id": f"job-{n}", "requester": "ab"[n % 2]} for n in numbers])
            session.execute(
                insert(AskRow), [{"job": f"job-{n}", "node": f"n{r}", "rank": r} for n in numbers for r in range(3)]
            )
        for admin in (False, True):
            steps.clear()
            page = list_jobs(TokenRow(name="a", admin=admin), Service(Home(tmp_path), database, Settings()))
            work.append(len(steps))
            assert (len(page.items), page.items[0].id) == (50, f"job-{numbers[-1] - 1 + admin}")
    assert 0 < max(work[2:]) < 1.2 * max(work[:2])
