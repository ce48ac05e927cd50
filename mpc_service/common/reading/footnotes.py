"""Finds the notes that people and programs write below a table, such as `Source: the registry` or `(60 rows)`."""

import collections
import re
from collections.abc import Iterator, Sequence

from mpc_service.contract.levels import is_number

Row = tuple[int, list[str]]  # A line's number and its values.

_LAST_ROWS = 40  # The rows among which notes are looked for.
_OPENING = re.compile(
    r"[*#†‡]+ ?\w|\(?[0-9,]+ (rows?|records?)\b|(exported|generated|printed|created) (on|at|by|from)\b|"
    r"((foot)?notes?|sources?|legend|key|abbreviations?|n\.?b\.?|quelle|anmerkung(en)?|hinweis) ?:",
    re.I,
)


def without_notes(rows: Iterator[Row], width: int, notes: list[Row]) -> Iterator[Row]:
    """Yield the rows of a table with `width` columns, but for any notes at its end, which are added to `notes`."""
    last: collections.deque[Row] = collections.deque()
    for row in rows:
        last.append(row)
        if len(last) > _LAST_ROWS:
            yield last.popleft()
    tail = list(last)
    start = len(tail)
    for place in range(len(tail) - 1, 0, -1):
        if not _is_sparse(tail[place][1], width):
            break
        if _opens_notes(tail[place], tail[:place]):
            start = place
    yield from tail[:start]
    notes += tail[start:]


def _filled(values: Sequence[str]) -> list[str]:
    return [value.strip() for value in values if value.strip()]


def _is_sparse(values: Sequence[str], width: int) -> bool:
    """Return whether a row has words, and too few values for a record. A comma may have split a note in two."""
    filled = _filled(values)
    has_words = bool(re.search(r"[^\W\d_]{2}", " ".join(filled)))
    return has_words and len(filled) <= min(2, width - 1)


def _opens_notes(row: Row, above: Sequence[Row]) -> bool:
    """Return whether a sparse row starts as a note does, is set apart by a blank line, or is prose below figures."""
    line, values = row
    place, text = next((place, value.strip()) for place, value in enumerate(values) if value.strip())
    if _OPENING.match(text):
        return True
    if is_number(text):
        return False
    usual_gap = above[-1][0] - above[-2][0] if len(above) > 1 else 1
    if line - above[-1][0] > usual_gap and " " in text:
        return True
    column = [other[place].strip() for _, other in above if place < len(other) and other[place].strip()]
    return len(text.split()) >= 3 and bool(column) and not any(" " in value for value in column)
