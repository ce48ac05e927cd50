"""Fork and join: applies a function to many items, such as blocks of rows, in several processes of one node.

The job's main process runs the program, and is worker 0. It makes the items, hands them out by their places in the
sequence, and takes the results back in order. With one worker, and in a dry run, both maps are `map`.

The function and the items are pickled, so the function must follow three rules:

- It returns all that it finds. What else it changes is changed only in one worker's copy.
- It refers to little, since all that it refers to is sent to each worker. See `Kept` and `StaysBehind`.
- It draws no noise, spends nothing, reports nothing, and reads no owner's input. Those stay with the caller.
"""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

from mpc_service.contract.errors import required
from parties.engine.session import Session
from parties.transport.mesh import Mesh
from parties.workers.hosts import Hosts, Worker
from parties.workers.packing import Kept, Packer
from parties.workers.server import Done, Server

Item = TypeVar("Item")
Result = TypeVar("Result")

_ITEMS_AHEAD = 2  # For each worker, so that it has its next item when it finishes one.
_MANY_WORKERS = 6  # From this many on, the main process has enough to do with handing out and gathering.
_WATCH_SECONDS = 0.5
_LINK_SECONDS = 180  # A worker on another host may first have to import its libraries.
_DEALER_LINK_SECONDS = 30 * 86_400  # The dealer runs ahead by any time. It stops waiting if a holder leaves.

_POOL: ContextVar["Pool | None"] = ContextVar("pool", default=None)


def worker_count() -> int:
    """Count this node's workers. A map in the clear over that many items gives one to each."""
    pool = _POOL.get()
    return pool.size if pool else 1


