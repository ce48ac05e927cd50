"""Tables that are read in batches and kept on the disk, and the limits on the jobs that use them."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
from support.cluster import enrol_with_data, plan_of
from support.files import cells_of, save
from support.oracles import BINARY, job, private, statistics

from mpc_service.common import spool
from mpc_service.common.reading import rows
from mpc_service.common.reading.doubts import review
from mpc_service.common.reading.reader import read_source
from mpc_service.common.reading.settings import Settings
from mpc_service.common.spool import Spool, spooling_in
from mpc_service.contract import limits
from mpc_service.contract.errors import DataError, JobError
from mpc_service.contract.job.schema import Column, Schema
from mpc_service.contract.models.scaling import INVERSE_UNIT
from mpc_service.contract.validation.plans import check_memory
from parties.data.draft import draft_table
from parties.data.fingerprints import row_fingerprints
from parties.data.report import report
from parties.data.snapshot import TableOptions, serialise_snapshot
from parties.node.vault import Vault

ROWS = 1500
_RANDOM = np.random.default_rng(0)
# Only the last row says how `grams` and `day` are to be read, and that `mixed` has a word.
TABLE = pd.DataFrame(
    {
        "grams": [f"{number},{number:03}" for number in _RANDOM.integers(1, 999, ROWS)],
        "dose": ["1,250"] * (ROWS - 1) + ["0,5"],
        "day": ["01/02/2020"] * (ROWS - 1) + ["13/02/2020"],
        "mixed": [*map(str, _RANDOM.integers(100, size=ROWS - 1)), "lost"],
        "ward": _RANDOM.choice(["Zürich", " zürich", "Bern", "?", ""], ROWS),
        "pounds": _RANDOM.choice([150, 160, 170, 999], ROWS),
    }
).iloc[[*range(ROWS), 7]]


def written(folder, suffix):
    path = folder / f"table{suffix}"
    if suffix == ".parquet":
        TABLE.to_parquet(path, index=False, row_group_size=100)
    else:
        path.write_text(TABLE.to_csv(index=False, sep=";") + "1;2\nTotal;;;;;5\n", encoding="utf-8")
    conversions = save(folder, "map.yaml", "pounds: {name: kg, times: 0.45}")
    decimal = "comma" if suffix == ".parquet" else None  # Only a text file's columns speak for each other.
    return Settings(file=path, skip_failed=True, decimal=decimal).changed(map=conversions)


def spool_files():
    """The folder of each file without a name that this process has open."""
    links = [Path(f"/proc/self/fd/{descriptor}") for descriptor in range(psutil.Process().num_fds() + 20)]
    targets = [link.readlink() for link in links if os.path.lexists(link)]
    return [target.parent for target in targets if target.name.endswith(" (deleted)")]


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
@pytest.mark.parametrize("memory_bytes", [0, 30_000])
def test_a_table_is_the_same_whatever_the_batches_and_the_memory(tmp_path, monkeypatch, suffix, memory_bytes):
    def all_that_is_seen():
        source = read_source(settings)
        schema, doubts = draft_table(source)
        messages = [*report(source, schema), *review(doubts)]
        return source, [cells_of(source), schema, messages, b"".join(serialise_snapshot(source, "exact"))]

    settings = written(tmp_path, suffix)
    _, whole = all_that_is_seen()
    assert (whole[0]["dose"][0], whole[0]["day"][0]) == ("1.25", "2020-02-01")
    assert whole[0]["grams"][0] == TABLE.grams.iloc[0].replace(",", ".").rstrip("0")
    monkeypatch.setattr(rows, "_BLOCK_CELLS", 1)
    monkeypatch.setattr(spool, "MEMORY_BYTES", memory_bytes)
    (folder := tmp_path / "node").mkdir()
    with spooling_in(folder):
        source, in_batches = all_that_is_seen()
    assert in_batches == whole
    assert folder in spool_files()
    assert not any(folder.iterdir())
    del source
    assert folder not in spool_files()


def test_nothing_is_written_to_a_folder_that_nobody_named(monkeypatch):
    monkeypatch.setattr(spool, "MEMORY_BYTES", 0)
    assert isinstance(Spool().keep(np.arange(9)), np.ndarray)


def test_spooled_rows_are_read_as_an_arrays_are(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "MEMORY_BYTES", 0)
    with spooling_in(tmp_path):
        shared = Spool()
    expected = np.zeros((10, 3), np.float32)
    spooled, after = shared.zeros((10, 3), np.float32), shared.keep(np.arange(5))
    expected[4:9] = spooled[4:9] = _RANDOM.random((3, 5)).T
    for run in (slice(None), slice(3, 5), slice(8, 99), slice(20, 30), slice(7, 2)):
        np.testing.assert_array_equal(spooled[run], expected[run], strict=True)
    assert after[:].tolist() == [0, 1, 2, 3, 4]


def test_a_large_snapshot_has_the_cells_and_the_fingerprints_of_a_small_one(tmp_path, monkeypatch):
    def stored(name):
        offer = vault.add(name, source, settings, draft_table(source).schema, handling=TableOptions(duplicates="exact"))
        snapshot = vault.read(name, offer.fingerprint)
        cells = {name: column.spellings.take(column.codes).to_pylist() for name, column in snapshot.all_columns()}
        repeats = np.flatnonzero(snapshot.repeats(np.zeros(len(snapshot), np.int64))).tolist()
        return offer.fingerprint, [cells, snapshot.lines.tolist(), repeats, row_fingerprints(snapshot).tolist()]

    vault = Vault(enrol_with_data(tmp_path, TABLE[["pounds"]], TABLE[["pounds"]])[0])
    source = read_source(settings := written(tmp_path, ".csv"))
    small_file, small = stored("small")
    monkeypatch.setattr(limits, "ROWS", 100)
    monkeypatch.setattr(spool, "MEMORY_BYTES", 0)
    large_file, large = stored("large")
    assert large_file != small_file
    assert large == small
    assert ROWS in large[2]


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
@pytest.mark.parametrize("limit", ["LARGE_ROWS", "LARGE_CELLS", "FILE_BYTES"])
def test_a_table_that_is_read_by_columns_has_limits_too(tmp_path, monkeypatch, suffix, limit):
    settings = written(tmp_path, suffix)
    monkeypatch.setattr(limits, limit, 1000)
    with pytest.raises(DataError, match=r"pass(es)? the limit of .*1,000"):
        read_source(settings)


def planned(spec, rows=10_000_000, width=20):
    number = Column(type="number", range=(0, 100), complete=True)
    columns = {f"x{place}": number for place in range(width)}
    columns["y"] = Column(type="number", range=(0, 2), values=["0", "1"], complete=True)
    columns["grade"] = Column(type="category", values=list("abc"))
    spec = spec | {"data": spec["data"] | ({"exclude": ["grade"]} if "model" in spec else {})}
    return plan_of(spec, {party: {"data": Schema(rows=rows, columns=columns)} for party in ("north", "south")})


@pytest.mark.parametrize("kind", ["linear", "logistic"])
def test_a_plain_regression_may_be_large_on_a_node_of_four_gigabytes(kind):
    plan = planned(job(kind, model={"l2": 1}), 15_000_000)
    assert plan.is_large
    assert plan.model.by_newton
    check_memory(plan, "north", 4 * 10**9)
    with pytest.raises(JobError, match="32,000,000 rows and the limit is 30,000,000"):
        planned(job(kind), 16_000_000)
    with pytest.raises(JobError, match=f"cells and the limit is {limits.LARGE_CELLS:,}"):
        planned(job(kind), width=60)


@pytest.mark.parametrize(
    ("spec", "fix"),
    [
        (job("logistic", holdout=0.2), "set data.holdout to 0"),
        (job("logistic", model={"errors": "robust"}, holdout=0.1), "remove model.errors and set data.holdout to 0"),
        (job("logistic", model={"firth": True}), "remove model.firth"),
        (job("logistic", model={"class_weight": "balanced"}), "remove model.class_weight"),
        (job("linear", weights={"column": "x0", "range": [1, 100]}), "remove data.weights"),
        (job("linear", offset="x0"), "remove data.offset"),
        (job("linear", group="x0"), "remove data.group"),
        (job("linear", folds=5), "remove data.folds"),
        (job("linear", distinct="x0"), "remove data.distinct"),
        (job("logistic", training={"epochs": 1}), "fit by Newton's method"),
        (private(job("logistic")), "remove privacy"),
        (job("poisson", {"column": "y", "type": "number"}), "train a linear regression"),
        (job("mlp", BINARY), "train a linear regression"),
        (statistics({"mean": {"kind": "mean", "column": "x0"}}), "train a linear regression"),
    ],
)
def test_every_other_job_keeps_the_lower_limit_and_is_told_how_to_pass_it(spec, fix):
    with pytest.raises(JobError, match=f"2,200,000 rows and the limit is 2,000,000.*use fewer, or {fix}"):
        planned(spec, 1_100_000)


@pytest.mark.parametrize(("events", "warns"), [(100, True), (10_000, False)])
def test_a_large_fit_of_very_rare_events_has_a_warning(events, warns):
    model = planned(job("logistic"), width=1).model
    size = 2**25
    opened = {
        "size": np.array(size),
        "tallies": np.array([20_000_000]),
        "spread": np.full(
            (1, 2), np.sqrt(size / INVERSE_UNIT / events)
        ),  # Each standard error is about 1 / sqrt(events).
        "kept": np.ones(2),
        "separated": np.zeros((1, 2)),
        "intercept_scale": np.array(1),
        "fit": np.array(0),
    }
    assert bool(model.kind.fit_statistics(model.card, opened).warnings) == warns
