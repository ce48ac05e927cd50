"""What a reader is unsure of, and the review in which the table's owner is told how to settle it."""

import shlex
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pydantic import BaseModel

_LINES_OF_A_KIND = 25


class Doubt(NamedTuple):
    """One way in which a table may have been misread."""

    kind: str  # The schema publishes those that `contract.job.schema.DoubtKind` lists.
    column: str | None  # None for the whole table.
    what: str  # A sentence without any cell's value.
    options: tuple[str, ...]  # The alternatives that settle it. COLUMN and CODE stand for the column and each code.
    evidence: str = ""  # Cells and their lines, for the owner alone.
    codes: tuple[str, ...] = ()  # The values that may mean "missing".
    has_private_codes: bool = True  # A mark such as `?` is from a fixed list, so it is no one's value.


class SharedReview(BaseModel):
    """What a party of a local consortium tells whoever started it about its table. It has no cell's value."""

    lines: list[str]
    columns: list[str]  # Every name by which an option can know one of its columns.
    absent: list[str]  # The columns that its options name, and that it lacks.


def review(doubts: Iterable[Doubt], shows_values: bool = True) -> Iterator[str]:
    """Yield a line for each doubt, with the options that settle it. Only with `shows_values` do they quote any cell."""
    by_kind: dict[str, list[Doubt]] = {}
    for doubt in doubts:
        by_kind.setdefault(doubt.kind, []).append(doubt)
    if by_kind:
        yield "Check these, and settle each with one of its options:"
    for alike in by_kind.values():
        for doubt in alike[:_LINES_OF_A_KIND]:
            subject = f"{doubt.column}: " if doubt.column else ""
            evidence = f" ({doubt.evidence})" if doubt.evidence and shows_values else ""
            yield f"  {subject}{doubt.what}{evidence}."
            yield f"      {', or '.join(_as_typed(option, doubt, shows_values) for option in doubt.options)}"
        if len(alike) > _LINES_OF_A_KIND:
            yield f"  The same goes for {len(alike) - _LINES_OF_A_KIND:,} more columns."


def _as_typed(option: str, doubt: Doubt, shows_values: bool) -> str:
    """Fill in an option's column and codes, and quote it for a shell."""
    flag, form = option.split(" ")
    values = [form]
    if form.endswith("CODE") and (shows_values or not doubt.has_private_codes):
        values = [form.removesuffix("CODE") + code for code in doubt.codes]
    return " ".join(f"{flag} {shlex.quote(value.replace('COLUMN', doubt.column or '', 1))}" for value in values)
