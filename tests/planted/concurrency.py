"""Faults in how several jobs run at once, and in how idle nodes wait."""

from planted import Fault

_RULE = "mpc_service/frontend/fair_queue.py"
_WORKERS = "parties/node/attempt_workers.py"
_QUEUE = "unit/test_fair_queue.py::test_"
_UNIT = "unit/test_jobs_at_once.py::test_"
_SYSTEM = "system/test_jobs_at_once.py::test_"
_REFUSES = _UNIT + "a_node_refuses_an_attempt_that_has_no_room_whatever_it_is_ordered"

FAULTS = [
    Fault(
        "at once: long jobs take every place",
        _RULE,
        " and long_jobs < capacity.jobs",
        "",
        _QUEUE + "long_jobs_leave_a_place_for_short_ones_unless_there_is_only_one",
    ),
    Fault(
        "at once: short jobs starve a large one",
        _RULE,
        "closed_to_short.update(job.memory)",
        "pass",
        _QUEUE + "no_limit_is_passed_and_no_job_starves_under_endless_arrivals",
    ),
    Fault(
        "at once: front ends start jobs without the lock",
        "mpc_service/frontend/scheduler.py",
        "            lock(session.connection())\n",
        "",
        _UNIT + "two_front_ends_cannot_each_take_the_last_place",
    ),
    Fault("at once: a node runs one job twice", _WORKERS, "if job in running:", "if False:", _REFUSES),
    Fault(
        "at once: a node counts one job's memory",
        _WORKERS,
        "sum(map(self._estimate",
        "max(map(self._estimate",
        _REFUSES,
    ),
    Fault(
        "at once: only one running job outlasts its request",
        "parties/node/daemon.py",
        "running=self._attempts.jobs",
        "running=self._attempts.jobs[:1]",
        _UNIT + "no_running_job_expires_at_a_node",
    ),
    Fault(
        "at once: the check for differencing overlooks running jobs",
        "parties/node/requests.py",
        "History(database).note_running(job)",
        "pass",
        _SYSTEM + "of_two_jobs_at_once_whose_rows_differ_by_one_the_later_is_warned_of",
    ),
    Fault(
        "at once: a cancelled job's refund takes its neighbours' charges",
        "parties/node/ledger.py",
        "DELETE FROM charges WHERE job = ? AND opened = 0",
        "DELETE FROM charges WHERE ? IN (SELECT job FROM charges WHERE opened = 0)",
        _SYSTEM + "the_budget_and_the_log_are_exact_when_jobs_run_and_are_cancelled_at_once",
    ),
    Fault(
        "at once: an idle node overlooks its owner's approval",
        "parties/node/daemon.py",
        '("node.db", "roster.json"',
        '("roster.json"',
        "unit/test_idle.py::test_an_idle_node_hears_of_an_approval_here_and_of_one_elsewhere",
    ),
]
