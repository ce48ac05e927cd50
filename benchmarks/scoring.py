"""Measures a query to a scoring endpoint: its time beside that of a `predict` job for one row, its rounds and bytes.

It ends with status 1 if a score differs from the exported model's by over 1e-3.
"""

import argparse
import functools
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
from jobs import finished, markdown, spread, timed
from rich.console import Console
from tables import numbers, written

from mpc_service import load_model
from mpc_service.common.inference import Predictor
from mpc_service.local import LocalConsortium
from parties.engine.cost_model import CountingSession
from parties.engine.ring import blank
from parties.learning.serving.answering import Answering
from parties.tensor import computing

BINARY = {"column": "y", "type": "binary"}
MODELS = {
    "logistic": {"model": {"kind": "logistic"}},
    "50 trees of depth 4": {"model": {"kind": "trees"}},
    "network, 20-64-32": {"model": {"kind": "mlp", "hidden": [64, 32]}, "training": {"epochs": 2}},
}
HEADINGS = "query", "ms", "predict job, ms", "ratio", "rounds", "caller, kB", "nodes, kB", "largest error"


class Measured(NamedTuple):
    scores: np.ndarray
    seconds: tuple[float, ...]
    cost: list[str]


def people(rows):
    random = np.random.default_rng(0)
    table = numbers(random, rows, "x", 20)
    return table.assign(y=1 * ((table.x0 - table.x10) / 10 + random.logistic(size=rows) > 0))


def cost_among_nodes(endpoint, kind):
    """The rounds and the bytes of one query, from a dry run."""
    if endpoint.method == "homomorphic":
        return 0, 0

    def zeros(layout):
        return {name: blank(output.shape) for name, output in layout.items()}

    session = CountingSession(endpoint.plan.topology)
    with computing(session):
        model = Answering(session, endpoint, zeros(endpoint.served))
        before = session.rounds, session.opened + session.dealt
        session.announce("admission", blank((5,)), [(5,)] * 2, range(3))  # A digest of the query, and a verdict.
        model.answer(kind, 1, zeros(endpoint.query_layout(kind, 1)))
    return session.rounds - before[0], session.opened + session.dealt - before[1]


def measured(scorer, kind, ask, subjects):
    """The scores, the seconds of each, and the cells of their cost. The first query waits for the nodes' session."""
    ask(scorer, subjects[0])
    connection = scorer._connection
    sizes = []

    def call(method, path, send=connection.call, **options):
        answer = send(method, path, **options)
        sizes.append(len(options["content"]) + len(answer))
        return answer

    with mock.patch.object(connection, "call", call):
        scores, seconds = zip(*(timed(functools.partial(ask, scorer, own)) for own in subjects), strict=True)
    scorer.close()
    if len(sizes) != len(subjects):
        raise SystemExit("A query took more than one request.")
    rounds, among_nodes = cost_among_nodes(scorer._endpoint, kind)
    return Measured(np.array(scores), seconds, [str(rounds), f"{max(sizes) / 1e3:,.1f}", f"{among_nodes / 1e3:,.1f}"])


def cells(queries, expected, job_seconds=None):
    """A row of the report. The error is the largest in the logarithm of any class's probability."""
    error = np.abs(np.log(queries.scores / expected)).max()
    if not error < 1e-3:
        raise SystemExit(f"A score is off by {error:.1e}.")
    beside = ["", ""]
    if job_seconds:
        beside = [spread(job_seconds), f"{statistics.median(job_seconds) / statistics.median(queries.seconds):.0f}"]
    return spread(queries.seconds), *beside, *queries.cost, f"{error:.0e}"


def predicted(scorer, row):
    return scorer.predict_proba(row)[0]


def looked_up(scorer, customer):
    return list(scorer.lookup(customer=customer).probabilities.values())


def scorer_of(consortium, model_id, **terms):
    job = {"task": "serve", "model": {"id": model_id}, "serve": terms}
    return consortium.client.scorer(consortium.client.run(job, progress=False).result.id)


def exported(consortium, model_id):
    return Predictor(consortium.client.run({"task": "release", "model": {"id": model_id}}, progress=False).onnx)


