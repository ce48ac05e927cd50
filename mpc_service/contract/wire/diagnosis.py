"""Finds out why a member cannot be reached, with a bare TLS handshake, since gRPC reports all of the causes alike."""

import http.client
import socket
import ssl
from http import HTTPStatus

from mpc_service.contract.errors import required
from mpc_service.contract.members.roster import Member, split_address
from mpc_service.contract.wire.proxies import Proxy, proxy_for, proxy_in_use


class ConnectionFaultError(Exception):
    """No handshake was completed. The text gives the cause and the fix."""


def connection_fault(me: Member, member: Member, through: str | None, seconds: float) -> str:
    """Return the cause of a failed connection from `me` to `member`, and its fix.

    The text may reach other members. It names the proxy's address, but never its password nor its own words.
    """
    try:
        shown = certificate_shown(me, member, through, seconds)
    except ConnectionFaultError as fault:
        return str(fault)
    if shown == ssl.PEM_cert_to_DER_cert(member.certificate):
        return f"the certificate of {me.name} is unknown there. Have both accept the same roster, and check its clock"
    proxy = None if through else proxy_for(required(member.address))
    inspection = f". If the proxy {proxy.address} inspects TLS, have it exempt this address" if proxy else ""
    return (
        f"{member.address or 'it'} shows a certificate that is unknown for {member.name}. "
        f"Check the host name and port on its card, and that both have accepted the same roster{inspection}"
    )


def certificate_shown(me: Member, member: Member, through: str | None, seconds: float) -> bytes | None:
    """Return in DER the certificate that is shown where `member` is dialled, or raise `ConnectionFaultError`."""
    if through:
        return _certificate_through_relay(through, seconds)
    address = required(member.address)
    if proxy := proxy_for(address):
        return _certificate_through_proxy(proxy, address, seconds)
    return _certificate_at(address, me, seconds)


def _certificate_at(address: str, me: Member, seconds: float) -> bytes | None:
    """A network that lets only its proxy out can fail in any of these ways, so each of them mentions that."""
    if proxy_in_use():
        proxy_advice = f"If {me.name} must use its proxy for this host, take the host out of NO_PROXY"
    else:
        proxy_advice = f"If {me.name} must use an HTTP proxy, give it --proxy URL"
    host, port = split_address(address)
    try:
        return _handshake(socket.create_connection((host, port), seconds))
    except (socket.gaierror, UnicodeError):
        raise ConnectionFaultError(
            f"the host name {host} is not known at {me.name}. {proxy_advice}. "
            "Otherwise correct the DNS, or have that host's operator run `renew --address`"
        ) from None
    except ConnectionRefusedError:
        raise ConnectionFaultError(
            f"nothing listens at {address}, or a firewall rejects the connection. {proxy_advice}. "
            "Otherwise start that member, or check the port on its card"
        ) from None
    except OSError:
        raise ConnectionFaultError(
            f"no connection gets through to {address}. {proxy_advice}. "
            "Otherwise check that the firewalls at both ends let this port through, and that the member runs"
        ) from None


def _certificate_through_relay(tunnel: str, seconds: float) -> bytes | None:
    try:
        return _handshake(socket.create_connection(split_address(tunnel), seconds))
    except OSError:
        raise ConnectionFaultError(
            "no answer comes through the relay. Check that both nodes run, and that `doctor` at each reaches the relay"
        ) from None


def _certificate_through_proxy(proxy: Proxy, address: str, seconds: float) -> bytes | None:
    try:
        connection = socket.create_connection(split_address(proxy.address), seconds)
    except (OSError, UnicodeError):
        raise ConnectionFaultError(
            f"the proxy {proxy.address} cannot be reached. Check its host and port in --proxy"
        ) from None
    no_tunnel = ConnectionFaultError(
        f"the proxy {proxy.address} does not get through to {address}. "
        "Check that the member runs, that the proxy knows its host name, and that the firewalls let this port through"
    )
    with connection:
        try:
            status = _ask_for_tunnel(connection, proxy, address)
            if status == HTTPStatus.OK:
                return _handshake(connection)
        except http.client.HTTPException:
            raise ConnectionFaultError(
                f"{proxy.address} does not answer as an HTTP proxy. Check its port in --proxy"
            ) from None
        except OSError:
            raise no_tunnel from None
    if status in (HTTPStatus.PROXY_AUTHENTICATION_REQUIRED, HTTPStatus.UNAUTHORIZED):
        what = "refuses the user and password" if proxy.credentials else "asks for a password"
        raise ConnectionFaultError(
            f"the proxy {proxy.address} {what} (status {status}). "
            "Give --proxy as http://USER:PASSWORD@HOST:PORT, with an account for Basic authentication"
        )
    if status < HTTPStatus.INTERNAL_SERVER_ERROR:
        raise ConnectionFaultError(
            f"the proxy {proxy.address} refuses a tunnel to {address} (status {status}). "
            "Have its administrator allow CONNECT to that host and port"
        )
    raise no_tunnel


def _ask_for_tunnel(connection: socket.socket, proxy: Proxy, address: str) -> int:
    """Return the status of the proxy's answer. `http.client` would give it only within the text of an error."""
    connection.sendall(proxy.connect_request(address))
    with http.client.HTTPResponse(connection, method="CONNECT") as response:
        response.begin()
        return response.status


def _handshake(connection: socket.socket) -> bytes | None:
    """Return the certificate that the other end shows, as DER, and close the connection. Nothing else is sent."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    with connection, context.wrap_socket(connection) as secured:
        return secured.getpeercert(binary_form=True)
