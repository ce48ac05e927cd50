"""How often nodes call the front end, which both sides must know."""

from mpc_service.contract.members.roster import Roster

_LEAST_PAUSE_SECONDS = 0.2
_CALLS_PER_SECOND = 25  # From all the idle nodes together.


def idle_pause_seconds(roster: Roster) -> float:
    """Give an idle node's pause between calls. It grows with the consortium, so that the front end's load does not."""
    return max(_LEAST_PAUSE_SECONDS, len(roster.nodes) / _CALLS_PER_SECOND)
