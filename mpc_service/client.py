"""A client of the REST routes."""

import secrets
import time
from collections.abc import Iterator
from typing import Any

import httpx
from pydantic import TypeAdapter

from mpc_service.contract.errors import InputError, ServiceError
from mpc_service.contract.job import Job
from mpc_service.contract.result import Result
from mpc_service.views import UNFINISHED, JobStatus, Node

_RECONNECT_SECONDS = 60  # How long to wait for a front end that went away while a job was followed.


class UnreachableError(ServiceError):
    """The front end gave no answer."""


class Client:
    def __init__(self, url: str, token: str) -> None:
        try:
            address = httpx.URL(url)
        except httpx.InvalidURL:
            address = httpx.URL()
        if address.scheme not in ("http", "https") or not address.host:
            raise InputError(f"{url!r} is not a front end's URL. Write it like http://127.0.0.1:8000.")
        if not token.isascii() or not token.strip().isprintable():
            raise InputError("That is not a token. Copy the one that `up` or `token` printed.")
        self._http = httpx.Client(
            base_url=address,
            headers={"Authorization": f"Bearer {token.strip()}"},
            timeout=60,
            trust_env=address.host not in ("127.0.0.1", "localhost", "::1"),  # No proxy can reach this machine.
        )

    def submit(self, job: Job) -> JobStatus:
        headers = {"Content-Type": "application/json", "Idempotency-Key": secrets.token_hex(16)}
        content = job.model_dump_json(exclude_unset=True)
        return JobStatus.model_validate_json(self._call("POST", "/v1/jobs", content=content, headers=headers))

    def follow(self, job_id: str) -> Iterator[JobStatus]:
        """The job's status at each change, until it ends. A restart of the front end is waited out."""
        heard = time.monotonic()
        while True:
            try:
                with self._http.stream("GET", f"/v1/jobs/{job_id}/events") as response:
                    _check(response)
                    for line in response.iter_lines():
                        heard = time.monotonic()
                        if line.startswith("data:"):
                            yield (status := JobStatus.model_validate_json(line.removeprefix("data:")))
                            if status.state not in UNFINISHED:
                                return
            except httpx.TransportError as error:
                if time.monotonic() - heard > _RECONNECT_SECONDS:
                    raise self._unreachable(error) from None
            time.sleep(0.5)

    def cancel(self, job_id: str) -> JobStatus:
        return JobStatus.model_validate_json(self._call("POST", f"/v1/jobs/{job_id}/cancel"))

    def result(self, job_id: str) -> Result:
        return Result.model_validate_json(self._call("GET", f"/v1/jobs/{job_id}/result"))

    def onnx(self, model_id: str) -> bytes:
        return self._call("GET", f"/v1/models/{model_id}/onnx")

    def nodes(self) -> list[Node]:
        return TypeAdapter(list[Node]).validate_json(self._call("GET", "/v1/parties"))

    def _call(self, method: str, path: str, **options: Any) -> bytes:
        try:
            response = self._http.request(method, path, **options)
        except httpx.TransportError as error:
            raise self._unreachable(error) from None
        _check(response)
        return response.content

    def _unreachable(self, error: Exception) -> UnreachableError:
        return UnreachableError(f"No front end answers at {self._http.base_url} ({error}). Start it, or check --url.")


def _check(response: httpx.Response) -> None:
    if not response.is_success:
        response.read()
        is_problem = response.headers.get("content-type") == "application/problem+json"
        message = response.json()["detail"] if is_problem else f"{response.url} answered {response.status_code}."
        raise (InputError if response.is_client_error else ServiceError)(message)
