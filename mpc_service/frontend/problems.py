"""Errors as RFC 9457 problem documents."""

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

MEDIA_TYPE = "application/problem+json"


class Fault(BaseModel):
    key: str
    message: str


class Problem(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    detail: str
    errors: list[Fault] = []


def documented(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """The `responses` of a route that may end in these problems."""
    content = {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
    return {status: {"description": HTTPStatus(status).phrase, "content": content} for status in statuses}


def answer_with_problems(app: FastAPI) -> None:
    @app.exception_handler(HTTPException)
    def refused(_: Request, error: HTTPException) -> JSONResponse:
        return _response(error.status_code, error.detail, headers=error.headers)

    @app.exception_handler(JobError)
    def wrong_job(_: Request, error: JobError) -> JSONResponse:
        return _response(422, str(error), error.faults)

    @app.exception_handler(RequestValidationError)
    def wrong_call(request: Request, error: RequestValidationError) -> JSONResponse:
        return wrong_job(request, JobError(*((str(fault["loc"][-1]), fault["msg"]) for fault in error.errors())))

    @app.exception_handler(InputError)
    def wrong_roster(_: Request, error: InputError) -> JSONResponse:
        return _response(503, f"The front end is not set up. {error}")

    @app.exception_handler(exc.OperationalError)
    @app.exception_handler(exc.TimeoutError)
    def unavailable(_: Request, error: exc.SQLAlchemyError) -> JSONResponse:
        logging.getLogger(__name__).error(f"The database failed: {cause_of(error)}")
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
    """A job's text may spell half a surrogate pair, and a message may quote it."""
    return text.encode(errors="backslashreplace").decode()
