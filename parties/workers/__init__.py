"""Splits a job's work over several processes of one node. `pool` has the functions that a program calls."""

from parties.workers.packing import Kept
from parties.workers.pool import map_in_clear, map_on_shares, worker_count

__all__ = ["Kept", "map_in_clear", "map_on_shares", "worker_count"]
