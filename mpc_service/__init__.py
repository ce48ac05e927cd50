"""The analyst's side of mpc-service: the front end, its client and the command line."""

import importlib
from typing import TYPE_CHECKING, Any

from mpc_service import aliases

if TYPE_CHECKING:
    from mpc_service.client import Client
    from mpc_service.client.finished import Finished
    from mpc_service.client.finished_study import FinishedStudy
    from mpc_service.common.inference import InputWarning, load_model
    from mpc_service.contract.errors import InputError, JobError, ServiceError

__all__ = [
    "Client",
    "Finished",
    "FinishedStudy",
    "InputError",
    "InputWarning",
    "JobError",
    "ServiceError",
    "load_model",
]

_DEFINING_MODULES = {
    "Client": "mpc_service.client",
    "Finished": "mpc_service.client.finished",
    "FinishedStudy": "mpc_service.client.finished_study",
    "InputError": "mpc_service.contract.errors",
    "InputWarning": "mpc_service.common.inference",
    "JobError": "mpc_service.contract.errors",
    "ServiceError": "mpc_service.contract.errors",
    "load_model": "mpc_service.common.inference",
}

aliases.install()


def __getattr__(name: str) -> Any:
    """Import a public name when it is first asked for, since nodes and commands import this package too."""
    if name not in _DEFINING_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_DEFINING_MODULES[name]), name)
