"""Base images for a Docker engine that reaches no registry. Making them takes root."""

import contextlib
import os
import ssl
import subprocess

import pytest

# What the official entry point does with its command, with POSTGRES_PASSWORD, and with a mount at the old place.
_START_POSTGRES = """#!/bin/bash -e
[ "$1" = postgres ] || exec "$@"
PATH=$(echo /usr/lib/postgresql/*/bin):$PATH
if [ ! -e "$PGDATA/PG_VERSION" ]; then
  if [ "$PGDATA" = /var/lib/postgresql/18/docker ] && mountpoint /var/lib/postgresql/data; then exit 1; fi
  initdb --encoding=UTF8 --auth-host=scram-sha-256 --pwfile=<(echo "$POSTGRES_PASSWORD")
  echo "host all all all scram-sha-256" >> "$PGDATA/pg_hba.conf"
fi
exec postgres -c listen_addresses='*'
"""
# Where the official images of each version keep their data. The server is Debian's in both.
_POSTGRES_LAYOUTS = {
    17: """
        ENV PGDATA=/var/lib/postgresql/data
        RUN install -d -o postgres -g postgres -m 1777 $PGDATA
        VOLUME /var/lib/postgresql/data
    """,
    18: """
        ENV PGDATA=/var/lib/postgresql/18/docker
        VOLUME /var/lib/postgresql
    """,
}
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
save --change="ENV SSL_CERT_FILE={_CERTIFICATES} PIP_CERT={_CERTIFICATES}" - "$NAME-python"

printf '#!/bin/sh\\nexit 101\\n' | install /dev/stdin "$ROOT/usr/sbin/policy-rc.d"  # No service starts.
mkdir "$ROOT/etc/postgresql-common"
echo "create_main_cluster = false" > "$ROOT/etc/postgresql-common/createcluster.conf"
DEBIAN_FRONTEND=noninteractive chroot "$ROOT" apt-get install -qq --no-install-recommends postgresql 2>&1
chroot "$ROOT" groupmod --non-unique --gid 999 postgres
chroot "$ROOT" usermod --non-unique --uid 999 postgres
chroot "$ROOT" install -d -o postgres -g postgres -m 1777 /var/lib/postgresql
echo "$START_POSTGRES" | install /dev/stdin "$ROOT/usr/local/bin/docker-entrypoint.sh"
save --change='ENTRYPOINT ["docker-entrypoint.sh"]' --change='CMD ["postgres"]' - "$NAME-postgres"
"""


def run(*command, **options):
    """What a command prints. A failure shows the end of that, since Docker prints a build's errors there."""
    finished = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, **options)
    if finished.returncode:
        pytest.fail(f"{command} exited with {finished.returncode}:\n{finished.stdout[-4000:]}", pytrace=False)
    return finished.stdout


@contextlib.contextmanager
def stand_ins(folder, name):
    """Debian systems in place of the official images.

    Gives the variables that make docker-compose.yml use them, and the image for each version of PostgreSQL.
    """
    postgres = {version: f"{name}-postgres:{version}" for version in _POSTGRES_LAYOUTS}
    root = folder / "root"
    root.mkdir()
    inputs = {
        "NAME": name,
        "ROOT": str(root),
        "HOST_CERTIFICATES": ssl.get_default_verify_paths().cafile or _CERTIFICATES,
        "START_POSTGRES": _START_POSTGRES,
    }
    try:
        run("unshare", "--mount", "bash", "-eo", "pipefail", "-c", _MAKE_IMAGES, env=os.environ | inputs)
        for version, layout in _POSTGRES_LAYOUTS.items():
            run(
                "docker", "build", "--network=none", "-t", postgres[version], "-", input=f"FROM {name}-postgres{layout}"
            )
        images = {"MPC_PYTHON_IMAGE": f"{name}-python", "MPC_POSTGRES_IMAGE": postgres[17]}
        yield images | {"MPC_BUILD_NETWORK": "host"}, postgres
    finally:
        run("docker", "rmi", "--force", *postgres.values(), f"{name}-postgres", f"{name}-python")
