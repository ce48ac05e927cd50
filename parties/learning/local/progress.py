"""How far a job has got: what it reports, and the checkpoints from which it can go on after an interruption."""

from collections.abc import Callable
from dataclasses import dataclass, field

from mpc_service.contract.privacy.reports import Breach
from parties.engine.ring import Array

Report = Callable[[str, int, int], None]  # The stage, and how much of it is done out of how much.
Shares = dict[str, Array]


@dataclass
class Progress:
    """A job's link to its node, through which it reports progress and keeps checkpoints.

    A resumed job goes on after `first_step` steps, from `saved`. The dealer has saved nothing, and needs nothing.
    """

    report: Report = lambda *_: None
    is_due: Callable[[], bool] = lambda: False  # Asked at each point that the job could resume from.
    save: Callable[[int, Shares], None] = lambda *_: None  # Writes a checkpoint at once.
    # Records for good how far the parties may open noisy sums: 1 for the statistics or the scaling, 1 more for each
    # federated step, and 1 more for a federated model's holdout.
    spend: Callable[[int], None] = lambda _: None
    # Tells the owner of breaches of the disclosure limits, and whether they withhold the result.
    tell_owner: Callable[[list[Breach], bool], None] = lambda *_: None
    spent: int = 0  # The furthest that any party had recorded before this attempt, if it resumes.
    first_step: int = 0
    saved: Shares = field(default_factory=dict)
    steps: int = 0  # How many the job has, once that is known.
    opened: Shares = field(default_factory=dict)  # Noisy sums that go in every checkpoint, so none is opened twice.
