"""Owners with policies of their own, and contributors, for jobs on a `cluster.Cluster`."""

import contextlib
import json
from unittest import mock

from mpc_service.client.contributor import words_of
from mpc_service.common.reading.reader import read_source
from mpc_service.common.reading.settings import Settings
from mpc_service.contract.errors import InputError
from mpc_service.contract.job.contributions import Contributed, Upload
from mpc_service.contract.members.enrolment import NEW_PARTY_POLICY
from parties.node.requests import Requests
from support.cluster import plan_of, saved


@contextlib.contextmanager
def policy(cluster, text="", enforce=True, ranks=None):
    """The parties at `ranks`, or all, approve what they may under this policy. They `enforce` as a new node does."""
    homes = [cluster.homes[rank] for rank in ranks or range(len(cluster.parties))]
    for home in homes:
        home.write("policy.yaml", f"auto_approve: all\n{text}".encode())
        if enforce:
            home.write("defaults.json", json.dumps(NEW_PARTY_POLICY).encode())
    try:
        yield cluster
    finally:
        for home in homes:
            home.write("policy.yaml", b"auto_approve: all")
            (home.path / "defaults.json").unlink(missing_ok=True)


def ask(home, plan):
    """The request, once the node has had it. The holdout follows from the job's ID, as in `cluster.work`."""
    with mock.patch("parties.node.requests.secrets", token_hex=lambda _: f"{plan.id} {home.path.name}"):
        Requests(home).receive(plan.id, plan.model_dump_json())
    return Requests(home).find(plan.id)


def run_approved(cluster, plan, words=b""):
    """The result of a job whose owners approve in person whatever their policies leave to them."""
    for home in cluster.at(plan.topology.signers, cluster.homes):
        request = ask(home, plan)
        if request.state == "rejected":
            raise InputError(request.reason)
        if request.state == "pending":
            Requests(home).approve(plan.id, "its owner")
    return cluster.run(plan, words)[0]


def result_of(cluster, spec, tables):
    return run_approved(cluster, cluster.plan(spec, tables))


def refusal_of(run, *arguments):
    """The message with which a job fails."""
    try:
        run(*arguments)
    except InputError as error:
        return str(error)
    raise AssertionError("the job gave a result")


def contributed_plan(cluster, spec, table, terms, source=None):
    """A plan on one upload of the table, and that upload as the front end would send it."""
    path, settings = saved(cluster.homes[0], table)
    words = words_of(read_source(Settings(file=path, **settings)), terms)
    upload = Upload.create(terms, cluster.homes[0].roster(), words)
    cluster.forget()
    contributed = Contributed.of(terms, [(upload.id, upload.rows)])
    catalogues = {party: {} for party in cluster.parties}
    roster = cluster.homes[0].roster()
    plan = plan_of(cluster.with_roles(spec), catalogues, contributed=contributed, source=source, roster=roster)
    return plan, upload.model_dump_json().encode()
