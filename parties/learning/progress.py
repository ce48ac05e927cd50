"""How far a job has got: what it reports, and the checkpoints from which it can go on after an interruption."""

from collections.abc import Callable
from dataclasses import dataclass, field

from mpc_service.contract.privacy.reports import Breach
from parties.engine.ring import Array
from parties.tensor import SecretTensor, restore_share, share_of

Report = Callable[[str, int, int], None]  # The stage, and how much of it is done out of how much.
Shares = dict[str, Array]


@dataclass
class JobProgress:
    """A job's link to its node, through which it reports progress and keeps checkpoints.

    A resumed job goes on after `first_step` steps, from `saved`. The dealer has saved nothing, and needs nothing.
    """

    report: Report = lambda *_: None
    is_due: Callable[[], bool] = lambda: False  # Asked at each point that the job could resume from.
    save: Callable[[int, Shares], None] = lambda *_: None  # Writes a checkpoint at once.
    # Records for good how far the parties may open noisy sums: 1 for the scaling, and 1 more for each step.
    spend: Callable[[int], None] = lambda _: None
    # Tells the owner of breaches of the disclosure limits, and whether they withhold the result.
    tell_owner: Callable[[list[Breach], bool], None] = lambda *_: None
    spent: int = 0  # The furthest that any party had recorded before this attempt, if it resumes.
    first_step: int = 0
    saved: Shares = field(default_factory=dict)
    steps: int = 0  # How many the job has, once that is known.
    opened: Shares = field(default_factory=dict)  # Noisy sums that go in every checkpoint, so none is opened twice.
    _held: dict[str, SecretTensor] = field(default_factory=dict)

    def of_further_fit(self, stage: str) -> "JobProgress":
        """Give the link for a fit that reports all its work as one stage of this job, and keeps no checkpoint."""
        return JobProgress(report=lambda _, done, total: self.report(stage, done, total))

    def hold(self, **tensors: SecretTensor) -> None:
        """Make these tensors part of every checkpoint. When resuming, they take their saved values here."""
        SecretTensor.settle(list(tensors.values()))
        self._held |= tensors
        if self.first_step:
            for name, tensor in tensors.items():
                restore_share(tensor, self.saved.get(name))

    def reached(self, step: int, steps: int) -> None:
        """Report a finished step, and write a checkpoint if one is due.

        Whether a checkpoint is written makes no difference to what is sent.
        """
        SecretTensor.settle(list(self._held.values()))
        if self.is_due():
            self.save(step, self.opened | {name: share_of(tensor) for name, tensor in self._held.items()})
        self.report("training", step, steps)
