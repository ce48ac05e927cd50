"""What was read, for its owner's eyes alone."""

from collections.abc import Iterator
from typing import get_args

import numpy as np

from mpc_service.contract.reading.cells import Cells
from mpc_service.contract.reading.source import Source, Values
from mpc_service.contract.schema import Column, Schema
from parties.data.duplicates import Likeness, repeats


def report(source: Source, schema: Schema) -> Iterator[str]:
    guesses = ", ".join(f"{name} {value}" for name, value in source.guesses.items())
    yield f"Read {len(source.lines):,} rows and {len(source.columns):,} columns{f' ({guesses})' if guesses else ''}."
    yield from (f"Left out: line {line} {why}." for line, why in source.failed)
    exact, near = (
        repeats(source.columns.__getitem__, schema, likeness, np.zeros(len(source.lines), np.int64))
        for likeness in get_args(Likeness)
    )
    for how, rows in (("", exact), ("nearly ", near & ~exact)):
        if len(lines := source.lines[rows]):
            shown = ", ".join(map(str, lines[:10])) + ", ..." * (len(lines) > 10)
            yield f"{len(lines):,} rows {how}repeat an earlier one (line {shown}). --duplicates can leave them out."
    width = max(map(len, source.columns))
    for name, values in source.columns.items():
        yield f"  {name:{width}}  {((column := schema.find(name)) and column.type) or '-':8}  {_facts(values, column)}"


def describe_schema(schema: Schema) -> Iterator[str]:
    yield f"The others see at most {schema.rows:,} rows, and these columns:"
    width = max(map(len, schema.columns))
    for name, column in schema.columns.items():
        facts = [
            column.shape and f"shape {column.shape}",
            column.range and "{:g} to {:g}".format(*column.range),
            column.values and f"values {', '.join(column.values)}{', and rarer ones' * column.other}",
        ]
        yield f"  {name:{width}}  {column.type:8}  {'; '.join(fact for fact in facts if fact) or 'its name alone'}"


def _facts(values: Values, column: Column | None) -> str:
    if not isinstance(values, Cells):
        finite = values[np.isfinite(values)]
        reach = f", {finite.min():g} to {finite.max():g}" if finite.size else ""
        return f"shape {list(values.shape[1:])}{reach}, {values.size - finite.size:,} missing"
    present, kind = ~values.missing(), column and column.type
    facts, odd = [f"{present.sum():,} different values"], np.zeros_like(present)
    if kind in ("number", "date"):
        numbers = values.numbers if kind == "number" else values.days
        odd = present & np.isnan(numbers)
        if not np.isnan(numbers).all():
            ends = (values.spellings[int(end(numbers))].as_py() for end in (np.nanargmin, np.nanargmax))
            facts = [" to ".join(ends)]
    facts.append(f"{values.counts[~present].sum():,} missing")
    if odd.any():
        facts.append(f"not a {kind}: {values.evidence(odd[values.codes])}")
    return ", ".join(facts)
