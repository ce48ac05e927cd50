"""Times boosted trees, a CNN's step and batch prediction, beside their plaintext libraries and stock CrypTen.

The case `colluders`, which runs only if it is named, gives the accuracy of private training over eight owners.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from colluders import accuracy_by_colluders
from jobs import BATCH, NETWORK, finished, run_job, run_peer, spread, step_seconds, timed, write_files
from memory import peak_memory
from shapes import convolutional, dense
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score

from mpc_service.local import LocalConsortium

TREES = {"kind": "trees", "trees": 30, "depth": 4, "bins": 32, "learning_rate": 0.2}
CNN = {
    "kind": "cnn",
    "convolutions": [{"channels": 16, "kernel": 5, "stride": 2}, {"channels": 32, "kernel": 3}],
    "pool": "average",
    "activation": "tanh",
    "hidden": [32],
}
CNN_STEPS, PREDICTED = 40, 10_000


def trees(folder, options):
    """The table has the credit table's 23 numbers. Both times are for training and scoring the holdout."""
    for rows in options.rows:
        random = np.random.default_rng(0)
        inputs = pd.DataFrame(random.lognormal(0, 1, (rows, 23)).round(2)).add_prefix("x")
        label = 1 * (np.sin(inputs.x0) + (inputs.x1 > 1) * np.log1p(inputs.x2) + random.logistic(size=rows) > 2)
        used, files = rows * 4 // 5, {f"party{rank}": folder / f"{rank}.csv" for rank in range(2)}
        for rank, file in enumerate(files.values()):
            inputs.assign(y=label)[rank::2].to_csv(file, index=False)
        plain = HistGradientBoostingClassifier(
            max_iter=30, max_depth=4, max_bins=32, learning_rate=0.2, early_stopping=False, max_leaf_nodes=None
        )

        def fit(plain=plain, inputs=inputs, label=label, used=used):
            return roc_auc_score(label[used:], plain.fit(inputs[:used], label[:used]).decision_function(inputs[used:]))

        auc, seconds = map(statistics.median, zip(*(timed(fit) for _ in range(5)), strict=True))
        with LocalConsortium(files, "data") as consortium, peak_memory(consortium.processes, 10) as peaks:
            result = finished(consortium, {"data": {"label": {"column": "y", "type": "binary"}}, "model": TREES})
        print(
            f"Trees on {rows:,} rows: {result.cost.seconds:.1f} s, {result.cost.seconds / seconds:.0f} times "
            f"scikit-learn's {seconds:.3f} s. {result.cost.rounds:,} rounds, {result.cost.bytes / 1e9:.1f} GB sent, "
            f"{max(peaks.values()) / 1e9:.2f} GB at a node. AUC {result.metrics.auc:.3f} beside {auc:.3f}."
        )


def cnn(folder, options):
    net, images = convolutional(torch.nn, torch.nn.Tanh), torch.randn(BATCH, 1, 28, 28)
    optimiser, labels = torch.optim.SGD(net.parameters(), 0.05, 0.9), torch.randint(10, (BATCH,))

    def step():
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(net(images), labels).backward()
        optimiser.step()

    files, ours, crypten = write_files(folder, (28, 28), 10, 2, CNN_STEPS * BATCH), [], []
    data = {"holdout": 0, "label": {"column": "y", "type": "category"}}
    for _ in range(options.runs):
        with LocalConsortium(files, "data") as consortium:
            cost = finished(
                consortium, {"data": data, "model": CNN, "training": {"epochs": 1, "batch_size": BATCH}}
            ).cost
        ours.append(step_seconds(cost))
        crypten.append(run_peer(sys.executable, "crypten_peer.py", "cnn", 2, BATCH, 3, 10))
    traffic = f"{cost.training_rounds / cost.steps:.0f} rounds, {cost.training_bytes / cost.steps / 1e6:.0f} MB"
    report(f"A CNN's step ({traffic})", ours, crypten, step)


def prediction(folder, options):
    """The model stays as shares. Our time is the whole job's, with reading, sharing and writing the rows."""
    files, ours, crypten = write_files(folder, NETWORK[:1], NETWORK[-1], 2, PREDICTED), [], []
    for _ in range(options.runs):
        with LocalConsortium(files, "data") as consortium:
            model = run_job(consortium, NETWORK, 0, release="none").model.id
            ours.append(finished(consortium, {"task": "predict", "model": {"id": model}}).cost.seconds)
        crypten.append(10 * run_peer(sys.executable, "crypten_peer.py", "predict", 2, PREDICTED // 10, 3, *NETWORK))
    net, rows = dense(torch.nn, NETWORK).requires_grad_(False), torch.randn(PREDICTED, NETWORK[0])
    report(f"Predicting {PREDICTED:,} rows", ours, crypten, lambda: net(rows))


def report(what, ours, crypten, plain):
    time.sleep(1)  # The peer's processes are still ending.
    clear = [timed(plain)[1] for _ in range(21)][1:]
    print(
        f"{what}: {spread(ours)} ms. CrypTen {spread(crypten)} ms, "
        f"{statistics.median(crypten) / statistics.median(ours):.1f} times ours. torch {spread(clear)} ms."
    )


def main():
    timings = {"trees": trees, "cnn": cnn, "prediction": prediction}
    cases = timings | {"colluders": accuracy_by_colluders}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", choices=cases, nargs="+", default=timings)
    parser.add_argument("--rows", type=int, nargs="+", default=[30_000, 300_000], help="for the trees")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--data", type=Path, help="for colluders: the folder that has adult/ and mnist/")
    parser.add_argument("--private-rows", type=int, help="for colluders: use only so many training rows")
    options = parser.parse_args()
    if "colluders" in options.cases and not options.data:
        parser.error("the case colluders needs --data")
    with tempfile.TemporaryDirectory() as folder:
        for case in options.cases:
            cases[case](Path(folder), options)


if __name__ == "__main__":
    main()
