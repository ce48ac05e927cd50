"""How values move between the processes of one node. They are pickled, so nothing here may ever come from a peer.

A secret keeps its share and its opening, which hold under any session of the same nodes. Only its session is swapped
for that of the process where it arrives. No session, and so no stream of masks, is ever copied.
"""

import io
import itertools
import pickle
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Generic, NoReturn, TypeVar

import cloudpickle
import numpy as np

from mpc_service.contract.errors import ServiceError, required
from parties.engine.session import Session
from parties.engine.stays_behind import StaysBehind

Value = TypeVar("Value")

_KEYS = itertools.count()
_ARRIVING: ContextVar["Packer"] = ContextVar("arriving")


class Kept(Generic[Value]):
    """A value that is sent to a worker only once, and stays there for as long as this object lives.

    What a worker changes in its copy is still there at its next item, and is seen by no other process.
    """

    def __init__(self, value: Value) -> None:
        self.value = value
        self.key = next(_KEYS)


class Packer:
    """One end of the connection between the main process and a worker. Messages must be unpacked in their order."""

    def __init__(self) -> None:
        self.session: Session | None = None
        self._sent: set[int] = set()  # The keys of what the other end keeps.
        self._dropped: list[int] = []  # Those of them that it has yet to be told to let go of.
        self._kept: dict[int, Kept[Any]] = {}

    def pack(self, value: object) -> bytes:
        """Serialise a value for the other end."""
        dropped = [self._dropped.pop() for _ in range(len(self._dropped))]
        self._sent.difference_update(dropped)
        message = io.BytesIO()
        _Pickler(message, self._reduced).dump((dropped, value))
        return message.getvalue()

    def unpack(self, message: bytes) -> Any:
        """Rebuild a value that the other end has packed."""
        token = _ARRIVING.set(self)
        try:
            dropped, value = pickle.loads(message)
        finally:
            _ARRIVING.reset(token)
        for key in dropped:
            del self._kept[key]
        return value

    def _reduced(self, value: object) -> tuple[Any, ...] | None:
        """Say how to rebuild a value that must not be copied as it is."""
        if isinstance(value, Session):
            return _own_session, ()
        if isinstance(value, StaysBehind):
            return _Absent, (type(value).__name__,)
        if isinstance(value, Kept):
            if value.key in self._sent:
                return _kept, (value.key,)
            self._sent.add(value.key)
            weakref.finalize(value, self._dropped.append, value.key)
            return _keep, (value.key, value.value)
        if type(value) is np.ndarray and value.size > 1 and not any(value.strides):  # A blank takes no memory.
            return np.broadcast_to, (value.flat[0], value.shape)
        if isinstance(value, ServiceError):  # Its constructor need not take the arguments that it keeps.
            return _error, (type(value), value.args, vars(value))
        return None


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, reduced: Callable[[object], tuple[Any, ...] | None]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._reduced = reduced

    def reducer_override(self, value: object) -> Any:
        return self._reduced(value) or super().reducer_override(value)


class _Absent:
    """Stands at a worker for an object that has stayed behind."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> NoReturn:
        raise RuntimeError(f"a worker uses {attribute!r} of a {self._name}, which stays in the main process")


def _own_session() -> Session:
    return required(_ARRIVING.get().session)


def _keep(key: int, value: object) -> Kept[Any]:
    return _ARRIVING.get()._kept.setdefault(key, Kept(value))


def _kept(key: int) -> Kept[Any]:
    return _ARRIVING.get()._kept[key]


def _error(kind: type[ServiceError], arguments: tuple[object, ...], attributes: dict[str, object]) -> ServiceError:
    error = kind.__new__(kind, *arguments)
    vars(error).update(attributes)
    return error
