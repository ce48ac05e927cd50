"""Takes a currency's sign or a percent sign off the numbers of a column. The numbers stay as written: 12% is 12."""

import re

import numpy as np
import pyarrow.compute as pc

from mpc_service.common.reading.cells import Cells, Flags
from mpc_service.common.reading.detection_limits import COMPARISON
from mpc_service.common.reading.doubts import Doubt
from mpc_service.common.reading.source import Source

_SIGN = r"[%\p{Sc}]"
_DIGITS = r"[0-9.,][0-9.,'\x{2019}\pZ]*"
_MINUS = r"[-+\x{2212}]?"
_AMOUNT = rf"(?:{_MINUS}{_SIGN}\pZ?{_MINUS}{_DIGITS}|{_MINUS}{_DIGITS}{_SIGN})"
_IN_BRACKETS = rf"\({_AMOUNT}\)|{_SIGN}\pZ*\({_DIGITS}\)|\({_DIGITS}\)\pZ*{_SIGN}"  # An accountant's negative amount.
_WITH_SIGN = rf"^(?:{COMPARISON})?{_AMOUNT}$|^(?:{_IN_BRACKETS})$"
_BARE = rf"^{_MINUS}{_DIGITS}(?:e0)?$"  # `rows.text_of` gives some numbers that exponent.
_FRACTION = rf"^{_MINUS}(?:0?[.,][0-9]|1(?:[.,]0*)?$)"  # A sheet holds 12% as 0.12, and 100% as 1.


def strip_unit(source: Source, name: str, cells: Cells) -> Cells:
    """Return a column of amounts or percentages without its sign, and record that as its unit.

    A column that mixes units is left as it is, unless its owner says that it holds numbers. So is a value that the
    owner converts by its exact spelling.
    """
    conversion = source.conversion(name)
    is_number = conversion.type == "number"
    if not np.isnan(cells.numbers).any():
        return cells
    is_converted = cells.among(conversion.codes)
    has_sign = cells.matching(_WITH_SIGN) & ~is_converted
    if not (has_sign & ~cells.matching(f"^{COMPARISON}")).any():
        return cells
    is_bare = cells.matching(_BARE) & cells.matching("[0-9]")
    is_other = ~has_sign & ~is_bare & ~is_converted & ~cells.missing()
    if not is_number and cells.matching("[0-9]")[is_other].sum() > is_other.sum() / 2:  # Bands, such as `10-20%`.
        return cells
    if not is_number and cells.counts[has_sign | is_bare].sum() <= cells.counts[is_other].sum():
        return cells

    texts = cells.spellings.filter(has_sign)
    signs = pc.unique(pc.extract_regex(texts, f"(?P<sign>{_SIGN})").field("sign")).to_pylist()
    is_bare_percentage = is_bare & ~is_converted & cells.matching("[1-9]") & ("%" in signs)
    if (is_bare_percentage & cells.matching(_FRACTION)).any():
        _doubt_fractions(source, name, cells, has_sign)
        if not is_number:
            return cells
    elif not is_number and (len(signs) > 1 or is_bare_percentage.any()):
        what = "its numbers do not all have the same currency or percent sign, so it is not read as numbers"
        options = ("--type COLUMN=number", "--leave-out COLUMN")
        source.doubts.append(Doubt("mixed", name, what, options, cells.evidence(has_sign[cells.codes], 3)))
        return cells
    if signs != ["%"]:
        source.amounts.add(name)
    if len(signs) == 1:
        source.units[name] = signs[0]
    bare = pc.replace_substring_regex(texts, rf"\pZ*{_SIGN}\pZ*", "").to_pylist()
    return cells.respelt(has_sign, [re.sub(r"^\((.*)\)$", r"-\1", text) for text in bare])


def _doubt_fractions(source: Source, name: str, cells: Cells, has_sign: Flags) -> None:
    """Record that a column may have both 0.12 and `15%`, which no type puts on one scale."""
    what = (
        "it has percentages beside what may be fractions, which would be 100 times too small; write them all one way, "
        "or convert the percentages with codes in --map"
    )
    options = ("--map FILE", "--as-is COLUMN")
    source.doubts.append(Doubt("mixed", name, what, options, cells.evidence(has_sign[cells.codes], 3)))
