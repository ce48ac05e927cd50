"""A consortium that release 0e0a2c4 stored opens whole, and goes on."""

import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
from support import released
from support.deployment import eventually
from support.programs import call, shared_fork_server

from mpc_service import ServiceError, load_model
from mpc_service.common.home import Home
from mpc_service.common.pages.report import report_html
from mpc_service.contract import receipts
from mpc_service.contract.job.contributions import TOP
from mpc_service.contract.results.result import Result
from mpc_service.local import LocalConsortium
from parties.node.audits import stored_audits
from parties.node.policy import read_policy
from parties.node.requests import Requests

STORED = Path(__file__).parents[1] / "stored" / "0e0a2c4"
RESULTS = {name: (STORED / "analyst" / name / "result.json").read_bytes() for name in released.JOBS}


def stored_result(name):
    return Result.model_validate_json(RESULTS[name])


@pytest.mark.parametrize("name", RESULTS)
def test_each_result_verifies_with_its_model_and_has_a_report(name):
    verified = receipts.verify(RESULTS[name], Home(STORED / "north").roster().fingerprint)
    model = STORED / "analyst" / name / "model.onnx"
    assert verified.onnx == (model.read_bytes() if model.exists() else b"")
    assert "together with any one party (north, south)" in report_html(stored_result(name))


def test_a_result_outlives_a_rewording_and_its_text_cannot_be_changed():
    guarantee = stored_result("private").privacy.model_copy(update={"statement": "Other words.", "outside": []})
    with (
        mock.patch("mpc_service.contract.tasks.assembly.guarantee_of", lambda _: guarantee),
        mock.patch("mpc_service.contract.tasks.with_model.capping_note", lambda *_: ["A new warning."]),
    ):
        receipts.verify(RESULTS["private"])
    with pytest.raises(receipts.VerificationError, match="changed after frontend sealed it"):
        receipts.verify(RESULTS["private"].replace(b"Noise and clipping shift", b"Nothing shifts"))


@pytest.mark.slow
def test_the_consortium_goes_on(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    for name in released.ROLES:
        Home(tmp_path / name).write("key.pem", released.key_of(name))
    north, at_north = Home(tmp_path / "north"), f"--home={tmp_path / 'north'}"
    warned, secret = stored_result("warned"), stored_result("secret")
    assert not read_policy(north).enforces
    assert stored_audits(north)[warned.model.id].members == 120
    assert "is whole" in call("mpc-party", "log", "verify", f"--result={STORED}/analyst/private/result.json", at_north)
    assert "uses 200 of your 200 rows" in call("mpc-party", "jobs", "show", warned.id, at_north)

    with shared_fork_server(), LocalConsortium(released.write_tables(tmp_path), "data", tmp_path) as consortium:
        client = consortium.client
        for name, content in RESULTS.items():
            assert json.loads(client.finished(stored_result(name).id).json) == json.loads(content)

        survey = client.run(released.JOBS["contributed"], progress=False).result
        assert survey.statistics["mean"].value == pytest.approx(released.ANSWERS.mean() / TOP)

        # The noise is real here. On so few rows it can make the default training diverge, but not six short steps.
        training = {"epochs": 2, "batch_size": 100, "learning_rate": 0.05}
        again = released.JOBS["private"] | {"privacy": {"epsilon": 1}, "training": training}
        assert client.run(again, progress=False).result.privacy.epsilon == 1
        with pytest.raises(ServiceError, match=r"the budget of 'data' has 1\.\d+ left"):
            client.run(released.JOBS["private"], progress=False)

        def approved(task):
            job_id = client.submit({"task": task, "model": {"id": secret.model.id}}).id
            for requests in (Requests(Home(tmp_path / party)) for party in ("north", "south")):
                eventually(lambda own=requests: own.newest(1, pending=True))
                requests.approve(job_id, "its owner")
            assert list(client.follow(job_id))[-1].state == "succeeded"
            return job_id

        patients = released.patients()
        served = client.scorer(approved("serve")).predict_proba(patients[:20])
        release = approved("release")
        assert served == pytest.approx(client.finished(release).predict_proba(patients[:20]), abs=1e-4)
        earlier = load_model(STORED / "analyst/warned/model.onnx").predict_proba(patients)
        assert abs(client.finished(release).predict_proba(patients) - earlier).mean() < 0.1
    assert "is whole" in call("mpc-party", "log", "verify", at_north)
