"""The ID by which a caller looks a person up, in the form in which the first party's node has it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from mpc_service.common.identifiers import comparable, digests
from mpc_service.common.inference import cells_of
from mpc_service.common.reading.cells import Cells
from mpc_service.common.reading.dates import respell_dates
from mpc_service.common.reading.settings import Conversion
from mpc_service.common.reading.source import Source
from mpc_service.common.reading.spooled_columns import Columns
from mpc_service.contract.errors import DataError, InputError
from mpc_service.contract.levels import fold
from mpc_service.contract.plan.plan import Plan


def digests_of(plan: Plan, person: Mapping[str, Any]) -> NDArray[np.int64]:
    """Give the digest of each ID column's value, as `LookupIndex.places` takes them for one person."""
    data = plan.job.data
    given = {fold(name): value for name, value in person.items()}
    if set(given) != set(map(fold, data.keys)):
        raise InputError(f"A lookup takes exactly these columns: {', '.join(data.keys)}. Give each a value.")
    parts = []
    for name in data.keys:
        if not isinstance(given[fold(name)], str) and hasattr(given[fold(name)], "__len__"):
            raise InputError(f"A lookup is of one person. Give a single value for {name!r}.")
        cells = cells_of([given[fold(name)]])
        if cells.missing().all() and not data.is_approximate:
            raise InputError(f"{name!r} is empty, and nobody is linked by an empty ID. Give its value.")
        if name in (plan.date_keys or []) and not cells.missing().all():
            cells = _as_date(name, cells)
        texts = comparable(cells.spellings, data.is_approximate)
        parts.append(digests(pc.if_else(cells.missing(), "", texts)))
    return np.array(parts)


def _as_date(name: str, cells: Cells) -> Cells:
    """Read a date as an owner's node does. Misread, it would look like a person who is not there."""
    source = Source(Columns({name: cells}), cells.lines, conversions={name: Conversion(type="date")})
    try:
        respell_dates(source, None)
    except DataError:
        raise InputError(f"{name!r} is no date, or can be read in two ways. Write it like 1980-01-31.") from None
    return dict(source.single_columns())[name]
