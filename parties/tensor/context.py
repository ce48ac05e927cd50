"""The session that new tensors belong to. CrypTen makes tensors itself and cannot pass one along."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from parties.engine.cost_model import CountingSession
from parties.engine.fixed import Fixed
from parties.engine.session import Item, Session
from parties.tensor.patches import crypten

SESSION: ContextVar[Session] = ContextVar("session")


@contextmanager
def computing(session: Session) -> Iterator[None]:
    """Make `session` the current one within the block. Autograd is off until `crypten.enable_grad()`."""
    token = SESSION.set(session)
    try:
        with crypten.no_grad():
            yield
    finally:
        SESSION.reset(token)


def alike(items: Iterable[Item], kind: Callable[[Item], Hashable]) -> Iterator[Item]:
    """Iterate over `items`, and declare that iterations of one `kind` cost the same. See `Session.alike`."""
    return SESSION.get().alike(items, kind)


def publish_bit(tag: str, bit: Fixed) -> bool:
    """Disclose a secret 0 or 1 to every node. See `Session.publish_bit`."""
    return SESSION.get().publish_bit(tag, bit.at(0).ring.share)


def is_dry_run() -> bool:
    """Tell whether the current session only counts. See `engine.cost_model`."""
    return isinstance(SESSION.get(), CountingSession)
