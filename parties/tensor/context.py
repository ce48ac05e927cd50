"""The session that new tensors belong to. CrypTen makes tensors itself and cannot pass one along."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from parties.engine.session import Item, Session
from parties.tensor.patches import crypten

SESSION: ContextVar[Session] = ContextVar("session")


@contextmanager
def computing(session: Session) -> Iterator[None]:
    """Compute in `session`. Autograd is off until `crypten.enable_grad()`."""
    token = SESSION.set(session)
    try:
        with crypten.no_grad():
            yield
    finally:
        SESSION.reset(token)


def alike(items: Iterable[Item], kind: Callable[[Item], Hashable]) -> Iterator[Item]:
    """See `Session.alike`."""
    return SESSION.get().alike(items, kind)


def own_rank() -> int:
    return SESSION.get().rank
