"""Times a training step of this service beside its peers and on a slow link, a whole MNIST-sized job, and the demo.

Our figures are those of ordinary jobs, submitted over REST to a local consortium. docs/benchmark.md has the method.
"""

import argparse
import functools
import itertools
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import links
from jobs import (
    BATCH,
    MEGABITS,
    NETWORK,
    ROUND_TRIP,
    STEADY_EPOCHS,
    markdown,
    run_job,
    run_peer,
    spread,
    step_seconds,
    timed,
    write_files,
)
from memory import peak_memory
from rich.console import Console
from split import product_speed, split_step

from mpc_service.local import LocalConsortium

LOGISTIC = [108, 1]
# The widths, and by the number of parties the steps of one of our jobs and of one run of a peer.
CASES = [(NETWORK, {2: (100, 5), 3: (60, 3)}), (LOGISTIC, {2: (500, 20), 3: (300, 10)})]
# The widths, the rows of a federated job, and the steps of a job on shares.
PRIVATE_CASES = [(NETWORK, 54_000, 100), (LOGISTIC, 26_000, 500)]
PRIVACY = {"epsilon": 3}


def time_steps(folder, options):
    """The systems and the numbers of parties take turns, so that a slow spell of the machine meets them all."""
    table = markdown("layers", "parties", "ms a step", "rounds", "MB", "CrypTen TTP", "times ours", "SPU", "times ours")
    table.caption = f"Batch {BATCH}. The median and range of {options.runs} runs."
    for widths, sizes in CASES:
        costs, times = {}, {parties: ([], [], []) for parties in sizes}
        for _, (parties, (our_steps, peer_steps)) in itertools.product(range(options.runs), sizes.items()):
            ours, crypten, spu = times[parties]
            files = write_files(folder, widths[:1], widths[-1], parties, our_steps // STEADY_EPOCHS * BATCH)
            with LocalConsortium(files, "data") as consortium:
                costs[parties] = run_job(consortium, widths, holdout=0, epochs=STEADY_EPOCHS).cost
            ours.append(step_seconds(costs[parties]))
            crypten.append(run_peer(sys.executable, "crypten_peer.py", "train", parties, BATCH, peer_steps, *widths))
            spu.append(run_peer(options.spu_python, "spu_peer.py", parties, BATCH, peer_steps, *widths))
        for parties, (ours, *peers) in times.items():
            beside = [(spread(peer), f"{statistics.median(peer) / statistics.median(ours):.1f}") for peer in peers]
            layers = "-".join(map(str, widths))
            table.add_row(layers, str(parties), spread(ours), *traffic(costs[parties]), *itertools.chain(*beside))
    return table


def traffic(cost):
    return f"{cost.training_rounds / cost.steps:.0f}", f"{cost.training_bytes / cost.steps / 1e6:.3g}"


def time_slow_link(folder, options):
    round_trip, megabits = links.measure(ROUND_TRIP, MEGABITS)
    files = write_files(folder, NETWORK[:1], NETWORK[-1], 2, 2 * BATCH)
    with links.DistantConsortium(files, ROUND_TRIP, MEGABITS) as consortium:
        seconds = [
            step_seconds(run_job(consortium, NETWORK, 0, epochs=STEADY_EPOCHS).cost) for _ in range(options.runs)
        ]
    return (
        f"On links measured at {round_trip * 1e3:.1f} ms and {megabits:.0f} Mbit/s, a step takes {spread(seconds)} ms."
    )


def time_demo(_, options):
    commands, times = [["-c", "import torch"], ["-m", "mpc_service", "demo"]], ([], [])
    for _, (command, seconds) in itertools.product(range(options.runs), zip(commands, times, strict=True)):
        run = functools.partial(subprocess.run, [sys.executable, *command], check=True, capture_output=True)
        seconds.append(timed(run)[1])
    ratio = statistics.median(times[1]) / statistics.median(times[0])
    return f"The demo takes {spread(times[1])} ms, {ratio:.1f} times the {spread(times[0])} ms of importing torch."


def time_privacy(folder, options):
    table = markdown("layers", "ours", "ms a step", "rounds", "MB", "beside", "ms", "ratio")
    for case in PRIVATE_CASES:
        for row in time_private_case(folder, case, options):
            table.add_row(*row)
    return table


def time_private_case(folder, case, options):
    """Rows of the table: federated beside two modes of Opacus, and on shares beside the same step without privacy."""
    widths, rows, shared_steps = case
    times = {name: [] for name in ("federated", "hooks", "ghost", "private", "plain")}
    for _ in range(options.runs):
        with LocalConsortium(write_files(folder, widths[:1], widths[-1], 2, rows), "data") as consortium:
            costs = {"federated": run_job(consortium, widths, 0, PRIVACY, epochs=10, batch_size=rows // 25).cost}
        with LocalConsortium(
            write_files(folder, widths[:1], widths[-1], 2, shared_steps * BATCH), "data"
        ) as consortium:
            costs["private"] = run_job(consortium, widths, 0, PRIVACY, mode="shared").cost
            costs["plain"] = run_job(consortium, widths, 0).cost
        for name, cost in costs.items():
            times[name].append(step_seconds(cost))
        for mode in ("hooks", "ghost"):
            times[mode].append(run_peer(sys.executable, "opacus_peer.py", mode, rows, rows // 25, 15, *widths))
    for ours, theirs in (("federated", "hooks"), ("federated", "ghost"), ("private", "plain")):
        cost, ratio = costs[ours], statistics.median(times[ours]) / statistics.median(times[theirs])
        yield (
            "-".join(map(str, widths)),
            ours,
            spread(times[ours]),
            *traffic(cost),
            theirs,
            spread(times[theirs]),
            f"{ratio:.2f}",
        )


def measure_whole_job(folder, _):
    files = write_files(folder, NETWORK[:1], NETWORK[-1], 2, 60_000)
    with LocalConsortium(files, "data") as consortium, peak_memory(consortium.processes) as peaks:
        cost = run_job(consortium, NETWORK, holdout=0.1).cost
    memory = ", ".join(f"{name} {peak / 1e9:.2f} GB" for name, peak in peaks.items())
    return f"A whole job of 60,000 rows: {cost.seconds:.0f} s, {cost.bytes / 1e9:.1f} GB sent. Peak memory: {memory}."


def main():
    cases = {
        "steps": time_steps,
        "split": lambda folder, _: split_step(folder),
        "product": lambda *_: product_speed(),
        "link": time_slow_link,
        "private": time_privacy,
        "job": measure_whole_job,
        "demo": time_demo,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spu-python", required=True, help="the Python of an environment that has SPU")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--cases", choices=cases, nargs="+", default=cases)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for case in options.cases:
            Console(width=140).print(cases[case](Path(folder), options))


if __name__ == "__main__":
    main()
