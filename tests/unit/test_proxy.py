"""A node that dials through an HTTP proxy, and what it says when that fails. test_pilot.py runs a job through one."""

import base64
import contextlib
import errno
import os
import socket
import threading
import traceback
import urllib.request
from unittest import mock

import pytest
from support.cluster import enrol, reserve_port
from support.proxy import PASSWORD, Tinyproxy
from typer.testing import CliRunner

from mpc_service.client.local_members import LocalMembers
from mpc_service.common.forks import ForkServer
from mpc_service.contract.errors import InputError
from mpc_service.contract.job.encoders import ENCODERS
from mpc_service.contract.members.identity import Identity
from mpc_service.contract.members.roster import split_address
from mpc_service.contract.wire import channels
from mpc_service.contract.wire.proxies import Proxy, use_proxy
from parties.cli.node import app
from parties.transport.errors import PeerLostError
from parties.transport.probing import ping


@pytest.fixture(autouse=True)
def own_environment():
    with mock.patch.dict(os.environ, no_proxy="", NO_PROXY=""):
        yield
    use_proxy(None)


@pytest.fixture(scope="module")
def stack():
    with contextlib.ExitStack() as made:
        yield made


@pytest.fixture(scope="module")
def homes(tmp_path_factory, stack):
    """North, south, which answers probes, and a front end, which is not running."""
    made = enrol(tmp_path_factory.mktemp("homes"), stack, {"north": "party", "south": "party", "frontend": "frontend"})
    server = channels.listen(made[1], made[1].card().address, threads=2)
    server.start()
    stack.callback(server.stop, None)
    return made


@pytest.fixture(scope="module")
def proxy(tmp_path_factory, stack, homes):
    ports = [split_address(home.card().address)[1] for home in homes[1:]]
    return stack.enter_context(Tinyproxy(tmp_path_factory.mktemp("proxy"), reserve_port(stack), ports))


def failure(north, target):
    """The message of a failed ping, which must hold no password even among its causes."""
    with pytest.raises(PeerLostError) as raised:
        ping(north.identity(), target, seconds=5)
    assert PASSWORD not in "".join(traceback.format_exception(raised.value))
    return str(raised.value)


@contextlib.contextmanager
def answering(reply):
    """The address of a server that gives this reply to everything, and the requests that it has had."""
    requests = []

    def serve():
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as connection:
                    requests.append(connection.recv(4096))
                    connection.sendall(reply)

    with socket.create_server((channels.LOOPBACK, 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield channels.address_of(listener), requests
        listener.shutdown(socket.SHUT_RDWR)


def test_doctor_goes_through_the_proxy(homes, proxy):
    north, south, frontend = homes
    printed = CliRunner().invoke(app, ["doctor", f"--home={north.path}", f"--proxy={proxy.url}"]).output
    lines = {line.split()[1]: line for line in printed.splitlines()}
    assert f"Mbit/s through the proxy {proxy.address}" in lines["south:"]
    assert f"the proxy {proxy.address} does not get through to {frontend.card().address}" in lines["frontend:"]
    assert south.card().address in proxy.asked_for()
    assert PASSWORD not in printed


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("no password", "asks for a password"),
        ("wrong password", "refuses the user and password"),
        ("forbidden port", "(status 403). Have its administrator allow CONNECT"),
        ("no proxy there", "cannot be reached. Check its host and port in --proxy"),
        ("another certificate", "inspects TLS, have it exempt this address"),
    ],
)
def test_a_fault_of_the_proxy_is_named(homes, proxy, stack, fault, words):
    url, target = proxy.url, homes[1].card()
    match fault:
        case "no password":
            url = f"http://{proxy.address}"
        case "wrong password":
            url = url.replace(PASSWORD, f"{PASSWORD}2")
        case "forbidden port":
            target = target.model_copy(update={"address": reserve_port(stack)})
        case "no proxy there":
            url = url.replace(proxy.address, reserve_port(stack))
        case "another certificate":
            target = Identity.create("south", "party", target.address).member
    use_proxy(url)
    assert words in failure(homes[0], target)


