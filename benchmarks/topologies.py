"""Measures what a dealing owner and further owners cost, beside two owners with an outside dealer.

It ends with status 1 if a fit differs from statsmodels' on the pooled rows.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.api as sm
from jobs import BATCH, NETWORK, finished, markdown, run_job, spread, step_seconds, write_files
from memory import node_memory
from rich.console import Console

from mpc_service.contract.plan.plan import Plan
from mpc_service.local import LocalConsortium

COLUMNS = [f"x{place}" for place in range(10)]
BINARY = {"column": "y", "type": "binary"}
# The owners, and who deals. Without a name, an outside dealer does.
SMALL_CONSORTIA = [(2, None), (3, "party2"), (3, None), (8, "party2"), (8, None)]


def pooled_table(rows):
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(50, 10, (rows, len(COLUMNS))).round(3), columns=COLUMNS)
    risk = (table.x0 - table.x1) / 10
    table["y"] = (risk + random.logistic(size=rows) > 0).astype(int)
    table["days"] = np.ceil(random.exponential(300, rows) * np.exp(-risk / 2)).clip(1, 3000)
    return table


def dealt_out(folder, table, owners, digits=1):
    files = {f"party{rank:0{digits}}": folder / f"party{rank}.csv" for rank in range(owners)}
    for rank, file in enumerate(files.values()):
        table[rank::owners].to_csv(file, index=False)
    return files


def model_job(kind, label=BINARY, model=None, **keys):
    features = {name: {"type": "number", "range": [0, 100]} for name in COLUMNS}
    return {
        "data": {"holdout": 0, "features": features, "label": label},
        "model": {"kind": kind, **(model or {})},
    } | keys


SURVIVAL = {"column": "days", "type": "survival", "event": "y"}
TWO_PASSES = {"iterations": 2}
JOBS = {
    "linear": model_job("linear", {"column": "days", "type": "number"}),
    "logistic": model_job("logistic"),
    "logistic, 2 passes": model_job("logistic", training=TWO_PASSES),
    "Cox": model_job("cox", SURVIVAL),
    "Cox, 2 passes": model_job("cox", SURVIVAL, training=TWO_PASSES),
    "one tree": model_job("trees", model={"trees": 1}),
    "network, 1 epoch": model_job("mlp", training={"epochs": 1, "batch_size": 512}),
    "quartiles": {"task": "statistics", "statistics": {"x0": {"kind": "quantiles", "column": "x0"}}},
}


def heading(owners, dealer):
    return f"{owners} owners, {'one deals' if dealer else 'outside dealer'}"


def compare_traffic(folder, options):
    table = pooled_table(options.rows)
    costs = {name: [] for name in JOBS}
    for owners, dealer in SMALL_CONSORTIA:
        with LocalConsortium(dealt_out(folder, table, owners), "data", dealer=dealer) as consortium:
            for name, job in JOBS.items():
                costs[name].append(finished(consortium, job).cost)
    report = markdown("job", *(heading(*consortium) for consortium in SMALL_CONSORTIA), "second over first")
    report.caption = f"MB on all links, for {options.rows:,} rows in all. In brackets, the passes that a fit chose."
    for name, own in costs.items():
        stops_early = name in ("logistic", "Cox")
        cells = [f"{cost.bytes / 1e6:,.1f}" + (f" ({cost.steps})" if stops_early else "") for cost in own]
        report.add_row(name, *cells, f"{own[1].bytes / own[0].bytes:.2f}")
    return report


def time_steps(folder, options):
    """The consortia take turns, so that a slow spell of the machine meets them all."""
    times = {consortium: [] for consortium in SMALL_CONSORTIA[:3]}
    for _ in range(options.runs):
        for (owners, dealer), seconds in times.items():
            files = write_files(folder, NETWORK[:1], NETWORK[-1], owners, 96 * BATCH)
            with LocalConsortium(files, "data", dealer=dealer) as consortium:
                seconds.append(step_seconds(run_job(consortium, NETWORK, holdout=0).cost))
    report = markdown("consortium", "ms a step", "over the first")
    first = statistics.median(times[SMALL_CONSORTIA[0]])
    for consortium, seconds in times.items():
        report.add_row(heading(*consortium), spread(seconds), f"{statistics.median(seconds) / first:.2f}")
    return report


def largest_gap(model, table):
    """How far the fit is from statsmodels', in standard errors. It must meet the bound of docs/regression.md."""
    fit = sm.Logit(table.y, sm.add_constant(table[COLUMNS])).fit(disp=0)
    gap = ((pd.Series({"const": model.intercept, **model.coefficients}) - fit.params).abs() / fit.bse).max()
    error = (pd.Series(model.standard_errors).rename({"intercept": "const"}) / fit.bse - 1).abs().max()
    if not (gap < 0.05 and error < 0.02):
        raise SystemExit(f"The fit is {gap:.3g} standard errors off, and a standard error {error:.1%}.")
    return gap


def given_bytes(result):
    """What the owners outside the core were asked for and sent, as a dry run counts it."""
    from parties.node.dry_run import simulate

    return simulate(Plan.model_validate_json(result.receipts.plan), stops=False).delivered


def scale_owners(folder, options):
    table = pooled_table(options.rows)
    report = markdown("owners", "start, s", "job, s", "passes", "rounds", "MB", "of it their input", "gap")
    report.caption = f"Logistic, {options.rows:,} rows in all. The gap is in standard errors."
    for owners in (5, 50):
        started = time.perf_counter()
        with LocalConsortium(dealt_out(folder, table, owners, 2), "data", dealer="party02") as consortium:
            start_seconds = time.perf_counter() - started
            result = finished(consortium, JOBS["logistic"])
        cost = result.cost
        figures = [f"{start_seconds:.0f}", f"{cost.seconds:.0f}", cost.steps, cost.rounds, f"{cost.bytes / 1e6:.1f}"]
        figures += [f"{given_bytes(result) / 1e6:.1f}", f"{largest_gap(result.model, table):.1e}"]
        report.add_row(str(owners), *map(str, figures))
    return report


def measure_input_only_node(folder, options):
    """The last of nine owners is started again as a program of its own, so that it shares no pages with the others."""
    files = dealt_out(folder, pooled_table(options.rows), 9)
    with LocalConsortium(files, "data", dealer="party2") as consortium:
        consortium.processes["party8"].kill()
        consortium.processes["party8"].wait()
        command = [sys.executable, "-m", "parties", "serve", "--lifeline", f"--home={consortium.home / 'party8'}"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL) as node:
            job = consortium.client.submit(JOBS["logistic"])
            peak = 0
            while consortium.client.status(job.id).state not in ("succeeded", "failed", "rejected"):
                peak = max(peak, node_memory(node.pid))
            consortium.client.result(job.id)
    return f"An input-only node with {options.rows // 9:,} rows peaks at {peak / 1e6:.0f} MB over all its processes."


def main():
    cases = {"traffic": compare_traffic, "step": time_steps, "owners": scale_owners, "memory": measure_input_only_node}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=30_000)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--cases", choices=cases, nargs="+", default=cases)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for case in options.cases:
            Console(width=160).print(cases[case](Path(folder), options))


if __name__ == "__main__":
    main()
