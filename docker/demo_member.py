"""Starts one member of docker-compose.yml, and on its first start does what an operator would.

The members fetch each other's public cards over their private network, and take them on trust. Between organisations,
operators compare the roster's fingerprint instead.
"""

import contextlib
import functools
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

ROLES = {"north": "party", "south": "party", "west": "party", "dealer": "dealer", "frontend": "frontend"}
DEALER = os.environ.get("MPC_DEALER")  # The clinic that deals, if there is no outside dealer.
if DEALER:
    del ROLES["dealer"]
STATE = Path("/state")
PORT, CARD_PORT = 7000, 7001
GREETING = """
The clinics north, south and west are ready, and approve every job. In another shell, in the same folder:

  docker compose exec -T frontend cat /state/certificate.pem > certificate.pem
  TOKEN=$(docker compose exec -T frontend mpc-service token)
  api() { curl -sS --cacert certificate.pem -H "Authorization: Bearer $TOKEN" "https://127.0.0.1:%s/v1/$@"; }
  JOB=$(api jobs --data-binary @docker/job.yaml | cut -d '"' -f 4)
  api jobs/$JOB/events
  api jobs/$JOB/result > result.json
"""
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class _Cards(SimpleHTTPRequestHandler):
    def log_message(self, *_: object) -> None:
        pass


def main(name: str, *options: str) -> None:
    """Set up the member `name` if it is new, and become its server, with these `options`."""
    program = "mpc-service" if name == "frontend" else "mpc-party"
    if not (STATE / "card.json").exists():
        role = [] if name == "frontend" else [f"--role={ROLES[name]}"]
        _run(program, "init", name, f"--address={name}:{PORT}", *role)
    if os.fork() == 0:
        _serve_card(greets=name == "frontend")
    with tempfile.TemporaryDirectory() as scratch:
        if ROLES[name] == "party" and not (STATE / "datasets.json").exists():
            _offer_biopsies(name, Path(scratch))
        if not (STATE / "roster.json").exists():
            _accept_roster(program, Path(scratch))
    os.execvp(program, [program, "serve", f"--listen=0.0.0.0:{PORT}", *options])


def _offer_biopsies(name: str, scratch: Path) -> None:
    from mpc_service.cli.demo import write_clinics
    from mpc_service.common.home import Home

    Home(STATE).write("policy.yaml", b"auto_approve: all\n")
    _run("mpc-party", "data", "add", write_clinics(scratch)[name])


def _accept_roster(program: str, scratch: Path) -> None:
    for name in ROLES:
        while not (scratch / name).exists():
            with contextlib.suppress(OSError), _DIRECT.open(f"http://{name}:{CARD_PORT}/card.json", timeout=5) as card:
                (scratch / name).write_bytes(card.read())
            time.sleep(0.2)
    listing = _run(program, "roster", "add", scratch / "roster.json", *(scratch / name for name in ROLES))
    if DEALER:
        listing = _run(program, "roster", "dealer", scratch / "roster.json", DEALER)
    fingerprint = listing.split()[-1]
    print(_run(program, "roster", "accept", scratch / "roster.json", f"--fingerprint={fingerprint}"))


def _serve_card(greets: bool) -> None:
    """Hand out this member's card for as long as the container runs."""
    public = tempfile.mkdtemp()
    shutil.copy(STATE / "card.json", public)
    if greets:
        threading.Thread(target=_greet).start()
    ThreadingHTTPServer(("", CARD_PORT), functools.partial(_Cards, directory=public)).serve_forever()


def _greet() -> None:
    """Print the demo's commands once every node has called the front end, and so published its schemas."""
    from mpc_service.common.home import Home
    from mpc_service.frontend.database import open_database
    from mpc_service.frontend.nodes import is_online, known_nodes

    database = open_database(Home(STATE), os.environ["MPC_SERVICE_DATABASE"])
    online = 0
    while online < len(ROLES) - 1:
        time.sleep(1)
        with database() as session:
            online = sum(map(is_online, known_nodes(session).values()))
    print(GREETING % os.environ["MPC_PORT"])


def _run(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


if __name__ == "__main__":
    main(*sys.argv[1:])
