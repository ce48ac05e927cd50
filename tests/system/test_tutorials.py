"""Follows the tutorials in docs/ block by block, and compares the output that they show with the real one.

A `sh` or `python` block is run, a `yaml` block is saved under the name in its first line, and a `text` block shows the
output of the block before it. With MPC_TEST_REMAKE_DOCS=1, the real output and new pictures replace those in the docs.
"""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
import textwrap
import time
from decimal import Decimal
from pathlib import Path

import pytest
from support.browsing import Tab, chromium

DOCS = Path(__file__).parents[2] / "docs"
REMAKE = bool(os.environ.get("MPC_TEST_REMAKE_DOCS"))
STEP = re.compile(
    r"(?P<noisy><!-- noisy -->\n)?```(?P<language>\w+)\n(?P<body>.*?)```|\]\(pictures/(?P<picture>\w+)\.png\)", re.S
)
PROGRESS = re.compile(r"^(?:job|study)-\w+: .*\n", re.M)
NUMBER = re.compile(r"(-?\d+(?:\.\d+)?(?:e[-+]\d+)?)")
VARYING = {
    "ID": r"\b(job|model|study)-[0-9a-f]{16}\b",
    "HASH": r"\b[0-9a-f]{64}\b|(?<=key )[0-9a-f]{16}\b|\b([0-9a-f]{5}-){7}[0-9a-f]{5}\b",
    "SECRET": r"(?<=TOKEN=)\S+|(?<=the password )\S+",
    "PORT": r"(?<=127\.0\.0\.1:)\d+",
    "TIME": r"\d{4}-\d\d-\d\d[ T][\d:+]+",
    "DURATION": r"\b[\d.]+ s\b",
    "": r", and about DURATION",  # A quote has a time only once the nodes have measured their links.
    "RULE": r"─+",
}
NOISE = Decimal("0.15")  # Relative. It is more than ten times the half-width of the tutorial's 95% intervals.


def differences(shown, printed, is_noisy=False):
    """The pairs of pieces that differ. Line breaks do not count, and a decimal may be off by one in its last digit."""
    ours, theirs = _pieces(shown), _pieces(printed)
    if len(ours) != len(theirs):
        return [(shown, printed)]
    return [(left, right) for left, right in zip(ours, theirs, strict=True) if not _agree(left, right, is_noisy)]


def _pieces(text):
    text = " ".join(text.split())
    for name, pattern in VARYING.items():
        text = re.sub(pattern, name, text)
    return NUMBER.split(text)


def _agree(shown, printed, is_noisy):
    if shown == printed:
        return True
    if not (NUMBER.fullmatch(shown) and NUMBER.fullmatch(printed)) or shown.lstrip("-").isdigit():
        return False
    expected, found = Decimal(shown), Decimal(printed)
    if is_noisy:
        return abs(found - expected) <= NOISE * abs(expected)
    last_digit = Decimal(1).scaleb(min(expected.as_tuple().exponent, found.as_tuple().exponent))
    return abs(found - expected) <= last_digit


def wrapped(printed):
    """The output as the docs show it, without secrets and with long lines broken."""
    printed = re.sub(VARYING["SECRET"], "...", printed)
    printed = re.sub(r"(.{150,} )\n", r"\1", printed)  # The program has broken these lines at its own width.
    lines = []
    for line in printed.rstrip().splitlines():
        indent = " " * (len(line) - len(line.lstrip()) + 2)
        is_in_table = "   " in line.strip() or "──" in line
        width = 120 if is_in_table else 100
        lines += textwrap.wrap(line.rstrip(), width, subsequent_indent=indent, break_on_hyphens=False) or [""]
    return "\n".join(lines) + "\n"


