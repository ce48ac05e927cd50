"""What the front end and the nodes must know of an addition. `parties.learning.tasks.additions` has what each does."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

from mpc_service.contract.errors import Faults
from mpc_service.contract.job.sections import BaseJob
from mpc_service.contract.kinds import kind_named
from mpc_service.contract.kinds.regression import Regression
from mpc_service.contract.models.cards import Opened, Output
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.results.result import Result


class FurtherFits(NamedTuple):
    """Some regressions that a job fits on shares, and whose coefficients it never opens.

    Attributes:
        what: The fits in words, such as "the fit of each of the 5 folds".
        plan: The plan that each of them follows.
    """

    what: str
    plan: Plan


class Addition(ABC):
    """Something that a job adds to the training of a regression by Newton's method, without privacy.

    Attributes:
        key: The key of the job that asks for it, under which its faults are reported.
        replaces_fit: Whether it changes how the job's own model is fitted. A job can have only one such addition.
        needs_own_rows: Whether owners must have all the rows in the clear, so that none is linked or contributed.
    """

    key: ClassVar[str]
    replaces_fit: ClassVar[bool] = False
    needs_own_rows: ClassVar[bool] = True

    @abstractmethod
    def is_asked(self, job: BaseJob) -> bool:
        """Tell whether a job asks for this. No other method is called unless it does."""

    def faults(self, job: BaseJob) -> Faults:
        """Find what is wrong with a draft job that has passed `unsuited`."""
        yield from ()

    def check_plan(self, plan: Plan) -> None:
        """Raise a `JobError` if the plan cannot be run with this addition."""
        return

    def further_fits(self, plan: Plan) -> list[FurtherFits]:
        """List the regressions that this fits on shares. Their stopping bits are disclosed and quoted from this."""
        return []

    @abstractmethod
    def outputs(self, plan: Plan) -> dict[str, Output]:
        """Lay out what this opens besides the job's other outputs, with any faults."""

    @abstractmethod
    def disclose(self, plan: Plan) -> list[str]:
        """Tell an owner in plain words what those outputs are."""

    def raise_fault(self, plan: Plan, opened: Opened) -> None:
        """Raise, with the cause and the fix, if one of its own fault flags is set."""
        return

    @abstractmethod
    def assemble(self, result: Result, plan: Plan, opened: Opened) -> None:
        """Add the figures and warnings that follow from the outputs, to a result that has its model and metrics."""

    def unsuited(self, job: BaseJob) -> str | None:
        """Say why a draft job is not of the sort that can have this addition, if it is not."""
        if not job.trains:
            return f"task: {job.task} has no use for this; remove it"
        if job.privacy:
            return "private training lacks this; remove it, or remove privacy"
        if not job.model or job.model.id:
            return "this is for a regression that is fitted afresh; give model.kind and no model.id"
        if job.model.kind and not isinstance(kind_named(job.model.kind), Regression):
            return f"this is for a regression, and not for kind: {job.model.kind}; remove it"
        if job.training.asks_for_descent:
            return "this needs Newton's method; remove it, or the keys of gradient descent under training"
        if self.needs_own_rows and job.data.split == "columns":
            return "this needs a split by rows, in which each owner has its rows whole; remove it"
        if self.needs_own_rows and job.data.distinct:
            return "this needs each owner to know which of its rows are used, which data.distinct hides; keep one"
        return None
