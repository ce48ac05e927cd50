"""A scoring endpoint on a cluster: the real client and the nodes' real answers, with no front end between them."""

import contextlib
from unittest import mock

from mpc_service.client.connection import TooFastError
from mpc_service.client.scorer import Scorer
from mpc_service.common.clock import SYSTEM_CLOCK
from mpc_service.contract.plan.endpoint import Endpoint
from mpc_service.contract.wire.queries import RefusedQueryError
from mpc_service.contract.wire.stubs.scoring_pb2 import Answers, Instruction, Query, Reply
from mpc_service.contract.wire.views import EndpointStatus
from parties.engine.session import Session
from parties.node.endpoints import Endpoints
from parties.node.serving import on_shares, worker
from support.cluster import Stored, recording, routes_of

_at_node = {}  # In a node's process: its session, and its function that answers.


def held_whole(cluster, spec, tables):
    """A model that is released to site0 alone, and its file."""
    plan = cluster.plan(spec | {"release": ["site0"]}, tables, "job-stored")
    cluster.run(plan)
    return Stored(plan.model.card), (cluster.homes[0].path / "results/job-stored/model.onnx").read_bytes()


def _start(home, plan):
    endpoint = Endpoint(plan)
    if home.path.name in endpoint.nodes:
        stack = _at_node["stack"] = contextlib.ExitStack()
        shares = Endpoints(home).shares(plan.id)
        with mock.patch.multiple(on_shares, Tunnels=mock.Mock(), Routes=lambda *_: routes_of(home)):
            _at_node["answer"] = stack.enter_context(worker._answering(home, SYSTEM_CLOCK, endpoint, shares, "session"))


def _stop(home):
    _at_node.pop("answer", None)
    _at_node.pop("stack", contextlib.ExitStack()).close()


def _answer(home, body):
    """A node's reply, all that it has received from other nodes or opened for it, and the rounds that it took."""
    if "answer" not in _at_node:
        return b"", [], 0
    query, opened, open_ = Query.FromString(body), [], Session.open

    def noting_open(session, tag, shares, xor=False):
        values = open_(session, tag, shares, xor)
        opened.extend((f"opened {tag}", value.tobytes()) for value in values)
        return values

    with (
        recording() as received,
        mock.patch.object(Session, "open", noting_open),
        mock.patch.object(Session, "end_round", autospec=True, side_effect=Session.end_round) as rounds,
    ):
        reply = _at_node["answer"](Instruction(heading=query.heading, part=query.parts.get(home.path.name)))
    view = [(f"{tag} from {rank}", data) for rank, tag, data in received] + opened
    return reply.SerializeToString(), view, rounds.call_count


class Served(contextlib.ExitStack):
    """Runs a serve job for a stored model, and keeps a session of its nodes.

    Attributes:
        query: The body of the last query.
        views: What each node saw of it, by name.
        rounds: The rounds that it took.
        answers: The body of its response.
    """

    def __init__(self, cluster, stored, tables=None, data=None, **terms):
        super().__init__()
        self.cluster = cluster
        job = {"task": "serve", "model": {"id": stored.card.id}, "serve": terms, "data": data or {}}
        self.plan = plan = cluster.plan(job, tables or [None] * len(cluster.parties), source=stored.card)
        self.result = cluster.run(plan, stored.words)[0]
        self.endpoint = Endpoint(plan)
        self.callback(cluster.on_nodes, _stop)
        cluster.on_nodes(lambda home: _start(home, plan))
        self.scorer = self.scorer_of("ana")

    def scorer_of(self, caller, key=None):
        return Scorer(self, self.plan, self.cluster.homes[0].roster(), caller, key)

    def counts(self):
        """The queries that each holder has counted."""
        return [Endpoints(home).all()[0].used for home in self.cluster.at(self.endpoint.holders, self.cluster.homes)]

    def call_with_retries(self, method, path):
        """Stand in for the front end's status of the endpoint."""
        queries, used = self.endpoint.terms.queries, max(self.counts())
        state = {"closed": None, "queries": queries, "used": used, "until": self.plan.expires, "waiting_for": []}
        return EndpointStatus(id=self.plan.id, caller="ana", **state).model_dump_json()

    def call(self, method, path, content, headers=None):
        """Stand in for the client's connection."""
        self.query = content
        by_node = dict(zip(self.cluster.names, self.cluster.on_nodes(lambda home: _answer(home, content)), strict=True))
        self.views = {name: view for name, (_, view, _) in by_node.items()}
        self.rounds = max(rounds for *_, rounds in by_node.values())
        replies = {name: Reply.FromString(by_node[name][0]) for name in self.endpoint.holders}
        for reply in replies.values():
            if reply.refusal:
                raise TooFastError() if reply.cause == "too fast" else RefusedQueryError(reply.cause, reply.refusal)
        self.answers = Answers(sealed={name: reply.sealed for name, reply in replies.items()}).SerializeToString()
        return self.answers
