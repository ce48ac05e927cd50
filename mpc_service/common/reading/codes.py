"""Finds the columns that hold codes, such as ICD-9's, whose spellings are kept and compared as they are written."""

from collections.abc import Iterator

import numpy as np

from mpc_service.common.reading.cells import Cells
from mpc_service.common.reading.doubts import Doubt
from mpc_service.common.reading.settings import Conversion

_LETTERED_CODE = r"^[A-Za-z]{1,2}[0-9]{2,}(\.[0-9]+)?$|^[0-9]{4}[A-Z]$"  # As in ICD-9's V586 and CPT's 0001F.
_LEADING_ZERO = "^0[0-9]"
_LETTERED_ROWS = 5  # Fewer may be slips of the pen.


def holds_codes(cells: Cells, conversion: Conversion) -> bool:
    """Return whether the owner says that a column holds codes, or else whether it has numbers beside ones like `V586`.

    The owner's own codes for a missing value do not make measurements into codes.
    """
    if conversion.type or conversion.is_scaled:
        return conversion.type == "code"
    is_lettered = cells.matching(_LETTERED_CODE)
    if not is_lettered.any() or np.isnan(cells.numbers).all():
        return False
    blanked = [*conversion.missing, *(code for code, meaning in conversion.codes.items() if not meaning)]
    lettered_rows = cells.counts[is_lettered & ~cells.among(blanked)].sum()
    return bool(lettered_rows >= _LETTERED_ROWS or cells.matching(_LEADING_ZERO).any())


def keeps_codes(converted: Cells) -> bool:
    """Return whether a column of codes is still one after its conversion, and not all words or all plain numbers."""
    is_number = ~np.isnan(converted.numbers)
    is_word = ~is_number & ~converted.missing() & converted.matching(r"\pL")
    return bool(is_number.any() and (is_word | converted.matching(_LEADING_ZERO)).any())


def merged_by_conversion(name: str, cells: Cells, conversion: Conversion) -> Iterator[Doubt]:
    """Doubt a conversion that names one of `0389` and `389` and replaces both, since the review then sees neither."""
    named = [*conversion.missing, *conversion.codes]
    if not named or conversion.type == "number" or not (has_zeros := cells.matching(_LEADING_ZERO)).any():
        return
    is_named = cells.verbatim().among(named)
    for code in named:
        is_alike = cells.among([code])
        if (is_alike & has_zeros).any() and (is_alike & is_named).any() and (is_alike & ~is_named).any():
            what = "an option names one spelling of a number, and also replaces others that differ in their zeros"
            evidence = cells.evidence((is_alike & ~is_named)[cells.codes], 3)
            yield Doubt("spellings", name, what, ("--type COLUMN=code", "--as-is COLUMN"), evidence)
            return
