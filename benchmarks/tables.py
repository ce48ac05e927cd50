"""Measures regressions, holdout metrics, quantiles and linking, beside their targets and statsmodels or pandas.

It ends with status 1 if a fit differs from the plaintext one. The jobs on public data need `--data`, a folder with the
`jobs` and `data` that the tests of public data use.
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import statsmodels.api as sm
from jobs import finished, markdown, timed
from links import DistantConsortium
from memory import peak_memory
from pyarrow import csv, parquet
from rich.console import Console
from statsmodels.duration.hazard_regression import PHReg

from mpc_service.contract.results.result import Result
from mpc_service.contract.validation.draft import Job, parse_job
from mpc_service.local import LocalConsortium

PARTIES = ["north", "south"]
BEFORE_THE_JOIN = ("starting", "reading", "linking")
BATCH_ROWS = 200_000
SLOW_LINK = 0.04, 100  # The round trip in seconds, and Mbit/s.
CREDIT_LABEL = {"column": "default.payment.next.month", "type": "binary", "negative": [0], "positive": [1]}


class Run(NamedTuple):
    """A job on large files, with its seconds and the peak bytes at any one node."""

    result: Result
    reading: float
    linking: float
    whole: float
    memory: int


def numbers(random, rows, prefix, count):
    return pd.DataFrame(random.normal(50, 10, (rows, count)).round(3)).add_prefix(prefix)


def written(folder, tables):
    files = {f"site{rank}": folder / f"site{rank}.csv" for rank in range(len(tables))}
    for file, table in zip(files.values(), tables, strict=True):
        table.to_csv(file, index=False)
    return files


def halves(folder, table):
    return list(written(folder, [table[::2], table[1::2]]).values())


def register(consortium, files):
    """The most memory that either owner's `data add` took. They run at the same time."""
    command = [sys.executable, "-m", "parties", "data", "add", "--yes", "--name=large"]
    running = {
        name: subprocess.Popen([*command, file, f"--home={consortium.home / name}"], stdout=subprocess.DEVNULL)
        for name, file in zip(PARTIES, files, strict=True)
    }
    with peak_memory(running, 0.5) as peaks:
        statuses = [process.wait() for process in running.values()]
    if any(statuses):
        raise SystemExit("A file was refused.")
    return max(peaks.values())


def run(folder, files, data, kind):
    """Register two large files, and run one job on them."""
    tiny = folder / "tiny.csv"
    tiny.write_text("a\n1\n")
    job = Job.model_validate({"data": {"dataset": "large", "holdout": 0, **data}, "model": {"kind": kind}})
    with LocalConsortium(dict.fromkeys(PARTIES, tiny), "tiny") as consortium:
        adding_memory, reading = timed(lambda: register(consortium, files))
        time.sleep(2)  # The nodes publish their schemas.
        with peak_memory(consortium.processes, 2) as peaks:
            started = time.perf_counter()
            linking = None
            for status in consortium.client.follow(consortium.client.submit(job).id):
                if not linking and status.progress and status.progress.stage not in BEFORE_THE_JOIN:
                    linking = time.perf_counter() - started
            whole = time.perf_counter() - started
        if status.error:
            raise SystemExit(status.error.message)
        return Run(consortium.client.result(status.id), reading, linking, whole, max(adding_memory, *peaks.values()))


def compared(result, parameters, errors):
    """The largest gap from the plaintext fit, in words. The benchmark ends if a fit is outside the bound."""
    model = result.model
    names = parameters.index
    ours = pd.Series({"const": model.intercept, **model.coefficients})[names]
    our_errors = pd.Series(model.standard_errors).rename({"intercept": "const"})[names]
    gap = ((ours - parameters).abs() / errors).max(skipna=False)
    ratio = (our_errors / errors - 1).abs().max(skipna=False)
    if not (gap < 0.05 and ratio < 0.02):
        raise SystemExit("The fit is not that of the plaintext table.")
    return f"within {gap:.0e} standard errors"


def traffic(cost):
    return f"{cost.bytes / 1e6:,.1f} MB, {cost.rounds:,} rounds, {cost.steps} steps"


def large_fit(name, target, done, parameters, errors, plain, log_likelihood):
    speed = f"{done.whole:.0f} s, {done.whole / plain:.1f} times statsmodels' {plain:.1f} s"
    found = f"{traffic(done.result.cost)}; {speed}; {done.memory / 1e9:.2f} GB a node"
    rounding = f"log-likelihood off by {abs(done.result.model.log_likelihood - log_likelihood):.1g}"
    return name, target, f"{found}; {compared(done.result, parameters, errors)}; {rounding}", ""


