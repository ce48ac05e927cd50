"""The node's main loop. It polls the front end, answers its requests, and starts or stops workers as it is told."""

import logging
import secrets
import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple, NoReturn

import grpc

from mpc_service.common.clock import SYSTEM_CLOCK, Clock
from mpc_service.common.forks import ForkServer
from mpc_service.common.home import Home
from mpc_service.contract import limits
from mpc_service.contract.errors import ServiceError
from mpc_service.contract.job.schema import CATALOGUE
from mpc_service.contract.models.cards import HOLDINGS
from mpc_service.contract.validation.plans import check_memory
from mpc_service.contract.version import VERSION
from mpc_service.contract.wire.heartbeats import LONG_POLL_SECONDS, idle_pause_seconds
from mpc_service.contract.wire.links import LINKS, Link
from mpc_service.contract.wire.outcome import Outcome
from mpc_service.contract.wire.stubs.control_pb2 import Answer, Chunk, Idle, Order, Request, Status
from parties.node.admission import read_plan
from parties.node.attempt_workers import AttemptWorkers
from parties.node.attestation.attester import Attester
from parties.node.copier import Copier
from parties.node.endpoint_workers import EndpointWorkers
from parties.node.models import Models
from parties.node.notices import take_notice
from parties.node.presence import Presence
from parties.node.requests import Requests
from parties.node.supervisor import Attempt, Quote, Task, Work, wait_until_loaded
from parties.node.vault import Vault
from parties.transport.probing import ping
from parties.transport.splicing import Splicer

# The least pause between calls to the front end during a job, and after a call has failed.
_WORKING_SECONDS = 0.5
_TROUBLE_SECONDS = 1

_CALL_SECONDS = 20  # The deadline of a call.
_RECEIVING_SECONDS = 2  # How long one turn waits for requests to be taken in.

# How often an idle node looks whether its owner's commands or page have changed any of these files.
_WATCH_SECONDS = 0.25
_WATCHED = ("node.db", "roster.json", "datasets.json", "policy.yaml", "models")

_log = logging.getLogger(__name__)


class _Publication(NamedTuple):
    """What tells whether the node's catalogue, models or links have changed, and so must be sent again."""

    catalogue_revision: int
    models_revision: int
    links: dict[str, Link]


