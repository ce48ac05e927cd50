"""Hosts with networks of their own. Each is a network namespace, and the tests' own namespace routes between them."""

import contextlib
import itertools
import os
import subprocess
from pathlib import Path

from support.deployment import eventually

_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_NETWORKS = itertools.count(1)


def run(*command, **options):
    subprocess.run(list(map(str, command)), check=True, **options)


class Hosts(contextlib.ExitStack):
    def __init__(self, names):
        assert os.environ.get("MPC_TEST_ROUTER"), "These tests change the network. Run them by `make test-hosts`."
        super().__init__()
        self.ips, self._holders, self._ports = {}, {}, itertools.count(7000)
        run("ip", "link", "set", "lo", "up")
        Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
        for name in names:
            self._add(name, next(_NETWORKS))

    def address(self, name):
        return f"{self.ips[name]}:{next(self._ports)}"

    def prefix(self, name):
        return ["nsenter", f"--target={self._holders[name].pid}", "--net"]

    def network(self, name):
        return Path(f"/proc/{self._holders[name].pid}/ns/net")

    @contextlib.contextmanager
    def firewall(self, *rules):
        """The router drops what matches these, in silence."""
        table = f"ip t{_WORKER}n{next(self._ports)}"
        chain = "".join(f"{rule} drop\n" for rule in rules)
        script = f"table {table} {{\nchain c {{\ntype filter hook forward priority 0\n{chain}}}\n}}\n"
        run("nft", "-f", "-", input=script.encode())
        try:
            yield
        finally:
            run("nft", "delete", "table", *table.split())

    def dial_out_only(self, name):
        return self.firewall(f"ip daddr {self.ips[name]} tcp flags & (syn | ack) == syn")

    def route_only_to(self, name, other):
        """Leave a host with no route but that to one other."""
        gateway = f"{self.ips[name].rpartition('.')[0]}.1"
        routes = f"route del default\nroute add {self.ips[other]} via {gateway}\n"
        run(*self.prefix(name), "ip", "-batch", "-", input=routes.encode())

    def cut(self, name, others):
        ours, theirs = self.ips[name], ", ".join(self.ips[other] for other in others)
        return self.firewall(f"ip saddr {ours} ip daddr {{ {theirs} }}", f"ip daddr {ours} ip saddr {{ {theirs} }}")

    def mount(self, *arguments):
        run("mount", *arguments)
        self.callback(run, "umount", "--lazy", arguments[-1])

    def _add(self, name, number):
        holder = self._holders[name] = self.enter_context(
            subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
        )
        eventually(lambda: self.network(name).readlink() != Path("/proc/self/ns/net").readlink())
        network, link = f"10.{_WORKER}.{number}", f"w{_WORKER}n{number}"
        self.ips[name] = f"{network}.2"
        router = f"link add {link} type veth peer name eth0 netns {holder.pid}\naddr add {network}.1/24 dev {link}\n"
        run("ip", "-batch", "-", input=f"{router}link set {link} up\n".encode())
        host = (
            f"link set lo up\naddr add {network}.2/24 dev eth0\nlink set eth0 up\nroute add default via {network}.1\n"
        )
        run(*self.prefix(name), "ip", "-batch", "-", input=host.encode())
