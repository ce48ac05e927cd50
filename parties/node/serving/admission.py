"""A holder's own check of each query, which takes nothing but a keyless caller's name on the front end's word."""

import re
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from mpc_service.common.clock import Clock
from mpc_service.common.home import Home
from mpc_service.contract.plan.endpoint import Endpoint
from mpc_service.contract.wire.queries import RefusedQueryError, open_part
from mpc_service.contract.wire.stubs.scoring_pb2 import Instruction, Reply
from parties.node.database import StorageError
from parties.node.endpoints import Endpoints

Content = TypeVar("Content")


class Admitted(NamedTuple, Generic[Content]):
    """A query that has been counted: this holder's part of it, and the key to encrypt the answer under."""

    content: Content
    answer_key: bytes


def admit_query(
    home: Home, clock: Clock, endpoint: Endpoint, instruction: Instruction, parse: Callable[[bytes], Content]
) -> Admitted[Content]:
    """Check a query, `parse` this holder's part, and count it. Raises `RefusedQueryError`, and has then not counted."""
    heading = instruction.heading
    if heading.endpoint != endpoint.plan.id or not re.fullmatch("[0-9a-f]{32}", heading.id):
        raise RefusedQueryError("malformed", "the query has no valid ID, or is for another endpoint")
    if heading.caller not in endpoint.callers:
        raise RefusedQueryError("forbidden", "the owners have not approved this caller; list it in another serve job")
    if heading.kind not in endpoint.kinds:
        raise RefusedQueryError("forbidden", f"the owners have approved only {' and '.join(endpoint.kinds)}")
    if not 1 <= heading.rows <= endpoint.most_rows(heading.kind):
        raise RefusedQueryError("malformed", f"a query has 1 to {endpoint.most_rows(heading.kind)} rows")

    content, answer_key = open_part(heading, instruction.part, home.identity(), endpoint.callers[heading.caller])
    parsed = parse(content)
    try:
        Endpoints(home, clock).count(heading, endpoint.terms)
    except StorageError as error:
        raise RefusedQueryError("unavailable", str(error)) from error
    return Admitted(parsed, answer_key)


def refusal_of(error: RefusedQueryError) -> Reply:
    """Make the reply that tells the caller why it gets no answer."""
    return Reply(cause=error.cause, refusal=str(error))
