"""Texts and images through public encoders, which are downloaded from the hub."""

import contextlib
import functools
import itertools
import json
import shutil
import sys
import time
from unittest import mock

import huggingface_hub
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.datasets import load_digits, load_sample_image
from sklearn.metrics import log_loss
from support.cluster import enrol_with_data, offer, plan_of, reserve_port, work
from support.deployment import call
from support.endpoints import Served, held_whole
from support.oracles import deal, job, private

import parties.cli
from mpc_service import load_model
from mpc_service.common.encoders.embedder import Embedder
from mpc_service.common.encoders.files import locate
from mpc_service.common.inference import Predictor
from mpc_service.contract.errors import DataError, InputError, JobError, ServiceError
from mpc_service.contract.job.declarations import EmbeddedFeature
from mpc_service.contract.job.encoders import ENCODERS
from parties.data.checking import CheckedTable
from parties.data.embedding import EmbeddingOptions
from parties.node.requests import Requests
from parties.node.vault import Vault

pytestmark = pytest.mark.slow

MINILM = {"type": "text", "encoder": "minilm"}
DINOV2 = {"type": "image", "encoder": "dinov2-112"}
ODD = ["Голова болит, 头很痛 🤕", "the pain goes on and on " * 3000, "CAFÉ's \t bill?!", "7"]
_SAID = {
    1: ["my chest hurts", "I have a fever", "her cough is worse", "he feels dizzy", "my knee is swollen"],
    0: ["the invoice is wrong", "I paid the bill", "her refund is late", "he lost his card", "my fee went up"],
}
_WHEN = ["today", "again", "since Monday", "this week", "at last", "as I said"]
NOTES = pd.DataFrame(
    [{"text": f"{said} {when}", "y": y} for y, texts in _SAID.items() for said, when in itertools.product(texts, _WHEN)]
).sample(frac=1, random_state=0, ignore_index=True)
TEXT_JOB = job("logistic", features={"text": MINILM}, training={"epochs": 6, "learning_rate": 0.01})


@pytest.fixture(scope="module")
def references():
    sys.modules.setdefault("torchvision", None)  # See docs/architecture.md.
    import sentence_transformers
    import transformers

    return sentence_transformers, transformers


@pytest.mark.parametrize("name", ["minilm", "multilingual"])
def test_texts_match_sentence_transformers(references, name):
    texts, known = [*NOTES.text[:5], *ODD], ENCODERS[name]
    embed = Embedder(EmbeddedFeature(type="text", encoder=name), threads=2)
    theirs = references[0].SentenceTransformer(known.repository, revision=known.revision, device="cpu")
    np.testing.assert_allclose(ours := embed(texts), theirs.encode(texts, normalize_embeddings=True), atol=2e-6)
    assert (embed(texts[2:3]) == ours[2]).all()


