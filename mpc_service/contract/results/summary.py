"""A result as sentences and tables, for the terminal, the report, CSV files and pandas alike."""

import csv
import functools
import io
from collections.abc import Iterator
from typing import Any, NamedTuple

from mpc_service.contract.errors import required
from mpc_service.contract.job.design import level_name
from mpc_service.contract.kinds import kind_named
from mpc_service.contract.levels import spreadsheet_text
from mpc_service.contract.models.fitted import Estimates, Interval
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.results.result import Metrics, Result
from mpc_service.contract.stats.values import StatisticResult

Cell = float | Interval | None

INTERVAL = "95% interval"
_METRICS = {
    "rows": "rows",
    "accuracy": "accuracy",
    "auc": "AUC",
    "log_loss": "log loss",
    "concordance": "concordance",
    "rmse": "RMSE",
    "r2": "R2",
}


class Table(NamedTuple):
    """A table of figures with named rows, and the number of significant digits to show them with."""

    columns: list[str]
    rows: list[tuple[str, list[Cell]]]
    digits: int = 4

    def texts(self) -> Iterator[tuple[str, list[str]]]:
        """Yield each row's name and its cells as text. A p-value gets two digits."""
        for name, cells in self.rows:
            pairs = zip(self.columns, cells, strict=True)
            yield name, [figure(cell, 2 if column == "p" else self.digits) for column, cell in pairs]

    def flat(self) -> "Table":
        """Return the table with its interval as two columns, `low` and `high`."""
        if INTERVAL not in self.columns:
            return self
        at = self.columns.index(INTERVAL)
        rows: list[tuple[str, list[Cell]]] = []
        for name, cells in self.rows:
            interval = cells[at]
            low, high = interval if isinstance(interval, tuple) else (None, None)
            rows.append((name, [*cells[:at], low, high, *cells[at + 1 :]]))
        return Table([*self.columns[:at], "low", "high", *self.columns[at + 1 :]], rows)

    def csv(self) -> str:
        """Write the table as CSV, with names escaped so that a spreadsheet cannot take them for formulas."""
        flat = self.flat()
        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow(["name", *map(spreadsheet_text, flat.columns)])
        writer.writerows([spreadsheet_text(name), *cells] for name, cells in flat.rows)
        return text.getvalue()


def tables_of(result: Result) -> dict[str, Table]:
    """Make the tables that the result has figures for, by name."""
    tables: dict[str, Table] = {}
    model = result.model
    metrics = result.metrics
    if model and (model.coefficients or model.classes):
        parts = [_estimates(own, name, model.kind) for name, own in (model.classes or {"": model}).items()]
        tables["coefficients"] = Table(parts[0].columns, [row for part in parts for row in part.rows])
    if model and model.importances:
        ranked = sorted(model.importances.items(), key=lambda item: -item[1])
        tables["importances"] = Table(["part of the gain"], [(name, [part]) for name, part in ranked], 3)
    if result.statistics:
        tables["statistics"] = statistics_table(result.statistics, is_noisy=bool(result.privacy))
    if metrics:
        scopes = [("all parties", metrics), *(result.metrics_by_party or {}).items()]
        keys = [key for key in _METRICS if getattr(metrics, key) is not None]
        rows = [(scope, [getattr(own, key, None) for key in keys]) for scope, own in scopes]
        tables["metrics"] = Table([_METRICS[key] for key in keys], rows)
    if metrics and metrics.confusion:
        names = _class_names(plan_of(result))
        rows = [
            (f"truly {name}", list(own.values())) for name, own in zip(names, metrics.confusion.values(), strict=True)
        ]
        tables["confusion"] = Table([f"predicted {name}" for name in names], rows)
    return tables


def statistics_table(statistics: dict[str, StatisticResult], is_noisy: bool) -> Table:
    """Tabulate statistics with one row for each value. Noisy ones get fewer digits."""
    rows: list[tuple[str, list[Cell]]] = []
    for name, statistic in statistics.items():
        rows.extend(_statistic_rows(name, statistic.value, statistic.interval or statistic.confidence))
    digits = 6 if is_noisy else 12
    if any(interval for _, (_, interval) in rows):
        return Table(["value", INTERVAL], rows, digits)
    return Table(["value"], [(name, cells[:1]) for name, cells in rows], digits)


def _statistic_rows(name: str, value: Any, interval: Any) -> Iterator[tuple[str, list[Cell]]]:
    """Flatten nested values and their intervals into rows, which are named by their keys."""
    if not isinstance(value, dict):
        yield name, [value, interval]
        return
    for key in value:
        yield from _statistic_rows(f"{name}  {key}".strip(), value[key], interval[key] if interval else None)


