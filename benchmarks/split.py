"""Where the processor time of a step goes, and how near the matrix product is to this processor's limit."""

import functools
import json
import os
import timeit
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from jobs import BATCH, NETWORK, markdown, run_job, write_files

from mpc_service.client.local_members import PRELOADED_MODULES
from mpc_service.local import LocalConsortium
from parties.engine.kernel import _STRIP_BYTES
from parties.engine.matmul import _TILINGS, matmul

NODES = ["party0", "party1", "dealer"]
STEPS = 400


def metered(folder, widths, batch):
    """By node, what `meters` found over the steps of an ordinary job."""
    with (
        mock.patch.dict(PRELOADED_MODULES, parties=[*PRELOADED_MODULES["parties"], "meters"]),
        mock.patch.dict(os.environ, PYTHONPATH=str(Path(__file__).parent)),
        LocalConsortium(write_files(folder, widths[:1], widths[-1], 2, STEPS * batch // 8), "data") as consortium,
    ):
        steps = run_job(consortium, widths, 0, epochs=8, batch_size=batch, learning_rate=batch / 1280).cost.steps
        return steps, [json.loads((consortium.home / name / "meters.json").read_text()) for name in NODES]


def split_step(folder):
    """Python's part is the time outside products and transport of the same step on arrays of a few values."""
    (steps, full), (bare_steps, bare) = metered(folder, NETWORK, BATCH), metered(folder, [2, 2, 2, NETWORK[-1]], 2)
    table = markdown("processor ms a step", "products", "kernels", "transport", "Python", "all", "MB early", "MB last")
    for name, own, least in zip(NODES, full, bare, strict=True):
        parts = {part: seconds / steps * 1e3 for part, seconds in own["seconds"].items()}
        python = least["seconds"]["rest"] / bare_steps * 1e3
        times = parts["products"], parts["rest"] - python, parts["transport"], python, sum(parts.values())
        table.add_row(name, *(f"{ms:.1f}" for ms in times), *(f"{size / 1e6:.0f}" for size in own["resident"]))
    table.caption = f"Memory is a worker's, after a tenth of {steps} steps and after the last."
    return table


def product_speed():
    """The limit is the same multiplications and additions on one strip, which never leaves the nearest cache."""
    torch.set_num_threads(1)
    left, right = (np.random.default_rng(0).integers(2**63, size=shape) for shape in ((BATCH, 784), (784, 128)))
    lanes = _TILINGS[8].columns
    depth = _STRIP_BYTES // (8 * lanes)
    cases = [
        (matmul, left, right),
        (matmul, np.broadcast_to(left[0, :depth], (2048, depth)), right[:depth, :lanes].copy()),
        (torch.matmul, torch.from_numpy(left), torch.from_numpy(right)),
    ]
    # They take turns, since a shared machine's speed changes from one second to the next.
    turns = [[min(timeit.repeat(functools.partial(*case), number=1, repeat=5)) for case in cases] for _ in range(50)]
    ours, limit, torchs = [a.shape[0] * b.shape[0] * b.shape[1] for _, a, b in cases] / np.min(turns, 0) / 1e9
    return f"The first layer's product on one core: {ours:.1f} GMAC/s, of a limit of {limit:.1f}. torch: {torchs:.1f}."
