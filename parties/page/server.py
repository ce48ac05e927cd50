"""Serves the owner's page on loopback, and decides who may see it."""

import threading
from typing import Annotated

import uvicorn
from fastapi import Depends, FastAPI, Header, HTTPException, Request
from fastapi.responses import JSONResponse

from mpc_service.common.clock import SYSTEM_CLOCK, Clock
from mpc_service.common.forks import ForkServer
from mpc_service.common.home import Home
from mpc_service.common.pages.serving import SmallForm, listen, shell_routes
from mpc_service.contract.errors import DataError, ServiceError
from mpc_service.contract.wire.channels import LOOPBACK
from parties.page import release_routes, routes, study_routes
from parties.page.accounts import OWNER, account_name
from parties.page.background import BackgroundWork
from parties.page.dependencies import TEMPLATES
from parties.page.login import MAX_WRONG_PASSWORDS, LoginThrottle, Sessions

_Bearer = Annotated[str, Header(alias="Authorization")]


def serve_page(home: Home, forks: ForkServer, port: int, clock: Clock = SYSTEM_CLOCK) -> str:
    """Serve the page from a background thread until the process ends, and return its address."""
    config = uvicorn.Config(make_page_app(home, forks, clock), log_config=None, access_log=False, proxy_headers=False)
    listener = listen(LOOPBACK, port, "Give --page another port.")
    threading.Thread(target=uvicorn.Server(config).run, args=([listener],), daemon=True).start()
    return f"http://{LOOPBACK}:{port}"


async def _require_same_origin(request: Request) -> None:
    """Refuse cross-site requests. The host name is checked too, against DNS rebinding by another site."""
    host = request.headers.get("host", "")
    own_origin = f"http://{host}"
    is_loopback = host.partition(":")[0] in (LOOPBACK, "localhost")
    if not is_loopback or request.headers.get("origin", own_origin) != own_origin:
        raise HTTPException(403, f"This page takes requests only from itself. Open it at http://{LOOPBACK}.")


def make_page_app(home: Home, forks: ForkServer, clock: Clock = SYSTEM_CLOCK) -> FastAPI:
    """Build the page's application. Only dry runs and audits use `forks`."""
    app = FastAPI(openapi_url=None, dependencies=[Depends(_require_same_origin)])
    app.state.clock = clock
    app.state.background = BackgroundWork(home, forks, clock)
    sessions = Sessions(home, clock)
    throttle = LoginThrottle(clock)
    checking = threading.Lock()  # One password at a time, so that parallel guesses cannot pass the limit.

    def require_session(request: Request, bearer: _Bearer = "") -> None:
        request.state.account = sessions.account_of(bearer.removeprefix("Bearer "))
        if not request.state.account:
            raise HTTPException(401, "Your session has ended. Sign in again.")

    @app.post("/pages/login")
    def log_in(form: SmallForm) -> dict[str, str]:
        account = account_name(form.get("account", "")) or OWNER
        with checking:
            if throttle.is_locked():
                raise HTTPException(429, f"There were {MAX_WRONG_PASSWORDS} wrong passwords. Try again in a minute.")
            if token := sessions.open(account, form.get("secret", "")):
                return {"token": token, "account": account}
            throttle.count_failure()
        raise HTTPException(401, "That is not the password, or not the name. This node's operator can set a new one.")

    @app.post("/pages/logout")
    def log_out(bearer: _Bearer = "") -> None:
        sessions.close(bearer.removeprefix("Bearer "))

    @app.exception_handler(ServiceError)
    def refused(_: Request, error: ServiceError) -> JSONResponse:
        private = error.private if isinstance(error, DataError) else ""  # The owner may see it.
        return JSONResponse({"detail": f"{error} {private}".strip()}, 409)

    menu = {
        "/": "Requests",
        "/results": "Results",
        "/budget": "Budget",
        "/data": "Data sets",
        "/audits": "Leak audit",
        "/log": "Log",
    }
    hint = "This page is for the owner of this node's data. Its operator gives you an account."
    site = f"The node of {home.card().name}"
    app.include_router(shell_routes(TEMPLATES, site=site, menu=menu, secret="Password", hint=hint, has_accounts=True))
    for pages in (routes, study_routes, release_routes):
        app.include_router(pages.router, prefix="/pages", dependencies=[Depends(require_session)])
    return app
