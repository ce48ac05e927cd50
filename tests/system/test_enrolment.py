"""Cards, rosters and certificates, and what `doctor` and the client say when one of them is wrong."""

import contextlib
import os
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from support import programs
from support.cluster import enrol, reserve_port
from support.deployment import QUICK, TABLE, Deployment, assert_right, call, eventually
from support.proxy import Tinyproxy

from mpc_service.client import Client, UnreachableError
from mpc_service.common import enrolment
from mpc_service.common.home import Home, read_document
from mpc_service.contract.errors import InputError, ServiceError
from mpc_service.contract.members.identity import Identity
from mpc_service.contract.members.roster import Member, Roster
from mpc_service.contract.wire import channels
from parties.node.doctor import examine
from parties.transport.errors import PeerLostError
from parties.transport.probing import ping

ROLES = {"north": "party", "south": "party", "dealer": "dealer", "frontend": "frontend"}


@pytest.fixture
def stack():
    with contextlib.ExitStack() as made:
        yield made


@pytest.fixture
def homes(tmp_path, stack):
    """Members that answer probes, and do no more."""
    made = dict(zip(ROLES, enrol(tmp_path, stack, ROLES), strict=True))
    for home in made.values():
        server = channels.listen(home, home.card().address, threads=2)
        server.start()
        stack.callback(server.stop, None)
    return made


def swap(home, card):
    """Make a member's roster hold this card in place of the one of its name."""
    home.save_roster(Roster(members=[card if old.name == card.name else old for old in home.roster().members]))


def test_init_keeps_the_key_and_gives_a_public_card(tmp_path):
    init = ["mpc-party", "init", "north", "--address=north.example:7000", f"--home={tmp_path / 'north'}"]
    printed, home = call(*init), Home(tmp_path / "north")
    key = home.identity().key
    assert key.decode().splitlines()[1] not in printed + (home.path / "card.json").read_text()
    assert "already belongs to north" in call(*init, status=2)
    assert home.identity().key == key


def test_a_roster_is_accepted_only_by_its_fingerprint_and_with_ones_own_card(homes, tmp_path):
    north, path = homes["north"], tmp_path / "roster.json"
    true = north.roster()
    for name in ("south", "north"):
        impostor = Identity.create(name, "party", true.find(name).address).member
        forged = Roster(members=[impostor if member.name == name else member for member in true.members])
        path.write_text(forged.model_dump_json())
        assert "NEW KEY" in enrolment.describe(forged, true)
        with pytest.raises(InputError, match="does not have that fingerprint"):
            enrolment.accept(north, path, true.fingerprint)
    with pytest.raises(InputError, match="does not hold the card of north"):
        enrolment.accept(north, path, forged.fingerprint)
    assert north.roster() == true
    path.write_text(Roster(members=true.members[::-1]).model_dump_json())
    assert "Accepted" in enrolment.accept(north, path, true.fingerprint.upper().replace("-", " "))


def test_a_card_cannot_carry_anothers_certificate(homes, tmp_path):
    north, south = homes["north"].card(), homes["south"].card()
    for certificate in (south.certificate, north.certificate + south.certificate, "none"):
        (tmp_path / "card.json").write_text(north.model_copy(update={"certificate": certificate}).model_dump_json())
        with pytest.raises(InputError, match="is not a sound card"):
            read_document(tmp_path / "card.json", Member)


@pytest.mark.slow
def test_a_server_takes_many_handshakes_at_once(homes):
    north, south = homes["north"].identity(), homes["south"].card()
    with ThreadPoolExecutor(16) as pool:
        rosters = set(pool.map(lambda _: ping(north, south, seconds=60).roster, range(1500)))
    assert rosters == {homes["north"].roster().fingerprint}


def test_doctor_finds_a_sound_consortium_sound(homes):
    printed = call("mpc-party", "doctor", f"--home={homes['dealer'].path}")
    for name in ("north", "south", "frontend"):
        (line,) = (line for line in printed.splitlines() if f" {name}: " in line)
        assert all(words in line for words in ("same version, roster and time", " ms", "Mbit/s"))


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("host", "invalid is not known"),
        ("port", "nothing listens at"),
        ("another's port", "shows a certificate that is unknown for south. Check the host name and port"),
        ("their key", "shows a certificate that is unknown for south"),
        ("our key", "the certificate of north is unknown there. Have both accept the same roster"),
        ("expired", "the certificate of south expired on"),
        ("ours expired", "the certificate of north expired on"),
    ],
)
def test_a_failed_connection_says_which_thing_is_wrong(homes, stack, fault, words):
    north, south = homes["north"].identity(), homes["south"].identity()
    target, address = south.member, south.member.address
    match fault:
        case "host":  # A label of this length is refused before any name server is asked.
            target = target.model_copy(update={"address": f"{'x' * 64}.invalid:7000"})
        case "port" | "another's port":
            wrong = reserve_port(stack) if fault == "port" else homes["dealer"].card().address
            target = target.model_copy(update={"address": wrong})
        case "their key":
            target = Identity.create("south", "party", address).member
        case "our key":
            north = Identity.create("north", "party", north.member.address)
        case "expired":
            swap(homes["south"], target := Identity.create("south", "party", address, south.key, days=-1).member)
        case "ours expired":
            north = Identity.create("north", "party", north.member.address, north.key, days=-1)
            swap(homes["south"], north.member)
    with pytest.raises(PeerLostError, match=words):
        ping(north, target, seconds=2)


