"""The HTTP proxy through which a node dials, if its network requires one.

The proxy is asked for a tunnel with CONNECT, and the members' mutual TLS runs through that from end to end. It is a
setting of the whole process, which the workers inherit, so that no connection can be left out.
"""

import base64
import os
import re
import urllib.request
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import quote, unquote

from mpc_service.contract.errors import InputError
from mpc_service.contract.members.roster import split_address

PROXY_VARIABLE = "MPC_PARTY_PROXY"

# The password runs to the last @, so that no part of it can be taken for the host, which errors do quote.
_URL = re.compile(r"http://(?:(?P<user>[^:]+):(?P<password>.*)@)?(?P<address>[^@/]+)/?", re.IGNORECASE)


@dataclass(frozen=True)
class Proxy:
    """A proxy's HOST:PORT, and the user and password for its Basic authentication. Only the address may be shown."""

    address: str
    credentials: tuple[str, str] | None = field(default=None, repr=False)

    @classmethod
    def parse(cls, url: str) -> Self:
        """Read a proxy's URL. The error for a wrong one does not quote it, since it may hold a password."""
        refusal = InputError(
            f"--proxy or {PROXY_VARIABLE} is not the URL of an HTTP proxy. Write http://HOST:PORT or "
            "http://USER:PASSWORD@HOST:PORT. SOCKS and https:// proxies cannot be used."
        )
        found = _URL.fullmatch(url)
        if not found or not url.isprintable():
            raise refusal
        try:
            split_address(found["address"])
        except InputError:
            raise refusal from None
        credentials = (unquote(found["user"]), unquote(found["password"])) if found["user"] else None
        return cls(found["address"], credentials)

    @property
    def secret_url(self) -> str:
        """The URL with its password, percent-encoded as gRPC and HTTP clients expect."""
        if not self.credentials:
            return f"http://{self.address}"
        user, password = (quote(part, safe="") for part in self.credentials)
        return f"http://{user}:{password}@{self.address}"

    def connect_request(self, address: str) -> bytes:
        """Return the HTTP request that asks this proxy for a tunnel to `address`."""
        lines = [f"CONNECT {address} HTTP/1.1", f"Host: {address}"]
        if self.credentials:
            token = base64.b64encode(":".join(self.credentials).encode()).decode()
            lines.append(f"Proxy-Authorization: Basic {token}")
        return ("\r\n".join(lines) + "\r\n\r\n").encode()


_in_use: Proxy | None = None


def use_proxy(url: str | None) -> None:
    """Send this process's connections through the proxy at `url`, if one is given.

    Call it before the process forks or opens a channel.
    """
    global _in_use
    _in_use = Proxy.parse(url) if url else None
    if _in_use:
        os.environ.update(
            https_proxy=_in_use.secret_url,  # For the download of an encoder.
            no_grpc_proxy="",  # Or gRPC would make exceptions of its own, unknown to `proxy_for`.
        )


def proxy_in_use() -> Proxy | None:
    """Return this process's proxy, if it has one."""
    return _in_use


def proxy_for(address: str) -> Proxy | None:
    """Return the proxy through which to dial `address`. There is none for the hosts that NO_PROXY lists."""
    if _in_use and urllib.request.proxy_bypass(address):
        return None
    return _in_use
