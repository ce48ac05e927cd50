"""Measures approximate linkage: its recall and precision beside Splink's, and its cost beside exact linking.

The case `febrl` needs `--data`, a folder with the `jobs` and `data` that the tests of public data use.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from jobs import finished, markdown
from rich.console import Console
from tables import numbers, run, written

from mpc_service.contract.validation.draft import parse_job
from mpc_service.local import LocalConsortium

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.people import ID, population, recorded

TRUE_PAIRS = 3000


def febrl_tables(data):
    """People 0 to 3,999 of one file and 1,000 to 4,999 of the other, each with the number that is the ground truth."""
    tables = []
    for name, people in (("4a", range(4000)), ("4b", range(1000, 5000))):
        table = pd.read_csv(data / f"data/febrl/{name}.csv.gz", dtype=str, skipinitialspace=True)
        table["person"] = table.rec_id.str.split("-").str[1].astype(int)
        tables.append(table[table.person.isin(people)].drop(columns=["rec_id", "soc_sec_id"]))
    return tables


def our_figures(consortium, job, **keys):
    """The pairs that a job links, and the true ones. A second job crosses the two sides' numbers, modulo 97."""
    spec = job.model_dump(exclude_unset=True)
    spec["data"] |= keys
    linked = finished(consortium, spec).statistics["people"].value
    spec["data"]["features"] = {side: {"type": "category", "values": list(range(97))} for side in ("left", "right")}
    spec["statistics"] = {"pairs": {"kind": "histogram", "column": "left", "by": "right"}}
    pairs = finished(consortium, spec).statistics["pairs"].value
    return linked, sum(counts[number] for number, counts in pairs.items())


def febrl(folder, options):
    job = parse_job((options.data / "jobs/febrl-linked.yaml").read_bytes(), is_json=False)
    tables = febrl_tables(options.data)
    command = [options.splink_python, Path(__file__).with_name("splink_peer.py"), *written(folder, tables).values()]
    theirs = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])

    sides = [table.assign(**{side: table.person % 97}) for table, side in zip(tables, ("left", "right"), strict=True)]
    with LocalConsortium(
        written(folder, [side.drop(columns="person") for side in sides]), job.data.dataset
    ) as consortium:
        for party in ("site0", "site1"):
            (consortium.home / party / "policy.yaml").write_text("auto_approve: all\nleast_count: 0")
        figures = {
            "exact": our_figures(consortium, job, match="exact", unlinkable="drop"),
            "approximate": our_figures(consortium, job),
            "approximate, agree: 2": our_figures(consortium, job, agree=2),
        }
    figures |= {f"Splink, probability {threshold}": counts for threshold, counts in theirs.items()}
    report = markdown("method", "linked", "true", "recall", "precision")
    for name, (linked, true) in figures.items():
        report.add_row(name, f"{linked:,.0f}", f"{true:,.0f}", f"{true / TRUE_PAIRS:.2%}", f"{true / linked:.2%}")
    return report


def large(folder, options):
    """Each owner has six ID columns and 10 numbers, and four in five of its people are the other's too.

    No ID has an error in the first two runs, so any further match is false. The third has one in a tenth of the values.
    """
    rows = options.rows
    people = population(rows + rows // 5)
    report = markdown(
        "match", "linked", "false, estimated", "reading, s", "linking, s", "the job, s", "MB", "GB a node"
    )
    for match, wrong in (("exact", 0), ("approximate", 0), ("approximate", 0.1)):
        tables = []
        for rank, name in enumerate(("north", "south")):
            own = recorded(people[rank * rows // 5 :][:rows], rank, wrong, empty=0)
            tables.append(own[ID].join(numbers(np.random.default_rng(rank), rows, name, 10)))
        data = {"split": "columns", "id": ID, "match": match, "label": {"column": "north0", "type": "number"}}
        data["features"] = {name: {"type": "number"} for table in tables for name in table if name not in ID}
        del data["features"]["north0"]
        done = run(folder, list(written(folder, tables).values()), data, "linear")
        times = [f"{seconds:.1f}" for seconds in (done.reading, done.linking, done.whole)]
        sizes = f"{done.result.cost.bytes / 1e6:,.0f}", f"{done.memory / 1e9:.2f}"
        false = f"{done.result.linkage.false_matches or 0:,.0f}" if done.result.linkage else ""
        report.add_row(match + (", with errors" if wrong else ""), f"{done.result.rows:,}", false, *times, *sizes)
    return report


def main():
    cases = {"febrl": febrl, "large": large}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--cases", choices=cases, nargs="+", default=cases)
    parser.add_argument("--data", type=Path, default=os.environ.get("MPC_TEST_DATA"))
    parser.add_argument("--splink-python", default=sys.executable)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for case in options.cases:
            Console(width=160).print(cases[case](Path(folder), options))


if __name__ == "__main__":
    main()