def wide(folder, options):
    """Logistic and linear regression on 50 columns."""
    random = np.random.default_rng(0)
    inputs = numbers(random, options.rows, "x", 50)
    signal = (inputs - 50) @ random.normal(0, 0.02, 50) + random.logistic(size=options.rows)
    for kind, label, model, target in [
        ("logistic", (signal > 0) * 1, sm.Logit, "3 GB, 3,000 rounds, 10 times statsmodels, 2 GB a node"),
        ("linear", signal.round(3), sm.OLS, "20 MB"),
    ]:
        files = halves(folder, inputs.assign(y=label))
        fit, plain = timed(lambda label=label, model=model: model(label, sm.add_constant(inputs)).fit(disp=0))
        done = run(folder, files, {"label": {"column": "y", "type": "binary" if model is sm.Logit else "number"}}, kind)
        yield large_fit(f"{kind.title()}, {options.rows:,} x 50", target, done, fit.params, fit.bse, plain, fit.llf)


def tall_batches(rows, rank):
    """One owner's rows, a batch at a time and the same in every call. One column has heavy tails, and one is rare."""
    slopes = np.random.default_rng(0).normal(0, 0.02, 20)
    for start in range(0, rows, BATCH_ROWS):
        count = min(BATCH_ROWS, rows - start)
        random = np.random.default_rng([rank, start])
        inputs = numbers(random, count, "x", 20)
        inputs["x0"] = (50 + 5 * random.standard_t(3, count)).round(3)
        inputs["x1"] = 50 + 25.0 * (random.random(count) < 1e-4)
        inputs["x2"] = (inputs.x2 + 5 * rank).round(3)
        signal = (inputs - 50) @ slopes - 0.5 + random.logistic(size=count)
        yield inputs.assign(y=(signal > 0) * 1)


def fit_in_batches(rows):
    """Newton's method on statsmodels' derivatives of each batch. Gives the estimates, their errors and the maximum."""
    first = next(tall_batches(rows, 0))
    parameters = sm.Logit(first.y, sm.add_constant(first.drop(columns="y"))).fit(disp=0).params
    while True:
        value, score, hessian = 0, 0, 0
        for batch in itertools.chain(tall_batches(rows, 0), tall_batches(rows, 1)):
            inputs = np.column_stack([np.ones(len(batch)), batch.drop(columns="y")])
            model = sm.Logit(batch.y.to_numpy(), inputs, hasconst=True, check_rank=False)
            value += model.loglike(parameters.to_numpy())
            score += model.score(parameters.to_numpy())
            hessian += model.hessian(parameters.to_numpy())
        step = np.linalg.solve(-hessian, score)
        parameters += step
        if score @ step < 1e-6:
            return parameters, pd.Series(np.sqrt(np.diag(np.linalg.inv(-hessian))), parameters.index), value


def tall(folder, options):
    """Logistic regression on 20 columns, from one CSV and one Parquet file. No process here holds a whole table."""
    rows = options.tall_rows // 2
    files = [folder / "north.csv", folder / "south.parquet"]
    schema = pa.Schema.from_pandas(next(tall_batches(1, 0)), preserve_index=False)
    for rank, open_writer in enumerate([csv.CSVWriter, parquet.ParquetWriter]):
        with open_writer(files[rank], schema) as writer:
            for batch in tall_batches(rows, rank):
                writer.write_table(pa.Table.from_pandas(batch, schema))
    done = run(folder, files, {"label": {"column": "y", "type": "binary"}}, "logistic")
    parameters, errors, log_likelihood = fit_in_batches(rows)
    found = (
        f"{traffic(done.result.cost)}; {done.reading:.0f} s to read and {done.whole:.0f} s for the job; "
        f"{done.memory / 1e9:.2f} GB a node; "
        f"{compared(done.result, parameters, errors)}; "
        f"log-likelihood off by {abs(done.result.model.log_likelihood - log_likelihood):.1g}"
    )
    yield f"Logistic, {2 * rows:,} x 20", "4 GB a node, and time in proportion to the rows", found, ""


def cox(folder, options):
    """Cox regression on 20 columns, with ten years of times in days."""
    random = np.random.default_rng(0)
    rows = options.rows // 10
    inputs = numbers(random, rows, "x", 20)
    times = random.exponential(2000 * np.exp(-(inputs - 50) @ random.normal(0, 0.02, 20)))
    ends = random.uniform(0, 3650, rows)
    table = inputs.assign(days=np.ceil(np.minimum(times, ends)), died=(times < ends) * 1)
    fit, plain = timed(lambda: PHReg(table.days, inputs - 50, table.died).fit())
    done = run(folder, halves(folder, table), {"label": {"column": "days", "type": "survival", "event": "died"}}, "cox")
    parameters, errors = (pd.Series(figures, inputs.columns) for figures in (fit.params, fit.bse))
    yield large_fit(f"Cox, {rows:,} x 20", "3 GB", done, parameters, errors, plain, fit.llf)