def test_an_encoder_that_sentence_transformers_6_saved(references, tmp_path, monkeypatch):
    known, texts = ENCODERS["minilm"], [*NOTES.text[:2], *ODD]
    theirs = references[0].SentenceTransformer(known.repository, revision=known.revision, device="cpu")
    theirs.max_seq_length = 40
    theirs.save(str(folder := tmp_path / "saved"), create_model_card=False)
    assert json.loads((folder / "1_Pooling/config.json").read_text())["pooling_mode"] == "mean"
    monkeypatch.setenv("MPC_ENCODERS", str(tmp_path))
    feature = EmbeddedFeature.model_construct(type="text", encoder="saved")  # As `mpc-party encoder` makes it.
    embed = Embedder(feature)
    np.testing.assert_allclose(embed(texts), theirs.encode(texts, normalize_embeddings=True), atol=2e-6)

    (folder / "tokenizer_config.json").write_text('{"model_max_length": 1e30}')  # That of a tokenizer without a limit.
    theirs.max_seq_length = 512
    unlimited = Embedder(feature)
    assert unlimited.digest != embed.digest
    np.testing.assert_allclose(unlimited(texts), theirs.encode(texts, normalize_embeddings=True), atol=2e-6)

    for mode in ("cls", ["mean", "max"]):
        (folder / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode": mode}))
        with pytest.raises(InputError, match="not a BERT with mean pooling"):
            Embedder(feature)


@pytest.mark.parametrize("name", ["dinov2", "dinov2-112"])
def test_images_match_transformers(references, name):
    known, photo = ENCODERS[name], load_sample_image("flower.jpg")
    images, size = [photo, photo[:40, :70, 0]], {"height": known.side, "width": known.side}
    source = {"pretrained_model_name_or_path": known.repository, "revision": known.revision}
    prepare = references[1].BitImageProcessorPil.from_pretrained(**source, size=size, do_center_crop=False)
    pixels = prepare([Image.fromarray(image) for image in images], return_tensors="pt")
    theirs = references[1].AutoModel.from_pretrained(**source)(**pixels).pooler_output.detach().numpy()
    ours = Embedder(EmbeddedFeature(type="image", encoder=name))(images)
    np.testing.assert_allclose(ours, theirs / np.linalg.norm(theirs, axis=1, keepdims=True), atol=1e-5)
    turned = Embedder(EmbeddedFeature(type="image", encoder=name, range=(0, 1)))([np.moveaxis(photo / 255, 2, 0)])
    assert (turned == ours[0]).all()


def test_the_exported_model_predicts_from_raw_text_as_the_nodes_do(clusters, tmp_path):
    cluster, random = clusters(2), np.random.default_rng(0)
    table = pd.concat([NOTES, pd.DataFrame({"text": [*ODD, "?", None], "y": [1, 0] * 3})])
    table["age"] = random.integers(20, 80, len(table))
    spec = TEXT_JOB | {
        "data": TEXT_JOB["data"] | {"features": {"text": MINILM, "age": {"type": "number"}}, "missing": ["?"]}
    }
    stored = cluster.store(spec, deal(table, 1, 1))
    assert (stored.result.rows, stored.result.data.imputed_cells) == (66, 2)
    (path := tmp_path / "model.onnx").write_bytes(stored.onnx)
    assert ENCODERS["minilm"].digest.encode() in stored.onnx
    unseen = {"text": ["I feel sick and my head aches", "Please send me a receipt for the payment"], "age": [50, 50]}
    assert load_model(path).predict(unseen).tolist() == [1, 0]

    cluster.use(stored, "predict", deal(table, 1, 1))
    at_nodes = pd.concat(map(cluster.predictions, range(2))).probability_1
    np.testing.assert_allclose(load_model(path).predict_proba(table)[:, 1], at_nodes, atol=1e-3)


@pytest.mark.parametrize("terms", [{}, {"method": "shares"}])
def test_a_head_that_one_party_holds_scores_a_callers_text(clusters, terms):
    stored, onnx = held_whole(clusters(2), TEXT_JOB, deal(NOTES, 1, 1))
    unseen = {"text": ["I feel sick and my head aches", "Please send me a receipt", None]}
    with Served(clusters(2), stored, **terms) as served:
        assert served.endpoint.method == terms.get("method", "homomorphic")
        found = served.scorer.predict_proba(unseen)
        assert served.scorer.predict({"text": unseen["text"][0]}).tolist() == [1]
    np.testing.assert_allclose(np.log(found), np.log(Predictor(onnx).predict_proba(unseen)), atol=1e-3)


def test_a_text_at_one_owner_beside_the_label_at_another(clusters):
    table = NOTES.assign(id=NOTES.index, text=NOTES.text.mask(NOTES.index < 2))
    spec = TEXT_JOB | {"data": TEXT_JOB["data"] | {"split": "columns", "id": "id"}}
    result, onnx = clusters(2).train(spec, [table[["id", "y"]], table[["id", "text"]][::-1]])
    assert result.data.imputed_cells == 2
    assert (Predictor(onnx).predict(table[2:]) == table.y[2:]).all()


@pytest.mark.parametrize(
    "examples", [{0: "money", 1: "illness"}, {"0": ["a late payment", "my account"], 1: ["a rash", "a sore throat"]}]
)
def test_a_baseline_classifies_by_the_nearest_examples(clusters, examples):
    spec = job("nearest", model={"examples": examples}, features={"text": MINILM}) | {"task": "evaluate"}
    result, _ = clusters(2).train(spec, deal(NOTES, 1, 2))
    embed = Embedder(EmbeddedFeature(**MINILM))
    centres = np.array([embed(np.atleast_1d(texts).tolist()).mean(0) for texts in examples.values()])
    cosines = embed(NOTES.text.tolist()) @ centres.T / np.linalg.norm(centres, axis=1)
    assert result.metrics.accuracy == pytest.approx((cosines.argmax(1) == NOTES.y).mean()) and result.metrics.auc > 0.9
    assert result.metrics.log_loss == pytest.approx(log_loss(NOTES.y, 1 / (1 + np.exp(cosines @ [20, -20]))), abs=1e-3)


@pytest.fixture
def north(tmp_path):
    return enrol_with_data(tmp_path, NOTES, NOTES)[0]


def planned(home, spec):
    return plan_of(spec, dict.fromkeys(["north", "south"], Vault(home).catalogue()))


def checked(home, spec, effort=None):
    snapshot = Vault(home).read("data", Vault(home).fingerprint("data"))
    return CheckedTable(planned(home, spec), "north", snapshot, "secret", effort or EmbeddingOptions())


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (job("logistic", features={"text": MINILM | {"encoder": "bert"}}), "name one of minilm, multilingual, or add"),
        (job("logistic", features={"text": MINILM | {"digest": "0" * 64}}), "give it no digest"),
        (job("logistic", features={"text": DINOV2}), "is text at north; give it file names"),
        (job("nearest", model={"examples": {0: "a"}}, features={"text": MINILM}), "write task: evaluate"),
        (job("nearest", model={"examples": {0: "a"}}, features={"text": MINILM}) | {"task": "evaluate"}, "add 1"),
    ],
)
def test_a_wrong_job_says_so(north, spec, message):
    with pytest.raises((JobError, ValueError), match=message):
        planned(north, spec)


