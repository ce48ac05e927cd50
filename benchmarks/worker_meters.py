"""Loaded into a consortium's nodes, this writes the processor time of an attempt's workers to `workers.json`.

The first is the main process. Its time in the passes is what it spends within a map, also on making the items.
"""

import json
import time

import psutil

from parties.node.worker import _Attempt
from parties.workers import pool

depth, seconds_in_maps = 0, 0.0
run = _Attempt.run


def metered(spread):
    def metered_map(*arguments):
        global depth, seconds_in_maps
        started = time.process_time()
        depth += 1
        try:
            yield from spread(*arguments)
        finally:
            depth -= 1
            seconds_in_maps += 0 if depth else time.process_time() - started

    return metered_map


def metered_run(attempt, routes, workers):
    pool._POOL.set(workers)  # Even a pool of one, so that its maps are timed.
    outcome = run(attempt, routes, workers)
    others = [sum(psutil.Process(calls.worker._child.pid).cpu_times()[:2]) for calls in workers._workers.values()]
    times = {"job": [time.process_time(), *others], "passes": [seconds_in_maps, *others]}
    attempt._home.write("workers.json", json.dumps(times).encode())
    return outcome


pool.Pool.map_in_clear, pool.Pool.map_on_shares = metered(pool.Pool.map_in_clear), metered(pool.Pool.map_on_shares)
_Attempt.run = metered_run
