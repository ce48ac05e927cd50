"""The image's installer of conda packages, against a mirror on loopback that fails once for each file."""

import hashlib
import http.server
import io
import json
import subprocess
import sys
import tarfile
import threading
from pathlib import Path

import pytest

INSTALLER = Path(__file__).parents[2] / "docker/conda_environment.py"
LOCKED = dict(line.split("==") for line in INSTALLER.with_name("conda.lock").read_text().splitlines())


def package(index):
    """A conda package that installs no file."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:bz2") as members:
        for name, value in {"index": index, "paths": {"paths": [], "paths_version": 1}}.items():
            content = json.dumps(value).encode()
            member = tarfile.TarInfo(f"info/{name}.json")
            member.size = len(content)
            members.addfile(member, io.BytesIO(content))
    return archive.getvalue()


def channel_files():
    """The files of a channel with the two packages that the image asks for, by their paths."""
    files, records = {}, {}
    for name in ["python", "pytorch"]:
        index = {"name": name, "version": LOCKED[name], "build": "cpu_generic", "build_number": 0, "subdir": "noarch"}
        file_name = f"{name}-{LOCKED[name]}-cpu_generic.tar.bz2"
        content = package(index)
        files[f"/noarch/{file_name}"] = content
        records[file_name] = index | {"sha256": hashlib.sha256(content).hexdigest()}
    return files | {"/noarch/repodata.json": json.dumps({"packages": records}).encode()}


@pytest.fixture(params=["busy", "dropped", "cut short"])
def mirror(request):
    files = channel_files()
    failed = set()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200 if self.path in files else 404)
            self.end_headers()

        def do_GET(self):
            if self.path not in files:
                self.send_error(404)
            elif self.path in failed:
                self.do_HEAD()
                self.wfile.write(files[self.path])
            else:
                failed.add(self.path)
                if request.param == "busy":
                    self.send_error(503)
                elif request.param == "cut short":
                    self.send_response(200)
                    self.send_header("Content-Length", len(files[self.path]))
                    self.end_headers()
                    self.wfile.write(files[self.path][:50])

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
    assert failed == set(files), "Some file was never asked for."


def test_a_failed_download_is_tried_again(mirror, tmp_path, monkeypatch):
    monkeypatch.setenv("RATTLER_CACHE_DIR", str(tmp_path / "cache"))
    subprocess.run([sys.executable, INSTALLER, f"--channel={mirror}", f"--install={tmp_path / 'prefix'}"], check=True)
    installed = {record.name.split("-")[0] for record in tmp_path.glob("prefix/conda-meta/*.json")}
    assert installed == {"python", "pytorch"}
