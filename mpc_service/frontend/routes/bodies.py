"""Reads a job, a study or another JSON or YAML document from the body of a request, within a limit on its size."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Header, Request

from mpc_service.common.pages.serving import read_body
from mpc_service.contract import limits
from mpc_service.contract.errors import JobError
from mpc_service.contract.job.parsing import parse
from mpc_service.contract.job.signatures import HEADER, HEADER_PATTERN, SignedJob
from mpc_service.contract.validation.draft import EXAMPLE, Job
from mpc_service.contract.validation.study import STUDY_EXAMPLE, Study, parse_job_or_study


def request_body(schema: str, **details: object) -> dict[str, object]:
    """Return the `openapi_extra` that documents the body of a route which parses that body itself."""
    body = {"schema": {"$ref": f"#/components/schemas/{schema}"}, **details}
    media_types = ["application/json"]
    if schema != "Upload":
        media_types.append("application/yaml")
    return {"requestBody": {"required": True, "content": dict.fromkeys(media_types, body)}}


JOB_REQUEST_BODY = request_body("Job", example=EXAMPLE)
STUDY_REQUEST_BODY = request_body("Study", example=STUDY_EXAMPLE)


@dataclass(frozen=True)
class Body:
    """The unparsed body of a request, which is YAML unless `is_json`."""

    content: bytes
    is_json: bool

    def job(self) -> Job:
        """Parse the body as a job. Raises `JobError` with the keys that are wrong."""
        job = self.job_or_study()
        if isinstance(job, Study):
            raise JobError(("analyses", "this is a study; send it to the routes under /v1/studies"))
        return job

    def study(self) -> Study:
        """Parse the body as a study. Its analyses are validated when they are planned."""
        return parse(Study, self.content, self.is_json)

    def job_or_study(self) -> Job | Study:
        """Parse the body as whichever of the two it is."""
        return parse_job_or_study(self.content, self.is_json)

    def signed(self, header: str | None, is_study: bool = False) -> SignedJob | None:
        """Put the body together with its signature, if the request has one. The nodes verify it."""
        if not header:
            return None
        if not self.is_json or not self.content.isascii() or b"\0" in self.content:
            message = "a signed job is sent as application/json, in ASCII; use `mpc-service submit --key`"
            raise JobError((HEADER, message))
        return SignedJob.from_header(self.content.decode(), header, is_study)


async def _body(request: Request) -> Body:
    content = await read_body(request, limits.JOB_BYTES)
    return Body(content, is_json="json" in request.headers.get("content-type", ""))


JobBody = Annotated[Body, Depends(_body)]
IdempotencyKey = Annotated[str | None, Header(min_length=1, max_length=200)]
Signature = Annotated[str | None, Header(alias=HEADER, pattern=HEADER_PATTERN)]
