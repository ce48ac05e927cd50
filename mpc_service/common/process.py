"""What both programs do as processes: log, end with an exit status, and not outlive whoever started them."""

import codecs
import io
import json
import logging
import os
import sys
import threading
from collections.abc import Callable
from typing import Annotated

import typer
from pythonjsonlogger.json import JsonFormatter

from mpc_service.contract.errors import DataError, InputError, ServiceError

Lifeline = Annotated[bool, typer.Option(hidden=True, help="Exit when standard input closes.")]

FAILURE_STATUS = 1
BAD_INPUT_STATUS = 2  # Running the same command again cannot help.


def start_logging() -> None:
    """Log to standard error, as one JSON object a line."""
    names = {"levelname": "level", "name": "logger"}
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter(["levelname", "name", "message"], rename_fields=names, timestamp="time"))
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)


def run_command(app: Callable[[], object]) -> None:
    """Run a command line, and turn an expected failure into a message and an exit status."""
    if sys.platform == "win32" and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # A pipe or a file would get a code page that lacks most characters.
    if isinstance(sys.stdout, io.TextIOWrapper) and codecs.lookup(sys.stdout.encoding).name != "utf-8":
        codecs.register_error("json_escape", _escape_as_json)
        sys.stdout.reconfigure(errors="json_escape")
    try:
        app()
    except ServiceError as error:
        message = str(error)
        if isinstance(error, DataError):  # Whoever runs the command owns the data, so may see the private part.
            message = f"{message}\n{error.private}".strip()
        print(f"Error: {printable(message)}", file=sys.stderr)
        sys.exit(BAD_INPUT_STATUS if isinstance(error, InputError) else FAILURE_STATUS)
    except OSError as error:
        if not error.filename:
            raise
        print(f"Error: Cannot use {error.filename}: {error.strerror}. Check its path and rights.", file=sys.stderr)
        sys.exit(BAD_INPUT_STATUS)


def _escape_as_json(error: UnicodeError) -> tuple[str, int]:
    """Write the characters that a terminal's encoding lacks as JSON and YAML do, so that such output stays valid."""
    assert isinstance(error, UnicodeEncodeError)
    return json.dumps(error.object[error.start : error.end]).strip('"'), error.end


def exit_when_closed(descriptor: int) -> None:
    """End this process as soon as the other end of a silent pipe closes, however that happens."""

    def watch() -> None:
        try:
            os.read(descriptor, 1)
        finally:
            os._exit(FAILURE_STATUS)

    threading.Thread(target=watch, daemon=True).start()


def printable(text: str) -> str:
    """Escape the control characters in untrusted text, except newlines, so that a terminal obeys none of it."""
    return "".join(letter if letter.isprintable() or letter == "\n" else repr(letter)[1:-1] for letter in text)


def one_line(text: str) -> str:
    """Make untrusted text printable on one line, with a single space for each run of whitespace."""
    return printable(" ".join(text.split()))