def test_a_policy_lists_the_encoders(north):
    north.write("policy.yaml", b"{auto_approve: all, encoders: [multilingual]}")
    spec = job("logistic", features={"text": MINILM}, where=[{"column": "TEXT", "not_in": ["a"]}])
    assert work(north, plan := planned(north, spec)).failure
    assert "does not allow the encoder 'minilm'" in Requests(north).find(plan.id).reason


def test_embeddings_show_progress_and_are_kept_until_the_data_goes(north):
    told = []
    first = checked(north, TEXT_JOB, EmbeddingOptions(lambda *progress: told.append(progress))).raw(np.arange(60))
    assert told == [("embedding text", 0, 2), ("embedding text", 1, 2)]
    with mock.patch("parties.data.embedding.load_embedder", side_effect=AssertionError):
        assert (checked(north, TEXT_JOB).raw(np.arange(60)) == first).all()
    Vault(north).remove("data")
    assert not list(north.path.glob("embeddings/*"))


def test_an_encoder_runs_on_the_owners_device(north):
    with (
        mock.patch("onnxruntime.get_available_providers", return_value=["CPUExecutionProvider"]),
        pytest.raises(ServiceError, match="install onnxruntime-gpu"),
    ):
        checked(north, TEXT_JOB, EmbeddingOptions(device="cuda"))