def test_a_proxy_that_refuses_leaves_no_lines_of_grpc_s_own(homes, stack, tmp_path):
    """A node dials several times a second, and its log is JSON."""
    proxy = stack.enter_context(Tinyproxy(tmp_path, reserve_port(stack), ports=[443]))
    environment = os.environ | {"MPC_PARTY_PROXY": proxy.url, "no_proxy": ""}
    done = programs.run("mpc-party", "doctor", f"--home={homes['dealer'].path}", env=environment)
    assert done.stdout.count("refuses a tunnel") == 3
    assert done.stderr == "Error: Found 3 problems. Each line above says how to fix it.\n"


def test_doctor_names_each_problem_with_its_mend(homes, monkeypatch):
    north = homes["north"]
    monkeypatch.setattr(channels, "VERSION", "9.9")
    monkeypatch.setattr(channels, "time", SimpleNamespace(time=lambda: time.time() + 600))
    north.path.chmod(0o755)
    north.write("policy.yaml", b"colums: [a]")
    dealer = homes["dealer"].identity()
    swap(north, Identity.create("dealer", "dealer", dealer.member.address, dealer.key, days=10).member)
    printed = call("mpc-party", "doctor", f"--home={north.path}", status=1)
    for words in [
        "south: it runs 9.9 and this node",
        "s from this one. Set both by NTP",
        "south: it has the roster",
        "chmod -R go=",
        "did you mean 'columns'",
        "that of dealer ends on",
        "mpc-party data add",
    ]:
        assert words in printed


@pytest.mark.parametrize(("link", "words"), [("round_trip_seconds", "nearer together"), ("bytes_per_second", "faster")])
def test_doctor_warns_of_a_slow_link(homes, monkeypatch, link, words):
    measured = SimpleNamespace(**{"round_trip_seconds": 0.001, "bytes_per_second": 1e9, link: 2})
    monkeypatch.setattr("parties.node.doctor.measure", lambda *_: measured)
    (finding,) = (finding for finding in examine(homes["north"]) if finding.subject == "south")
    assert (finding.level, words in finding.text) == ("warning", True)


@pytest.mark.slow
def test_rest_over_tls_says_which_thing_is_wrong(tmp_path):
    def refusal(certificate, trusted):
        (tmp_path / "served.pem").write_text(certificate.member.certificate)
        (tmp_path / "served.key").write_bytes(certificate.key)
        (tmp_path / "ca.pem").write_text(trusted.member.certificate)
        deployment.launch("frontend", f"--tls-certificate={tmp_path}/served.pem", f"--tls-key={tmp_path}/served.key")
        client = Client(deployment.url.replace("http", "https"), deployment.token, tmp_path / "ca.pem")

        def answer():
            try:
                return f"{len(client.nodes())} nodes"
            except UnreachableError:
                return None
            except ServiceError as error:
                return str(error)

        try:
            return eventually(answer)
        finally:
            deployment.kill("frontend")

    with Deployment(tmp_path) as deployment:
        sound, other = (Identity.create("frontend", "frontend", "127.0.0.1:1") for _ in range(2))
        expired = Identity.create("frontend", "frontend", "127.0.0.1:1", days=-1)
        misnamed = Identity.create("north", "party", None)
        assert refusal(sound, sound) == "3 nodes"
        assert "is unknown. Give --ca" in refusal(sound, other)
        assert "has expired" in refusal(expired, expired)
        assert "is for another host name" in refusal(misnamed, misnamed)
    with pytest.raises(InputError, match="would send the token unencrypted"):
        Client("http://frontend.invalid:8000", "token")


@pytest.mark.slow
def test_members_are_added_renewed_and_removed_while_the_rest_run_on(tmp_path):
    def agree(*change):
        printed = call("mpc-party", "roster", change[0], "roster.json", *change[1:], cwd=tmp_path)
        for home in deployment.homes.values():
            enrolment.accept(home, tmp_path / "roster.json", printed.split()[-1])

    def parties_of_a_job():
        return deployment.result(deployment.submit()).parties

    with Deployment(tmp_path) as deployment:
        deployment.start()
        keys = {name: home.identity().key for name, home in deployment.homes.items()}
        (tmp_path / "roster.json").write_text(deployment.homes["north"].roster().model_dump_json())

        deployment.call("west", "init", "west", f"--address={deployment.hosts.address('west')}")
        deployment.homes["west"], deployment.options["west"] = Home(tmp_path / "west"), ["--threads=1"]
        deployment.call("north", "renew")
        deployment.call("frontend", "renew")
        assert parties_of_a_job() == ["north", "south"]
        agree("add", *(f"{name}/card.json" for name in ("west", "north", "frontend")))
        deployment.offer("west", TABLE[120:])
        deployment.set_policy("west", "auto_approve: all")
        deployment.start("west")
        assert parties_of_a_job() == ["north", "south", "west"]

        south = deployment.homes.pop("south")
        agree("remove", "south")
        assert_right(result := deployment.result(deployment.submit(QUICK)))
        assert result.parties == ["north", "west"]
        with pytest.raises(PeerLostError, match="the certificate of south is unknown there"):
            ping(south.identity(), deployment.homes["frontend"].card(), seconds=2)
        assert all(Home(tmp_path / name).identity().key == key for name, key in keys.items())
