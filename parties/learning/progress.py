"""The progress of a job on shares, whose checkpoints hold secret tensors."""

from dataclasses import dataclass, field

from parties.learning.local.progress import Progress
from parties.tensor import SecretTensor, restore_share, share_of


@dataclass
class JobProgress(Progress):
    """A job's link to its node, with the tensors whose shares go in every checkpoint."""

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
