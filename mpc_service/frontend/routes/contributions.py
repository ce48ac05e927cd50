"""The routes /v1/invitations and /v1/contributions, by which outsiders upload secret-shared rows."""

from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Query, Request
from pydantic import ValidationError

from mpc_service.common.pages.serving import read_body
from mpc_service.contract import limits
from mpc_service.contract.errors import JobError
from mpc_service.contract.job.contributions import Terms, Upload
from mpc_service.contract.job.parsing import explain, parse
from mpc_service.contract.members.signing import sha256
from mpc_service.contract.wire.views import Invitations
from mpc_service.frontend import uploads
from mpc_service.frontend.routes.bodies import JobBody, request_body
from mpc_service.frontend.routes.dependencies import Caller, Credentials, TheService, unauthorised
from mpc_service.frontend.routes.problems import documented
from mpc_service.frontend.tables import InvitationRow

router = APIRouter(tags=["contributions"])
invited_router = APIRouter(tags=["contributions"])


@router.post("/invitations", status_code=201, responses=documented(403, 409, 413), openapi_extra=request_body("Terms"))
def invite(
    token: Caller,
    body: JobBody,
    service: TheService,
    count: Annotated[int, Query(ge=1, le=limits.INVITATIONS)] = 1,
    rows: Annotated[int, Query(ge=1, le=limits.UPLOAD_CELLS, description="The most rows in each upload.")] = 1000,
    days: Annotated[float, Query(ge=0, le=365)] = 30,
) -> Invitations:
    """Create invitation codes, each good for one upload under these terms. Only an admin can."""
    if not token.admin:
        raise HTTPException(403, "Only an admin can invite. `mpc-service token --admin` makes such a token.")
    terms = parse(Terms, body.content, body.is_json)
    roster = service.home.roster()
    known = [member.name for member in roster.having("party")]
    if unknown := [name for name in terms.parties if name not in known]:
        raise JobError(("parties", f"there is no party {', '.join(unknown)}; choose from {', '.join(known)}"))
    can_all_hold = set(terms.parties) <= {member.name for member in roster.computing}
    if not terms.two_holders and not (roster.having("dealer") and can_all_hold):
        message = "no job could use these rows, which takes an outside dealer and all these parties as holders"
        raise JobError(("two_holders", f"{message}; set it to true"))
    rows = min(rows, limits.UPLOAD_CELLS // len(terms.columns))
    expires = service.clock.now() + days * 86_400
    with service.database() as session:
        codes = uploads.invite(session, terms, count, rows, expires)
    return Invitations(codes=codes, expires=datetime.fromtimestamp(expires, UTC), most_rows=rows, roster=roster)


def _invitation(service: TheService, request: Request, credentials: Credentials) -> InvitationRow:
    with service.database() as session:
        if credentials and (row := session.get(InvitationRow, sha256(credentials.credentials))):
            return row
    raise unauthorised(service, request, "Send an invitation's code as 'Authorization: Bearer CODE'.")


Invited = Annotated[InvitationRow, Depends(_invitation)]


async def _content(_: Invited, request: Request) -> bytes:
    """Read the upload only once the invitation has been found, so that a stranger's is never read."""
    return await read_body(request, limits.UPLOAD_BYTES)


@invited_router.post(
    "/contributions",
    status_code=204,
    responses=documented(401, 409, 413, 422, 429, 503),
    openapi_extra=request_body("Upload"),
)
def contribute(invitation: Invited, content: Annotated[bytes, Depends(_content)], service: TheService) -> None:
    """Upload rows as one encrypted share for each party. An invitation's code takes the place of a token."""
    try:
        upload = Upload.model_validate_json(content)
    except ValidationError as error:
        raise explain(error) from None
    with service.database() as session:
        uploads.accept(session, invitation, upload, service.clock)
