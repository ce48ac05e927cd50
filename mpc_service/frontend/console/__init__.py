"""The analyst's web console. Its pages show what the REST routes answer."""

from fastapi import APIRouter, Depends, Request, Response

from mpc_service.common.pages.serving import SmallForm, answer, shell_routes
from mpc_service.frontend.console import catalogue, editor, runs, studies
from mpc_service.frontend.console.pages import TEMPLATES
from mpc_service.frontend.routes.dependencies import TheService, authenticate, caller

router = APIRouter(include_in_schema=False)
router.include_router(
    shell_routes(
        TEMPLATES,
        site="mpc-service",
        menu={"/": "Parties and data", "/new": "New job", "/jobs": "Jobs", "/studies": "Studies"},
        secret="Token",
        hint="Paste your token, which begins with mpc_. It was printed with this address, or ask the operator.",
        has_accounts=False,
    )
)
for _pages in (catalogue, editor, runs, studies):
    router.include_router(_pages.router, prefix="/pages", dependencies=[Depends(caller)])


@router.post("/pages/login")
def log_in(form: SmallForm, request: Request, service: TheService) -> dict[str, str]:
    """Check a pasted token, and give it back for the browser's tab to keep."""
    token = form.get("secret", "").rpartition("=")[2].strip()  # The whole line that `up` printed will do.
    authenticate(service, request, token, "That is not a token of this service")
    return {"token": token}


@router.post("/pages/logout")
def log_out() -> Response:
    """Confirm a sign-out. The browser forgets the token, which stays valid."""
    return answer("")
