"""What the routes of the owner's page are given: its templates, the node, the clock, and who is signed in."""

from datetime import datetime
from typing import Annotated

from fastapi import Depends, Path, Request

from mpc_service.common.clock import Clock
from mpc_service.common.pages.rendering import templates
from mpc_service.common.pages.serving import renderer
from mpc_service.contract.members.roster import NAME_PATTERN
from parties.page.accounts import OWNER
from parties.page.background import BackgroundWork

TEMPLATES = templates(__package__)
TEMPLATES.filters["logged"] = lambda time: TEMPLATES.filters["moment"](datetime.fromisoformat(time))  # An entry's time.
page = renderer(TEMPLATES)


async def _background(request: Request) -> BackgroundWork:
    background: BackgroundWork = request.app.state.background
    return background


async def _clock(request: Request) -> Clock:
    clock: Clock = request.app.state.clock
    return clock


async def _signed_in(request: Request) -> str:
    """Return how the log names the account whose session the request belongs to."""
    account: str = request.state.account
    who = "the owner" if account == OWNER else f"the account {account}"
    return f"{who}, on the node's page"


Node = Annotated[BackgroundWork, Depends(_background)]
TheClock = Annotated[Clock, Depends(_clock)]
SignedIn = Annotated[str, Depends(_signed_in)]
Id = Annotated[str, Path(pattern=NAME_PATTERN)]
