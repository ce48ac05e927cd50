"""Answers an endpoint's queries under homomorphic encryption, at the one party that holds its model."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from mpc_service.common.clock import Clock
from mpc_service.common.home import Home
from mpc_service.common.homomorphic import Holder, MalformedCiphertextError
from mpc_service.contract.plan.endpoint import Endpoint
from mpc_service.contract.wire.queries import RefusedQueryError, seal_answer
from mpc_service.contract.wire.stubs.scoring_pb2 import Instruction, Reply
from parties.learning.local.encrypted_scoring import integer_weights
from parties.node.models import Models
from parties.node.serving.admission import admit_query, refusal_of


@contextlib.contextmanager
def answering(home: Home, clock: Clock, endpoint: Endpoint) -> Iterator[Callable[[Instruction], Reply]]:
    """Load the model, and give the function that answers a query. An answer starts with the scores' precision."""
    weights = integer_weights(endpoint, Models(home).checked_weights(endpoint.plan, endpoint.card))
    holder = Holder(weights.words)

    def answer(instruction: Instruction) -> Reply:
        def parse(content: bytes) -> list[Any]:
            try:
                return holder.read(content, instruction.heading.rows)
            except MalformedCiphertextError:
                raise RefusedQueryError("malformed", "a ciphertext is not valid; use this release's client") from None

        try:
            ciphertexts, answer_key = admit_query(home, clock, endpoint, instruction, parse)
        except RefusedQueryError as error:
            return refusal_of(error)
        return Reply(sealed=seal_answer(answer_key, bytes([weights.precision]) + holder.multiply(ciphertexts)))

    yield answer
