"""Values beyond a laboratory's limit of detection, such as `<1.5` and `>60`."""

import numpy as np
import pyarrow.compute as pc

from mpc_service.common.reading.cells import Cells, Flags
from mpc_service.contract.job.schema import Substitute
from mpc_service.contract.levels import NUMBER_PATTERN

COMPARISON = "(?:[<>]=?|[\N{LESS-THAN OR EQUAL TO}\N{GREATER-THAN OR EQUAL TO}]) ?"
_BELOW = "^[<\N{LESS-THAN OR EQUAL TO}]"


def beyond_limits(cells: Cells) -> Flags:
    """Return which spellings are a comparison and a number."""
    return cells.matching(f"^{COMPARISON}{NUMBER_PATTERN.removeprefix('^')}")


def substituted(cells: Cells, substitute: Substitute) -> Cells:
    """Replace each value that is beyond a limit: by the limit, by half of a positive lower one, or by a blank."""
    is_beyond = beyond_limits(cells)
    if substitute == "missing":
        return cells.respelt(is_beyond, [""] * is_beyond.sum())
    texts = pc.replace_substring_regex(cells.spellings.filter(is_beyond), COMPARISON, "")
    numbers = np.array(texts.to_pylist(), np.float64)
    if substitute == "half":
        numbers[cells.matching(_BELOW)[is_beyond] & (numbers > 0)] /= 2  # Half of a negative limit is above it.
    return cells.respelt(is_beyond, [f"{number:.15g}" for number in numbers])
