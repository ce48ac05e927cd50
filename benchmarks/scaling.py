"""Plots time against parties, rows and latency, for docs/benchmark.md."""

import argparse
import tempfile
from pathlib import Path

import links
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from jobs import BATCH, MEGABITS, NETWORK, finished, run_job, step_seconds, write_files

from mpc_service.local import LocalConsortium


def by_parties(folder, parties):
    with LocalConsortium(write_files(folder, NETWORK[:1], NETWORK[-1], parties, 30 * BATCH), "data") as consortium:
        return step_seconds(run_job(consortium, NETWORK, 0).cost)


def by_rows(folder, rows):
    random, files = np.random.default_rng(0), {name: folder / f"{name}.csv" for name in ("north", "south")}
    for file in files.values():
        table = pd.DataFrame(random.normal(size=(rows // 2, 10)).round(3)).add_prefix("x")
        table.assign(y=1 * (table.x0 + random.logistic(size=len(table)) > 0)).to_csv(file, index=False)
    job = {"data": {"holdout": 0, "label": {"column": "y", "type": "binary"}}, "model": {"kind": "logistic"}}
    with LocalConsortium(files, "data") as consortium:
        return finished(consortium, job).cost.seconds


def by_latency(folder, milliseconds):
    files = write_files(folder, NETWORK[:1], NETWORK[-1], 2, 10 * BATCH)
    with links.DistantConsortium(files, milliseconds / 1e3, MEGABITS) as consortium:
        return step_seconds(run_job(consortium, NETWORK, 0).cost)


PLOTS = [
    (by_parties, [2, 3, 4, 6, 8], "parties, on one machine", "A step of 784-128-128-10", "linear"),
    (by_rows, [1_000, 10_000, 100_000], "rows of 10 columns", "A whole logistic regression", "log"),
    (by_latency, [0, 10, 20, 40, 80], f"round trip in ms, at {MEGABITS} Mbit/s", "A step of 784-128-128-10", "linear"),
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "docs/scaling.svg")
    options = parser.parse_args()
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "scaling"})
    figure, panels = plt.subplots(1, len(PLOTS), figsize=(11, 3.2), layout="constrained")
    with tempfile.TemporaryDirectory() as folder:
        for panel, (measure, places, across, title, scale) in zip(panels, PLOTS, strict=True):
            seconds = [measure(Path(folder), place) for place in places]
            print(f"{title}, by {across}:", *(f"{x}: {y:.2f} s." for x, y in zip(places, seconds, strict=True)))
            panel.plot(places, seconds, "o-")
            for point in zip(places, seconds, strict=True):
                panel.annotate(f"{point[1]:.2f}", point, xytext=(0, 6), textcoords="offset points", ha="center")
            panel.set(title=title, xlabel=across, ylabel="seconds", xscale=scale, yscale=scale)
            panel.margins(0.12, 0.15)
    figure.savefig(options.out, metadata={"Creator": None, "Date": None})


if __name__ == "__main__":
    main()
