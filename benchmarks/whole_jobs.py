"""Times whole jobs, and a network's step, beside the released baseline. The two take turns, on the same files."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from jobs import BATCH, STEADY_EPOCHS, markdown
from rich.console import Console
from ruamel.yaml import YAML

NEVER = 1e6  # Seconds between samples of the memory, where those would disturb the timing.


def given_job(data, name):
    job = YAML(typ="safe").load(data / "jobs" / name)
    del job["data"]["dataset"]
    return job


def saved(folder, tables):
    files = {f"party{rank}": folder / f"party{rank}.csv" for rank in range(len(tables))}
    for table, file in zip(tables, files.values(), strict=True):
        table.to_csv(file, index=False)
    return files


def images(folder, data, rows):
    mnist = np.load(data / "data/mnist/mnist.npz")
    files = {f"party{rank}": folder / f"party{rank}.npz" for rank in range(2)}
    for rank, file in enumerate(files.values()):
        np.savez(file, x=mnist["x_train"][rank:rows:2], y=mnist["y_train"][rank:rows:2])
    return files


def epoch(folder, data):
    return images(folder, data, 60_000), [given_job(data, "mnist.yaml")]


def step(folder, data):
    job = given_job(data, "mnist.yaml")
    job["data"]["holdout"] = 0
    job["training"]["epochs"] = STEADY_EPOCHS
    return images(folder, data, 25 * BATCH), [job]


def prediction(folder, data):
    job = given_job(data, "mnist.yaml") | {"release": "none"}
    return images(folder, data, 10_000), [job, {"task": "predict"}]


def trees_by_columns(folder, data):
    table = pd.read_csv(data / "data/credit/credit.csv")
    payments = [name for name in table if name.startswith("PAY")]
    tables = [table[["ID", *payments]][500:], table.drop(columns=payments)[:-500][::-1]]
    return saved(folder, tables), [given_job(data, "credit-trees.yaml")]


def trees_by_rows(folder, data):
    table = pd.read_csv(data / "data/credit/credit.csv").drop(columns="ID")
    job = given_job(data, "credit-trees.yaml")
    del job["data"]["split"], job["data"]["id"]
    return saved(folder, [table[::2], table[1::2]]), [job]


CASES = {case.__name__: case for case in (epoch, step, prediction, trees_by_columns, trees_by_rows)}


def run(python, files, jobs, sampling=NEVER):
    case = json.dumps({"files": files, "jobs": jobs, "sampling": sampling}, default=str)
    command = [python, Path(__file__).with_name("one_job.py"), case]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, cwd=tempfile.gettempdir()).stdout
    return json.loads(printed.splitlines()[-1])


def compare(folder, options):
    table = markdown("job", "release", "s", "times as fast", "rounds", "MB", "MB a step", "AUC or accuracy")
    table.caption = f"The median and range of {options.runs} runs. The case `step` is one step's, in ms."
    pythons = {"baseline": options.baseline_python.absolute(), "this": sys.executable}
    for name in filter(options.cases.__contains__, CASES):
        files, jobs = CASES[name](folder, options.data)
        turns = [
            {release: run(python, files, jobs) for release, python in pythons.items()} for _ in range(options.runs)
        ]
        medians = {}
        for release in pythons:
            costs = [of_one_step(turn[release]) if name == "step" else turn[release] for turn in turns]
            times = [cost["seconds"] for cost in costs]
            medians[release] = statistics.median(times)
            cost = costs[-1]
            table.add_row(
                name,
                release,
                f"{medians[release]:.1f} ({min(times):.1f}-{max(times):.1f})",
                f"{medians['baseline'] / medians[release]:.2f}",
                f"{cost['rounds']:,.0f}",
                f"{cost['bytes'] / 1e6:,.1f}",
                f"{cost['bytes'] / max(1, cost['steps']) / 1e6:.2f}",
                f"{statistics.median(cost['quality'] or 0 for cost in costs):.3f}",
            )
    return table


def of_one_step(cost):
    per_step = {name: cost[f"training_{name}"] / cost["steps"] for name in ("seconds", "rounds", "bytes")}
    return cost | per_step | {"seconds": per_step["seconds"] * 1e3, "steps": 1}


def large_trees(folder):
    """The baseline refuses this job."""
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.lognormal(0, 1, (100_000, 100)).round(3)).add_prefix("x")
    table["y"] = 1 * (np.sin(table.x0) + (table.x1 > 1) * np.log1p(table.x2) + random.logistic(size=len(table)) > 1)
    job = {"data": {"label": {"column": "y", "type": "binary"}}, "model": {"kind": "trees"}}
    cost = run(sys.executable, saved(folder, [table[::2], table[1::2]]), [job], sampling=3)
    return (
        f"Default trees on 100,000 rows of 100 columns: {cost['seconds']:.0f} s, {cost['rounds']:,} rounds, "
        f"{cost['bytes'] / 1e9:.1f} GB sent, {cost['memory'] / 1e9:.2f} GB at a node, AUC {cost['quality']:.3f}."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that has data/ and jobs/")
    parser.add_argument("--baseline-python", type=Path, required=True, help="the Python of the baseline's environment")
    parser.add_argument("--cases", choices=[*CASES, "large_trees"], nargs="+", default=[*CASES, "large_trees"])
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if CASES.keys() & options.cases:
            Console(width=140).print(compare(Path(folder), options))
        if "large_trees" in options.cases:
            print(large_trees(Path(folder)))


if __name__ == "__main__":
    main()