def map_in_clear(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Do as `map` does, with all of this node's workers. It is for work that this node does alone."""
    pool = _POOL.get()
    return pool.map_in_clear(function, items) if pool else map(function, items)


def map_on_shares(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Do as `map` does, with a function that runs protocols. Every node of the core must call this at the same point.

    Item i goes to the same worker at every node and in every pass, so a `Kept` item is sent once for all passes. That
    worker has its own links, keys and masks. The main process does the first item before it hands any out, so secrets
    that all items use are opened only once, and the rounds and bytes of all workers add up to those of one.
    """
    pool = _POOL.get()
    return pool.map_on_shares(function, items) if pool else map(function, items)


class Pool:
    """Up to `size` workers for one attempt, of which this process is one. `hosts` starts the others when needed."""

    def __init__(self, size: int = 1, hosts: Hosts | None = None) -> None:
        self.size = size
        self._hosts = hosts
        self._workers: dict[int, _Calls] = {}
        self._is_busy = False  # While items are out, any further map runs in this process.
        self._core: _Core | None = None

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Let the block's maps use this pool, and end its workers afterwards."""
        token = _POOL.set(self if self.size > 1 else None)
        try:
            yield
        finally:
            _POOL.reset(token)
            while self._workers:
                self._workers.popitem()[1].worker.stop()

    @contextlib.contextmanager
    def sharing(self, session: Session, mesh: Mesh, threads: int) -> Iterator[None]:
        """Let the block's maps on shares use as many workers as every node of the core has, with those threads."""
        self._core = core = _Core(session, mesh, threads)
        try:
            yield
            if core.linked:
                mesh.flush()
            for answer in [worker.call(Server.unlink) for worker in core.linked]:
                answer()
        finally:
            self._core = None

    def map_in_clear(self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """See the module's function."""
        if self._is_busy:
            return map(function, items)
        return self._spread(Server.apply_in_clear, function, enumerate(items), self.size, self._worker)

    def map_on_shares(self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """See the module's function."""
        from parties.tensor import is_dry_run  # It loads torch, which work in the clear may not need.

        core = self._core
        if self._is_busy or not core or core.mesh.workers == 1 or is_dry_run():
            yield from map(function, items)
            return
        placed = enumerate(items)
        for _, first in itertools.islice(placed, 1):
            yield function(first)
        yield from self._spread(Server.apply_on_shares, function, placed, core.mesh.workers, self._linked_worker)

    def _spread(
        self,
        method: Callable[..., Done],
        function: Callable[[Item], Result],
        placed: Iterable[tuple[int, Item]],
        size: int,
        worker: Callable[[int], "_Calls"],
    ) -> Iterator[Result]:
        """Hand items out and gather their results, in an order that follows from their number and from `size` alone.

        No node can then wait for a step that another makes only later.
        """
        kept = Kept(function)
        waiting: collections.deque[Callable[[], Result]] = collections.deque()
        self._is_busy = True
        try:
            for place, item in placed:
                if number := worker_for(place, size):
                    self._flush()
                    waiting.append(functools.partial(self._gather, worker(number).call(method, kept, item)))
                else:
                    waiting.append(functools.partial(function, item))
                if len(waiting) >= _ITEMS_AHEAD * size:
                    yield waiting.popleft()()
            while waiting:
                yield waiting.popleft()()
        finally:
            self._is_busy = False

    def _gather(self, answer: Callable[[], Done]) -> Any:
        self._flush()
        done = answer()
        if self._core:
            self._core.session.rounds += done.rounds
            self._core.mesh.sent_by_workers += done.sent
        return done.result

    def _flush(self) -> None:
        """Send what is queued before this process waits for a worker, since a peer may need it to get that far."""
        if self._core:
            self._core.mesh.flush()

    def _worker(self, number: int) -> "_Calls":
        if number not in self._workers:
            self._workers[number] = _Calls(required(self._hosts).start())
        return self._workers[number]

    def _linked_worker(self, number: int) -> "_Calls":
        core = required(self._core)
        if not core.linked:
            core.link([self._worker(other) for other in range(1, core.mesh.workers)])
        return self._workers[number]


def worker_for(place: int, size: int) -> int:
    """Give the number of the worker, among `size`, that takes the item in this place."""
    if size < _MANY_WORKERS or place == 0:
        return place % size
    return 1 + (place - 1) % (size - 1)


class _Core:
    """The main process's session with the rest of the core, and the workers that have theirs."""

    def __init__(self, session: Session, mesh: Mesh, threads: int) -> None:
        self._threads = threads
        self.session = session
        self.mesh = mesh
        self.linked: list[_Calls] = []

    def link(self, workers: list["_Calls"]) -> None:
        """Have the workers from number 1 on connect to their peers."""
        mesh = self.mesh
        mesh.wait_for_holders()
        seconds = _DEALER_LINK_SECONDS if self.session.is_dealer else _LINK_SECONDS
        answers = []
        for number, calls in enumerate(workers, start=1):
            links = mesh.for_worker(number)
            routes = calls.worker.routes(mesh.routes, links)
            calls.packer.session = self.session
            answers.append(calls.call(Server.link, links, mesh.topology, routes, seconds, self._threads))
        for answer in answers:
            answer(while_waiting=mesh.check_core)
        self.linked = workers


class _Calls:
    """The calls to one worker, which it answers in their order."""

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.packer = Packer()
        self._made = 0
        self._answered = 0

    def call(self, method: Callable[..., object], *arguments: object) -> Callable[..., Any]:
        """Send a call of a method of `Server`, and give the function that waits for its result."""
        self.worker.send(self.packer.pack((method, *arguments)))
        self._made += 1
        return functools.partial(self._answer, self._made)

    def _answer(self, call: int, while_waiting: Callable[[], object] = lambda: None) -> Any:
        """Earlier answers that are still unread are those of a map which was given up, and are dropped."""
        message = None
        while self._answered < call:
            if message := self.worker.receive(_WATCH_SECONDS):
                self._answered += 1
            else:
                while_waiting()
        answer = self.packer.unpack(required(message))
        if isinstance(answer, Exception):
            raise answer
        return answer
