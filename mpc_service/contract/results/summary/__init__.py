"""A result as sentences and tables, for the terminal, the report, CSV files and pandas alike."""

import csv
import functools
import io
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from mpc_service.contract.errors import required
from mpc_service.contract.job.declarations import CONTRIBUTORS, PARTY
from mpc_service.contract.job.design import level_name
from mpc_service.contract.kinds import kind_named
from mpc_service.contract.levels import fold, level_key, spreadsheet_text
from mpc_service.contract.models.fitted import Estimates, Interval
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.results.result import Metrics, Result
from mpc_service.contract.results.study import StudyResult
from mpc_service.contract.stats.values import StatisticResult

Cell = float | Interval | None

INTERVAL = "95% interval"
MADE_UP = "MADE-UP DATA. These figures come from mock tables, and say nothing about any real person."
_SMALLEST_P = 1e-300  # Soon below this, a float has no digits left.
_SIGNIFICANCE_LEVELS = (0.1, 0.05, 0.01, 0.005, 0.001)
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
    """A table of figures with named rows, and the number of significant digits to show them with.

    Programs find a row by its name. People are shown its label, if `labels` has one for it.
    """

    columns: list[str]
    rows: list[tuple[str, list[Cell]]]
    digits: int = 4
    labels: Mapping[str, str] = MappingProxyType({})

    @property
    def labelled_rows(self) -> list[tuple[str, list[Cell]]]:
        """The rows, each under the name that people are shown."""
        return [(self.labels.get(name, name), cells) for name, cells in self.rows]

    def texts(self) -> Iterator[tuple[str, list[str]]]:
        """Yield each row's label and its cells as text."""
        for label, cells in self.labelled_rows:
            yield label, [self._text(column, cell) for column, cell in zip(self.columns, cells, strict=True)]

    def _text(self, column: str, cell: Cell) -> str:
        return p_value_text(cell) if column == "p" and isinstance(cell, float) else figure(cell, self.digits)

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


def tables_of(result: Result, plan: Plan | None = None) -> dict[str, Table]:
    """Make the tables that the result has figures for, by name."""
    tables: dict[str, Table] = {}
    model = result.model
    metrics = result.metrics
    if model and (model.coefficients or model.classes):
        parts = [_estimates(own, name, model.kind) for name, own in (model.classes or {"": model}).items()]
        labels: dict[str, str] = {}
        for prefix in [f"{name}: " for name in model.classes or {}] or [""]:
            labels |= {prefix + name: prefix + label for name, label in (result.labels or {}).items()}
        tables["coefficients"] = Table(parts[0].columns, [row for part in parts for row in part.rows], labels=labels)
    if model and model.importances:
        ranked = sorted(model.importances.items(), key=lambda item: -item[1])
        tables["importances"] = Table(["part of the gain"], [(name, [part]) for name, part in ranked], 3)
    if result.statistics:
        tables["statistics"] = statistics_table(result.statistics, bool(result.privacy))
    if metrics:
        scopes = [("all parties", metrics), *(result.metrics_by_party or {}).items()]
        keys = [key for key in _METRICS if getattr(metrics, key) is not None]
        rows = [(scope, [getattr(own, key, None) for key in keys]) for scope, own in scopes]
        tables["metrics"] = Table([_METRICS[key] for key in keys], rows)
    if metrics and metrics.confusion:
        names = _class_names(plan or plan_of(result))
        rows = [
            (f"truly {name}", list(own.values())) for name, own in zip(names, metrics.confusion.values(), strict=True)
        ]
        tables["confusion"] = Table([f"predicted {name}" for name in names], rows)
    return tables


def statistics_table(statistics: dict[str, StatisticResult], is_noisy: bool) -> Table:
    """Tabulate statistics with one row for each value. Noisy ones get fewer digits."""
    rows: list[tuple[str, list[Cell]]] = []
    labels = {}
    for name, statistic in statistics.items():
        for keys, cells in _statistic_rows((), statistic.value, statistic.interval or statistic.confidence):
            shown = [own.get(key, key) for key, own in zip(keys, statistic.labels or [{}] * len(keys), strict=True)]
            row_name = "  ".join([name, *keys]).strip()
            rows.append((row_name, cells))
            labels[row_name] = "  ".join([name, *shown]).strip()
    digits = 6 if is_noisy else 12
    if any(interval for _, (_, interval) in rows):
        return Table(["value", INTERVAL], rows, digits, labels)
    return Table(["value"], [(name, cells[:1]) for name, cells in rows], digits, labels)


