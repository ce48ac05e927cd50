"""A result that left the node, as plain text for its owner."""

from collections.abc import Iterator

from mpc_service.common.process import one_line
from mpc_service.contract.results import summary
from parties.node.copies import Released
from parties.node.log import time_text
from parties.node.requests import Request


def result_lines(request: Request, released: Released) -> Iterator[str]:
    """Yield when a job's result left and for whom, and then all its tables, facts and warnings."""
    plan = request.parsed
    analysis = f" ({plan.study.analysis})" if plan.study else ""
    time = time_text(released.time)
    what = f"got this node's input at {time}, for" if released.is_input else f"was released at {time} to"
    yield one_line(f"{plan.id}{analysis} {what}: {released.recipients}.")
    result = released.result
    if not result:
        yield one_line(released.why_none)
        yield one_line(released.sent)
        return
    yield one_line(summary.heading(result))
    for name, table in summary.tables_of(result).items():
        yield ""
        yield from _aligned([[name, *table.columns], *([label, *cells] for label, cells in table.texts())])
    yield ""
    yield from map(one_line, summary.facts(result))
    for warning in result.warnings:
        yield one_line(f"Note: {warning}")
    yield f"Every figure is in results/{plan.id}/result.json, in the node's folder."


def _aligned(rows: list[list[str]]) -> Iterator[str]:
    """Lay out a table with its labels to the left and its figures to the right. No cell is ever cut short."""
    texts = [[one_line(cell) for cell in row] for row in rows]
    label_width, *widths = (max(map(len, column)) for column in zip(*texts, strict=True))
    for label, *cells in texts:
        yield "  ".join([label.ljust(label_width), *map(str.rjust, cells, widths)]).rstrip()
