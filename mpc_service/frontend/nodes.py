"""What the front end knows of the nodes from their heartbeats."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from mpc_service.common.clock import SYSTEM_CLOCK, Clock
from mpc_service.contract.job.schema import CATALOGUE, Schema
from mpc_service.contract.members.roster import Roster
from mpc_service.contract.wire.heartbeats import idle_pause_seconds
from mpc_service.frontend.tables import NodeRow

SILENCE_SECONDS = 20  # A node that has not called for this long is taken for dead.
LEAST_FRESH_SECONDS = 3


def fresh_seconds(roster: Roster) -> float:
    """Give the time within which each node of an attempt must have called for it to start, which spans three calls."""
    return max(LEAST_FRESH_SECONDS, 3 * idle_pause_seconds(roster))


def known_nodes(session: Session) -> dict[str, NodeRow]:
    """Return every node that has ever called, by name, read afresh from the database."""
    return {node.name: node for node in session.scalars(select(NodeRow).execution_options(populate_existing=True))}


def is_online(node: NodeRow | None, clock: Clock = SYSTEM_CLOCK) -> bool:
    """Return whether a node has called within the last `SILENCE_SECONDS`."""
    return node is not None and clock.now() - node.seen < SILENCE_SECONDS


def catalogues(session: Session, roster: Roster) -> dict[str, dict[str, Schema]]:
    """Return the schemas that each party last published, by party and data set.

    A party that is offline still counts, so that no job leaves it out unasked.
    """
    parties = [member.name for member in roster.having("party")]
    rows = session.execute(select(NodeRow.name, NodeRow.catalogue).where(NodeRow.name.in_(parties)))
    return {name: CATALOGUE.validate_json(catalogue) for name, catalogue in rows}
