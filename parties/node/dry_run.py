"""Estimates what a job would cost, by running its program with no peers and no rows."""

import time
import tracemalloc
from contextlib import nullcontext

from mpc_service.contract.plan.plan import FORMAT, Plan
from mpc_service.contract.plan.texts import owner_bytes, owner_operations
from mpc_service.contract.tasks.additions import opens_stopping_bits
from mpc_service.contract.validation.plans import WORKER_BYTES, own_table_words
from mpc_service.contract.wire.outcome import DryRun
from parties.engine.aggregation import SecureSum
from parties.engine.cost_model import CountingSession
from parties.learning.aggregated.program import compute_sums
from parties.learning.inputs import Inputs
from parties.learning.language.products import operations_per_second
from parties.learning.program import NodeInputs
from parties.learning.progress import JobProgress
from parties.node.on_shares import output_words
from parties.node.release import hand_in_receipts, output_shares, release


def dry_run(plan: Plan) -> DryRun:
    """Return the job's rounds, traffic, time and memory. If it stops early, those of one pass come with them."""
    run = _measure(plan, stops=False)
    if opens_stopping_bits(plan):
        run.least = _measure(plan, stops=True)
    if plan.job.data.text_label:
        run.memory_bytes += owner_bytes(plan)
        run.owner_seconds = max(owner_operations(plan, party) for party in plan.sources) / operations_per_second()
    return run


def _measure(plan: Plan, stops: bool) -> DryRun:
    """Return the cost of the job if it `stops` after one pass, or else runs to its end.

    The program runs twice, since tracing its memory makes it several times slower.
    """
    plan = plan.model_copy(update={"format": FORMAT})  # An earlier release's job could only run as a new one.
    tracemalloc.start()
    try:
        simulate(plan, stops)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    started = time.perf_counter()
    session = simulate(plan, stops)
    # A party also holds its own file: up to a number for each cell.
    most_rows = max(plan.rows.values())
    own_table_bytes = 8 * (own_table_words(plan, most_rows) if plan.is_large else most_rows * plan.design.width)
    return DryRun(
        rounds=session.rounds,
        bytes=session.opened + session.dealt + session.delivered,
        dealer_bytes=session.dealt,
        seconds=time.perf_counter() - started + session.skipped_seconds,
        memory_bytes=WORKER_BYTES + own_table_bytes + peak,
    )


def simulate(plan: Plan, stops: bool) -> CountingSession:
    """Run the job once as its leader, on zeros, and return the session that has counted its cost."""
    session = CountingSession(plan.topology, plan.needs_all_pairs, stops)
    if plan.only_sums:
        words = compute_sums(plan, Inputs(), SecureSum(session), JobProgress(), nullcontext())
    else:
        words = output_words(session, plan, NodeInputs(), JobProgress(), nullcontext())
    release(session, plan, output_shares(session, plan, words), lambda _: None, hand_in_receipts(session, None))
    return session
