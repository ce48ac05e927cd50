"""Serves web pages. The browser loads one shell, whose script fetches each page as HTML with a bearer token.

The token is in the tab's session storage, and never in a URL or a cookie, so no other site can act with it (CSRF).
"""

import socket
from collections.abc import Callable
from importlib.resources import files
from typing import Annotated, Any
from urllib.parse import parse_qsl

import jinja2
from fastapi import APIRouter, HTTPException, Request, Response, params
from starlette.datastructures import ImmutableMultiDict
from starlette.requests import ClientDisconnect

from mpc_service.contract.errors import InputError

Fields = ImmutableMultiDict[str, str]  # Those of a posted form.

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_MAX_FIELDS = 30_000


def listen(host: str, port: int, fix: str) -> socket.socket:
    """Open a listening socket for an HTTP server. If that fails, the error ends with the advice `fix`."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error.strerror}. {fix}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def answer(content: str | bytes, media_type: str = "text/html", **headers: str) -> Response:
    """Return a response with the security headers that every page has.

    A user's text may hold half a surrogate pair, which UTF-8 cannot encode, so that is escaped.
    """
    body = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    return Response(body, media_type=media_type, headers=_HEADERS | headers)


def renderer(environment: jinja2.Environment) -> Callable[..., Response]:
    """Return a function that takes a template's name and its values, and returns the page as a response."""
    return lambda template, /, **values: answer(environment.get_template(template).render(values))


def go_to(page: str) -> Response:
    """Return a response that tells the shell's script to show another page, in place of an HTTP redirect."""
    return answer("", Page=page)


def shell_routes(environment: jinja2.Environment, **values: Any) -> APIRouter:
    """Return the only routes that need no token: the shell, rendered with `values`, its script and its styles."""
    router = APIRouter(include_in_schema=False)
    static = files(__package__) / "static"
    contents = {
        "/": (environment.get_template("shell.html").render(values), "text/html"),
        "/page.js": ((static / "page.js").read_text("utf-8"), "text/javascript"),
        "/page.css": ("".join((static / name).read_text("utf-8") for name in ("page.css", "report.css")), "text/css"),
    }

    async def serve(request: Request) -> Response:
        return answer(*contents[request.scope["route"].path])

    for path in contents:
        router.get(path)(serve)
    return router


async def read_body(request: Request, limit: int) -> bytes:
    """Read a request's body, and refuse it as soon as it passes `limit` bytes."""
    content = bytearray()
    try:
        async for chunk in request.stream():
            content += chunk
            if len(content) > limit:
                raise HTTPException(413, f"The body is at most {limit:,} bytes. Shorten it.")
    except ClientDisconnect:
        raise HTTPException(400, "The body was cut off.") from None
    return bytes(content)


def parse_fields(text: str) -> Fields:
    """Parse a URL-encoded form. Empty fields are left out."""
    try:
        return ImmutableMultiDict(parse_qsl(text, max_num_fields=_MAX_FIELDS))
    except ValueError:
        raise HTTPException(413, f"A form has at most {_MAX_FIELDS:,} fields.") from None


def form(limit: int) -> params.Depends:
    """Return a FastAPI dependency that reads a URL-encoded form of at most `limit` bytes.

    FastAPI's own forms are read before the token is checked, and without a limit.
    """

    async def read(request: Request) -> Fields:
        return parse_fields((await read_body(request, limit)).decode(errors="replace"))

    return params.Depends(read)


SmallForm = Annotated[Fields, form(1 << 14)]