def small_job(name, target, files, job):
    """A job's cost, and its time over slow links."""
    job["data"]["dataset"] = "data"
    with DistantConsortium(files, *SLOW_LINK) as consortium:
        result, seconds = timed(lambda: finished(consortium, job))
    return name, target, traffic(result.cost), f"{seconds:.0f} s"


def public(folder, options):
    """The jobs on the heart and credit data, and the cost of holding rows out."""
    if not options.data:
        print("Without --data, the jobs on public data are left out.")
        return

    def given(name):
        return parse_job((options.data / "jobs" / name).read_bytes(), False).model_dump(exclude_unset=True)

    hospitals = {path.stem.lower(): path for path in sorted((options.data / "data/heart").glob("*.csv"))}
    yield small_job("heart.yaml, four parties", "14 MB, 600 rounds", hospitals, given("heart.yaml"))

    credit = pd.read_csv(options.data / "data/credit/credit.csv")
    files = written(folder, [credit[::2], credit[1::2]])
    job = {"data": {"holdout": 0, "label": CREDIT_LABEL}, "model": {"kind": "logistic"}}
    yield small_job("Credit, all columns, by rows", "180 MB", files, job)

    with LocalConsortium(files, "data") as consortium:
        plain = finished(consortium, job).cost
        held = finished(consortium, job | {"data": job["data"] | {"holdout": 0.2}})
    added = held.cost.bytes - held.cost.training_bytes - (plain.bytes - plain.training_bytes)
    yield "Holdout metrics on credit", "3 KB a held-out row", f"{added / held.metrics.rows / 1e3:.2f} KB", ""

    paying = [name for name in credit if name.startswith("PAY")]
    bank, bureau = (credit.sample(frac=0.95, random_state=seed) for seed in range(2))
    files = written(folder, [bank.drop(columns=paying), bureau[["ID", *paying]]])
    yield small_job("credit-columns.yaml", "700 MB", files, given("credit-columns.yaml"))


def quantiles(folder, _):
    """The quartiles of one column, for a small table and a large one."""
    job = {"task": "statistics", "data": {}, "statistics": {"quartiles": {"kind": "quantiles", "column": "x0"}}}
    table = numbers(np.random.default_rng(0), 100_000, "x", 1)
    small = small_job("Quantiles of 2,000 rows", "", written(folder, [table[:1000], table[1000:2000]]), job)
    yield small
    with LocalConsortium(written(folder, [table[::2], table[1::2]]), "data") as consortium:
        result = finished(consortium, job)
    if not np.allclose(list(result.statistics["quartiles"].value.values()), table.x0.quantile([0.25, 0.5, 0.75])):
        raise SystemExit("The quartiles are not those of the plaintext table.")
    yield "Quantiles of 100,000 rows", "1.5 times the rounds of 2,000 rows", traffic(result.cost), ""


def link(folder, options):
    """Each owner has an ID and 10 columns, and four in five of its people are the other's too."""
    random = np.random.default_rng(0)
    for rows in (options.rows // 10, options.rows):
        tables = []
        for rank, name in enumerate(PARTIES):
            ids = pd.Series(random.permutation(rows) + rank * rows // 5).map("C{:09}".format)
            tables.append(numbers(random, rows, name, 10).assign(id=ids))
        files = list(written(folder, tables).values())
        joined, plain = timed(lambda files=files: pd.merge(*map(pd.read_csv, files)))
        done = run(
            folder, files, {"split": "columns", "id": "id", "label": {"column": "north0", "type": "number"}}, "linear"
        )
        fit = sm.OLS(joined.north0, sm.add_constant(joined.drop(columns=["id", "north0"]))).fit()
        found = (
            f"{done.reading:.1f} s to read and {done.linking:.1f} s to link, "
            f"{(done.reading + done.linking) / plain:.1f} times pandas' {plain:.2f} s; "
            f"{done.memory / 1e9:.2f} GB a node; a linear fit is {compared(done.result, fit.params, fit.bse)}"
        )
        yield f"Linking {rows:,} rows with {rows:,}", "", found, ""


def main():
    cases = {"wide": wide, "tall": tall, "public": public, "cox": cox, "quantiles": quantiles, "link": link}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="Of the widest tables. Cox's has a tenth.")
    parser.add_argument("--tall-rows", type=int, default=2_000_000, help="20,000,000 need 20 GB of disk.")
    parser.add_argument("--cases", choices=cases, nargs="+", default=cases)
    parser.add_argument("--data", type=Path, default=os.environ.get("MPC_TEST_DATA"))
    options = parser.parse_args()
    table = markdown("Job", "Target", "Measured", "At 40 ms and 100 Mbit/s")
    with tempfile.TemporaryDirectory() as folder:
        for case in options.cases:
            for line in cases[case](Path(folder), options):
                print(*line, sep=" | ", flush=True)
                table.add_row(*line)
    Console(width=250).print(table)


if __name__ == "__main__":
    main()
