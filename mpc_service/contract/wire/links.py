"""How fast a link between two members is, and the time that a job would take over such links."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import BaseModel, Field, FiniteFloat, TypeAdapter

from mpc_service.contract.wire.outcome import DryRun


class Link(BaseModel):
    """The measured latency and bandwidth of the link to another member."""

    round_trip_seconds: Annotated[FiniteFloat, Field(ge=0)]
    bytes_per_second: Annotated[FiniteFloat, Field(ge=1)]


LINKS = TypeAdapter(dict[str, Link])


def estimate_seconds(run: DryRun, parties: int, among: Sequence[Link], from_dealer: Link | None) -> float:
    """Estimate the wall time of a job from its dry run and the measured links.

    In every round the `parties` that hold shares wait for the slowest link `among` them. Any dealer's stream runs in
    parallel with that.
    """
    waiting = run.rounds * max(link.round_trip_seconds for link in among) / 2
    sending = (run.bytes - run.dealer_bytes) / parties / min(link.bytes_per_second for link in among)
    dealing = run.dealer_bytes / from_dealer.bytes_per_second if from_dealer else 0
    return max(run.seconds + (run.owner_seconds or 0) + waiting + sending, dealing)
