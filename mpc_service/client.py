"""A client of the REST routes."""

import hashlib
import ipaddress
import json
import secrets
import ssl
import time
from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx
from pydantic import TypeAdapter

from mpc_service.contract import limits, receipts, signed_jobs
from mpc_service.contract.contributions import Terms, Upload
from mpc_service.contract.errors import InputError, ServiceError
from mpc_service.contract.job import Job
from mpc_service.contract.result import Result
from mpc_service.views import UNFINISHED, Invitations, JobStatus, ModelPage, Node, Quote, StoredModel

_RECONNECT_SECONDS = 60  # How long to wait for a front end that went away while a job was followed.
_EXPIRED, _WRONG_HOST = (9, 10), (62, 64)  # OpenSSL's reasons for refusing a certificate.


class UnreachableError(ServiceError):
    """The front end gave no answer, or cannot serve just now."""


class Client:
    """`ca` is a file of certificates to trust in place of the system's, such as the front end's certificate.pem.

    `also` is one more certificate, in PEM.
    """

    def __init__(self, url: str, token: str, ca: Path | None = None, also: str | None = None) -> None:
        try:
            address = httpx.URL(url)
        except httpx.InvalidURL:
            address = httpx.URL()
        if address.scheme not in ("http", "https") or not address.host:
            raise InputError(f"{url!r} is not a front end's URL. Write it like http://127.0.0.1:8000.")
        if address.scheme == "http" and not _is_loopback(address.host):
            raise InputError(f"{url} would send the token unencrypted. Write https:// instead.")
        if not token.isascii() or not token.strip().isprintable():
            raise InputError("That is not a token. Copy the one that `up` or `token` printed.")
        try:
            trusted = ssl.create_default_context(cafile=ca)
            if also:
                trusted.load_verify_locations(cadata=also)
        except OSError:
            raise InputError(f"{ca} holds no certificate. Give --ca the front end's certificate.pem.") from None
        self._http = httpx.Client(
            base_url=address,
            headers={"Authorization": f"Bearer {token.strip()}"},
            timeout=60,
            verify=trusted,
            trust_env=not _is_loopback(address.host),  # No proxy can reach this machine.
        )

    def submit(self, job: Job, key: bytes | None = None) -> JobStatus:
        """With a `key`, the job is signed."""
        headers, text = {"Idempotency-Key": secrets.token_hex(16)}, _text_of(job)
        if signed := key and signed_jobs.SignedJob.create(text, key):
            headers[signed_jobs.HEADER] = signed.header
        status = JobStatus.model_validate_json(self._post("/v1/jobs", text, headers))
        if signed and status.id != signed.job_id:
            raise ServiceError(f"The front end answered with {status.id}, which is another job. Do not trust it.")
        return status

    def quote(self, job: Job) -> Quote:
        while not (answer := self._post("/v1/quotes", _text_of(job), {})):
            time.sleep(1)
        return Quote.model_validate_json(answer)

    def status(self, job_id: str) -> JobStatus:
        return JobStatus.model_validate_json(self._call("GET", f"/v1/jobs/{job_id}"))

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
            except (httpx.TransportError, UnreachableError) as error:
                if time.monotonic() - heard > _RECONNECT_SECONDS:
                    raise self._unreachable(error) from None
            time.sleep(0.5)

    def cancel(self, job_id: str) -> JobStatus:
        return JobStatus.model_validate_json(self._call("POST", f"/v1/jobs/{job_id}/cancel"))

    def result(self, job_id: str) -> Result:
        return Result.model_validate_json(self._call("GET", f"/v1/jobs/{job_id}/result"))

    def verified_result(self, job_id: str, job: Job, fingerprint: str | None) -> tuple[Result, bytes]:
        """The result and its ONNX model, once the parties' receipts show that they are this job's."""
        content = self._call("GET", f"/v1/jobs/{job_id}/result")
        plan, _, onnx = receipts.verify(content, fingerprint)
        if changed := "the ID" if plan.id != job_id else signed_jobs.departure(job, plan.job, plan.stored):
            raise receipts.VerificationError(f"the parties ran a job that differs from yours in {changed}")
        return Result.model_validate_json(content), onnx

    def onnx(self, model_id: str) -> bytes:
        return self._call("GET", f"/v1/models/{model_id}/onnx")

    def models(self) -> list[StoredModel]:
        """Those that parties offer, and then this analyst's, the newest first."""
        pages = [ModelPage.model_validate_json(self._call("GET", "/v1/models?limit=200"))]
        while (cursor := pages[-1].next) is not None:
            pages.append(ModelPage.model_validate_json(self._call("GET", f"/v1/models?limit=200&cursor={cursor}")))
        return [*pages[0].brought, *(model for page in pages for model in page.items)]

    def delete_model(self, model_id: str) -> StoredModel:
        return StoredModel.model_validate_json(self._call("DELETE", f"/v1/models/{quote(model_id, safe='')}"))

    def with_graph(self, job: Job, folder: Path) -> Job:
        """The job, once any ONNX file that it names in or from `folder` is uploaded."""
        if not job.model or not job.model.file or job.model.file.startswith("sha256:"):
            return job
        try:
            with (path := folder / job.model.file).open("rb") as file:
                content = file.read(limits.GRAPH_BYTES + 1)
        except OSError as error:
            raise InputError(f"Cannot read the network {path}: {error.strerror}. Check model.file.") from None
        self._call("POST", "/v1/graphs", content=content, headers={"Content-Type": "application/octet-stream"})
        name = f"sha256:{hashlib.sha256(content).hexdigest()}"
        return job.model_copy(update={"model": job.model.model_copy(update={"file": name})})

    def nodes(self) -> list[Node]:
        return TypeAdapter(list[Node]).validate_json(self._call("GET", "/v1/parties"))

    def invite(self, terms: Terms, count: int, rows: int, days: float) -> Invitations:
        path = f"/v1/invitations?count={count}&rows={rows}&days={days:f}"
        return Invitations.model_validate_json(self._post(path, terms.model_dump_json(), {}))

    def contribute(self, upload: Upload) -> None:
        """The client's token is then an invitation's code."""
        self._post("/v1/contributions", upload.model_dump_json(), {})

    def _post(self, path: str, text: str, headers: dict[str, str]) -> bytes:
        return self._call("POST", path, content=text, headers={"Content-Type": "application/json", **headers})

    def _call(self, method: str, path: str, **options: Any) -> bytes:
        try:
            response = self._http.request(method, path, **options)
        except httpx.TransportError as error:
            raise self._unreachable(error) from None
        _check(response)
        return response.content

    def _unreachable(self, error: BaseException) -> ServiceError:
        url, cause = self._http.base_url, error
        while not isinstance(cause, ssl.SSLCertVerificationError):
            if not (inner := cause.__cause__ or cause.__context__):
                return UnreachableError(f"No front end answers at {url} ({error}). Start it, or check --url.")
            cause = inner
        if cause.verify_code in _WRONG_HOST:
            return InputError(
                f"The certificate at {url} is for another host name. Use the one on the front end's card."
            )
        if cause.verify_code in _EXPIRED:
            return ServiceError(
                f"The certificate at {url} has expired, or a clock is wrong. Have its operator renew it."
            )
        return InputError(f"The certificate at {url} is unknown. Give --ca the front end's certificate.pem.")


def _text_of(job: Job) -> str:
    return json.dumps(job.model_dump(mode="json", exclude_unset=True))


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _check(response: httpx.Response) -> None:
    if not response.is_success:
        response.read()
        is_problem = response.headers.get("content-type") == "application/problem+json"
        message = response.json()["detail"] if is_problem else f"{response.url} answered {response.status_code}."
        if response.status_code in (HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.TOO_MANY_REQUESTS):
            raise UnreachableError(message)
        raise (InputError if response.is_client_error else ServiceError)(message)
