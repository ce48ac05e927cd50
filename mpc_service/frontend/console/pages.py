"""The console's templates."""

from mpc_service.contract.pages.rendering import templates
from mpc_service.contract.pages.serving import renderer

TEMPLATES = templates(__package__)
page = renderer(TEMPLATES)
