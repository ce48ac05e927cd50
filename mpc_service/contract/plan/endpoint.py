"""The endpoint that a job with `task: serve` opens: who answers, by which method, and in which layouts."""

import hashlib
import math
from collections.abc import Mapping
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

from mpc_service.contract import limits
from mpc_service.contract.errors import required
from mpc_service.contract.models.cards import Output
from mpc_service.contract.models.query_inputs import QueryInputs, prediction_width
from mpc_service.contract.plan.plan import Plan

Method = Literal["shares", "homomorphic"]

VALUE_PRECISION = 32  # Of a caller's encoded values.
INPUT_PRECISION = 20  # Of the standardised inputs of linked people.
SCORE_PRECISION = 40
ENCRYPTED_SCORE_BITS = 48  # An encrypted score's magnitude is below 2 to this, which leaves a bit for rounding.

# Before the name of each array that the holders keep as shares for an endpoint.
SERVED = "served:"
PEOPLE = SERVED + "people"  # For each entry of the lookup index: its key, whether it is a person, and the inputs.
TYPICAL = SERVED + "typical"  # The standardised inputs that the reasons for a score compare with.

_KEY_BITS = 62  # The difference of two keys then never wraps round.
_OVERFLOW_CHANCE = 2.0**-40


class LookupIndex(NamedTuple):
    """A hash table of fixed size over the IDs of the first party, in which a caller can find a bucket by itself."""

    salt: bytes
    buckets: int
    depth: int  # The entries of each bucket.

    @property
    def entries(self) -> int:
        """The size of the table."""
        return self.buckets * self.depth

    def places(self, digests: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Give each person's bucket and key, from the digests of the IDs by column and then by person."""
        by_person = np.ascontiguousarray(digests.swapaxes(0, 1), "<i8")
        hashed = b"".join(hashlib.blake2b(own.data, digest_size=16, salt=self.salt).digest() for own in by_person)
        words = np.frombuffer(hashed, "<i8").reshape(-1, 2)
        return words[:, 0] % self.buckets, words[:, 1] % (1 << _KEY_BITS)


class Endpoint:
    """All that the caller, the front end and the nodes must agree on about an endpoint. It follows from the plan."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.terms = required(plan.job.serve)
        self.card = required(plan.stored)
        self.inputs = QueryInputs(self.card)

    @property
    def callers(self) -> Mapping[str, str | None]:
        """The names of those who may ask, each with the public key that must sign its queries, if it has one."""
        return self.terms.callers or {self.plan.requester: None}

    @property
    def kinds(self) -> list[str]:
        """The kinds of query that are answered."""
        return [kind for kind in ("predict", "lookup") if getattr(self.terms, kind)]

    @cached_property
    def method(self) -> Method:
        """Homomorphic encryption, wherever one party can work out the whole answer under it. Else secret shares."""
        terms = self.terms
        is_affine = self.plan.model.kind.is_affine(self.card) and self.inputs.width < limits.ENCRYPTED_INPUTS
        needs_shares = terms.method or terms.lookup or terms.reasons or len(self.card.holders) != 1
        fits = self.inputs.width * prediction_width(self.card) <= limits.ENCRYPTED_WEIGHTS
        return "homomorphic" if is_affine and fits and not needs_shares else "shares"

    @property
    def holders(self) -> list[str]:
        """The nodes that get a part of each query, count it and answer it."""
        return self.card.holders if self.method == "homomorphic" else list(self.plan.topology.holders)

    @property
    def nodes(self) -> list[str]:
        """The nodes that must be online for a query."""
        return self.holders if self.method == "homomorphic" else list(self.plan.topology.core)

    @property
    def vector_precision(self) -> int:
        """The fractional bits of a caller's vector under encryption. Its rounding then costs what the weights' does."""
        return (ENCRYPTED_SCORE_BITS - self.inputs.width.bit_length() + 1) // 2

    @cached_property
    def index(self) -> LookupIndex:
        """The index of the linked people. A bucket overflows less than once in 2^40 endpoints."""
        people = self.plan.rows[self.plan.parties[0]]
        buckets = 4 << math.isqrt(people).bit_length()
        depth = 1
        while buckets * special.bdtrc(depth, people, 1 / buckets) > _OVERFLOW_CHANCE:
            depth += 1
        return LookupIndex(hashlib.sha256(self.plan.id.encode()).digest()[:16], buckets, depth)

    @property
    def reason_terms(self) -> dict[str, list[int]]:
        """The inputs of each term that can be named as a reason."""
        return self.card.design.terms if self.terms.reasons else {}

    @property
    def checked_groups(self) -> list[int]:
        """The groups whose values can be too far from their means to be standardised in fixed point."""
        features = enumerate(self.card.design.features)
        return [place for place, group in features if group.kind == "number" and not group.is_log_coded]

    @property
    def served(self) -> dict[str, Output]:
        """Lay out what the holders keep as shares. The index is in words, whose precision varies by column."""
        if self.method == "homomorphic":
            return {}
        inputs = self.card.design.inputs
        layout = {SERVED + name: output for name, output in self.plan.model.shape.values.items()}
        if self.terms.reasons:
            layout[TYPICAL] = Output((inputs,), INPUT_PRECISION)
        if self.terms.lookup:
            layout[PEOPLE] = Output((self.index.entries, 2 + inputs))
        return layout

    def most_rows(self, kind: str) -> int:
        """Give the most rows that one query of this kind may have."""
        if kind == "lookup":
            return 1
        if self.method == "homomorphic":
            weights = self.inputs.width * prediction_width(self.card)
            return max(1, limits.ENCRYPTED_ROWS // math.ceil(weights / limits.ENCRYPTED_INPUTS))
        row_cells = max(self.inputs.width, self.plan.model.shape.widest) * (1 + len(self.reason_terms))
        return max(1, min(limits.QUERY_ROWS, limits.QUERY_CELLS // row_cells))

    def query_layout(self, kind: str, rows: int) -> dict[str, Output]:
        """Lay out what a caller splits into shares. A lookup selects one bucket, and gives the key to find in it."""
        if kind == "lookup":
            return {"selector": Output((self.index.buckets,)), "key": Output(())}
        values = Output((rows, self.card.design.inputs), VALUE_PRECISION)
        return {"values": values, "cases": Output((rows, len(self.inputs.cases)))}

    def answer_layout(self, kind: str, rows: int) -> dict[str, Output]:
        """Lay out all that a caller is told.

        A reason is 0 for a term that is not named. Otherwise its size falls from `serve.reasons` to 1 with its rank,
        and its sign says whether the term raised the score.
        """
        layout = {"scores": Output((rows, prediction_width(self.card)), SCORE_PRECISION)}
        if kind == "lookup":
            layout["found"] = Output((rows, 1))
        elif self.checked_groups:
            layout["far"] = Output((rows, len(self.checked_groups)))
        if self.terms.reasons:
            layout["reasons"] = Output((rows, len(self.reason_terms)))
        return layout
