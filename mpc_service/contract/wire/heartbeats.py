"""How often nodes call the front end, which both sides must know."""

from mpc_service.contract.members.roster import Roster

LONG_POLL_SECONDS = 10  # The longest that the front end lets an idle node wait before its next heartbeat.

_LEAST_PAUSE_SECONDS = 0.2
_CALLS_PER_SECOND = 25  # From all the nodes together, while they await a job.


def idle_pause_seconds(roster: Roster) -> float:
    """Give a node's least pause between calls. It grows with the consortium, so that the front end's load does not."""
    return max(_LEAST_PAUSE_SECONDS, len(roster.nodes) / _CALLS_PER_SECOND)
