"""The analyst's side of mpc-service: the front end, its client and the command line."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mpc_service.contract.inference import load_model

__all__ = ["load_model"]

_HOMES = {"load_model": "contract.inference"}


def __getattr__(name: str) -> Any:
    """Each is imported when it is asked for, since nodes and commands import this package too."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
