"""What routes are given: the service's state, a database session, and who is calling."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, HTTPException, Query, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from sqlalchemy.orm import Session

from mpc_service.contract.roster import Roster
from mpc_service.frontend.database import Database
from mpc_service.frontend.tokens import holder_of


@dataclass(frozen=True)
class Service:
    database: Database
    roster: Roster
    changed: threading.Event  # Wakes the scheduler.


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


TheService = Annotated[Service, Depends(_service)]


def _session(service: TheService) -> Iterator[Session]:
    with service.database() as session:
        yield session


Store = Annotated[Session, Depends(_session, scope="function")]


def requester(
    session: Store, credentials: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]
) -> str:
    if credentials and (name := holder_of(session, credentials.credentials)):
        return name
    message = "Send a valid token as 'Authorization: Bearer TOKEN'. `mpc-service token` makes one."
    raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})


Requester = Annotated[str, Depends(requester)]
Limit = Annotated[int, Query(ge=1, le=200, description="The most items on the page.")]
Cursor = Annotated[int, Query(ge=0, le=2**31 - 1, description="The `next` of the page before.")]
FIRST_PAGE = 2**31 - 1
