"""Normalises numbers that have a decimal comma or thousands separators.

A number's style is `point` or `comma`, after its decimal mark. `1,234` and `1.234` are each valid in both, so the style
is inferred from other values, and a column that stays ambiguous is refused.
"""

import re
import unicodedata
from collections.abc import Container, Iterator
from typing import NamedTuple

import numpy as np

from mpc_service.common.reading.cells import Cells, Flags
from mpc_service.common.reading.detection_limits import COMPARISON
from mpc_service.common.reading.source import Source
from mpc_service.contract.errors import DataError

_MARKS = {"point": (".", ","), "comma": (",", ".")}  # Each style's decimal mark and thousands separator.
_MINUS = "\N{MINUS SIGN}"
_APOSTROPHE = "\N{RIGHT SINGLE QUOTATION MARK}"


class _NumericColumn(NamedTuple):
    cells: Cells
    fits: dict[str, Flags]  # For each style, the spellings that are numbers in it.

    @property
    def evident_styles(self) -> set[str]:
        """The styles for which the column has a value that fits no other."""
        styles = set()
        if (self.fits["point"] & ~self.fits["comma"]).any():
            styles.add("point")
        if (self.fits["comma"] & ~self.fits["point"]).any():
            styles.add("comma")
        return styles


def respell_numbers(source: Source, given: str | None) -> None:
    """Normalise every column of numbers in place. `given` is their style, if the owner set it.

    Otherwise a column's own values decide its style or, if they do not, the other columns of a text file do.
    """
    file_styles: set[str] = set()
    undecided = set()  # These wait for the evidence of all columns. No column is held meanwhile.
    for name, column in _numeric_columns(source, source.columns):
        if source.guesses.get("separator"):  # Only a text file has one. A sheet's own numbers say nothing of its texts.
            file_styles |= column.evident_styles
        if len(column.evident_styles) == 1:
            _respell_column(source, name, column, given, set())
        else:
            undecided.add(name)
    for name, column in _numeric_columns(source, undecided):
        _respell_column(source, name, column, given, file_styles)


def _numeric_columns(source: Source, names: Container[str]) -> Iterator[tuple[str, _NumericColumn]]:
    """Yield those of the named columns that have numbers written as text, in the table's order."""
    for name, cells in source.single_columns(read_as="number"):
        if name not in names or name in source.typed:
            continue
        if column := _as_numeric(cells, source.conversion(name).type == "number"):
            yield name, column


def _respell_column(
    source: Source, name: str, column: _NumericColumn, given: str | None, file_styles: set[str]
) -> None:
    has_mark = column.cells.matching("[.,]") & (column.fits["point"] | column.fits["comma"])
    style: str | None = "point"
    if has_mark.any():
        style = given or _infer_style(column, has_mark, file_styles, source.guesses.get("separator"))
        if style and not given and name in source.amounts and _has_doubtful_decimals(column, has_mark, style):
            style = None
    if not style:
        raise DataError(
            f"column {name!r} has numbers that can be read two ways; set --decimal to point or comma",
            column.cells.evidence(has_mark[column.cells.codes]),
        )
    source.columns[name] = _normalise(column, has_mark, style)
    if style == "comma":
        source.guesses["decimal"] = style


def _infer_style(column: _NumericColumn, has_mark: Flags, file_styles: set[str], separator: str | None) -> str | None:
    """Return the style of a column's numbers, or None if it is ambiguous."""
    styles = column.evident_styles
    if not styles:
        styles = file_styles
        # Files with semicolons between their values usually have decimal commas.
        looks_plain = not (has_mark & np.isnan(column.cells.numbers)).any() and separator != ";"
        if looks_plain and not styles:
            return "point"
        # Another column's `1,2` may be a list, which is too little evidence to multiply this one by 1,000.
        if looks_plain and styles == {"comma"}:
            return None
    return next(iter(styles)) if len(styles) == 1 else None


def _has_doubtful_decimals(column: _NumericColumn, has_mark: Flags, style: str) -> bool:
    """Return whether a style takes for decimals what may all be thousands. Money seldom has three decimals."""
    decimal, _ = _MARKS[style]
    return not column.evident_styles and bool((has_mark & column.cells.matching(re.escape(decimal))).any())


def _normalise(column: _NumericColumn, has_mark: Flags, style: str) -> Cells:
    """Return the column with a decimal point in its numbers, and nothing between their thousands."""
    cells = column.cells
    is_changing = np.isnan(cells.numbers)
    if style == "comma":
        is_changing |= has_mark
    is_changing &= column.fits[style]
    decimal, thousands = _MARKS[style]
    translation = str.maketrans(decimal, ".", f"{thousands} '{_APOSTROPHE}")
    new = [text.translate(translation) for text in cells.spellings.filter(is_changing).to_pylist()]
    return cells.respelt(is_changing, new) if new else cells


def _as_numeric(cells: Cells, is_declared: bool) -> _NumericColumn | None:
    """Return the column with the styles that each value fits, or None unless more rows hold numbers than words."""
    cells = _with_ascii_digits(cells)
    fits = {style: cells.matching(_pattern(style)) for style in _MARKS}
    is_numeric = fits["point"] | fits["comma"]
    # Among numbers, `<1,5` is a detection limit and no band.
    if (is_declared or is_numeric.any()) and not is_numeric.all():
        fits = {style: cells.matching(_pattern(style, prefix=f"(?:{COMPARISON})?")) for style in _MARKS}
        is_numeric = fits["point"] | fits["comma"]
    is_word = ~is_numeric
    if is_word.any():
        is_word &= ~cells.missing() & cells.matching(r"[\pL\pN]")
    if cells.counts[is_numeric].sum() > cells.counts[is_word].sum():
        return _NumericColumn(cells, fits)
    return None


def _with_ascii_digits(cells: Cells) -> Cells:
    """Give full-width digits, narrow spaces and the minus sign their ASCII forms, in values that have no letters."""
    if not np.isnan(cells.numbers).any():
        return cells
    is_unusual = cells.matching(rf"^[\pN\pZ\pP+{_MINUS}]+$") & cells.matching("[^ -~]")
    if not is_unusual.any():
        return cells
    texts = cells.spellings.filter(is_unusual).to_pylist()
    return cells.respelt(is_unusual, [unicodedata.normalize("NFKC", text).replace(_MINUS, "-") for text in texts])


def _pattern(style: str, prefix: str = "") -> str:
    """Return the regular expression for a number in this style. Spaces or apostrophes may separate thousands too."""
    decimal, thousands = map(re.escape, _MARKS[style])
    whole = rf"[0-9]+|[1-9][0-9]{{0,2}}(?:(?:{thousands}[0-9]{{3}})+|(?:[ '{_APOSTROPHE}][0-9]{{3}})+)"
    return rf"^{prefix}[+-]?(?:(?:{whole})(?:{decimal}[0-9]*)?|{decimal}[0-9]+)(?:[eE][+-]?[0-9]+)?$"