class Daemon:
    """The long-running part of a party or the dealer. It always calls the front end, which never calls it.

    `listen` is where to bind, if not at the card's address. It runs at most `jobs` at once, and `memory` is the most
    bytes that they may need together. `StudyDecisions` explains `stands_in`. An attested dealer has an `attester`.
    """

    def __init__(
        self,
        forks: ForkServer,
        home: Home,
        listen: str | None,
        memory: int,
        clock: Clock = SYSTEM_CLOCK,
        stands_in: bool = False,
        jobs: int = limits.DEFAULT_JOBS,
        attester: Attester | None = None,
    ) -> None:
        self._forks = forks
        self._home = home
        self._listen = listen
        self._memory = memory
        self._jobs = jobs
        self._attester = attester
        self._clock = clock
        self._requests = Requests(home, clock, stands_in)
        self._copier = Copier(home, clock)
        self._endpoints = EndpointWorkers(home, clock, self._start)
        self._splicer = Splicer(forks, most=4096)
        self._attempts = AttemptWorkers(home, clock, self._start_attempt, jobs, memory)
        self._presence = self._new_presence()
        wait_until_loaded(forks)
        self._boot = secrets.token_hex(8)
        self._published: _Publication | None = None  # What the front end is known to have.
        self._replies = Status()  # The replies to the last order, which are kept nowhere else.
        self._quote: Work | None = None
        self._watched = [home.path / name for name in _WATCHED]
        self._wake = threading.Event()
        self._receiver = ThreadPoolExecutor(1)
        self._receiving: dict[str, Future[None]] = {}  # By job. There is at most one.

    def run(self) -> NoReturn:
        """Take turns until the process ends. While the front end is away workers go on, and their outcomes wait."""
        last_trouble: str | None = "starting"
        while True:
            self._forks.check()
            revision = self._revision()
            trouble = self.turn()
            if trouble != last_trouble:
                if trouble:
                    _log.warning(trouble)
                else:
                    _log.info("Connected to the front end.")
            last_trouble = trouble
            self._clock.wait(self._wake, self._pause_seconds(trouble))
            if not trouble and self._is_idle():
                self._wait_for_news(revision)

    def close(self) -> None:
        """Stop the workers and give up the port, for a caller that drives `turn` itself."""
        self._attempts.close()
        if self._quote:
            self._quote.stop()
        self._endpoints.close()
        self._receiver.shutdown()
        self._copier.close()
        self._presence.close()
        self._splicer.close()

    def turn(self) -> str | None:
        """Call the front end once, and act on its order. Return what went wrong, if anything did."""
        self._wake.clear()
        try:
            try:
                if self._home.roster() != self._presence.roster:
                    self._presence.close()
                    self._presence = self._new_presence()
                    _log.info("Took up a new roster.", extra={"fingerprint": self._presence.roster.fingerprint})
                self._sync()
            except grpc.RpcError as error:
                self._published = None
                if self._attester:
                    return "The front end cannot be reached, or has yet to accept this dealer's evidence. See its log."
                # If the front end cannot be reached at all, this raises an error that says why.
                ping(self._presence.identity, self._presence.roster.only("frontend"), seconds=2)
                return f"A call to the front end failed: {error.details()}"
        except (ServiceError, OSError) as error:
            return str(error)
        return None

    def _new_presence(self) -> Presence:
        return Presence(self._home, self._listen, self._clock, self._splicer.join, self._is_working, self._attester)

    def _is_working(self) -> bool:
        return bool(self._attempts.jobs)

    def _pause_seconds(self, trouble: str | None) -> float:
        idle_seconds = idle_pause_seconds(self._presence.roster)
        if trouble:
            return max(idle_seconds, _TROUBLE_SECONDS)
        return max(idle_seconds, _WORKING_SECONDS) if self._is_working() else idle_seconds

    def _is_idle(self) -> bool:
        has_replies = self._replies.answers or self._replies.closed
        return not (self._is_working() or self._quote or self._receiving or has_replies or self._endpoints.has_open)

    def _wait_for_news(self, revision: object) -> None:
        """Wait in a long poll until the front end wants a call, or this node's own state has left that `revision`.

        If the long poll fails, the next turn says why.
        """
        if self._wake.is_set() or self._revision() != revision:
            return
        has_ended = threading.Event()
        call = self._presence.control.Wait.future(Idle(), timeout=1.5 * LONG_POLL_SECONDS)
        call.add_done_callback(lambda _: has_ended.set())
        while not self._clock.wait(has_ended, _WATCH_SECONDS) and self._revision() == revision:
            self._forks.check()
        call.cancel()

    def _revision(self) -> object:
        """Give a value that changes with the node's links, and when any process changes its database or its offers."""
        return self._presence.links, [_modified(path) for path in self._watched]

    def _sync(self) -> None:
        for attempt, outcome in self._attempts.outcomes():
            self._report(attempt, outcome)
        if self._quote and self._quote.outcome:
            self._report(self._quote.task.id, self._quote.outcome)
        answers = self._requests.answers()
        status = self._status(answers)
        publication = self._add_publication(status)
        order = self._presence.control.Sync(status, timeout=_CALL_SECONDS)
        self._published = publication
        self._replies = Status()

        self._attempts.match(order.attempts)
        self._match_quote(order, status)
        self._endpoints.match(order, list(status.endpoints))
        for job, sealed in order.notices.items():  # A new request may use the model that one tells of.
            take_notice(self._home, job, sealed, self._clock)
        self._receive(order)
        self._requests.mark_delivered(answers)
        # A job whose request is still being taken in is closed in a later turn, since the front end names it again.
        if ended := [job for job in order.ended if job not in self._receiving]:
            self._requests.close(ended)
            self._replies.closed.extend(ended)
        self._requests.expire(running=self._attempts.jobs)
        self._copier.turn()

    def _status(self, answers: list[Answer]) -> Status:
        status = Status(version=VERSION, boot=self._boot, memory=self._memory, jobs=self._jobs, answers=answers)
        status.endpoints.extend(self._endpoints.states())
        status.MergeFrom(self._replies)
        status.MergeFrom(Status(attempts=self._attempts.progress()))
        status.quote = self._quote.task.id if self._quote else ""
        return status

    def _add_publication(self, status: Status) -> _Publication:
        """Put the catalogue, the models and the links in the status, if any has changed since they were last sent."""
        vault = Vault(self._home)
        models = Models(self._home)
        publication = _Publication(vault.revision(), models.revision(), self._presence.links)
        if publication != self._published:
            status.catalogue = CATALOGUE.dump_json(vault.with_terms()).decode()
            status.models = HOLDINGS.dump_json(models.holdings()).decode()
            status.links = LINKS.dump_json(publication.links).decode()
        return publication

    def _match_quote(self, order: Order, status: Status) -> None:
        """Stop or start a worker, so that the dry run here is the one in the order. An input-only party makes none."""
        if order.quote.id == status.quote or self._presence.identity.member.input_only:
            return
        if self._quote:
            self._quote.stop()
        self._quote = self._start(Quote(order.quote.id, order.quote.plan)) if order.quote.id else None

    def _start_attempt(self, attempt: str, job: str) -> Work:
        return self._start(Attempt(attempt, job, self._presence.routes))

    def _start(self, task: Task) -> Work:
        return Work(self._forks, self._home, task, self._wake, self._clock)

    def _receive(self, order: Order) -> None:
        """Take in the order's new requests on another thread, for as long as one turn may last.

        Privacy accounting and reading a table can be slow, and the node must not fall silent. The front end sends again
        what is left.
        """
        deadline = self._clock.monotonic() + _RECEIVING_SECONDS
        waiting = [request for request in order.requests if request.id not in self._receiving]
        while self._has_received(deadline) and waiting and self._clock.monotonic() < deadline:
            request = waiting.pop(0)
            self._receiving[request.id] = self._receiver.submit(self._take_in, request)

    def _take_in(self, request: Request) -> None:
        check_memory(read_plan(request.plan), self._home.card().name, self._memory)
        self._requests.receive(request.id, request.plan)

    def _has_received(self, deadline: float) -> bool:
        """Wait until the deadline for the request that is being taken in, and return whether there now is none."""
        seconds_left = max(0, deadline - self._clock.monotonic())
        if wait(self._receiving.values(), seconds_left).not_done:
            return False
        for job, receiving in self._receiving.items():
            error = receiving.exception()
            if isinstance(error, OSError):  # Without an answer, the request comes again.
                _log.warning(f"A request could not be taken in just now: {error}.", extra={"job": job})
                continue
            if error:
                self._refuse(job, error)
            self._wake.set()
        self._receiving.clear()
        return True

    def _refuse(self, job: str, error: BaseException) -> None:
        """Reject a request that could not be stored. Only the text of a `ServiceError` leaves the node."""
        if isinstance(error, ServiceError):
            _log.warning(f"A request was refused: {error}.", extra={"job": job})
            reason = str(error)
        else:
            _log.warning(f"A request was refused: {error}.", exc_info=error, extra={"job": job})
            reason = "it could not read the request; its log has the details"
        self._replies.answers.append(Answer(job=job, verdict="rejected", reason=reason[: limits.REASON_CHARACTERS]))

    def _report(self, task: str, outcome: Outcome) -> None:
        """Send the outcome of an attempt or a dry run to the front end."""
        body = outcome.model_dump_json().encode()
        starts = range(0, len(body), limits.CHUNK_BYTES)
        chunks = (Chunk(id=task, data=body[start : start + limits.CHUNK_BYTES]) for start in starts)
        self._presence.control.Report(chunks, timeout=_CALL_SECONDS + len(starts) * 10)


def _modified(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return None
