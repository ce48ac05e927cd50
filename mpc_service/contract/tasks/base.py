"""What the front end and the nodes must know of a task. `parties.learning.tasks` has what each computes."""

from abc import ABC, abstractmethod
from typing import ClassVar

from mpc_service.contract.errors import Faults
from mpc_service.contract.job.sections import BaseJob, TaskName
from mpc_service.contract.models.cards import TALLIES, Opened, Output
from mpc_service.contract.plan.changes import counted_changes
from mpc_service.contract.plan.outputs import CHANGES, table_faults
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.results.flow import FLOW, flow_steps
from mpc_service.contract.results.result import Result


class Task(ABC):
    """One thing that a job can do: how it is validated, what it opens, how owners are told, and what it returns.

    Attributes:
        name: What a job writes as `task`.
        unused_keys: The keys that it has no use for. They are refused, so that none is ever ignored.
    """

    name: ClassVar[TaskName]
    unused_keys: ClassVar[tuple[str, ...]]

    @abstractmethod
    def required_keys(self, job: BaseJob) -> list[str]:
        """List the keys that a draft job must give."""

    @abstractmethod
    def faults(self, job: BaseJob) -> Faults:
        """Find what else is wrong with a draft job."""

    def check_plan(self, plan: Plan) -> None:
        """Raise a `JobError` if the plan cannot be run as this task."""
        return

    @abstractmethod
    def purpose(self, plan: Plan) -> str:
        """Say what the job is to do, as the end of a sentence."""

    @abstractmethod
    def outputs(self, plan: Plan) -> dict[str, Output]:
        """Lay out what goes to the recipients of the result, in the order in which it travels."""

    @abstractmethod
    def disclose(self, plan: Plan) -> list[str]:
        """Tell an owner in plain words what those outputs are."""

    @abstractmethod
    def assemble(self, result: Result, plan: Plan, opened: Opened) -> None:
        """Add the figures and warnings that follow from the opened outputs."""


def exact_outputs(plan: Plan) -> dict[str, Output]:
    """Lay out the counts and the table's faults, which a job that describes rows opens unless it is private."""
    if plan.job.privacy:
        return {}
    outputs = {"tallies": Output((len(TALLIES),))}
    if plan.format >= 5:
        outputs[CHANGES] = Output((2, len(counted_changes(plan))))
    if steps := flow_steps(plan):
        outputs[FLOW] = Output((len(steps),))
    return outputs | table_faults(plan)


def add_tallies(result: Result, opened: Opened) -> dict[str, int]:
    """Add the number of rows, and give all the tallies by name."""
    tallies = dict(zip(TALLIES, map(int, opened["tallies"]), strict=True))
    result.rows = tallies["training"] + tallies["holdout"] or None
    return tallies
