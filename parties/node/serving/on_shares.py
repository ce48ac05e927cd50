"""Answers an endpoint's queries on secret shares, with its other holders and its dealer. This needs torch."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator

import numpy as np

from mpc_service.common.clock import Clock
from mpc_service.common.home import Home
from mpc_service.contract.errors import ServiceError
from mpc_service.contract.members.signing import canonical
from mpc_service.contract.models.cards import count_of, split_words
from mpc_service.contract.plan.endpoint import Endpoint
from mpc_service.contract.plan.topology import Topology
from mpc_service.contract.version import VERSION
from mpc_service.contract.wire import channels
from mpc_service.contract.wire.queries import RefusedQueryError, seal_answer, statement_of
from mpc_service.contract.wire.stubs.peer_pb2 import PullRequest
from mpc_service.contract.wire.stubs.scoring_pb2 import Heading, Instruction, Reply
from parties.engine.ring import Ring
from parties.engine.session import Session
from parties.learning.serving.answering import Answering, Words
from parties.node.attestation.checking import check_dealer
from parties.node.serving.admission import admit_query, refusal_of
from parties.tensor import computing
from parties.transport.mesh import Mesh
from parties.transport.tunnels import Routes, Tunnels


@contextlib.contextmanager
def answering(
    home: Home, clock: Clock, endpoint: Endpoint, shares: Ring, session_id: str
) -> Iterator[Callable[[Instruction], Reply]]:
    """Connect to the other nodes, agree on new keys, mask the model, and give the function that answers a query."""
    plan = endpoint.plan
    membership = check_dealer(home, plan, clock).membership
    identity = membership.identity()
    roster = membership.roster()
    served = split_words(endpoint.served, shares) if identity.member.name in endpoint.holders else {}
    # The rows and the model are in the holders' shares already, so no other owner has a part any more.
    topology = Topology(plan.topology.holders, plan.topology.holders, plan.topology.dealer)
    hello = PullRequest(attempt=session_id, digest=plan.digest(roster.members_of(topology.nodes)), version=VERSION)
    with channels.reserve_port() as port, contextlib.closing(Tunnels(identity, roster, endpoint)) as tunnels:
        routes = Routes(channels.address_of(port), tunnels.through)
        tunnels.answer(routes.listen)
        with Mesh(membership, topology, hello, routes, dealer_listens=True) as mesh:
            session = Session(mesh)
            with computing(session):
                model = Answering(session, endpoint, served)
                mesh.flush()
                yield functools.partial(answer, home, clock, endpoint, session, model)


def answer(
    home: Home, clock: Clock, endpoint: Endpoint, session: Session, model: Answering, instruction: Instruction
) -> Reply:
    """Answer one query, if every holder has counted it."""
    heading = instruction.heading
    admitted = None
    reply = Reply()
    if session.is_party:
        try:
            admitted = admit_query(home, clock, endpoint, instruction, functools.partial(_shares, endpoint, heading))
        except RefusedQueryError as error:
            reply = refusal_of(error)
    if not _all_admit(session, heading, bool(admitted)):
        return reply

    shares = model.answer(heading.kind, heading.rows, admitted.content if admitted else {})
    session.mesh.flush()
    if shares is None:
        return refusal_of(RefusedQueryError("malformed", "the shares do not add up to a selector of one bucket"))
    if admitted:
        words = np.concatenate([share.reshape(-1) for share in shares.values()])
        reply.sealed = seal_answer(admitted.answer_key, words.astype("<i8").tobytes())
    return reply


def _shares(endpoint: Endpoint, heading: Heading, content: bytes) -> Words:
    layout = endpoint.query_layout(heading.kind, heading.rows)
    if len(content) != 8 * count_of(layout):
        raise RefusedQueryError("malformed", "its share does not have the size of this model's inputs")
    return split_words(layout, np.frombuffer(content, "<i8"))


def _all_admit(session: Session, heading: Heading, admits: bool) -> bool:
    """Have each holder tell all nodes which query it has, and whether it has counted it. That takes one round."""
    digest = np.frombuffer(hashlib.sha256(canonical(statement_of(heading)).encode()).digest(), np.int64)
    own = np.append(digest, admits)
    verdicts = session.announce("admission", own, [own.shape] * session.parties, range(session.parties + 1))
    if any((verdict[:-1] != digest).any() for verdict in verdicts):
        raise ServiceError("the nodes were given different queries; do not trust the front end")
    return all(verdict[-1] for verdict in verdicts)
