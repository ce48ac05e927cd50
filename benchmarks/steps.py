"""Times a training step of this service beside its peers, and measures the memory of a whole MNIST-sized job.

Our figures are those of ordinary jobs, submitted over REST to a local consortium. docs/benchmark.md has the method.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from jobs import BATCH, NETWORK, run_job, run_peer, spread, write_files
from memory import peak_memory
from rich import box
from rich.console import Console
from rich.table import Table

from mpc_service.local import LocalConsortium

LOGISTIC = [108, 1]
# The widths, the parties, the steps of one of our jobs, and the steps of one run of a peer.
CASES = [(NETWORK, 2, 125, 5), (NETWORK, 3, 75, 3), (LOGISTIC, 2, 500, 20), (LOGISTIC, 3, 300, 10)]
# The widths, the rows of a federated job, and the steps of a job on shares.
PRIVATE_CASES = [(NETWORK, 54_000, 100), (LOGISTIC, 26_000, 500)]
PRIVACY = {"epsilon": 3}


def time_case(folder, case, options):
    """A row of the table. The three systems take turns, so that a slow spell of the machine meets them all."""
    widths, parties, our_steps, peer_steps = case
    files = write_files(folder, widths[:1], widths[-1], parties, our_steps * BATCH)
    ours, crypten, spu = [], [], []
    for _ in range(options.runs):
        with LocalConsortium(files, "data") as consortium:
            cost = run_job(consortium, widths, holdout=0).cost
        ours.append(cost.training_seconds / cost.steps)
        crypten.append(run_peer(sys.executable, "crypten_peer.py", "train", parties, BATCH, peer_steps, *widths))
        spu.append(run_peer(options.spu_python, "spu_peer.py", parties, BATCH, peer_steps, *widths))
    return [
        "-".join(map(str, widths)),
        str(parties),
        spread(ours),
        f"{cost.training_rounds / cost.steps:.0f}",
        f"{cost.training_bytes / cost.steps / 1e6:.2f}",
        *(
            cell
            for peer in (crypten, spu)
            for cell in (spread(peer), f"{statistics.median(peer) / statistics.median(ours):.1f}")
        ),
    ]


def time_privacy(folder, case, options):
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
            times[name].append(cost.training_seconds / cost.steps)
        for mode in ("hooks", "ghost"):
            times[mode].append(run_peer(sys.executable, "opacus_peer.py", mode, rows, rows // 25, 15, *widths))
    for ours, theirs in (("federated", "hooks"), ("federated", "ghost"), ("private", "plain")):
        cost, ratio = costs[ours], statistics.median(times[ours]) / statistics.median(times[theirs])
        traffic = f"{cost.training_rounds / cost.steps:.0f}", f"{cost.training_bytes / cost.steps / 1e6:.3f}"
        yield (
            "-".join(map(str, widths)),
            ours,
            spread(times[ours]),
            *traffic,
            theirs,
            spread(times[theirs]),
            f"{ratio:.2f}",
        )


def measure_whole_job(folder):
    files = write_files(folder, NETWORK[:1], NETWORK[-1], 2, 60_000)
    with LocalConsortium(files, "data") as consortium, peak_memory(consortium) as peaks:
        cost = run_job(consortium, NETWORK, holdout=0.1).cost
    memory = ", ".join(f"{name} {peak / 1e9:.2f} GB" for name, peak in peaks.items())
    return f"A whole job of 60,000 rows: {cost.seconds:.0f} s, {cost.bytes / 1e9:.1f} GB sent. Peak memory: {memory}."


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spu-python", required=True, help="the Python of an environment that has SPU")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only-private", action="store_true")
    options = parser.parse_args()
    headings = ["layers", "parties", "ms a step", "rounds", "MB", "CrypTen TTP", "times ours", "SPU", "times ours"]
    table = Table(*headings, box=box.MARKDOWN, caption=f"Batch {BATCH}. The median and range of {options.runs} runs.")
    console = Console(width=140)
    with tempfile.TemporaryDirectory() as folder:
        private = Table("layers", "ours", "ms a step", "rounds", "MB", "beside", "ms", "ratio", box=box.MARKDOWN)
        for case in PRIVATE_CASES:
            print(f"Timing {case[0]} with privacy.", file=sys.stderr)
            for row in time_privacy(Path(folder), case, options):
                private.add_row(*row)
        console.print(private)
        if options.only_private:
            return
        for case in CASES:
            print(f"Timing {case[0]} with {case[1]} parties.", file=sys.stderr)
            table.add_row(*time_case(Path(folder), case, options))
        console.print(table)
        console.print(measure_whole_job(Path(folder)))


if __name__ == "__main__":
    main()
