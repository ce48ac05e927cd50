"""Earlier paths of modules that have moved, so that code which was written for a release keeps working.

An earlier path gives the very same module as the current one. Nothing is imported until it is asked for, so the
analyst's side loads neither torch nor a party's code because of this table.
"""

import importlib
import sys
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED_MODULES = {
    # The docs and the examples imported these.
    "mpc_service.contract.accounting": "mpc_service.contract.privacy.accounting",
    "mpc_service.contract.home": "mpc_service.common.home",
    "mpc_service.contract.layers": "mpc_service.contract.models.layers",
    "parties.learning.clear_layers": "parties.learning.nn.clear_layers",
    # The classes that the client returns or raises named these as their modules.
    "mpc_service.connection": "mpc_service.client.connection",
    "mpc_service.contract.inference": "mpc_service.common.inference",
    "mpc_service.contract.result": "mpc_service.contract.results.result",
    "mpc_service.finished": "mpc_service.client.finished",
    "mpc_service.views": "mpc_service.contract.wire.views",
    # A program that embeds the front end could import these.
    "mpc_service.frontend.bodies": "mpc_service.frontend.routes.bodies",
    "mpc_service.frontend.catalogue_routes": "mpc_service.frontend.routes.catalogue",
    "mpc_service.frontend.columns": "mpc_service.frontend.planning.columns",
    "mpc_service.frontend.contribution_routes": "mpc_service.frontend.routes.contributions",
    "mpc_service.frontend.dependencies": "mpc_service.frontend.routes.dependencies",
    "mpc_service.frontend.job_routes": "mpc_service.frontend.routes.jobs",
    "mpc_service.frontend.model_routes": "mpc_service.frontend.routes.models",
    "mpc_service.frontend.private_defaults": "mpc_service.frontend.planning.private_defaults",
    "mpc_service.frontend.problems": "mpc_service.frontend.routes.problems",
    "mpc_service.frontend.quote_routes": "mpc_service.frontend.routes.quotes",
}


class _AliasFinder:
    """The import system asks this finder last, so only about modules that have no file."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name not in MOVED_MODULES:
            return None
        return ModuleSpec(name, _AliasLoader())


class _AliasLoader(Loader):
    def exec_module(self, module: ModuleType) -> None:
        # An import gives whatever `sys.modules` holds once the loader has run.
        sys.modules[module.__name__] = importlib.import_module(MOVED_MODULES[module.__name__])


_FINDER = _AliasFinder()


def install() -> None:
    """Make the earlier paths importable. Both top-level packages call this as they are imported."""
    if _FINDER not in sys.meta_path:
        sys.meta_path.append(_FINDER)
