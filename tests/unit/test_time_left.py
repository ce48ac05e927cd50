"""The time that a stage has left: its estimate, its way to the analyst, and how it is shown."""

from unittest import mock

import pytest
from support.clock import ManualClock
from support.cluster import enrol_with_data
from support.deployment import QUICK, TABLE
from support.in_process import InProcess
from typer.testing import CliRunner

from mpc_service.cli import jobs as job_commands
from mpc_service.client import Client, client, display
from mpc_service.common.pace import Pace, time_text
from mpc_service.contract.wire.stubs import control_pb2
from mpc_service.contract.wire.views import JobStatus, Progress
from mpc_service.frontend.settings import Settings
from mpc_service.frontend.tables import JobRow
from parties.node.daemon import Daemon


def running(stage, done, total, seconds_left=None):
    progress = Progress(stage=stage, done=done, total=total, seconds_left=seconds_left)
    return JobStatus.model_construct(id="job-1", state="running", approvals={}, interruptions=[], progress=progress)


def training(clock, steps, step_seconds):
    """Yield the statuses of a stage that keeps its pace, while the clock moves on."""
    pace = Pace(clock)
    for done in steps:
        yield running("training", done, steps[-1], pace.seconds_left("training", done, steps[-1]))
        clock.advance(step_seconds)


def test_a_resumed_stage_counts_only_the_steps_of_this_attempt():
    clock = ManualClock()
    pace = Pace(clock)
    pace.seconds_left("reading", 0, 1)
    clock.advance(500)
    assert pace.seconds_left("training", 36, 72) is None
    clock.advance(25)
    assert pace.seconds_left("training", 37, 72) == 35 * 25
    clock.advance(35)
    assert pace.seconds_left("training", 37, 72) == 35 * 25
    assert pace.seconds_left("training", 38, 72) == 34 * 30
    assert pace.seconds_left("training", 72, 72) == 0


@pytest.mark.parametrize(("stage", "done", "total"), [("scoring", 6, 10), ("summing", 6, 20), ("summing", 0, 10)])
def test_another_stage_or_another_pass_has_its_own_pace(stage, done, total):
    clock = ManualClock()
    pace = Pace(clock)
    pace.seconds_left("summing", 0, 10)
    clock.advance(100)
    assert pace.seconds_left("summing", 5, 10) == 100
    assert pace.seconds_left(stage, done, total) is None
    clock.advance(2)
    assert pace.seconds_left(stage, done + 1, total) == 2 * (total - done - 1)


@pytest.mark.parametrize(("elapsed", "expected"), [(0.2, None), (2.9, 3000), (3.1, 3000), (1e9, 2**32 - 1)])
def test_an_estimate_tells_the_elapsed_time_only_to_the_second(elapsed, expected):
    clock = ManualClock()
    pace = Pace(clock)
    pace.seconds_left("embedding text", 0, 1001)
    clock.advance(elapsed)
    assert pace.seconds_left("embedding text", 1, 1001) == expected


@pytest.mark.parametrize(("seconds", "text"), [(119, "119 s"), (120, "2 min"), (2390, "40 min"), (9000, "2.5 h")])
def test_a_time_is_worded_in_a_unit_that_suits_it(seconds, text):
    assert time_text(seconds) == text


def test_the_estimate_reaches_the_analyst_and_ends_with_the_attempt(tmp_path):
    progress = control_pb2.Progress(stage="training", done=36, total=72)
    with (
        InProcess(enrol_with_data(tmp_path, TABLE, TABLE), Settings(), ManualClock()) as consortium,
        mock.patch.object(Daemon, "_start", lambda _, task: mock.Mock(task=task, outcome=None, progress=progress)),
    ):
        http = consortium.http
        job = http.post("/v1/jobs", json=QUICK).json()["id"]
        consortium.turn()
        consortium.turn()
        consortium.tick()
        consortium.turn()
        consortium.turn()
        shown = http.get(f"/v1/jobs/{job}").json()["progress"]
        assert shown == {"stage": "training", "done": 36, "total": 72, "seconds_left": None}
        assert "<p>36 of 72.</p>" in http.get(f"/pages/jobs/{job}").text

        progress.done = 37
        progress.seconds_left = 875
        consortium.turn()
        status = JobStatus.model_validate(http.get(f"/v1/jobs/{job}").json())
        assert status.progress.seconds_left == 875
        assert "37 of 72. About 15 min left in this stage." in http.get(f"/pages/jobs/{job}").text
        with mock.patch.object(Client, "status", return_value=status):
            output = CliRunner().invoke(job_commands.app, ["show", job, "--token=t"]).output
        assert output.endswith("training: 37 of 72, about 15 min left\n")

        http.post(f"/v1/jobs/{job}/cancel")
        with consortium.service.database() as session:
            assert session.query(JobRow.seconds_left).scalar() is None


def test_the_progress_of_an_older_front_end_has_no_estimate():
    assert Progress.model_validate({"stage": "training", "done": 1, "total": 2}).seconds_left is None
    assert display.progress_text(running("training", 1, 2)) == "training: 1 of 2"


def test_a_study_has_the_estimate_of_its_current_analysis():
    job = running("training", 37, 72, 875)
    study = mock.Mock(id="study-1", stage="main: training", analyses={"main": job}, current=job)
    assert display.progress_text(client._as_one_job(study)) == "main: training: 37 of 72, about 15 min left"


def test_a_log_gets_at_most_a_line_a_minute_about_a_long_stage(capsys):
    clock = ManualClock()
    display.show_progress(training(clock, range(36, 46), step_seconds=25), clock)
    assert capsys.readouterr().err.splitlines() == [
        "job-1: training",
        "job-1: training: 39 of 45, about 2 min left",
        "job-1: training: 42 of 45, about 75 s left",
    ]


def test_a_log_gets_only_the_name_of_a_short_stage(capsys):
    clock = ManualClock()

    def statuses():
        yield running("starting", 0, 0)
        clock.advance(600)
        yield from training(clock, range(60), step_seconds=1)

    display.show_progress(statuses(), clock)
    assert capsys.readouterr().err == "job-1: starting\njob-1: training\n"


def test_a_terminal_has_the_estimate_in_its_bar(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    clock = ManualClock()

    def statuses():
        yield running("training", 36, 72)
        clock.advance(75)
        yield running("training", 39, 72, 825)

    display.show_progress(statuses(), clock)
    shown = capsys.readouterr().err
    assert "about 14 min left" in shown
    assert "job-1" not in shown
