"""Tables of how well a model predicts, and of what trees learn from."""

from collections.abc import Iterator

from mpc_service.contract.job.design import level_name
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.plan.texts import scoring_rate
from mpc_service.contract.results.result import Metrics, Result
from mpc_service.contract.results.summary.formatting import HIDDEN, NOT_AVAILABLE, count_text, percent_text
from mpc_service.contract.results.summary.table import Layout, Line, Row, Table

_MOST_CONFUSION_CLASSES = 20
# Each metric's name and format, by its field.
_METRICS = {
    "rows": ("rows", ","),
    "accuracy": ("accuracy", ".1%"),
    "auc": ("AUC", ".3f"),
    "log_loss": ("log loss", ".3f"),
    "concordance": ("concordance", ".3f"),
    "rmse": ("RMSE", ".5g"),
    "r2": ("R2", ".3f"),
    "perplexity": ("perplexity", ".4g"),
    "brier": ("Brier score", ".3f"),
    "calibration_slope": ("calibration slope", ".2f"),
}
_MEANINGS = {
    "auc": "Beside the AUC is its 95% confidence interval.",
    "perplexity": "A lower perplexity is better. Beside it is its 95% interval, which allows for the noise alone.",
    "brier": "The Brier score is the mean squared error of the predicted probabilities, so lower is better.",
    "calibration_slope": "The calibration slope is ideally 1. Below that, the predictions are too extreme.",
}


def class_names(plan: Plan) -> list[str]:
    """Name each class of the label by all the values that stand for it."""
    return [" or ".join(map(level_name, values)) for values in plan.model.card.design.class_values]


def performance_tables(result: Result, plan: Plan) -> Iterator[tuple[str, Table]]:
    """Yield each table of importances and metrics that the result has figures for, with its name."""
    if result.model and result.model.importances:
        ranked = sorted(result.model.importances.items(), key=lambda item: -item[1])
        layout = Layout(["Part of the gain"], [Line(name, [percent_text(part)]) for name, part in ranked])
        rows: list[Row] = [(name, [part]) for name, part in ranked]
        yield "importances", Table(["part of the gain"], rows, 3, title="Importances", layout=layout)
    metrics = result.metrics
    if not metrics:
        return
    yield "metrics", _metrics(metrics, result.metrics_by_party or {}, plan)
    if metrics.confusion:
        yield "confusion", _confusion(metrics.confusion, class_names(plan))
    if metrics.roc:
        rows = [
            (f"{point.threshold:g}", [point.false_positive_rate, point.true_positive_rate]) for point in metrics.roc
        ]
        columns = ["false positive rate", "true positive rate"]
        yield "roc", Table(columns, rows, title="The ROC curve, by threshold", is_detail=True)
    if metrics.calibration:
        rows = [
            ("{:g} to {:g}".format(*own.chances), [own.rows, own.predicted, own.observed])
            for own in metrics.calibration
        ]
        title = "Calibration, by predicted probability"
        yield "calibration", Table(["rows", "predicted", "observed"], rows, title=title, is_detail=True)


def _metrics(pooled: Metrics, by_party: dict[str, Metrics | None], plan: Plan) -> Table:
    scopes = [("all parties", pooled), *by_party.items()]
    keys = [key for key in _METRICS if getattr(pooled, key) is not None]
    names = [_METRICS[key][0] for key in keys]
    rows: list[Row] = [(scope, [getattr(own, key, None) for key in keys]) for scope, own in scopes]
    lines = [Line(scope, [_metric_text(own, key) for key in keys] if own else [HIDDEN]) for scope, own in scopes]
    notes = [meaning for key, meaning in _MEANINGS.items() if key in keys]
    if pooled.folds:
        folds = "leaving out one site at a time" if plan.job.data.folds == "party" else f"in {pooled.folds} folds"
        title = f"Cross-validated performance, {folds}"
        notes.insert(0, "Each row was predicted by a fit that had not seen it.")
    elif plan.job.data.text_label and scoring_rate(plan) < 1:
        title = f"Performance on a sample of the {'held-out ' if plan.job.trains else ''}rows"
    else:
        title = f"Performance on {'the held-out' if plan.job.trains else 'all the'} rows"
    if plan.job.privacy:
        notes.insert(0, "Noise was added to these figures, and to the number of rows.")
    headings = [name[0].upper() + name[1:] for name in names]
    return Table(names, rows, title=title, layout=Layout(headings, lines, notes))


def _metric_text(metrics: Metrics, key: str) -> str:
    value = getattr(metrics, key)
    if value is None:
        return NOT_AVAILABLE
    text = format(value, _METRICS[key][1])
    if key == "auc" and metrics.auc_interval:
        return "{} ({:.3f} to {:.3f})".format(text, *metrics.auc_interval)
    if key == "perplexity" and metrics.perplexity_interval:
        return "{} ({:.4g} to {:.4g})".format(text, *metrics.perplexity_interval)
    return text


def _confusion(confusion: dict[str, dict[str, int]], names: list[str]) -> Table:
    counts = {f"truly {name}": list(own.values()) for name, own in zip(names, confusion.values(), strict=True)}
    columns = [f"predicted {name}" for name in names]
    layout = Layout(columns, [Line(name, list(map(count_text, own))) for name, own in counts.items()])
    rows: list[Row] = [(name, list(own)) for name, own in counts.items()]
    return Table(columns, rows, title="Confusion matrix", layout=layout, is_detail=len(names) > _MOST_CONFUSION_CLASSES)
