"""HTTP to a front end, with failures turned into errors that say how to fix them."""

import contextlib
import ipaddress
import ssl
from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path
from typing import Any

import httpx

from mpc_service.common.clock import SYSTEM_CLOCK, Clock
from mpc_service.contract.errors import InputError, JobError, ServiceError

# OpenSSL's reasons for refusing a certificate.
_OUTSIDE_VALIDITY = (9, 10)
_WRONG_HOST = (62, 64)

_RETRY_PAUSES = (0.2, 1, 3)  # Seconds before each further try.
_GATEWAY_FAILURES = (HTTPStatus.BAD_GATEWAY, HTTPStatus.GATEWAY_TIMEOUT)


class UnreachableError(ServiceError):
    """The front end gave no answer, or cannot serve just now."""


class TooFastError(UnreachableError):
    """The request was refused for its rate, and may be sent again later."""


class Connection:
    """Authenticated HTTP requests to one front end."""

    def __init__(
        self, url: str, token: str, ca: Path | None = None, also: str | None = None, clock: Clock = SYSTEM_CLOCK
    ) -> None:
        """Check the arguments, which are those of `Client`. Nothing is sent yet."""
        address = _parse_url(url)
        if not token.isascii() or not token.strip().isprintable():
            raise InputError("That is not a token. Copy the one that `up` or `token` printed.")
        try:
            trusted = ssl.create_default_context(cafile=ca)
            if also:
                trusted.load_verify_locations(cadata=also)
        except OSError:
            raise InputError(f"{ca} holds no certificate. Give --ca the front end's certificate.pem.") from None
        self._clock = clock
        self._http = httpx.Client(
            base_url=address,
            headers={"Authorization": f"Bearer {token.strip()}"},
            timeout=60,
            verify=trusted,
            trust_env=not _is_loopback(address.host),  # No proxy can reach this machine.
        )

    def call(self, method: str, path: str, **options: Any) -> bytes:
        """Send a request once, and return the body of its response. `options` are httpx's."""
        try:
            response = self._http.request(method, path, **options)
        except httpx.TransportError as error:
            raise self._explain(error) from None
        _raise_for_status(response)
        return response.content

    def call_with_retries(self, method: str, path: str, **options: Any) -> bytes:
        """Send an idempotent request, and retry it a few times while the front end is unreachable."""
        for pause in _RETRY_PAUSES:
            with contextlib.suppress(UnreachableError):
                return self.call(method, path, **options)
            self._clock.sleep(pause)
        return self.call(method, path, **options)

    def lines(self, path: str) -> Iterator[str]:
        """Yield the lines of a streamed response as they arrive."""
        try:
            with self._http.stream("GET", path) as response:
                _raise_for_status(response)
                yield from response.iter_lines()
        except httpx.TransportError as error:
            raise self._explain(error) from None

    def _explain(self, error: httpx.TransportError) -> ServiceError:
        url = self._http.base_url
        if isinstance(error, httpx.ProxyError):
            return UnreachableError(f"The proxy does not connect to {url} ({error}). Check HTTPS_PROXY and NO_PROXY.")
        refusal = _certificate_refusal(error)
        if refusal is None:
            return UnreachableError(f"No front end answers at {url} ({error}). Start it, or check --url.")
        if refusal.verify_code in _WRONG_HOST:
            return InputError(
                f"The certificate at {url} is for another host name. Use the one on the front end's card."
            )
        if refusal.verify_code in _OUTSIDE_VALIDITY:
            return ServiceError(
                f"The certificate at {url} has expired, or a clock is wrong. Have its operator renew it."
            )
        return InputError(f"The certificate at {url} is unknown. Give --ca the front end's certificate.pem.")


def _parse_url(url: str) -> httpx.URL:
    try:
        address = httpx.URL(url)
    except httpx.InvalidURL:
        address = httpx.URL()
    if address.scheme not in ("http", "https") or not address.host:
        raise InputError(f"{url!r} is not a front end's URL. Write it like http://127.0.0.1:8000.")
    if address.scheme == "http" and not _is_loopback(address.host):
        raise InputError(f"{url} would send the token unencrypted. Write https:// instead.")
    return address


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _certificate_refusal(error: BaseException) -> ssl.SSLCertVerificationError | None:
    """Search the chain of an error's causes for a failed verification of the certificate."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, ssl.SSLCertVerificationError):
        cause = cause.__cause__ or cause.__context__
    return cause


def _raise_for_status(response: httpx.Response) -> None:
    if response.is_success:
        return
    if response.status_code in _GATEWAY_FAILURES:
        raise UnreachableError(
            f"A gateway on the way to {response.url} answered {response.status_code}. Check that the front end runs."
        )
    response.read()
    if response.headers.get("content-type") == "application/problem+json":
        problem = response.json()
    else:
        problem = {"detail": f"{response.url} answered {response.status_code}."}

    if response.status_code == HTTPStatus.TOO_MANY_REQUESTS:
        raise TooFastError(problem["detail"])
    if response.status_code == HTTPStatus.SERVICE_UNAVAILABLE:
        raise UnreachableError(problem["detail"])
    if problem.get("errors"):
        raise JobError(*((fault["key"], fault["message"]) for fault in problem["errors"]))
    if response.is_client_error:
        raise InputError(problem["detail"])
    raise ServiceError(problem["detail"])
