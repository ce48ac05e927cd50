"""`mpc-party` and `mpc-service` for a shell, without the seconds that each command would spend on imports.

Each is a script that asks the test to start the real program from the fork server of `support.programs`, with the
script's own arguments, folder, environment and output. It then ends with that program's status.
"""

import contextlib
import json
import os
import signal
import socketserver
import sys
import tempfile
import threading
from pathlib import Path

from support import programs

_SCRIPT = """\
import json, os, socket, sys
folder, program = os.path.split(sys.argv[0])
with socket.socket(socket.AF_UNIX) as test:
    test.connect(f"{folder}/socket")
    test.sendall(json.dumps([[program, *sys.argv[1:]], os.getcwd(), dict(os.environ), os.getpid()]).encode() + b"\\n")
    sys.exit(int(test.recv(16)))
"""


@contextlib.contextmanager
def forked_commands():
    """The folder of the two scripts, to put on the PATH. What still runs at the end is killed."""
    running = set()

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            command, folder, environment, pid = json.loads(self.rfile.readline())
            streams = {"stdin": os.devnull, "stdout": f"/proc/{pid}/fd/1", "stderr": f"/proc/{pid}/fd/2"}
            child = programs.start(*command, cwd=folder, env=environment, **streams)
            running.add(child)
            child.pipe.poll(None)  # It closes when the child ends.
            running.remove(child)
            with child.pipe, contextlib.suppress(BrokenPipeError):
                self.wfile.write(str(child.wait()).encode())

    programs.fork_server()  # It is started here, or several threads could each start one.
    with (
        tempfile.TemporaryDirectory() as folder,
        socketserver.ThreadingUnixStreamServer(f"{folder}/socket", Handler) as server,
    ):
        for program in ("mpc-party", "mpc-service"):
            Path(folder, program).write_text(f"#!{sys.executable} -IS\n{_SCRIPT}")
            Path(folder, program).chmod(0o700)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield Path(folder)
        finally:
            server.shutdown()
            for child in list(running):
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
