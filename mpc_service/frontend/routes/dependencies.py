"""FastAPI dependencies that give a route the service's state, its authenticated caller and its paging parameters.

A route opens its own database session, so that no request holds a connection while it waits for a thread.
"""

import math
from typing import Annotated

from fastapi import Depends, HTTPException, Path, Query, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from mpc_service.contract.members.roster import NAME_PATTERN
from mpc_service.frontend.service import Service
from mpc_service.frontend.tables import TokenRow
from mpc_service.frontend.tokens import find_token, token_state


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


TheService = Annotated[Service, Depends(_service)]
Credentials = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


def caller(service: TheService, request: Request, credentials: Credentials) -> TokenRow:
    """Authenticate a request by its bearer token."""
    secret = credentials.credentials if credentials else ""
    return authenticate(service, request, secret, "Send a valid token as 'Authorization: Bearer TOKEN'")


def authenticate(service: Service, request: Request, secret: str, message_if_unknown: str) -> TokenRow:
    """Return the valid token with this secret, and count the request against its name's rate. Raises 401 or 429."""
    with service.database() as session:
        token = find_token(session, secret)
    if token and token_state(token, service.clock) == "valid":
        _enforce_rate_limit(service, "name", token.name)
        return token
    reason = f"This token is {token_state(token, service.clock)}" if token else message_if_unknown
    raise unauthorised(service, request, f"{reason}. `mpc-service token` makes one.")


def unauthorised(service: Service, request: Request, message: str) -> HTTPException:
    """Return the 401 error for a request without valid credentials.

    Such requests are counted by their address, and so use up no token's rate.
    """
    _enforce_rate_limit(service, "address", request.client.host if request.client else "")
    return HTTPException(401, message, {"WWW-Authenticate": "Bearer"})


def _enforce_rate_limit(service: Service, *who: str) -> None:
    seconds_left = service.limiter.count_request(*who)
    if seconds_left is not None:
        wait = max(1, math.ceil(seconds_left))
        message = f"The limit is {service.settings.rate:,} requests a minute. Try again in {wait} s."
        raise HTTPException(429, message, {"Retry-After": str(wait)})


Caller = Annotated[TokenRow, Depends(caller)]
Id = Annotated[str, Path(pattern=NAME_PATTERN)]
Limit = Annotated[int, Query(ge=1, le=200, description="The most items on the page.")]
Cursor = Annotated[int, Query(ge=0, le=2**31 - 1, description="The `next` of the page before.")]
FIRST_PAGE = 2**31 - 1
