"""Estimates how long the current stage of a job has left, and words that estimate."""

import math

from mpc_service.common.clock import Clock

_MOST_SECONDS = 2**32 - 1  # What the message to the front end can hold.


class Pace:
    """Follows the progress reports of one attempt, and assumes that a stage goes on at its mean pace so far.

    The pace is measured from the stage's first report, so the steps of an earlier attempt do not count.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._stage: tuple[str, int] | None = None  # Its name and its total.
        self._started = 0.0
        self._first_done = 0
        self._done = 0
        self._seconds_left: int | None = None

    def seconds_left(self, stage: str, done: int, total: int) -> int | None:
        """Take a report, and return the estimate, or None until there is a pace. A repeated report changes nothing."""
        if (stage, total) != self._stage or done < self._done:
            self._stage = (stage, total)
            self._started = self._clock.monotonic()
            self._first_done = done
            self._seconds_left = None
        elif done > self._done:
            self._seconds_left = self._estimate(done, total)
        self._done = done
        return self._seconds_left

    def _estimate(self, done: int, total: int) -> int | None:
        # The estimate leaves the node. Unrounded, it would tell to the millisecond how long an owner's rows took.
        elapsed = round(self._clock.monotonic() - self._started)
        if not elapsed:
            return None
        steps_left = max(0, total - done)
        seconds = math.ceil(elapsed * steps_left / (done - self._first_done))
        return min(seconds, _MOST_SECONDS)


def time_text(seconds: int) -> str:
    """Word an estimated time: in seconds up to two minutes, in minutes up to two hours, and then in hours."""
    if seconds < 120:
        return f"{seconds} s"
    minutes = round(seconds / 60)
    if minutes < 120:
        return f"{minutes} min"
    return f"{minutes / 60:,.1f} h"
