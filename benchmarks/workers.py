"""The busiest worker's processor time, for 1, 2, 4 and 8 workers at each node. The main process counts as one.

That is no speed-up: it is the least that a job could take with a core for each worker. docs/scale.md has the figures.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from jobs import NETWORK, finished, markdown, run_job, write_files
from rich.console import Console

from mpc_service.client.local_members import PRELOADED_MODULES
from mpc_service.local import LocalConsortium

WORDS = ["patient", "seen", "with", "fever", "cough", "pain", "after", "fall", "sent", "home", "for", "review"]
BINARY = {"column": "y", "type": "binary"}


class WithWorkers(LocalConsortium):
    def __init__(self, files, workers):
        super().__init__(files, "data")
        self._workers = workers

    def _launch(self, name, *options):
        more = [] if name == "frontend" else [f"--workers={self._workers}", "--threads=1"]
        super()._launch(name, *options, *more)


def write_tables(folder, table):
    files = {f"party{rank}": folder / f"party{rank}.parquet" for rank in range(2)}
    for rank, path in enumerate(files.values()):
        table[rank::2].to_parquet(path, index=False)
    return files


def numbers(folder, rows, columns=10):
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(rows, columns)).clip(-5, 5)).add_prefix("x")
    features = {name: {"type": "number", "range": [-5, 5]} for name in table}
    return write_tables(folder, table.assign(y=1 * (table.x0 + random.logistic(size=rows) > 0))), features


def regression(folder, scale):
    files, features = numbers(folder, int(2_000_000 * scale))
    job = {"data": {"holdout": 0, "features": features, "label": BINARY}, "model": {"kind": "logistic"}}
    return files, lambda consortium: finished(consortium, job)


def statistics(folder, scale):
    files, features = numbers(folder, int(2_000_000 * scale), columns=2)
    bins = {name: own | {"bins": list(range(-4, 5))} for name, own in features.items()}
    asked = {name: {"kind": "histogram", "column": name} for name in features}
    job = {"task": "statistics", "data": {"features": bins}, "statistics": asked, "privacy": {"epsilon": 1}}
    return files, lambda consortium: finished(consortium, job)


def trees(folder, scale):
    """With this many bins the rows come to eight runs, each of which a worker keeps."""
    files, features = numbers(folder, int(104_000 * scale), columns=20)
    model = {"kind": "trees", "trees": 3, "depth": 3, "bins": 128}
    job = {"data": {"holdout": 0, "features": features, "label": BINARY}, "model": model}
    return files, lambda consortium: finished(consortium, job)


def prediction(folder, scale):
    """The network is trained in the clear, which is quick, and then applied on shares."""
    files, features = numbers(folder, int(60_000 * scale))
    job = {
        "data": {"holdout": 0, "features": features, "label": BINARY},
        "model": {"kind": "mlp", "hidden": [128, 128]},
        "training": {"epochs": 1, "batch_size": 2048},
        "privacy": {"epsilon": 8},
    }

    def run(consortium):
        finished(consortium, {"task": "predict", "model": {"id": finished(consortium, job).model.id}})

    return files, run


def gradients(folder, scale):
    files = write_files(folder, NETWORK[:1], NETWORK[-1], 2, int(60_000 * scale))
    batch = int(30_000 * scale)
    return files, lambda consortium: run_job(consortium, NETWORK, 0, {"epsilon": 8}, epochs=10, batch_size=batch)


def embedding(folder, scale):
    random = np.random.default_rng(0)
    rows = int(6_000 * scale)
    texts = [" ".join(random.choice(WORDS, 40)) for _ in range(rows)]
    files = write_tables(folder, pd.DataFrame({"text": texts, "y": random.integers(2, size=rows)}))
    data = {"holdout": 0, "features": {"text": {"type": "text", "encoder": "minilm"}}, "label": BINARY}
    job = {"data": data, "model": {"kind": "logistic"}, "training": {"epochs": 1}, "privacy": {"epsilon": 8}}
    return files, lambda consortium: finished(consortium, job)


CASES = {case.__name__: case for case in (regression, statistics, trees, prediction, gradients, embedding)}


def measure(files, run, workers):
    """For the whole job and for its passes, the seconds of each worker of each node."""
    with (
        mock.patch.dict(PRELOADED_MODULES, parties=[*PRELOADED_MODULES["parties"], "worker_meters"]),
        mock.patch.dict(os.environ, PYTHONPATH=str(Path(__file__).parent)),
        WithWorkers(files, workers) as consortium,
    ):
        run(consortium)
        nodes = [json.loads(path.read_text()) for path in consortium.home.glob("*/workers.json")]
    return {part: [seconds for node in nodes for seconds in node[part]] for part in ("job", "passes")}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--workers", nargs="+", type=int, default=[1, 2, 4, 8])
    parser.add_argument("--scale", type=float, default=1, help="A factor on the number of rows.")
    options = parser.parse_args()
    table = markdown("job", "workers", "busiest, whole job", "ratio", "busiest, passes", "ratio", "all workers")
    table.caption = "Seconds of processor time, and their ratio to those of the first line."
    for name in options.cases:
        with tempfile.TemporaryDirectory() as folder:
            files, run = CASES[name](Path(folder), options.scale)
            first = None
            for workers in options.workers:
                times = measure(files, run, workers)
                first = first or times
                busiest = [(f"{max(own):.1f}", f"{max(own) / max(first[part]):.2f}") for part, own in times.items()]
                table.add_row(name, str(workers), *busiest[0], *busiest[1], f"{sum(times['job']):.1f}")
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
