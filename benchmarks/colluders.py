"""The test accuracy of federated DP-SGD over eight owners, by who may collude, beside Opacus's on the pooled rows."""

import statistics
import sys
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
from jobs import markdown, run_peer
from rich.console import Console

from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.coalitions import total_variance
from mpc_service.local import LocalConsortium

OWNERS = [f"party{rank}" for rank in range(8)]
SETTINGS = [(dealer, colluders) for dealer in ("dealer", "none") for colluders in (1, len(OWNERS) - 1)]


class Case(NamedTuple):
    """A job, each owner's file, the test rows with their labels, and the same rows as Opacus takes them."""

    job: dict
    files: dict
    test: object
    test_labels: np.ndarray
    pooled: dict
    widths: list


def mnist(folder, data, rows):
    with np.load(data / "mnist/mnist.npz") as archive:
        images, labels = archive["x_train"][:rows], archive["y_train"][:rows].astype(np.int64)
        test_images, test_labels = archive["x_test"], archive["y_test"].astype(np.int64)
    files = {owner: folder / f"{owner}.npz" for owner in OWNERS}
    for rank, file in enumerate(files.values()):
        np.savez(file, x=images[rank :: len(OWNERS)], y=labels[rank :: len(OWNERS)])

    def encoded(pixels):
        return ((pixels.reshape(len(pixels), -1) - images.mean()) / images.std()).astype(np.float32)

    job = {
        "data": {
            "features": {"x": {"type": "array", "shape": [28, 28], "range": [0, 255]}},
            "label": {"column": "y", "type": "category", "values": list(range(10))},
        },
        "model": {"kind": "mlp", "hidden": [128, 128]},
        "privacy": {"epsilon": 3, "delta": 1e-5},
    }
    pooled = {"x_train": encoded(images), "y_train": labels, "x_test": encoded(test_images), "y_test": test_labels}
    return Case(job, files, {"x": test_images}, test_labels, pooled, [784, 128, 128, 10])


def adult(folder, data, rows):
    train, test = (pd.read_csv(data / f"adult/{name}.csv", skipinitialspace=True) for name in ("train", "test"))
    train = train[:rows]
    test["income"] = test.income.str.rstrip(".")
    files = {owner: folder / f"{owner}.csv" for owner in OWNERS}
    for rank, file in enumerate(files.values()):
        train[rank :: len(OWNERS)].to_csv(file, index=False)

    levels = pd.get_dummies(train.drop(columns="income"), dtype=float)
    scales = pd.Series(1 / 1.5, levels.columns)  # The service scales an indicator by 1.5.
    scales.update(train.select_dtypes("number").std())
    pooled = {}
    for name, table in (("train", train), ("test", test)):
        inputs = pd.get_dummies(table, dtype=float).reindex(columns=levels.columns, fill_value=0)
        pooled[f"x_{name}"] = ((inputs - levels.mean()) / scales).to_numpy(np.float32)
        pooled[f"y_{name}"] = (table.income == ">50K").to_numpy(np.int64)

    label = {"column": "income", "type": "binary", "negative": ["<=50K"], "positive": [">50K"]}
    job = {
        "data": {"missing": ["?"], "label": label},
        "model": {"kind": "logistic"},
        "privacy": {"epsilon": 1, "delta": 1e-5},
    }
    return Case(job, files, test, test.income.to_numpy(), pooled, [levels.shape[1], 1])


def accuracy_by_colluders(folder, options):
    """Opacus has exact means and deviations for free, which the service pays 9% of its budget for."""
    table = markdown("Data", "Dealer", "Colluders", "Variance, over a curator's", "Test accuracy")
    for name, make in (("Adult", adult), ("MNIST", mnist)):
        case = make(folder, options.data, options.private_rows)
        with LocalConsortium(case.files, "data") as consortium:
            for dealer, colluders in SETTINGS:
                job = case.job | {
                    "data": case.job["data"] | {"holdout": 0},
                    "privacy": case.job["privacy"] | {"colluders": colluders},
                    "compute": {"dealer": dealer},
                }
                runs = [consortium.client.run(job, progress=False) for _ in range(options.runs)]
                plan = Plan.model_validate_json(runs[0].result.receipts.plan)
                with warnings.catch_warnings(action="ignore"):  # Some test rows have levels that are rare in training.
                    accuracy = statistics.median(run.score(case.test, case.test_labels) for run in runs)
                has_dealer = "no" if dealer == "none" else "yes"
                table.add_row(name, has_dealer, str(colluders), f"{total_variance(plan):.4g}", f"{accuracy:.1%}")
        np.savez(file := folder / "pooled.npz", **case.pooled)
        settings = plan.job.privacy.epsilon, plan.job.training.learning_rate, plan.job.training.clip, *case.widths
        accuracy = run_peer(sys.executable, "opacus_peer.py", "accuracy", file, options.runs, *settings)
        table.add_row(f"{name}, pooled in Opacus", "", "", "1", f"{accuracy:.1%}")
    Console(width=140).print(table)