def test_an_encoder_from_a_folder_must_be_the_one_that_the_job_pins(north, tmp_path, monkeypatch):
    for name, path in locate("minilm", "text").items():
        (copy := tmp_path / "encoders/minilm" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
    monkeypatch.setenv("MPC_ENCODERS", str(tmp_path / "encoders"))
    (tmp_path / "encoders/minilm/sentence_bert_config.json").write_text('{"max_seq_length": 5}')
    with pytest.raises(InputError, match=r"has the digest .* give every party the same files"):
        checked(north, TEXT_JOB)

    (own := tmp_path / "encoders/minilm").rename(own := own.with_name("short"))
    digest = call("mpc-party", "encoder", "short").split("'")[1]
    feature = {"type": "text", "encoder": "short", "digest": digest, "width": 384}
    vectors = checked(north, job("logistic", features={"text": feature})).raw(np.arange(60))
    assert len(np.unique(vectors, axis=0)) == 10  # Each text's last words are cut off.

    (own / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    assert "not a BERT with mean pooling" in call("mpc-party", "encoder", "short", status=2)


def test_an_unreachable_hub_is_named(tmp_path, monkeypatch, capsys):
    """The hub's library dials a closed port, and makes its further tries without the 23 seconds of pauses."""
    monkeypatch.setenv("NO_PROXY", "*")
    monkeypatch.setattr("huggingface_hub.utils._http.time", mock.Mock(wraps=time, sleep=lambda _: None))
    monkeypatch.setattr(sys, "argv", ["mpc-party", "encoder", "minilm"])
    huggingface_hub.close_session()  # The next session reads the environment again.
    with contextlib.ExitStack() as stack, pytest.raises(SystemExit) as ended:
        stack.callback(huggingface_hub.close_session)
        nowhere = f"http://{reserve_port(stack)}"
        download = functools.partial(huggingface_hub.hf_hub_download, endpoint=nowhere, cache_dir=tmp_path)
        monkeypatch.setattr("mpc_service.common.encoders.files.hf_hub_download", download)
        parties.cli.main()
    told = capsys.readouterr().err
    assert ended.value.code == 1
    assert "cannot be downloaded from sentence-transformers/all-MiniLM-L6-v2" in told and "MPC_ENCODERS" in told


def scans(folder, count):
    """Noughts and ones as files, and a table that names them."""
    digits = load_digits(n_class=2)
    (folder / "scans").mkdir(parents=True)
    images = (digits.images[:count] * 15).astype(np.uint8)
    for row, image in enumerate(images):
        Image.fromarray(image).save(folder / f"scans/{row}.png")
    return pd.DataFrame({"x": [f"scans/{row}.png" for row in range(count)], "y": digits.target[:count]}), images


def test_images_as_files_at_one_owner_and_as_arrays_at_another(clusters, tmp_path):
    table, images = scans(tmp_path, 30)
    table[:10].to_csv(path := tmp_path / "table.csv", index=False)
    spec = job("logistic", features={"x": DINOV2}, training={"epochs": 5, "learning_rate": 0.01})
    model = Predictor(clusters(2).train(spec, [path, {"x": images[10:20], "y": table.y[10:20]}])[1])
    by_name = model.predict_proba({"x": [tmp_path / name for name in table.x[20:]]})
    assert (by_name == model.predict_proba({"x": images[20:]})).all()
    assert (by_name.argmax(1) == table.y[20:]).all()


@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("../outside.png", "no file inside the folder"),
        ("{outside}", "no file inside the folder"),
        ("link.png", "no file inside the folder"),
        ("absent.png", "no file inside the folder"),
        ("cut.png", "is broken"),
        ("deep.png", "more than 8 bits"),
    ],
)
def test_a_bad_image_is_named_to_its_owner(north, tmp_path, name, why):
    table, images = scans(folder := tmp_path / "own", 4)
    Image.fromarray(images[0]).save(outside := tmp_path / "outside.png")
    (folder / "link.png").symlink_to(outside)
    (folder / "cut.png").write_bytes(outside.read_bytes()[:60])
    Image.fromarray(images[0].astype(np.uint16) * 256).save(folder / "deep.png")
    table.loc[2, "x"] = name.format(outside=outside)
    table.to_csv(folder / "table.csv", index=False)
    with pytest.raises(DataError, match="column 'x' names images") as caught:
        offer(north, "data", folder / "table.csv")
    assert caught.value.private.startswith("line 4:") and why in caught.value.private
    assert ".png" not in str(caught.value)


def test_an_image_that_changes_after_it_was_offered_is_not_used(north, tmp_path):
    scans(tmp_path / "own", 4)[0].to_csv(path := tmp_path / "own/table.csv", index=False)
    offer(north, "data", path)
    shutil.copy(tmp_path / "own/scans/0.png", tmp_path / "own/scans/1.png")
    spec = job("logistic", features={"x": DINOV2})
    assert "have changed or gone" in str(checked(north, spec).fault)
    assert checked(north, private(spec)).usable.tolist() == [True, False, True, True]


def test_an_update_takes_the_images_beside_the_new_file_and_their_names_still_link(north, tmp_path):
    for month in ("jan", "feb"):
        scans(tmp_path / month, 4)[0].to_csv(tmp_path / month / "table.csv", index=False)
    shutil.copy(tmp_path / "feb/scans/0.png", tmp_path / "feb/scans/1.png")
    offer(north, "data", tmp_path / "jan/table.csv")
    call("mpc-party", "data", "update", "data", tmp_path / "feb/table.csv", f"--home={north.path}")
    table = checked(north, job("logistic", features={"x": DINOV2}))
    assert (table.raw(np.array([0]))[0, :384] == table.raw(np.array([1]))[0, :384]).all()
    assert table.cells("x").spellings[0].as_py() == "scans/0.png"
