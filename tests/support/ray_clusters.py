"""An owner's Ray cluster on some `Hosts`, set up as docs/scale.md says. Ray runs nowhere but in those namespaces."""

import contextlib
import datetime
import ipaddress
import os
import secrets
import subprocess
import tempfile
from pathlib import Path

import psutil
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from support.deployment import eventually
from support.programs import BIN


def tls_settings(folder, ips):
    """Ray's variables for one self-signed certificate that all of a cluster's hosts show and trust."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "ray")])
    addresses = [x509.IPAddress(ipaddress.ip_address(ip)) for ip in ("127.0.0.1", *ips)]
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost"), *addresses]), False)
    certificate = builder.add_extension(x509.BasicConstraints(True, None), True).sign(key, hashes.SHA256())
    pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    (folder / "ray.crt").write_bytes(certificate.public_bytes(pem))
    (folder / "ray.key").write_bytes(key.private_bytes(pem, pkcs8, serialization.NoEncryption()))
    files = {"SERVER_CERT": "ray.crt", "CA_CERT": "ray.crt", "SERVER_KEY": "ray.key"}
    return {"RAY_USE_TLS": "1"} | {f"RAY_TLS_{what}": str(folder / file) for what, file in files.items()}


class RayCluster(contextlib.ExitStack):
    """`cores` has each host's. The first is the head, and is the member's own machine."""

    def __init__(self, hosts, member, cores):
        super().__init__()
        self._hosts, self._member, self._cores, self._processes = hosts, member, cores, {}
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="ray-")))  # Its sockets go here.
        self.address = f"{hosts.ips[member]}:6379"
        self.environment = tls_settings(self._folder, [hosts.ips[name] for name in cores])
        self.environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        self.environment |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": str(self._folder), "HOME": str(self._folder)}

    def launch(self, name):
        role = [f"--address={self.address}"]
        if name == self._member:
            role = ["--head", "--port=6379", "--include-dashboard=false", "--disable-usage-stats"]
        options = [f"--node-ip-address={self._hosts.ips[name]}", f"--labels=mpc-party={self._member}"]
        options += [f"--num-cpus={self._cores[name]}", "--num-gpus=0", f"--object-store-memory={80 << 20}"]
        with self._log(name).open("wb") as log:
            self._processes[name] = psutil.Popen(
                [*self._hosts.prefix(name), BIN / "ray", "start", *role, *options, "--block"],
                env=os.environ | self.environment | {"PYTHONUNBUFFERED": "1", "RAY_enable_worker_prestart": "0"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.callback(self.kill, name)

    def wait_for(self, name):
        def has_started():
            assert self._processes[name].poll() is None, self._log(name).read_text()
            return "Ray runtime started" in self._log(name).read_text()

        eventually(has_started, 240)

    def workers(self, name):
        """The processes of the actors on a host."""
        found = []
        for process in self._processes[name].children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if "_RemoteServer" in "".join(process.cmdline()[:1]):
                    found.append(process)
        return found

    def kill(self, name):
        """End all of Ray's processes on a host at once, as a crash would."""
        if (launcher := self._processes.pop(name, None)) and launcher.poll() is None:
            for process in [launcher, *launcher.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            launcher.wait()

    def _log(self, name):
        return self._folder / f"{name}.log"
