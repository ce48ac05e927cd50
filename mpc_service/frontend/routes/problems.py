"""Turns errors into RFC 9457 problem documents."""

import logging
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from sqlalchemy import exc
from starlette.exceptions import HTTPException

from mpc_service.contract.errors import InputError, JobError
from mpc_service.frontend.database import cause_of

_log = logging.getLogger("mpc_service.frontend.problems")  # Operators may filter their logs by this name.

MEDIA_TYPE = "application/problem+json"


class Fault(BaseModel):
    """What is wrong with one key of a job, or with one parameter of a request."""

    key: str
    message: str


class Problem(BaseModel):
    """The body of every error response, as RFC 9457 defines it."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str
    errors: list[Fault] = []


def documented(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """Return the OpenAPI `responses` of a route that may answer with problems of these statuses."""
    content = {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
    return {status: {"description": HTTPStatus(status).phrase, "content": content} for status in statuses}


def answer_with_problems(app: FastAPI) -> None:
    """Install the exception handlers that answer every error with a problem document."""

    @app.exception_handler(HTTPException)
    def refused(_: Request, error: HTTPException) -> JSONResponse:
        return _response(error.status_code, error.detail, headers=error.headers)

    @app.exception_handler(JobError)
    def invalid_job(_: Request, error: JobError) -> JSONResponse:
        return _response(422, str(error), error.faults)

    @app.exception_handler(RequestValidationError)
    def invalid_request(request: Request, error: RequestValidationError) -> JSONResponse:
        faults = [(str(fault["loc"][-1]), fault["msg"]) for fault in error.errors()]
        return invalid_job(request, JobError(*faults))

    @app.exception_handler(InputError)
    def not_set_up(_: Request, error: InputError) -> JSONResponse:
        return _response(503, f"The front end is not set up. {error}")

    @app.exception_handler(exc.OperationalError)
    @app.exception_handler(exc.TimeoutError)
    def unavailable(_: Request, error: exc.SQLAlchemyError) -> JSONResponse:
        _log.error(f"The database failed: {cause_of(error)}")
        message = "The front end's database is down, busy or full. Try again with the same Idempotency-Key."
        return _response(503, message, headers={"Retry-After": "5"})

    @app.exception_handler(Exception)
    def failed(_: Request, error: Exception) -> JSONResponse:
        return _response(500, "The front end failed. Its log has the details.")


def _response(
    status: int, detail: str, faults: Sequence[tuple[str, str]] = (), headers: Mapping[str, str] | None = None
) -> JSONResponse:
    errors = [Fault(key=_encodable(key), message=_encodable(message)) for key, message in faults]
    problem = Problem(title=HTTPStatus(status).phrase, status=status, detail=_encodable(detail), errors=errors)
    return JSONResponse(problem.model_dump(), status, headers, MEDIA_TYPE)


def _encodable(text: str) -> str:
    """Escape what UTF-8 cannot encode. A job's text may spell half a surrogate pair, and a message may quote it."""
    return text.encode(errors="backslashreplace").decode()
