"""Estimates what a job would cost, by running its program with no peers and no rows."""

import time
import tracemalloc
from contextlib import nullcontext

from mpc_service.contract.plan.plan import FORMAT, Plan
from mpc_service.contract.tasks.additions import opens_stopping_bits
from mpc_service.contract.validation.plans import WORKER_BYTES
from mpc_service.contract.wire.outcome import DryRun
from parties.engine.cost_model import CountingSession
from parties.learning.program import Brought, compute
from parties.learning.progress import JobProgress
from parties.node.release import output_shares, release
from parties.tensor import computing


def dry_run(plan: Plan) -> DryRun:
    """Return the job's rounds, traffic, time and memory. If it stops early, those of one pass come with them."""
    run = _measure(plan, stops=False)
    if opens_stopping_bits(plan):
        run.least = _measure(plan, stops=True)
    return run


def _measure(plan: Plan, stops: bool) -> DryRun:
    """Return the cost of the job if it `stops` after one pass, or else runs to its end.

    The program runs twice, since tracing its memory makes it several times slower.
    """
    plan = plan.model_copy(update={"format": FORMAT})  # An earlier release's job could only run as a new one.
    tracemalloc.start()
    try:
        _simulate(plan, stops)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    started = time.perf_counter()
    session = _simulate(plan, stops)
    # A party also holds its own file: up to a number for each cell.
    own_table_bytes = 8 * max(plan.rows.values()) * plan.design.width
    return DryRun(
        rounds=session.rounds,
        bytes=session.opened + session.dealt,
        dealer_bytes=session.dealt,
        seconds=time.perf_counter() - started + session.skipped_seconds,
        memory_bytes=WORKER_BYTES + own_table_bytes + peak,
    )


def _simulate(plan: Plan, stops: bool) -> CountingSession:
    with computing(session := CountingSession(plan.topology, stops=stops)):
        outputs = compute(plan, Brought(), JobProgress(), nullcontext())
        release(session, plan, output_shares(session, plan, outputs), lambda _: None)
    return session