class Reader(contextlib.ExitStack):
    """Someone who follows a tutorial, with a terminal, a second one for `mpc-service up`, and a browser."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.browser = self.enter_context(chromium())
        self.shell = self._start(["bash"])
        self.started = ""  # What `mpc-service up` printed.

    def _start(self, command):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("MPC_")}
        environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"
        process = subprocess.Popen(
            command,
            cwd=self.folder,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        self.enter_context(process)
        self.callback(os.killpg, process.pid, signal.SIGTERM)
        return process

    def follow(self, language, body):
        """Do what a block says. Returns whether that succeeded, and what it printed."""
        if language == "yaml":
            (self.folder / body.splitlines()[0].removeprefix("# ")).write_text(body)
            return True, ""
        if language == "python":
            return self._type(f"python -c {shlex.quote(body)}")
        if body.startswith("mpc-service up"):
            return True, self._start_consortium(body)
        if "--pending" in body:
            return True, self._wait_for_request(body)
        return self._type(body)

    def _type(self, commands):
        self.shell.stdin.write(f"trap 'failed=1' ERR; failed=0\n{commands}\necho -- failed $failed\n")
        self.shell.stdin.flush()
        *lines, status = _read_until(self.shell, "-- failed")
        return status.split()[-1] == "0", PROGRESS.sub("", "".join(lines))

    def _start_consortium(self, command):
        """It takes a free port, where the tutorial has the default. The reader then pastes its `export` lines."""
        lines = _read_until(self._start([*shlex.split(command), "--port=0"]), "Ctrl-C")
        self._type("".join(line for line in lines if line.startswith("export")))
        self.started = "".join(lines)
        return self.started

    def _wait_for_request(self, command):
        deadline = time.monotonic() + 120
        while not (printed := self._type(command)[1]).startswith("job-"):
            assert time.monotonic() < deadline, printed
        self._type(f"JOB={printed.split()[0]}")
        return printed

    def found(self, pattern):
        return re.search(pattern, self.started)[1]


def _read_until(process, marker):
    lines = []
    while not lines or marker not in lines[-1]:
        lines.append(process.stdout.readline())
        assert lines[-1], "".join(lines)
    return lines


def photograph_report(reader, path):
    page = reader.browser.new_page(viewport={"width": 900, "height": 720})
    page.goto((reader.folder / "results/report.html").as_uri())
    top = page.get_by_role("heading", name="adjusted:").bounding_box()["y"]
    plots = [plot.bounding_box() for plot in page.get_by_role("img", name="Forest plot").all()]
    bottom = min(plot["y"] + plot["height"] for plot in plots if plot["y"] > top)
    clip = {"x": 0, "y": top - 10, "width": 900, "height": bottom - top + 20}
    page.screenshot(path=path, full_page=True, clip=clip)


def photograph_console(reader, path):
    tab = Tab(reader.browser, reader.found(r"URL=(\S+)")).sign_in(reader.found(r"TOKEN=(\S+)"))
    tab.sees("supplies randomness")  # The overview takes the focus when it arrives, which could swallow the key.
    tab.press("Studies", "link")
    tab.press("Smoking and readmission at two hospitals", "link")
    tab.sees("Likelihood-ratio tests")
    tab.page.set_viewport_size({"width": 1100, "height": 810})
    tab.page.screenshot(path=path)


def photograph_request(reader, path):
    tab = Tab(reader.browser, reader.found(r"north is at (\S+),"))
    tab.sign_in(reader.found(r"north is at \S+ with the password (\S+)"))
    tab.press("train logistic on patients", "link")
    tab.sees("MB over all links")
    tab.page.screenshot(path=path, full_page=True)


PICTURES = {"report": photograph_report, "console": photograph_console, "request": photograph_request}


def follow_tutorial(reader, name):
    text = (DOCS / name).read_text()
    unshown = ""  # The output of the last block, until a `text` block shows it.
    succeeded = True
    outputs = []
    for step in STEP.finditer(text):
        if step["picture"]:
            folder = DOCS / "pictures" if REMAKE else reader.folder
            PICTURES[step["picture"]](reader, folder / f"{step['picture']}.png")
        elif step["language"] == "text":
            assert succeeded != unshown.startswith("Error:"), unshown
            outputs.append((step, unshown))
            unshown = ""
            succeeded = True
        else:
            assert succeeded and not unshown, f"the tutorial does not show this output: {unshown}"
            succeeded, unshown = reader.follow(step["language"], step["body"])
    assert outputs and succeeded and not unshown

    if REMAKE:
        port = reader.found(r"URL=\S+(:\d+)")
        for step, printed in reversed(outputs):
            text = text[: step.start("body")] + wrapped(printed.replace(port, ":8000")) + text[step.end("body") :]
        (DOCS / name).write_text(text)
        return
    for step, printed in outputs:
        assert differences(step["body"], printed, bool(step["noisy"])) == [], printed


@pytest.mark.slow
def test_the_analysts_tutorial(tmp_path):
    with Reader(tmp_path) as reader:
        follow_tutorial(reader, "tutorial-analyst.md")


@pytest.mark.slow
def test_the_owners_tutorial(tmp_path):
    data_script = STEP.search((DOCS / "tutorial-analyst.md").read_text())
    with Reader(tmp_path) as reader:
        assert reader.follow("python", data_script["body"]) == (True, "")
        follow_tutorial(reader, "tutorial-owner.md")


@pytest.mark.parametrize(
    ("printed", "is_same"),
    [
        ("job-ffffffffffffffff has 900 rows\n and age 0.0545. Took 12.0 s.", True),
        ("job-0123456789abcdef has 900 rows and age 0.0547. Took 3.1 s.", False),
        ("job-0123456789abcdef has 901 rows and age 0.0544. Took 3.1 s.", False),
        ("job-0123456789abcdef has 900 cells and age 0.0544. Took 3.1 s.", False),
        ("job-0123456789abcdef has 900 rows.", False),
    ],
)
def test_the_comparison_allows_only_for_ids_times_and_rounding(printed, is_same):
    shown = "job-0123456789abcdef has 900 rows and age 0.0544. Took 3.1 s."
    assert (differences(shown, printed) == []) == is_same
