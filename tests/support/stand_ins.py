"""Base images for a Docker engine that reaches no registry. Making them takes root."""

import contextlib
import os
import ssl
import subprocess

import pytest

# What the official image does with POSTGRES_PASSWORD.
_START_POSTGRES = """
PATH=$(echo /usr/lib/postgresql/*/bin):$PATH
if [ ! -e "$PGDATA/PG_VERSION" ]; then
  initdb --encoding=UTF8 --auth=scram-sha-256 --pwfile=<(echo "$POSTGRES_PASSWORD")
  echo "host all all all scram-sha-256" >> "$PGDATA/pg_hba.conf"
fi
exec postgres -c listen_addresses='*'
"""
_CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"
# The system is made in memory, where dpkg does not wait for the disk, and vanishes with the mount namespace.
# It trusts the certificates that the host does, so that a build reaches the package indexes the way the host does.
_MAKE_IMAGES = f"""
save() {{
  tar -c --one-file-system -C "$ROOT" \\
    --exclude=./var/cache/apt --exclude=./var/lib/apt/lists --exclude=./usr/share/{{doc,locale,man}} . |
    docker import --change="ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin" "$@"
}}
mount -t tmpfs -o mode=755 none "$ROOT"
debootstrap --variant=minbase --include=python3-venv bookworm "$ROOT"
cp "$HOST_CERTIFICATES" "$ROOT{_CERTIFICATES}"
save --change="ENV SSL_CERT_FILE={_CERTIFICATES} PIP_CERT={_CERTIFICATES}" - "$MPC_PYTHON_IMAGE"

printf '#!/bin/sh\\nexit 101\\n' | install /dev/stdin "$ROOT/usr/sbin/policy-rc.d"  # No service starts.
mkdir "$ROOT/etc/postgresql-common"
echo "create_main_cluster = false" > "$ROOT/etc/postgresql-common/createcluster.conf"
DEBIAN_FRONTEND=noninteractive chroot "$ROOT" apt-get install -qq --no-install-recommends postgresql 2>&1
chroot "$ROOT" groupmod --non-unique --gid 999 postgres
chroot "$ROOT" usermod --non-unique --uid 999 postgres
chroot "$ROOT" install -d -o postgres -m 700 /var/lib/postgresql/data
echo "$START_POSTGRES" > "$ROOT/usr/local/bin/start"
save --change="ENV PGDATA=/var/lib/postgresql/data" --change='CMD ["bash", "-e", "/usr/local/bin/start"]' \\
  - "$MPC_POSTGRES_IMAGE"
"""


def run(*command, **options):
    """What a command prints. A failure shows the end of that, since Docker prints a build's errors there."""
    finished = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, **options)
    if finished.returncode:
        pytest.fail(f"{command} exited with {finished.returncode}:\n{finished.stdout[-4000:]}", pytrace=False)
    return finished.stdout


@contextlib.contextmanager
def stand_ins(folder, name):
    """The variables that make docker-compose.yml use Debian systems in place of the two official images."""
    images = {"MPC_PYTHON_IMAGE": f"{name}-python", "MPC_POSTGRES_IMAGE": f"{name}-postgres"}
    root = folder / "root"
    root.mkdir()
    inputs = {
        "ROOT": str(root),
        "HOST_CERTIFICATES": ssl.get_default_verify_paths().cafile or _CERTIFICATES,
        "START_POSTGRES": _START_POSTGRES,
    }
    try:
        run("unshare", "--mount", "bash", "-eo", "pipefail", "-c", _MAKE_IMAGES, env=os.environ | images | inputs)
        yield images | {"MPC_BUILD_NETWORK": "host"}
    finally:
        run("docker", "rmi", "--force", *images.values())
