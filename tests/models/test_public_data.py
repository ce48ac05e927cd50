"""Whole public data sets, with nothing tuned."""

import gzip
import statistics

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from support.oracles import assert_pooled, deal, job, pooled_fit, run_onnx
from support.public_data import credit_owners, given_job, median, private_runs

from mpc_service.contract.validation.draft import parse_job

pytestmark = [pytest.mark.data, pytest.mark.timeout(1800)]


def design_of(table, names):
    """The plaintext columns that a result's coefficients name."""
    columns = {}
    for name in names:
        column, _, level = name.partition("=")
        if not level:
            columns[name] = table[column].fillna(table[column].mean())
        elif level == "(other)":
            listed = [other.partition("=")[2] for other in names if other.startswith(f"{column}=")]
            columns[name] = ~table[column].isin([*listed, table[column].dropna().min()]) & table[column].notna()
        else:
            columns[name] = table[column].isna() if level == "(missing)" else table[column] == level
    return pd.DataFrame(columns)


@pytest.mark.slow
def test_california_housing(clusters, reference):
    table = pd.read_csv(reference / "data/california-housing/housing.csv")
    result, _ = clusters(3).train(
        job("linear", {"column": "median_house_value", "type": "number"}), deal(table, 90, 9, 1)
    )
    assert len(result.model.coefficients) == 12
    design = design_of(table, list(result.model.coefficients))
    assert_pooled(result.model, *pooled_fit("linear", design, table.median_house_value)[:2])


@pytest.mark.parametrize("sites", ["alike", "by label"])
def test_adult(clusters, reference, sites):
    table = pd.read_csv(reference / "data/adult/train.csv", skipinitialspace=True, na_values="?")
    label = {"column": "income", "type": "binary", "negative": ["<=50K"], "positive": [">50K"]}
    tables = deal(table, 3, 1) if sites == "alike" else [rows for _, rows in table.groupby("income")]
    model = clusters(2).train(job("logistic", label), tables)[0].model
    assert model.redundant == ["education-num", "occupation=(missing)"]
    design = design_of(table, list(model.coefficients)).drop(columns=model.redundant)
    rich = table.income == ">50K"
    one_sided = [name for name in design if "=" in name and not rich[design[name]].any()]
    assert model.separated == one_sided
    assert_pooled(model, *pooled_fit("logistic", design, rich)[:2], besides=one_sided)


def mnist(reference):
    """The training images at two sites, and the test images with their labels."""
    with np.load(reference / "data/mnist/mnist.npz") as archive:
        sites = [{"x": archive["x_train"][start::2], "y": archive["y_train"][start::2]} for start in range(2)]
        return sites, archive["x_test"], archive["y_test"]


@pytest.mark.parametrize(
    ("name", "least"), [pytest.param("mnist.yaml", 0.94, marks=pytest.mark.slow), ("mnist-cnn.yaml", 0.965)]
)
def test_mnist_in_one_epoch(clusters, reference, name, least):
    sites, images, labels = mnist(reference)
    result, onnx = clusters(2).train(given_job(reference, name), sites)
    assert (result.rows, result.metrics.rows) == (60_000, 6000)
    print(result.metrics.accuracy, accuracy := (run_onnx(onnx, {"x": images})["label"] == labels).mean())
    assert result.metrics.accuracy >= least
    assert accuracy == pytest.approx(result.metrics.accuracy, abs=0.015)


@pytest.mark.parametrize(
    ("file", "label", "metric", "least"),
    [
        ("california-housing/housing.csv", {"column": "median_house_value", "type": "number"}, "r2", 0.65),
        ("adult/train.csv", {"column": "income", "type": "category"}, "auc", 0.89),
    ],
)
def test_networks_with_every_default(clusters, reference, file, label, metric, least):
    table = pd.read_csv(reference / "data" / file)
    result, _ = clusters(2).train(job("mlp", label, holdout=0.2, missing=["?"]), deal(table, 1, 1))
    print(result.metrics)
    assert getattr(result.metrics, metric) > least


def test_a_bank_and_a_bureau_get_the_fit_of_the_joined_table(clusters, reference):
    bank, bureau = credit_owners(reference)
    spec = parse_job((reference / "jobs/credit-columns.yaml").read_bytes(), False)
    metrics = clusters(2).train(spec, [bank, bureau])[0].metrics
    print(metrics)
    assert metrics.auc == pytest.approx(0.725, abs=0.03)

    spec = spec.model_copy(update={"data": spec.data.model_copy(update={"holdout": 0})})
    result, _ = clusters(3).train(spec, [bank, bureau.iloc[:, :7], bureau.drop(columns=bureau.columns[1:7])])
    joined = bank.merge(bureau).drop(columns="ID")
    label = joined.pop(spec.data.label.column)
    assert result.rows == len(joined)
    assert_pooled(result.model, *pooled_fit("logistic", joined, label)[:2])


