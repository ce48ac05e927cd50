"""The baseline table of a paper, its Table 1."""

from collections.abc import Iterator

from mpc_service.contract.results.summary.formatting import (
    HIDDEN,
    NOT_AVAILABLE,
    Cell,
    count_text,
    decimals_of,
    fixed,
    p_value_text,
)
from mpc_service.contract.results.summary.table import Layout, Line, Row, Table
from mpc_service.contract.stats.values import CategorySummary, ColumnSummary, NumberSummary, TableOne

Summary = NumberSummary | CategorySummary


def baseline_table(table: TableOne) -> Table:
    """Tabulate a baseline table. For programs each figure has a row of its own, such as "age  mean"."""
    sizes = {"overall": table.n} | {f"{table.by}={level}": size for level, size in table.groups.items()}
    columns = list(sizes)
    headings = [
        f"{name} (n = {count_text(size)})" for name, size in zip(["Overall", *columns[1:]], sizes.values(), strict=True)
    ]
    compared = ["SMD", "p"] if table.groups else []
    blanks: list[Cell] = [None] * len(compared)
    rows: list[Row] = [("n", [*sizes.values(), *blanks])]
    lines = []
    for name, column in table.columns.items():
        summaries = [column.overall, *(column.groups[level] for level in table.groups)]
        p = column.test.p if column.test else None
        figures = list(map(_figures, summaries))
        for key in figures[0]:
            comparison = [column.smd, p] if compared and key == "n" else blanks
            rows.append((f"{name}  {key}", [*(own.get(key) for own in figures), *comparison]))
        verdict = [*[""] * len(summaries), fixed(column.smd, 2), p_value_text(p)] if compared else []
        is_number = isinstance(column.overall, NumberSummary)
        lines.append(Line(name if is_number else f"{name}, n (%)", verdict))
        lines += [Line(label, texts, is_indented=True) for label, texts in _texts(column, summaries)]
    title = f"Baseline characteristics, by {table.by}" if table.by else "Baseline characteristics"
    layout = Layout([*headings, *compared], lines, list(_notes(table)))
    return Table([*columns, *compared], rows, title=title, layout=layout)


def _figures(summary: Summary) -> dict[str, Cell]:
    if isinstance(summary, NumberSummary):
        return {key.replace("_", " "): value for key, value in summary}
    figures: dict[str, Cell] = {"n": summary.n, "missing": summary.missing}
    for level, count in summary.counts.items():
        figures |= {f"{level}  n": count, f"{level}  percent": summary.percents.get(level)}
    return figures


def _texts(column: ColumnSummary, summaries: list[Summary]) -> Iterator[tuple[str, list[str]]]:
    """Yield the label of each line under a column's name, and its text for each group."""
    overall = column.overall
    if isinstance(overall, NumberSummary):
        numbers = [own for own in summaries if isinstance(own, NumberSummary)]
        decimals = _decimals(overall)
        yield "Mean (SD)", [_bracketed(decimals, own.mean, own.sd) for own in numbers]
        yield (
            "Median (Q1 to Q3)",
            [_bracketed(decimals, own.median, own.lower_quartile, own.upper_quartile) for own in numbers],
        )
    else:
        categories = [own for own in summaries if isinstance(own, CategorySummary)]
        for level in overall.counts:
            yield level, [_share(own.counts.get(level), own.percents.get(level)) for own in categories]
    if any(own.missing != 0 for own in summaries):
        yield "Missing, n", [count_text(own.missing) for own in summaries]


def _decimals(overall: NumberSummary) -> int:
    """Choose a column's decimals from its spread. That between its quartiles counts too, since a tail can be heavy."""
    spreads = [overall.sd]
    if overall.upper_quartile is not None and overall.lower_quartile is not None:
        spreads.append(overall.upper_quartile - overall.lower_quartile)
    spread = min(filter(None, spreads), default=overall.mean)
    return max(decimals_of(spread), int(abs(spread or 0) < 100))


def _bracketed(decimals: int, centre: float | None, *spread: float | None) -> str:
    if centre is None and all(value is None for value in spread):
        return NOT_AVAILABLE
    return f"{fixed(centre, decimals)} ({' to '.join(fixed(value, decimals) for value in spread)})"


def _share(count: int | None, percent: float | None) -> str:
    if count is None:
        return HIDDEN
    return count_text(count) if percent is None else f"{count_text(count)} ({percent:.1f})"


def _notes(table: TableOne) -> Iterator[str]:
    if any(isinstance(column.overall, CategorySummary) for column in table.columns.values()):
        yield "Percentages are of the rows that have a value."
    if table.groups:
        averaged = ", averaged over the pairs of groups" if len(table.groups) > 2 else ""
        yield f"SMD: the absolute standardised mean difference{averaged}."
    tested: dict[str, list[str]] = {}
    for name, column in table.columns.items():
        if column.test:
            tested.setdefault(column.test.method, []).append(name)
    if tested:
        yield "Tests: " + "; ".join(f"{method} for {', '.join(names)}" for method, names in tested.items()) + "."
