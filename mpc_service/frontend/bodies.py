"""A job as the body of a request."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, HTTPException, Request
from starlette.requests import ClientDisconnect

from mpc_service.contract import limits
from mpc_service.contract.job import EXAMPLE, Job
from mpc_service.contract.parsing import parse_job

_JOB = {"schema": {"$ref": "#/components/schemas/Job"}, "example": EXAMPLE}
TAKES_A_JOB = {"requestBody": {"required": True, "content": {"application/json": _JOB, "application/yaml": _JOB}}}


@dataclass(frozen=True)
class Body:
    content: bytes
    is_json: bool

    def job(self) -> Job:
        return parse_job(self.content, self.is_json)


async def _body(request: Request) -> Body:
    content = bytearray()
    try:
        async for chunk in request.stream():
            content += chunk
            if len(content) > limits.JOB_BYTES:
                raise HTTPException(413, f"A job is at most {limits.JOB_BYTES:,} bytes. Shorten it.")
    except ClientDisconnect:
        raise HTTPException(400, "The body was cut off.") from None
    return Body(bytes(content), "json" in request.headers.get("content-type", ""))


JobBody = Annotated[Body, Depends(_body)]
