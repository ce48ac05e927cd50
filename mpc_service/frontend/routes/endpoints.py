"""The routes under /v1/endpoints, which describe, query and close scoring endpoints."""

import asyncio
from datetime import UTC, datetime
from typing import Annotated, NamedTuple

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from google.protobuf.message import DecodeError
from sqlalchemy import select

from mpc_service.common.pages.serving import read_body
from mpc_service.common.process import one_line
from mpc_service.contract import limits
from mpc_service.contract.plan.endpoint import Endpoint
from mpc_service.contract.results.result import Result
from mpc_service.contract.wire.queries import MEDIA_TYPE, RefusedQueryError
from mpc_service.contract.wire.stubs.scoring_pb2 import Answers, Query
from mpc_service.contract.wire.views import EndpointStatus
from mpc_service.frontend.endpoints import close_endpoint, find_endpoint, why_closed
from mpc_service.frontend.routes.dependencies import Caller, Id, TheService
from mpc_service.frontend.routes.problems import documented
from mpc_service.frontend.tables import EndpointRow, JobRow

router = APIRouter(prefix="/endpoints", tags=["scoring"], responses=documented(404))

_STATUSES = {"forbidden": 403, "replayed": 409, "closed": 410, "malformed": 422, "too fast": 429, "unavailable": 503}
_BINARY = {MEDIA_TYPE: {"schema": {"type": "string", "format": "binary"}}}


class _Found(NamedTuple):
    row: EndpointRow
    endpoint: Endpoint


def _find(endpoint_id: Id, token: Caller, service: TheService) -> _Found:
    """An endpoint is seen by its callers, by whoever asked for it, and by admins."""
    with service.database() as session:
        found = find_endpoint(session, endpoint_id)
    if found and (token.admin or token.name in (found[1].plan.requester, *found[1].callers)):
        return _Found(*found)
    raise HTTPException(
        404, "You have no endpoint with this ID. Give that of a job with task: serve that has succeeded."
    )


Found = Annotated[_Found, Depends(_find)]


@router.get("/{endpoint_id}")
def get_endpoint(found: Found, token: Caller, service: TheService) -> EndpointStatus:
    """Get an endpoint's state, and how many of its queries are used."""
    row, endpoint = found
    closed = why_closed(row, service.clock)
    return EndpointStatus(
        id=row.id,
        caller=token.name,
        closed=closed,
        queries=endpoint.terms.queries,
        used=row.used,
        until=datetime.fromtimestamp(row.until, UTC),
        waiting_for=[] if closed else service.desk_of(endpoint).absent,
    )


@router.get("/{endpoint_id}/result", response_model=Result)
def get_endpoint_result(found: Found, service: TheService) -> Response:
    """Get the sealed result of the job that opened an endpoint, by which a caller checks its terms and its keys."""
    with service.database() as session:
        return Response(session.scalar(select(JobRow.result).filter_by(id=found.row.id)), media_type="application/json")


@router.post(
    "/{endpoint_id}/queries",
    response_class=Response,
    responses={200: {"content": _BINARY}, **documented(403, 409, 410, 413)},
    openapi_extra={"requestBody": {"required": True, "content": _BINARY}},
)
async def query_endpoint(found: Found, token: Caller, request: Request, service: TheService) -> Response:
    """Pass on an encrypted query, and give the encrypted answers. protos/scoring.proto defines both."""
    row, endpoint = found
    if token.name not in endpoint.callers:
        raise HTTPException(403, "The owners have not approved you as a caller. List your name in another serve job.")
    _check_open(row, service)
    query = _parse(await read_body(request, limits.QUERY_BYTES), endpoint, token.name)
    try:
        replies = await asyncio.wrap_future(service.desk_of(endpoint).ask(query))
    except RefusedQueryError as error:
        if error.cause == "unavailable":  # A node may have left because it has closed the endpoint.
            _check_open((await asyncio.to_thread(_find, row.id, token, service)).row, service)
        raise HTTPException(_STATUSES[error.cause], str(error)) from None
    for holder in endpoint.holders:
        if refusal := one_line(replies[holder].refusal[: limits.REASON_CHARACTERS]):
            raise HTTPException(_STATUSES.get(replies[holder].cause, 503), f"{holder} refused the query: {refusal}.")
    answers = Answers(sealed={holder: replies[holder].sealed for holder in endpoint.holders})
    return Response(answers.SerializeToString(), media_type=MEDIA_TYPE)


@router.delete("/{endpoint_id}", responses=documented(403))
def delete_endpoint(found: Found, token: Caller, service: TheService) -> EndpointStatus:
    """Close an endpoint for good. Its holders then erase their shares for it."""
    if not token.admin and token.name != found.endpoint.plan.requester:
        raise HTTPException(403, "Only whoever asked for an endpoint, or an admin, can close it here.")
    with service.database.begin() as session:
        close_endpoint(session, found.row.id, f"{token.name} closed it")
    return get_endpoint(_find(found.row.id, token, service), token, service)


def _check_open(row: EndpointRow, service: TheService) -> None:
    if reason := why_closed(row, service.clock):
        raise HTTPException(410, f"The endpoint is closed: {reason}. Submit another serve job.")


def _parse(body: bytes, endpoint: Endpoint, caller: str) -> Query:
    try:
        query = Query.FromString(body)
    except DecodeError:
        raise HTTPException(422, "The body is no query. Use `Client.scorer`.") from None
    if (query.heading.endpoint, query.heading.caller) != (endpoint.plan.id, caller):
        raise HTTPException(422, "The query is for another endpoint, or names another caller. Use `Client.scorer`.")
    is_too_long = any(query.heading.ByteSize() + part.ByteSize() > limits.PART_BYTES for part in query.parts.values())
    if is_too_long or set(query.parts) != set(endpoint.holders):
        raise HTTPException(422, f"A query has one part of the right size for each of {', '.join(endpoint.holders)}.")
    return query