def _estimates(estimates: Estimates, class_name: str, kind: str) -> Table:
    values = {} if estimates.intercept is None else {"intercept": estimates.intercept}
    values |= estimates.coefficients or {}
    given: dict[str, Any] = {
        "coefficient": values,
        "std. error": estimates.standard_errors,
        INTERVAL: estimates.intervals,
        "p": estimates.p_values,
        kind_named(kind).ratio_name or "ratio": estimates.ratios,
    }
    columns = {title: figures for title, figures in given.items() if figures}
    prefix = f"{class_name}: " if class_name else ""
    return Table(list(columns), [(prefix + name, [figures[name] for figures in columns.values()]) for name in values])


def plan_of(result: Result) -> Plan:
    """Return the plan that a result came from, which its receipts hold."""
    return _parsed(required(result.receipts).plan)


@functools.lru_cache(maxsize=8)
def _parsed(plan: str) -> Plan:
    return Plan.model_validate_json(plan)


def _class_names(plan: Plan) -> list[str]:
    return [" or ".join(map(level_name, values)) for values in plan.model.card.design.class_values]


def _target(plan: Plan) -> str:
    label = required(plan.model.card.job.data.label)
    names = _class_names(plan)
    if len(names) == 2:
        return f"The model predicts {label.column}: {names[1]}, against {names[0]}."
    return f"The model predicts {label.column}."


def heading(result: Result) -> str:
    """Give a result its title, which says what was computed and on whose rows."""
    plan = plan_of(result)
    owners = list(plan.sources)
    if plan.contributed:
        owners.append("contributors")
    count = f"{result.rows:,} " if result.rows else ""
    source = f"on {count}rows from {', '.join(owners)}" if owners else "from its shares"

    model = result.model
    if not model:
        return f"{'Statistics' if result.statistics else 'A job'} {source}"
    title = kind_named(model.kind).title
    layers = f" ({'-'.join(map(str, model.layers))})" if model.layers else ""
    return f"{title[0].upper()}{title[1:]}{layers} {source}"


def facts(result: Result) -> Iterator[str]:
    """Yield sentences about the parts of a result that its tables do not show."""
    if result.model:
        yield _target(plan_of(result))
    if result.statistics and result.privacy:
        yield "An interval allows for the noise alone: it is about these rows' exact value, and not a population's."
    if result.metrics:
        yield _metrics_text(result.metrics, is_noisy=bool(result.privacy))
    if model := result.model:
        if model.classes:
            yield f"Each class is set against {_class_names(plan_of(result))[0]}."
        if model.groups:
            yield f"Standard errors are clustered by {model.groups:,} groups."
        if (model.coefficients or model.classes) and (l2 := plan_of(result).model.card.settings.l2):
            yield f"A penalty of l2 = {l2:g} shrinks the coefficients, and any intervals ignore that."
        if model.dispersion is not None:
            yield f"Dispersion {model.dispersion:.4g}: a count's variance is its mean plus that times its squared mean."
        if model.log_likelihood is not None:
            yield f"Log-likelihood {model.log_likelihood:,.3f}."
    for name, statistic in (result.statistics or {}).items():
        if test := statistic.log_rank:
            yield f"Log-rank test of {name}: chi-square {test.chi_square:.4g}, p {test.p_value:.2g}."
    if result.gate and result.gate.passed:
        yield f"The model passed the release gate: the loss attack's AUC is below {result.gate.limit:g}."
    data = result.data
    if data and data.matched_rows:
        yield f"The parties have {data.matched_rows:,} IDs in common."
    if data and (data.dropped_rows, data.imputed_cells) != (0, 0):
        dropped, imputed = (
            "few or no" if count is None else f"{count:,}" for count in (data.dropped_rows, data.imputed_cells)
        )
        yield f"Dropped {dropped} rows, and imputed {imputed} cells."
    if result.disclosure and result.disclosure.enforced:
        yield "The disclosure limits were enforced."
    if cost := result.cost:
        steps = "1 step" if cost.steps == 1 else f"{cost.steps:,} steps"
        yield f"Took {cost.seconds:.1f} s: {steps}, {cost.rounds:,} rounds, {cost.bytes / 1e6:,.1f} MB."


def figure(value: Cell, digits: int) -> str:
    """Format a cell: a count in full, other numbers to that many significant digits, and a dash for null."""
    if value is None:
        return "-"
    if isinstance(value, tuple):
        return " to ".join(figure(end, digits) for end in value)
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:.{digits}g}"


def _metrics_text(metrics: Metrics, is_noisy: bool) -> str:
    figures = [f"accuracy {metrics.accuracy:.1%}"] if metrics.accuracy is not None else []
    if metrics.auc is not None:
        figures.append(f"AUC {metrics.auc:.3f} ({INTERVAL} {figure(metrics.auc_interval, 3)})")
    for key, form in {"log_loss": ".4g", "concordance": ".3f", "rmse": ".5g", "r2": ".3f"}.items():
        if (value := getattr(metrics, key)) is not None:
            figures.append(f"{_METRICS[key]} {value:{form}}")
    where = f"{'With noise, on about' if is_noisy else 'On'} {metrics.rows:,} scored rows"
    return f"{where}: {', '.join(figures) or 'no figures'}."
