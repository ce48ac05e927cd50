"""Records what each node sees of a job, with or without a planted fault, and checks that it looks uniform."""

import contextlib
import inspect
import traceback
from collections import defaultdict
from unittest import mock

import numpy as np
import pandas as pd
from scipy import stats

from parties.engine.randomness import Stream
from parties.engine.session import Session
from parties.transport.mesh import Mesh
from support.cluster import recording, work
from support.oracles import job

ROWS = 60
FEATURES = {name: {"type": "number", "range": [0, 1e6]} for name in "ab"}
JOBS = {
    "logistic": job("logistic", features=FEATURES, holdout=0.25, training={"iterations": 1}),
    "network": job(
        "mlp",
        {"column": "y", "type": "category", "values": [0, 1, 2]},
        {"hidden": [8]},
        {"epochs": 2, "batch_size": 64},
        features=FEATURES,
        holdout=0.25,
    ),
    "array": job(
        "mlp",
        model={"hidden": [4]},
        training={"epochs": 2, "batch_size": 64},
        features={"x": {"type": "array", "shape": [3, 3], "range": [0, 1e6]}},
        holdout=0.25,
    ),
    "grouped": job("linear", features=FEATURES, group="g", holdout=0.25),
    "trees": job("trees", model={"trees": 2, "depth": 2, "bins": 4, "leaf_rows": 1}, features=FEATURES, holdout=0.25),
    "cox": job(
        "cox",
        {"column": "b", "type": "survival", "event": "y", "range": [0, 1e6], "step": 2e5},
        training={"iterations": 1},
        features={"a": FEATURES["a"]},
        holdout=0.25,
    ),
    **{
        pool: job(
            "cnn",
            model={"convolutions": [{"channels": 2, "kernel": 2, "padding": 1}], "pool": pool, "activation": "tanh"},
            training={"epochs": 2, "batch_size": 64, "optimizer": optimizer},
            features={"x": {"type": "array", "shape": [3, 3], "range": [0, 1e6]}},
        )
        for pool, optimizer in (("max", "adam"), ("average", "sgd"))
    },
}
LINKED = job("linear", {"column": "y", **FEATURES["b"]}, features={"a": FEATURES["a"]}, split="columns", id="id")


def constant(value, label=0):
    return pd.DataFrame({"a": [value] * ROWS, "b": value, "y": label, "g": np.arange(ROWS) // (2 + 5 * label)})


def sabotage(fault):
    """Leave out the masks that one function draws, use each mask again, or skip the last sharing of zero."""
    mask, draw, kept = Session.mask_parts, Stream.draw, {}

    def faulty(session, shape, *args, **kwargs):
        drawn = mask(session, shape, *args, **kwargs)
        if fault == "reuse":
            return [part.copy() for part in kept.setdefault((shape, drawn[0].dtype), drawn)]
        if fault == "16 bits":
            return [part * (part.dtype != np.int16) for part in drawn]
        names = (frame.f_code.co_name for frame, _ in traceback.walk_stack(inspect.currentframe().f_back))
        caller = next(name for name in names if not name.startswith(("<", "mask")))
        return [part * 0 for part in drawn] if caller == fault else drawn

    def faulty_draw(stream, *args):
        is_input = any(frame.f_code.co_name == fault for frame, _ in traceback.walk_stack(inspect.currentframe()))
        return draw(stream, *args) * (not is_input)

    if fault == "share_rows":  # The dealer draws these masks from the streams themselves.
        return mock.patch.object(Stream, "draw", faulty_draw)
    if fault in ("_mask", "fill"):
        return mock.patch(
            "parties.engine.randomness.Stream.rows",
            lambda _, index, width: np.zeros_like(np.empty((len(np.arange(10**4)[index]), width), np.int64)),
        )
    if fault == "zero":
        return mock.patch.object(Session, "zero", lambda _, shape: np.zeros(shape, np.int64))
    return mock.patch.object(Session, "mask_parts", faulty) if fault else contextlib.nullcontext()


def record(cluster, kind, tables, fault=None):
    """The plan of one of the jobs above, and what `record_plan` gives for it."""
    if kind in ("max", "average", "array"):
        tables = [{"x": np.tile(table[["a"]], 9).reshape(-1, 3, 3), "y": table.y.to_numpy(float)} for table in tables]
    spec = (JOBS | {"linked": LINKED})[kind]
    # With a code for missing numbers no column counts as complete, so tables with and without gaps get one plan.
    plan = cluster.plan(spec | {"data": spec["data"] | {"missing": [-1]}}, tables)
    return plan, record_plan(cluster, plan, lambda: sabotage(fault))


def record_plan(cluster, plan, planted=contextlib.nullcontext):
    """For each node: the messages that it received, what it opened, the requests that it served, and its outcome."""

    def task(home):
        opened, requests, open_, pull = [], [], Session.open, Mesh.Pull

        def noting_open(session, tag, shares, xor=False):
            values = open_(session, tag, shares, xor)
            opened.extend((f"opened {tag}", value.tobytes()) for value in values)
            return values

        def noting_pull(mesh, request, context):
            requests.append((request.attempt, request.version, len(request.digest), list(request.checkpoints)))
            return pull(mesh, request, context)

        with (
            recording() as received,
            planted(),
            mock.patch.object(Session, "open", noting_open),
            mock.patch.object(Mesh, "Pull", noting_pull),
        ):
            outcome = work(home, plan)
        assert not outcome.failure, outcome.failure
        view = [(f"{tag} from {rank}", data) for rank, tag, data in received] + opened
        return {"received": received, "view": view, "requests": requests, "outcome": outcome}

    return cluster.on_nodes(task)


def uneven_kinds(view):
    """The kinds of message in which a byte's value, or a word's bit, is too common. Chance does so once in 1e9."""
    by_kind = defaultdict(bytes)
    for kind, data in view:
        if not kind.startswith(("order", "opened order", "stop")):  # Permutations and the bit have their own tests.
            by_kind[kind] += data
    uneven = []
    for kind, data in by_kind.items():
        bits = np.unpackbits(np.frombuffer(data[: len(data) // 8 * 8], np.uint8)).reshape(-1, 64)
        octets = np.bincount(np.frombuffer(data, np.uint8), minlength=256)
        lumpy = stats.binom.sf(octets.max() - 1, len(data), 1 / 256) < 1e-13
        if lumpy or np.abs(bits.mean(0) - 0.5).max() > 3.8 / np.sqrt(len(bits)):
            uneven.append(kind)
    return uneven


def repeated_words(view):
    """With equal inputs, a mask that is used twice gives the same masked word twice."""
    kinds = "input", "rows", "opened mask", "opened tr", "opened store", "opened words", "opened wrap"
    words = np.frombuffer(
        b"".join(data[: len(data) // 8 * 8] for kind, data in view if kind.startswith(kinds)), np.int64
    )
    assert len(words) > 10_000
    return len(words) - len(np.unique(words))
