"""A caller's side of a scoring endpoint: a model that is used like a local one, on rows that no member sees."""

import contextlib
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple
from urllib.parse import quote

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from mpc_service.client.connection import Connection, TooFastError
from mpc_service.client.person import digests_of
from mpc_service.common.clock import SYSTEM_CLOCK, Clock
from mpc_service.common.inference import Predictor, Table
from mpc_service.contract import receipts
from mpc_service.contract.errors import InputError, ServiceError
from mpc_service.contract.job.design import SPAN
from mpc_service.contract.levels import fold
from mpc_service.contract.members.roster import Roster
from mpc_service.contract.members.signing import load_key
from mpc_service.contract.models.cards import Opened, decoded, encoded
from mpc_service.contract.models.onnx.export import input_model
from mpc_service.contract.models.query_inputs import decoded_predictions, prediction_width
from mpc_service.contract.plan.endpoint import Endpoint
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.wire import queries
from mpc_service.contract.wire.stubs.scoring_pb2 import Answers, Heading
from mpc_service.contract.wire.views import EndpointStatus

if TYPE_CHECKING:
    from mpc_service.common.homomorphic import Caller


_Ask = Callable[[NDArray[np.float64], NDArray[np.float64]], Opened]

_PAUSE_SECONDS = 61
_MOST_PAUSES = 5  # For one part of a table. Other callers may be using the same rate.


class Reason(NamedTuple):
    """A term of the model that moved a score, and which way."""

    term: str
    direction: Literal["raises", "lowers"]


@dataclass(frozen=True)
class Score:
    """An endpoint's answer for one row or one person.

    Attributes:
        prediction: The most probable class, or the predicted number, expected count or relative hazard.
        probabilities: The probability of each class, or None for a model of a number.
        reasons: The terms that moved the score most, the strongest first, if the endpoint gives them. The score is the
            number, or the odds of the second of two classes, or else the probability of the predicted class.
    """

    prediction: Any
    probabilities: dict[Any, float] | None
    reasons: list[Reason]