def rows(folder, options, report):
    """Two parties have trained each model. The first also offers one row, for the job to score."""
    table = people(4000)
    new = table[: options.queries]
    with LocalConsortium(written(folder, [table[::2], table[1::2]]), "data") as consortium:
        new[:1].to_csv(folder / "one.csv", index=False)
        offer(consortium, "site0", "one", folder / "one.csv")
        for name, spec in MODELS.items():
            model_id = finished(consortium, spec | {"data": {"label": BINARY}, "release": "none"}).model.id
            predict = {"task": "predict", "model": {"id": model_id}, "data": {"dataset": "one", "parties": ["site0"]}}
            job_seconds = [timed(functools.partial(finished, consortium, predict))[1] for _ in range(options.runs)]
            plain, explained = (
                measured(scorer_of(consortium, model_id, reasons=reasons), "predict", predicted, new.to_dict("records"))
                for reasons in (0, 3)
            )
            expected = exported(consortium, model_id).predict_proba(new)
            report.add_row(name, *cells(plain, expected, job_seconds))
            report.add_row(f"{name}, with reasons", *cells(explained, expected))


def offer(consortium, party, name, file):
    command = [sys.executable, "-m", "parties", "data", "add", "--yes", f"--name={name}", file]
    subprocess.run([*command, f"--home={consortium.home / party}"], check=True, stdout=subprocess.DEVNULL)
    time.sleep(2)  # The node publishes its schema.


def lookups(folder, options, report):
    """Two parties have 10 columns each of the same 30,000 people."""
    table = people(30_000).assign(customer=[f"C-{number}" for number in range(30_000)])
    tables = [table.iloc[:, [*range(10), -1]], table.iloc[::-1, 10:]]
    new = table.sample(options.queries, random_state=0)
    with LocalConsortium(written(folder, tables), "data") as consortium:
        data = {"split": "columns", "id": "customer", "label": BINARY}
        for name in list(MODELS)[:2]:
            spec = MODELS[name] | {"data": data, "release": "none"}
            model_id = finished(consortium, spec).model.id
            scorer, seconds = timed(functools.partial(scorer_of, consortium, model_id))
            queries = measured(scorer, "lookup", looked_up, list(new.customer))
            expected = exported(consortium, model_id).predict_proba(new)
            report.add_row(f"lookup, {name}, opened in {seconds:.0f} s", *cells(queries, expected))


def encrypted(folder, options, report):
    """A head of 384 by 10 on vectors of unit length, as an encoder gives them. Only its holder stays online."""
    random = np.random.default_rng(0)
    labels = random.integers(10, size=2000)
    vectors = random.normal(size=(10, 384))[labels] + random.normal(0, 4, (len(labels), 384))
    vectors = (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)
    files = {f"site{rank}": folder / f"site{rank}.npz" for rank in range(2)}
    for rank, file in enumerate(files.values()):
        np.savez(file, x=vectors[rank::2], y=labels[rank::2])
    features = {"x": {"type": "array", "shape": [384], "range": [-1, 1]}}
    data = {"features": features, "label": {"column": "y", "type": "category"}}
    job = {"data": data, "model": {"kind": "logistic"}, "training": {"epochs": 3}, "release": ["site0"]}
    with LocalConsortium(files, "data") as consortium:
        *_, status = consortium.client.follow(consortium.client.submit(job).id)
        scorer = scorer_of(consortium, status.id.replace("job-", "model-"))
        for name in ("site1", "dealer"):
            consortium.processes[name].kill()
        new = vectors[: options.queries]
        expected = load_model(consortium.home / f"site0/results/{status.id}/model.onnx").predict_proba({"x": new})
        queries = measured(scorer, "predict", predicted, [{"x": vector} for vector in new])
        report.add_row("384 by 10, encrypted", *cells(queries, expected))


def main():
    cases = {"rows": rows, "lookups": lookups, "encrypted": encrypted}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--queries", type=int, default=50)
    parser.add_argument("--runs", type=int, default=5, help="Of each predict job.")
    parser.add_argument("--cases", choices=cases, nargs="+", default=cases)
    options = parser.parse_args()
    report = markdown(*HEADINGS)
    with tempfile.TemporaryDirectory() as folder:
        for case in options.cases:
            cases[case](Path(folder), options, report)
    Console(width=200).print(report)


if __name__ == "__main__":
    main()
