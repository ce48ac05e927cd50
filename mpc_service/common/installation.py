"""What this installation can run.

The wheels `mpc-service` and `mpc-service-client` hold the same code. The client's leaves out the libraries that only a
node or the front end needs, and is the one that works on Windows. Its extra `owner` is enough for a party that only
gives input.
"""

import importlib.util
import os

from mpc_service.contract.errors import InputError

# Some of the libraries that only the full wheel requires. An analyst may well have one of them for other work.
_OWNER_LIBRARIES = ("fastapi", "grpc", "sklearn", "uvicorn")
_SERVER_LIBRARIES = (*_OWNER_LIBRARIES, "alembic", "crypten", "torch")
_HOW_TO_INSTALL = "Install the wheel mpc-service in place of mpc-service-client, or run `pip install .` in a checkout."


def can_give_input() -> bool:
    """Return whether the node of an input-only party can run here."""
    return _obstacle(_OWNER_LIBRARIES) is None


def require_full_install(action: str) -> None:
    """Raise an `InputError` that says what to install, unless a node or the front end can run here.

    Args:
        action: What the user asked for, as the subject of a sentence.
    """
    obstacle = _obstacle(_SERVER_LIBRARIES)
    if obstacle:
        raise InputError(f"{action} needs a node or the front end, {obstacle}")


def _obstacle(libraries: tuple[str, ...]) -> str | None:
    """Return why what needs these libraries cannot run here and how to fix that, or None. None is imported."""
    if not hasattr(os, "fork"):
        return f"which do not run on Windows. Use Linux, WSL or a container. {_HOW_TO_INSTALL}"
    if not all(importlib.util.find_spec(name) for name in libraries):
        return f"and only the client is installed. {_HOW_TO_INSTALL}"
    return None