class Scorer(Predictor):
    """A secret model at a scoring endpoint. `Client.scorer` returns one.

    `predict`, `predict_proba` and `score` are those of a released model, and also take one row as a dictionary. Each
    row is a query, which the holders count. A query that fails is not sent again by itself, except that a table
    which takes several requests waits for the endpoint's rate, and so may take minutes.
    """

    def __init__(
        self,
        connection: Connection,
        plan: Plan,
        roster: Roster,
        caller: str,
        key: bytes | None,
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        """Take the verified plan and roster of the job that opened the endpoint."""
        self._connection = connection
        self._path = _path_of(plan.id)
        self._endpoint = Endpoint(plan)
        self._holders = roster.members_of(self._endpoint.holders)
        self._caller = caller
        self._key = key
        self._clock = clock
        super().__init__(input_model(self._endpoint.card))

    def status(self) -> EndpointStatus:
        """Ask whether the endpoint is open, and how many of its queries are used. That count can lag by a second."""
        return EndpointStatus.model_validate_json(self._connection.call_with_retries("GET", self._path))

    def close(self) -> None:
        """Close the endpoint for good, for all its callers. Only whoever asked for it, or an admin, can."""
        self._connection.call_with_retries("DELETE", self._path)

    def outputs(self, table: Table) -> NDArray[np.float64]:
        """Return the model's output: a matrix of the classes' probabilities, or else one number for each row."""
        return self._predictions(self._answer_for(table))

    def explain(self, table: Table) -> list[Score]:
        """Return each row's prediction together with its probabilities and any reasons."""
        return self._scores(self._answer_for(table))

    def lookup(self, person: Mapping[str, Any] | None = None, /, **columns: Any) -> Score | None:
        """Score a linked person. No member learns who was asked for, or whether they were found.

        Args:
            person: The value of each ID column, as the job's first party has it. It is folded as for linking.
            **columns: The same, for columns whose names Python allows.

        Returns:
            The score, or None if no such person was linked and passed the job's rules. That counts as a query too.
        """
        self._check_allowed("lookup")
        if person is not None and not hasattr(person, "keys"):
            raise InputError(f"Name the ID's columns, as in lookup({self._endpoint.plan.job.data.keys[0]}=...).")
        index = self._endpoint.index
        given = {**({} if person is None else person), **columns}
        (bucket,), (key,) = index.places(digests_of(self._endpoint.plan, given))
        answer = self._ask_on_shares("lookup", 1, np.append(np.arange(index.buckets) == bucket, key))
        return self._scores(answer)[0] if answer["found"].item() else None

    def _answer_for(self, table: Table) -> Opened:
        """Send a table's rows in as few queries as the endpoint takes, and join the answers."""
        self._check_allowed("predict")
        endpoint = self._endpoint
        values, cases = endpoint.inputs.encode(super().outputs(self._as_table(table)))
        step = min(endpoint.most_rows("predict"), endpoint.terms.per_minute)
        ask: _Ask = self._ask_encrypted if endpoint.method == "homomorphic" else self._ask_shared
        if len(values) > step:
            self._check_room(len(values))
            ask = partial(self._patiently, ask)
        answers = [ask(values[row : row + step], cases[row : row + step]) for row in range(0, len(values), step)]
        answer = {name: np.concatenate([own[name] for own in answers]) for name in answers[0]}
        for row, place in np.argwhere(answer.get("far", np.zeros((0, 0))))[:1]:
            column = endpoint.card.design.features[endpoint.checked_groups[place]].column
            raise InputError(
                f"{column!r} in row {row} is over 2,048 standard deviations from the values that the model was "
                "trained on, which is too far to score in secret. Check its units."
            )
        return answer

    def _as_table(self, table: Table) -> Table:
        """Take a dictionary or a Series with one row's values as a table of that row."""
        if hasattr(table, "columns") or not hasattr(table, "items"):
            return table
        row = {fold(str(name)): value for name, value in table.items()}
        for given in self._session.get_inputs():
            value = row.get(fold(given.name), [])
            is_array = given.type == "tensor(float)" and np.shape(value) == tuple(given.shape[1:])
            if is_array or isinstance(value, str) or not hasattr(value, "__len__"):
                return {name: [own] for name, own in table.items()}
        return table

    def _check_allowed(self, kind: str) -> None:
        if kind not in self._endpoint.kinds:
            raise InputError(f"The owners have not approved that. It takes a serve job with `serve.{kind}: true`.")

    def _check_room(self, rows: int) -> None:
        """Refuse a table that would be cut off midway, since its first rows would count for nothing."""
        status = self.status()
        left = status.queries - status.used
        if rows > left:
            raise InputError(f"The table has {rows:,} rows, and the endpoint has {left:,} queries left. Give fewer.")

    def _patiently(self, ask: _Ask, values: NDArray[np.float64], cases: NDArray[np.float64]) -> Opened:
        """Wait for the rate to allow a part of a table.

        Each pause outlasts the rate's minute at every holder. Otherwise one holder could count a part that another
        still refuses, and the two would take turns at that until the cap was used up.
        """
        for _ in range(_MOST_PAUSES):
            with contextlib.suppress(TooFastError):
                return ask(values, cases)
            self._clock.sleep(_PAUSE_SECONDS)
        return ask(values, cases)

    def _ask_shared(self, values: NDArray[np.float64], cases: NDArray[np.float64]) -> Opened:
        layout = self._endpoint.query_layout("predict", len(values))
        words = np.frombuffer(encoded(layout, {"values": values, "cases": cases}), "<i8")
        return self._ask_on_shares("predict", len(values), words)

    def _ask_on_shares(self, kind: str, rows: int, words: NDArray[np.int64]) -> Opened:
        masks = [np.frombuffer(secrets.token_bytes(words.nbytes), "<i8") for _ in self._holders[1:]]
        shares = [words - np.sum(masks, axis=0), *masks]
        answers = self._ask(kind, rows, [share.astype("<i8").tobytes() for share in shares])
        total = np.sum([np.frombuffer(answer, "<i8") for answer in answers], axis=0)
        return decoded(self._endpoint.answer_layout(kind, rows), total)

    def _ask_encrypted(self, values: NDArray[np.float64], cases: NDArray[np.float64]) -> Opened:
        vectors = np.column_stack([values / SPAN, cases, np.ones(len(values))])
        words = np.rint(np.ldexp(vectors, self._endpoint.vector_precision)).astype(np.int64)
        (answer,) = self._ask("predict", len(words), [self._encryption.encrypt(words)])
        return {"scores": np.ldexp(self._encryption.decrypt(answer[1:]).astype(np.float64), -answer[0])}

    @cached_property
    def _encryption(self) -> "Caller":
        try:
            from mpc_service.common.homomorphic import Caller
        except ImportError:
            raise InputError(
                "To call this endpoint, install mpc-service-client with its extra [homomorphic]."
            ) from None

        return Caller(self._endpoint.inputs.width + 1, prediction_width(self._endpoint.card))

    def _ask(self, kind: str, rows: int, contents: list[bytes]) -> list[bytes]:
        """Send each holder its content in one request, and give their answers."""
        endpoint_id = self._endpoint.plan.id
        heading = Heading(endpoint=endpoint_id, id=secrets.token_hex(16), caller=self._caller, kind=kind, rows=rows)
        query, answer_keys = queries.seal_query(heading, self._holders, contents, self._key)
        body = query.SerializeToString()
        headers = {"Content-Type": queries.MEDIA_TYPE}
        try:
            answers = Answers.FromString(
                self._connection.call("POST", f"{self._path}/queries", content=body, headers=headers)
            )
        except DecodeError:
            raise ServiceError("The front end's answer cannot be read. Run one version.") from None
        return [queries.open_answer(key, answers.sealed[name], name) for name, key in answer_keys.items()]

    def _predictions(self, answer: Opened) -> NDArray[np.float64]:
        is_logarithm = self._endpoint.plan.model.kind.predicts_logarithm
        return decoded_predictions(self._endpoint.card, answer["scores"], is_logarithm)

    def _scores(self, answer: Opened) -> list[Score]:
        terms = list(self._endpoint.reason_terms)
        scores = []
        for row, output in enumerate(self._predictions(answer)):
            points = answer["reasons"][row] if terms else np.zeros(0)
            named = [place for place in np.argsort(-np.abs(points)) if points[place]]
            reasons = [Reason(terms[place], "raises" if points[place] > 0 else "lowers") for place in named]
            if np.ndim(output):
                classes = self.classes_.tolist()
                probabilities = dict(zip(classes, output.tolist(), strict=True))
                scores.append(Score(classes[output.argmax()], probabilities, reasons))
            else:
                scores.append(Score(float(output), None, reasons))
        return scores


def open_scorer(connection: Connection, endpoint_id: str, key: bytes | None, fingerprint: str | None) -> Scorer:
    """Fetch an endpoint's terms and its holders' keys, and verify them against the parties' receipts."""
    try:
        if key is not None:
            load_key(key)
    except (TypeError, ValueError):
        raise InputError("That is no secret key. Give the bytes of the file that `keygen` wrote.") from None
    path = _path_of(endpoint_id)
    status = EndpointStatus.model_validate_json(connection.call_with_retries("GET", path))
    plan, signed, _ = receipts.verify(connection.call_with_retries("GET", f"{path}/result"), fingerprint)
    if plan.id != endpoint_id or not plan.job.serves:
        raise receipts.VerificationError("it is not that of this endpoint")
    return Scorer(connection, plan, signed.roster, status.caller, key)


def _path_of(endpoint_id: str) -> str:
    return f"/v1/endpoints/{quote(endpoint_id, safe='')}"