def halves(path, folder):
    """The file's own lines, dealt to two files under its header."""
    header, *lines = (gzip.decompress if path.suffix == ".gz" else bytes)(path.read_bytes()).splitlines(keepends=True)
    for rank in range(2):
        (folder / f"{rank}.csv").write_bytes(b"".join([header, *lines[rank::2]]))
        yield folder / f"{rank}.csv"


@pytest.mark.parametrize(
    ("files", "label", "metric", "least"),
    [
        ("heart/*.csv", {"column": "num", "type": "binary", "positive": [1, 2, 3, 4]}, "auc", 0.8),
        ("parkinsons/*.csv", {"column": "total_UPDRS", "type": "number"}, "r2", 0.85),
        ("california-housing/*.csv", {"column": "median_house_value", "type": "number"}, "r2", 0.6),
        ("credit/*.csv", {"column": "default.payment.next.month", "type": "binary"}, "auc", 0.69),
        (
            "adult/*.csv",
            {"column": "income", "type": "binary", "negative": ["<=50K", "<=50K."], "positive": [">50K", ">50K."]},
            "auc",
            0.89,
        ),
        ("diabetes-130/*.gz", {"column": "readmitted", "type": "category"}, "accuracy", 0.56),
    ],
    ids=lambda value: value.partition("/")[0] if isinstance(value, str) else "",
)
def test_each_table_trains_as_it_stands(clusters, reference, tmp_path, files, label, metric, least):
    paths = sorted((reference / "data").glob(files))
    paths = paths if len(paths) > 1 else list(halves(paths[0], tmp_path))
    model = {"kind": "linear" if label["type"] == "number" else "logistic"}
    result, _ = clusters(len(paths)).train({"data": {"label": label, "missing": ["?"]}, "model": model}, paths)
    print(result.metrics, result.warnings)
    assert result.rows == sum(len(pd.read_csv(path)) for path in paths)
    assert getattr(result.metrics, metric) > least


def test_adult_at_epsilon_1(clusters, reference):
    tables = deal(pd.read_csv(reference / "data/adult/train.csv"), 1, 1, 1)
    assert median(private_runs(clusters(3), given_job(reference, "adult-private.yaml"), tables), "accuracy") >= 0.84


def test_a_bank_and_a_bureau_at_epsilon_1(clusters, reference):
    runs = private_runs(clusters(2), given_job(reference, "credit-private.yaml"), credit_owners(reference))
    assert median(runs, "auc") >= 0.70


def test_diabetes_with_the_patient_as_the_unit(clusters, reference):
    """Both fits are scored on the same patients, whom neither has seen."""
    table = pd.read_csv(reference / "data/diabetes-130/diabetic_data.csv.gz", keep_default_na=False)
    spec, part = given_job(reference, "diabetes-private.yaml"), pd.factorize(table.patient_nbr)[0] % 15
    median(private_runs(clusters(3), spec, [table[part % 3 == rank] for rank in range(3)]), "auc")

    spec["data"]["holdout"], is_test, ill = 0, part >= 12, table.readmitted == "<30"
    tables = [table[(part % 3 == rank) & ~is_test] for rank in range(3)]
    models = [onnx for _, onnx in private_runs(clusters(3), spec, tables)]
    ours = [roc_auc_score(ill[is_test], run_onnx(onnx, table[is_test])["probabilities"][:, 1]) for onnx in models]
    inputs = pd.get_dummies(table.drop(columns=[*spec["data"]["exclude"], "patient_nbr", "readmitted"]), dtype=float)
    inputs = (inputs - inputs.mean()) / (inputs.std() + 0.1)
    fit = LogisticRegression(max_iter=1000).fit(inputs[~is_test], ill[~is_test])
    print(sorted(ours), plain := roc_auc_score(ill[is_test], fit.decision_function(inputs[is_test])))
    assert statistics.median(ours) >= plain - 0.015


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(("name", "least"), [("mnist.yaml", 0.94), ("mnist-cnn.yaml", 0.97)])
def test_mnist_at_epsilon_3(clusters, reference, name, least):
    spec = given_job(reference, name) | {"training": {}, "privacy": {"epsilon": 3}}
    assert median(private_runs(clusters(2), spec, mnist(reference)[0]), "accuracy") >= least
