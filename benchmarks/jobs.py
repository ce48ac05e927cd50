"""Running and timing the benchmarks' jobs and their peers."""

import json
import statistics
import subprocess
import time
from pathlib import Path

import numpy as np
from rich import box
from rich.table import Table

from mpc_service.contract.validation.draft import Job

BATCH = 128
NETWORK = [784, 128, 128, 10]
STEADY_EPOCHS = 7  # From this many on, that network's table is standardised before the steps and not in them.
ROUND_TRIP, MEGABITS = 0.04, 352


def write_files(folder, shape, scores, parties, rows):
    """Bytes that a model can learn from. The cost of a job does not depend on its values."""
    random = np.random.default_rng(0)
    patterns = random.integers(0, 64, (max(2, scores), *shape), np.uint8)
    files = {f"party{rank}": folder / f"party{rank}.npz" for rank in range(parties)}
    for path in files.values():
        labels = random.integers(len(patterns), size=rows // parties)
        np.savez(path, x=patterns[labels] + random.integers(0, 192, (len(labels), *shape), np.uint8), y=labels)
    return files


def finished(consortium, job):
    *_, status = consortium.client.follow(consortium.client.submit(Job.model_validate(job)).id)
    if status.error:
        raise SystemExit(status.error.message)
    return consortium.client.result(status.id)


def run_job(consortium, widths, holdout, privacy=None, release="analyst", **training):
    many = widths[-1] > 1
    label = {"type": "category", "values": list(range(widths[-1]))} if many else {"type": "binary"}
    job = {
        "data": {
            "holdout": holdout,
            "features": {"x": {"type": "array", "shape": [widths[0]], "range": [0, 255]}},
            "label": {"column": "y", **label},
        },
        "model": {"kind": "mlp", "hidden": widths[1:-1]} if many else {"kind": "logistic"},
        "training": {"epochs": 1, "batch_size": BATCH, "learning_rate": 0.1} | training,
        "privacy": privacy,
        "release": release,
    }
    return finished(consortium, job)


def run_peer(python, script, *arguments):
    command = [python, Path(__file__).with_name(script), *map(str, arguments)]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return statistics.median(json.loads(printed.splitlines()[-1]))


def timed(work):
    started = time.perf_counter()
    return work(), time.perf_counter() - started


def spread(seconds):
    return f"{statistics.median(seconds) * 1e3:.1f} ({min(seconds) * 1e3:.1f}-{max(seconds) * 1e3:.1f})"


def step_seconds(cost):
    return cost.training_seconds / cost.steps


def markdown(*headings):
    return Table(*headings, box=box.MARKDOWN)