@pytest.mark.parametrize(
    ("reply", "words"),
    [(f"HTTP/1.1 403 Not {PASSWORD}\r\n\r\n", "refuses a tunnel"), (f"{PASSWORD}\r\n", "not answer as an HTTP proxy")],
)
def test_what_a_proxy_says_is_not_repeated(homes, reply, words):
    with answering(reply.encode()) as (address, _):
        use_proxy(f"http://node:{PASSWORD}@{address}")
        assert words in failure(homes[0], homes[1].card())


@pytest.mark.parametrize("typed", ["p@ss:w/rd#?é%", "p%40ss%3Aw%2Frd%23%3F%C3%A9%25"])
def test_any_password_reaches_the_proxy_as_it_is(homes, typed):
    """Both gRPC and the diagnosis send it."""
    with answering(b"HTTP/1.1 407 No\r\n\r\n") as (address, requests):
        use_proxy(f"http://WARD\\ana:{typed}@{address}/")
        failure(homes[0], homes[1].card())
    token = base64.b64encode("WARD\\ana:p@ss:w/rd#?é%".encode())
    assert len(requests) >= 2
    assert all(b"Proxy-Authorization: Basic " + token + b"\r\n" in request for request in requests)


@pytest.mark.parametrize(
    "url", ["https://a:{}@h:1", "socks5://a:{}@h:1", "a:{}@h:1", "http://a:{}@h", "http://a:{}", "http://a:{}\n@h:1"]
)
def test_a_wrong_url_is_refused_without_being_quoted(url):
    with pytest.raises(InputError, match="Write http://HOST:PORT") as raised:
        Proxy.parse(url.format(PASSWORD))
    assert PASSWORD not in "".join(traceback.format_exception(raised.value))


def test_no_proxy_lists_the_hosts_that_are_dialled_directly(homes, stack):
    north, south, frontend = homes
    os.environ["no_proxy"] = channels.LOOPBACK
    use_proxy(f"http://{reserve_port(stack)}")
    assert ping(north.identity(), south.card()).roster == north.roster().fingerprint
    assert "take the host out of NO_PROXY" in failure(north, frontend.card())


def test_grpc_makes_no_exception_of_its_own(homes, stack):
    os.environ.update(no_grpc_proxy=channels.LOOPBACK)
    use_proxy(f"http://{reserve_port(stack)}")
    assert "the proxy" in failure(homes[0], homes[1].card())


@pytest.mark.parametrize(
    "error", [socket.gaierror(), ConnectionRefusedError(), TimeoutError(), OSError(errno.ENETUNREACH, "unreachable")]
)
def test_without_the_option_each_way_of_being_shut_in_suggests_it(homes, error):
    with mock.patch("socket.create_connection", side_effect=error):
        message = failure(homes[0], homes[2].card())
    assert "If north must use an HTTP proxy, give it --proxy URL. Otherwise" in message


def test_an_encoder_is_downloaded_through_the_proxy(monkeypatch):
    """The hub's library is stood in for by the standard one, which reads the same variable."""
    monkeypatch.delenv("MPC_ENCODERS", raising=False)
    proxies = []

    def download(*_, **__):
        proxies.append(urllib.request.getproxies()["https"])
        raise OSError

    monkeypatch.setattr("mpc_service.common.encoders.files.hf_hub_download", download)
    CliRunner().invoke(app, ["encoder", next(iter(ENCODERS)), "--proxy=http://a:b@c@127.0.0.1:3128"])
    assert proxies == ["http://a:b%40c@127.0.0.1:3128"]


def test_a_consortium_on_this_machine_takes_no_proxy(tmp_path):
    os.environ["MPC_PARTY_PROXY"] = "http://127.0.0.1:3128"
    members = LocalMembers(dict.fromkeys(["north", "south"], tmp_path), "data")
    with mock.patch.object(ForkServer, "spawned", side_effect=EOFError) as spawned, pytest.raises(EOFError), members:
        pass
    _, environment = spawned.call_args.args
    assert "MPC_PARTY_PROXY" not in environment