def _statistic_rows(keys: tuple[str, ...], value: Any, interval: Any) -> Iterator[tuple[tuple[str, ...], list[Cell]]]:
    """Flatten nested values and their intervals into rows, each with the keys that lead to it."""
    if not isinstance(value, dict):
        yield keys, [value, interval]
        return
    for key in value:
        yield from _statistic_rows((*keys, key), value[key], interval[key] if interval else None)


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


def heading(result: Result | StudyResult) -> str:
    """Give a result its title, which says what was computed and on whose rows."""
    if isinstance(result, StudyResult):
        return result.title or "A study"
    model = result.model
    source = _source(plan_of(result), model.rows if model and model.rows else result.rows)
    if not model:
        return f"{'Statistics' if result.statistics else 'A job'} {source}"
    title = kind_named(model.kind).title
    layers = f" ({'-'.join(map(str, model.layers))})" if model.layers else ""
    return f"{title[0].upper()}{title[1:]}{layers} {source}"


def _source(plan: Plan, rows: int | None) -> str:
    """Say how many rows a job fitted or described, and whose. Which owners' rows pass a rule on values is secret."""
    owners = [*plan.sources, *([CONTRIBUTORS] if plan.contributed else [])]
    if not owners:
        return "from its shares"
    names = set(map(level_key, owners))
    selects_by_values = False
    for rule in plan.job.data.where:
        wanted = set(map(level_key, rule.among or []))
        unwanted = set(map(level_key, rule.not_in or []))
        if fold(rule.column) == PARTY and not rule.bounds and wanted | unwanted <= names:
            owners = [owner for owner in owners if level_key(owner) in (wanted or names) - unwanted]
        else:
            selects_by_values = True
    count = f"{rows:,} " if rows else ""
    if selects_by_values:
        return f"on {count}rows selected from those of {', '.join(owners)}"
    return f"on {count}rows from {', '.join(owners) or 'no owner'}"


def facts(result: Result) -> Iterator[str]:
    """Yield sentences about the parts of a result that its tables do not show."""
    if result.model:
        yield _target(plan_of(result))
    if result.model and result.model.rows:
        yield _fitted_text(result.model.rows, result.model.events, result.rows or 0, plan_of(result))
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
            yield f"Log-rank test of {name}: chi-square {test.chi_square:.4g}, p {p_value_text(test.p_value)}."
    if result.gate and result.gate.passed:
        yield f"The model passed the release gate: the loss attack's AUC is below {result.gate.limit:g}."
    data = result.data
    if data and data.matched_rows:
        yield f"The parties have {data.matched_rows:,} IDs in common."
    if data and data.dropped_rows != 0:
        count = "few or no" if data.dropped_rows is None else f"{data.dropped_rows:,}"
        yield f"Dropped {count} rows, by a rule or for a missing value."
    if (
        result.changes is None and data and (data.imputed_cells or data.clamped_cells)
    ):  # A result of an earlier release.
        yield f"Imputed {figure(data.imputed_cells, 0)} cells, and clamped {figure(data.clamped_cells, 0)}."
    changes = [entry for entry in result.changes or [] if not entry.held_out]
    for kind in dict.fromkeys(entry.change for entry in changes):
        entries = [entry for entry in changes if entry.change == kind]
        yield f"Values {kind}: {'; '.join(f'{entry.column} {entry.amount}' for entry in entries)}."
    if result.disclosure and result.disclosure.enforced:
        yield "The disclosure limits were enforced."
    if cost := result.cost:
        steps = "1 step" if cost.steps == 1 else f"{cost.steps:,} steps"
        yield f"Took {cost.seconds:.1f} s: {steps}, {cost.rounds:,} rounds, {cost.bytes / 1e6:,.1f} MB."


def _fitted_text(rows: int, events: int | None, used_rows: int, plan: Plan) -> str:
    text = f"Fitted on {rows:,} rows"
    if events is not None:
        text += f", of which {events:,} {'have an event' if plan.design.survival else 'are positive'}"
    return f"{text}. Another {used_rows - rows:,} were held out." if used_rows > rows else f"{text}."


def p_value_text(p: float) -> str:
    """Format a p-value with three digits, or as many more as keep it from looking equal to a significance level."""
    if p < _SMALLEST_P:
        return f"< {_SMALLEST_P:g}"
    digits = 3
    while float(f"{p:.{digits}g}") in _SIGNIFICANCE_LEVELS and p not in _SIGNIFICANCE_LEVELS:
        digits += 1
    return f"{p:.{digits}g}"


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
