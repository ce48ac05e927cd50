"""A real PgBouncer on loopback, in front of one of the tests' databases."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import psycopg
from sqlalchemy import make_url

from support.cluster import reserve_port
from support.deployment import eventually
from support.prerequisites import lacking

_SETTINGS = """
[databases]
{url.database} = host={url.host} port={url.port} user={url.username} password={url.password}

[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
so_reuseport = 1
unix_socket_dir =
auth_type = any
pool_mode = {mode}
default_pool_size = {connections}
server_round_robin = 1
"""


@contextlib.contextmanager
def pgbouncer(database, mode, connections=20):
    """The URL by which the database is reached through a pool of that many connections."""
    program = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")
    if not program:
        lacking("no pgbouncer; install it")
    url = make_url(database)
    with contextlib.ExitStack() as stack:
        port = int(reserve_port(stack).rpartition(":")[2])
        settings = Path(stack.enter_context(tempfile.TemporaryDirectory()), "pgbouncer.ini")
        settings.write_text(_SETTINGS.format(url=url, port=port, mode=mode, connections=connections))
        user = ["--user=nobody"] if os.geteuid() == 0 else []  # It refuses to run as root.
        process = stack.enter_context(subprocess.Popen([program, *user, settings]))
        stack.callback(process.kill)
        pooled = url.set(host="127.0.0.1", port=port).render_as_string(hide_password=False)
        eventually(lambda: _answers(pooled))
        yield pooled


def _answers(url):
    with contextlib.suppress(psycopg.OperationalError), psycopg.connect(url):
        return True
    return False
