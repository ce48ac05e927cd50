"""What a result says in sentences: what was computed on whose rows, and all that its tables do not show."""

import functools
from collections.abc import Iterator

from mpc_service.contract.errors import required
from mpc_service.contract.job.declarations import CONTRIBUTORS, PARTY, SurvivalLabel
from mpc_service.contract.kinds import kind_named
from mpc_service.contract.kinds.language import example_pairs
from mpc_service.contract.levels import fold, level_key
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.results.result import Result
from mpc_service.contract.results.study import StudyResult
from mpc_service.contract.results.summary.formatting import counted, figure
from mpc_service.contract.results.summary.performance import class_names


def plan_of(result: Result) -> Plan:
    """Return the plan that a result came from, which its receipts hold."""
    return _parsed(required(result.receipts).plan)


@functools.lru_cache(maxsize=64)
def _parsed(plan: str) -> Plan:
    return Plan.model_validate_json(plan)


def heading(outcome: Result | StudyResult) -> str:
    """Give the title of a study or a job or, if a job has none, its description."""
    if isinstance(outcome, StudyResult):
        return outcome.title or f"A study of {len(outcome.analyses) + len(outcome.failures)} analyses"
    plan = plan_of(outcome)
    return plan.job.own_title or description(outcome, plan)


def description(result: Result, plan: Plan) -> str:
    """Say what was computed, and on whose rows."""
    model = result.model
    source = _source(plan, model.rows if model and model.rows else result.rows)
    if not model:
        return f"{'Statistics' if result.statistics else 'A job'} {source}"
    title = kind_named(model.kind).title
    layers = f" ({'-'.join(map(str, model.layers))})" if model.layers else ""
    return f"{title[0].upper()}{title[1:]}{layers} {source}"


def _source(plan: Plan, rows: int | None) -> str:
    """Say how many rows a job fitted or described, and whose. Which owners' rows pass a rule on values is secret."""
    owners = [*plan.sources, *([CONTRIBUTORS] if plan.contributed else [])]
    if not owners:
        return "at an endpoint" if plan.job.serves else "from its shares"
    names = set(map(level_key, owners))
    selects_by_values = False
    for rule in plan.job.data.where:
        if isinstance(rule, str):
            selects_by_values = True
            continue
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
    yield from introduction(result, plan_of(result))
    yield from remarks(result, plan_of(result))


def introduction(result: Result, plan: Plan) -> Iterator[str]:
    """Yield the sentences that a reader needs before the tables."""
    if plan.job.own_title:
        yield f"{description(result, plan)}."
    if result.statistics and result.privacy:
        yield "An interval allows for the noise alone: it is about these rows' exact value, and not a population's."
    model = result.model
    if not model:
        return
    job = plan.model.card.job
    if job.formula:
        yield f"Formula: {job.formula}"
    yield _target(plan)
    if model.classes:
        yield f"Each class is set against {class_names(plan)[0]}."
    if model.thresholds:
        yield f"Its classes are in the order {', '.join(class_names(plan))}. A ratio above 1 favours the later ones."
    if model.rows:
        yield _fitted_text(model.rows, model.events, result.rows or 0, plan)


def _target(plan: Plan) -> str:
    label = required(plan.model.card.job.data.label)
    if isinstance(label, SurvivalLabel):
        return f"The model is of the hazard of {label.event}, with the time in {label.column}."
    if plan.job.data.text_label:
        settings = plan.model.settings
        adapter = f", with an adapter of rank {settings.rank}," if plan.job.trains or plan.stored else ""
        prompt = f" from {plan.job.data.prompt}" if plan.job.data.prompt else ""
        examples = f", after {counted(len(example_pairs(plan.job)), 'public example')}" if settings.examples else ""
        return f"{settings.base}{adapter} predicts {label.column}{prompt}{examples}."
    names = class_names(plan)
    if len(names) == 2:
        return f"The model predicts {label.column}: {names[1]}, against {names[0]}."
    return f"The model predicts {label.column}."


def remarks(result: Result, plan: Plan) -> Iterator[str]:
    """Yield the sentences that follow the tables."""
    if model := result.model:
        if model.groups:
            yield f"Standard errors are clustered by {model.groups:,} groups."
        if (model.coefficients or model.classes) and (l2 := plan.model.card.settings.l2):
            yield f"A penalty of l2 = {l2:g} shrinks the coefficients, and any intervals ignore that."
        if model.effective_rows is not None:
            yield f"With the weights, the effective number of rows is {model.effective_rows:,} (Kish's)."
        if model.dispersion is not None:
            yield f"Dispersion {model.dispersion:.4g}: a count's variance is its mean plus that times its squared mean."
        if model.pearson_dispersion is not None:
            yield f"Pearson's chi-square is {model.pearson_dispersion:.3g} times its degrees of freedom."
        if model.log_likelihood is not None:
            yield f"Log-likelihood {model.log_likelihood:,.3f}."
    if result.gate and result.gate.passed:
        yield f"The model passed the release gate: the loss attack's AUC is below {result.gate.limit:g}."
    data = result.data
    if data and data.matched_rows:
        yield f"The parties have {data.matched_rows:,} {'people' if result.linkage else 'IDs'} in common."
    if result.linkage and (shown := [own for own in result.linkage.by_strength or [] if own.matches is not None][1:]):
        counts = "; ".join(f"{own.matches:,} on {own.columns} or more" for own in shown)
        yield f"Linked rows, by the number of ID columns that agree: {counts}."
    if data and data.duplicate_rows:
        yield f"Left out {data.duplicate_rows:,} further rows of people who are counted once."
    if data and data.dropped_rows != 0 and not data.flow:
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
