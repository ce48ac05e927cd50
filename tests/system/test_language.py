"""A language model in a running consortium: approval, the ledger, a kill, the client's files and the owner's audit."""

import io
import json
import shutil
import zipfile
from pathlib import Path

import pytest
from support.deployment import Deployment, call, eventually
from support.language import language_job, pinned, restaurants

from mpc_service import InputError, ServiceError, load_model
from mpc_service.client.submissions import read
from mpc_service.contract.job.schema import Budget
from parties.node.database import transaction
from parties.node.ledger import Ledger
from parties.node.vault import Vault

pytestmark = pytest.mark.slow

PARTIES = ["north", "south"]


def spendings(deployment, name):
    with transaction(deployment.homes[name]) as database:
        return Ledger(database, deployment.homes[name]).account("texts").spendings


@pytest.fixture(scope="module")
def deployment(tmp_path_factory, base_models):
    """Each owner has its own copy of the model `tiny`, and the south's `other` differs from the north's."""
    folder = tmp_path_factory.mktemp("language")
    digest = pinned(base_models())["pin"]["digest"]
    listed = f"tiny@{digest}, other, nobody/absent, unlisted@{'0' * 64}"
    with Deployment(folder) as made, pytest.MonkeyPatch.context() as patch:
        for seed, name in enumerate(PARTIES):
            made.offer(name, restaurants(200, seed), "texts")
            Vault(made.homes[name]).set_budget("texts", Budget(epsilon=8), "its owner")
            made.set_policy(name, f"auto_approve: all\nlanguage_models: [{listed}]\ncanaries: 4")
            for model in ("tiny", "other", "unlisted"):
                shutil.copytree(base_models(), folder / f"{name}-models" / model)
        (folder / "south-models/other/chat_template.jinja").write_text("another template")
        patch.setenv("MPC_MODELS", str(folder / "north-models"))
        for name in [*made.homes.keys() - {"north"}, "north"]:
            made.environment |= {"MPC_MODELS": str(folder / f"{name}-models"), "HF_HUB_OFFLINE": "1"}
            made.launch(name)
        eventually(lambda: any(own.name == "texts" and len(own.parties) == 2 for own in datasets(made)), 240)
        yield made


def datasets(deployment):
    try:
        return deployment.client.datasets()
    except ServiceError:
        return []


def job_on(base, **model):
    job = language_job({"kind": "language", "base": base, **model}, data={"dataset": "texts", "holdout": 0.5})
    return job | {"training": {"steps": 12, "batch_size": 24}}


def test_a_model_that_an_owner_cannot_run_is_refused_and_nothing_is_charged(deployment):
    pin = json.loads(call("mpc-party", "base-model", "tiny", env=deployment.environment))["pin"]
    for job, message in [
        (job_on("unlisted"), "does not list the model 'unlisted'"),
        (job_on("other"), "south.*its copy of 'other' has the digest"),
        (job_on("nobody/absent", pin=pin), "cannot be downloaded from Hugging Face"),
        (job_on("tiny", pin=pin | {"parameters": 10**12}), "the job needs at least 4001"),
    ]:
        with pytest.raises(ServiceError, match=message):
            deployment.client.run(job, progress=False)
    eventually(lambda: not any(spendings(deployment, name) for name in PARTIES))


def test_a_job_that_is_killed_halfway_resumes_is_charged_once_and_can_be_used_and_audited(deployment, tmp_path):
    job = deployment.client.with_graph(*read(job_on("tiny")))
    assert deployment.client.quote(job).owner_seconds > 0
    with deployment.held("midway", job) as job_id:
        deployment.workers("north")[0].kill()
    assert deployment.ended(job_id).interruptions
    finished = deployment.client.finished(job_id, job=job)
    assert 6 <= finished.result.cost.resumed_steps <= 8 and finished.result.metrics.perplexity > 1
    for name in PARTIES:
        (charge,) = spendings(deployment, name)
        assert charge.job == job_id and 7.9 < charge.charge <= 8

    finished.save(tmp_path)
    assert finished.generate("Mill", 5) == load_model(tmp_path / "adapter").generate("Mill", 5)
    with pytest.raises(InputError, match="Use generate"):
        finished.predict({"prompt": ["Mill"]})
    with pytest.raises(InputError, match="/adapter"):
        deployment.client.onnx(finished.model_id)
    weights = "adapter/adapter_model.safetensors"
    downloaded = zipfile.ZipFile(io.BytesIO(deployment.client.adapter(finished.model_id)))
    assert downloaded.read(weights) == (tmp_path / weights).read_bytes()
    assert "was fine-tuned to predict text from prompt" in (tmp_path / "report.html").read_text()
    assert "Download the adapter" in deployment.http().get(f"/pages/jobs/{job_id}").text

    assert "and so is its model" in deployment.call("analyst", "verify", str(tmp_path / "result.json"))
    Path(tmp_path / weights).write_bytes(downloaded.read(weights)[:-1] + b"\1")
    assert "is not the model" in deployment.call("analyst", "verify", str(tmp_path / "result.json"), status=1)

    shown = deployment.call("north", "jobs", "show", job_id)
    assert "Each owner runs the public model tiny" in shown and "Passages that recur" in shown
    audit = deployment.call("north", "audit", str(tmp_path / "adapter"))
    for line in ("By likelihood ratio", "it gave up the PINs of 0 of", "Extraction from prefixes", "Extraction scan"):
        assert line in audit


def test_an_owner_that_only_gives_input_runs_the_model_too(base_models, tmp_path):
    owners = {"north": 200, "south": 200, "clinic": 600}
    with Deployment(tmp_path, owners_alone=True) as made:
        for seed, name in enumerate(owners):
            made.offer(name, restaurants(owners[name], seed), "texts")
        for name in made.homes:
            made.launch(name)
        eventually(lambda: any(own.name == "texts" and len(own.parties) == 3 for own in datasets(made)), 240)
        job = job_on(base_models()) | {"compute": {"dealer": "west", "holders": ["north", "south"]}}
        finished = made.client.run(job, progress=False)
        assert finished.result.metrics.rows > 350  # About 500 are held out, of which 300 are the clinic's.
        assert all(len(spendings(made, name)) == 1 for name in owners)
