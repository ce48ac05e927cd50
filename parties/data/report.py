"""Describes a table to its owner: what was read, which is private, and the schema that others will see."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpc_service.common.reading.cells import Cells
from mpc_service.common.reading.doubts import Doubt, SharedReview, review
from mpc_service.common.reading.source import Source
from mpc_service.contract.job.schema import Schema
from parties.data.duplicates import repeats, types_of


def report(source: Source, schema: Schema) -> Iterator[str]:
    """Yield lines by which an owner can check that a table was read correctly. They hold private values."""
    size = f"Read {len(source.lines):,} rows and {len(source.columns):,} columns"
    guesses = ", ".join(f"{name} {value}" for name, value in source.guesses.items())
    yield f"{size} ({guesses})." if guesses else f"{size}."
    for line, why in source.failed:
        yield f"Left out: line {line} {why}."
    for name, why in source.omitted.items():
        yield f"Left out: the column {name!r}, since {why}."
    yield from _describe_duplicates(source, schema)
    width = max(map(len, source.columns))
    for name, values in source.columns.items():
        column = schema.find(name)
        kind = column.type if column else "-"
        facts = _describe_cells(values, kind) if isinstance(values, Cells) else _describe_array(values)
        if name in source.units:
            facts += f", in {source.units[name]}"
        yield f"  {name:{width}}  {kind:8}  {facts}"


def shared_review(source: Source, doubts: list[Doubt]) -> SharedReview:
    """Review a table for someone other than its owner, so without any value."""
    lines = [f"Left out: the column {name!r}, since {why}." for name, why in source.omitted.items()]
    if source.failed:
        lines.append(f"Left out: {len(source.failed):,} lines that cannot be read.")
    lines += review(doubts, shows_values=False)
    return SharedReview(lines=lines, columns=[*source.original_names, *source.columns], absent=source.absent)


def describe_schema(schema: Schema) -> Iterator[str]:
    """Yield lines that say what a published schema shows to the other members."""
    unsettled = f" (unsettled: {', '.join(schema.doubts)})" if schema.doubts else ""
    yield f"The others see at most {schema.rows:,} rows{unsettled}, and these columns:"
    width = max(map(len, schema.columns))
    for name, column in schema.columns.items():
        yield f"  {name:{width}}  {column.type:8}  {column.facts}"


def _describe_duplicates(source: Source, schema: Schema) -> Iterator[str]:
    read = source.columns.__getitem__
    types = types_of(schema)
    one_unit = np.zeros(len(source.lines), np.int64)
    exact = repeats(read, types, "exact", one_unit)
    near = repeats(read, types, "near", one_unit)
    for verb, rows in (("repeat", exact), ("nearly repeat", near & ~exact)):
        lines = source.lines[rows]
        if len(lines) == 0:
            continue
        shown = ", ".join(map(str, lines[:10]))
        if len(lines) > 10:
            shown += ", ..."
        yield f"{len(lines):,} rows {verb} an earlier one (line {shown}). --duplicates can leave them out."


def _describe_array(values: NDArray[Any]) -> str:
    finite = values[np.isfinite(values)]
    extremes = f", {finite.min():g} to {finite.max():g}" if finite.size else ""
    return f"shape {list(values.shape[1:])}{extremes}, {values.size - finite.size:,} missing"


def _describe_cells(cells: Cells, kind: str) -> str:
    is_present = ~cells.missing()
    summary = f"{is_present.sum():,} different values"
    is_invalid = np.zeros_like(is_present)
    if kind in ("number", "date"):
        numbers = cells.numbers if kind == "number" else cells.days
        is_invalid = is_present & np.isnan(numbers)
        if not np.isnan(numbers).all():
            lowest = cells.spellings[int(np.nanargmin(numbers))].as_py()
            highest = cells.spellings[int(np.nanargmax(numbers))].as_py()
            summary = f"{lowest} to {highest}"
    facts = [summary, f"{cells.counts[~is_present].sum():,} missing"]
    if is_invalid.any():
        facts.append(f"not a {kind}: {cells.evidence(is_invalid[cells.codes])}")
    return ", ".join(facts)
