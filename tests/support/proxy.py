"""A real HTTP proxy, tinyproxy, which asks for a password."""

import contextlib
import shutil
import subprocess

from mpc_service.contract.members.roster import split_address
from support.deployment import eventually
from support.prerequisites import lacking

PASSWORD = "Xy9-proxy-password"


class Tinyproxy(contextlib.ExitStack):
    """It listens at `address`, and opens tunnels only to `ports`. With a `prefix`, it runs on that host."""

    def __init__(self, folder, address, ports, prefix=()):
        super().__init__()
        if not shutil.which("tinyproxy"):
            lacking("Install tinyproxy.")
        self.address, self.url = address, f"http://node:{PASSWORD}@{address}"
        self._log = folder / "tinyproxy.log"
        host, port = split_address(address)
        settings = [f"Listen {host}", f"Port {port}", f"BasicAuth node {PASSWORD}", "Timeout 600", "MaxClients 100"]
        settings += [f"ConnectPort {allowed}" for allowed in ports]
        settings += [f'LogFile "{self._log}"', "LogLevel Info"]
        (folder / "tinyproxy.conf").write_text("\n".join(settings) + "\n")
        self._log.touch()
        process = self.enter_context(subprocess.Popen([*prefix, "tinyproxy", "-d", "-c", folder / "tinyproxy.conf"]))
        self.callback(process.kill)
        eventually(lambda: "Accepting connections" in self._log.read_text(), 20)

    def asked_for(self):
        """The addresses to which tunnels have been requested."""
        return {line.split()[-2] for line in self._log.read_text().splitlines() if "): CONNECT " in line}
