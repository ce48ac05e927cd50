"""Checks that a plan is consistent and within the limits. A node trusts nothing in one until it has passed."""

from mpc_service.contract import limits
from mpc_service.contract.errors import JobError
from mpc_service.contract.job.declarations import SurvivalLabel
from mpc_service.contract.job.sections import Compute
from mpc_service.contract.kinds import kind_of
from mpc_service.contract.kinds.layered import LayeredKind
from mpc_service.contract.kinds.nearest import baseline_card
from mpc_service.contract.levels import fold
from mpc_service.contract.members.roster import NOBODY
from mpc_service.contract.models.layers import check_fit
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.plan.roles import NEEDS_DEALER
from mpc_service.contract.plan.texts import owner_bytes
from mpc_service.contract.privacy.coalitions import check_colluders
from mpc_service.contract.tasks import task_of
from mpc_service.contract.tasks.additions import further_fits_of
from mpc_service.contract.validation.draft import Job
from mpc_service.contract.validation.formula_jobs import departure_from_formula
from mpc_service.contract.validation.large_jobs import obstacle_to_size
from mpc_service.contract.validation.propensity_jobs import check_propensity_job

WORKER_BYTES = 800_000_000  # What a node holds before it reads a row, nearly all of it torch.
INPUT_WORKER_BYTES = 200_000_000  # The same at an owner that only gives input, and so needs no torch.
_LARGE_ROW_WORDS = 8  # An owner's words for each row of a large job: its line, its slot, its label and so on.


def parse_plan(text: str | bytes) -> Plan:
    """Read a plan from its JSON, and check it."""
    plan = Plan.model_validate_json(text)
    check_plan(plan)
    return plan


def check_plan(plan: Plan) -> None:
    """Raise a `JobError` unless the plan can run."""
    Job.of(plan.job)
    if plan.stored:
        Job.of(plan.stored.job)
    _check_expressions(plan)
    _check_parties(plan)
    _check_sources(plan)
    _check_model(plan)
    check_propensity_job(plan)
    if plan.propensity:
        check_plan(plan.propensity)
    _check_privacy(plan)
    _check_roles(plan)
    task_of(plan.job).check_plan(plan)
    if not set(plan.job.to_parties) <= set(plan.parties):
        raise JobError(("release", f"only the job's parties can receive the result: {', '.join(plan.parties)}"))
    _check_sizes(plan)


def needed_parties(plan: Plan) -> list[str]:
    """List the parties that the job names, and then the other keepers of its stored model."""
    return list(dict.fromkeys([*(plan.job.data.parties or []), *(plan.stored.keepers if plan.stored else [])]))


def check_memory(plan: Plan, node: str, memory: int) -> None:
    """Raise if the job cannot fit in a node's memory."""
    needed = least_bytes(plan, node)
    if needed > memory:
        less = " or a shorter model.context" if plan.job.data.text_label else ", smaller batches or fewer features"
        message = (
            f"the job needs at least {needed / 1e9:.2f} GB, and the limit at {node} is {memory / 1e9:.2f} GB; "
            f"use a smaller model{less}"
        )
        raise JobError(("model", message))


def own_table_words(plan: Plan, rows: int) -> int:
    """Count the words that an owner holds in memory for that many rows. A large job's numbers are on the disk."""
    if plan.is_large:
        return rows * (_LARGE_ROW_WORDS + plan.design.width // 4)  # Each value keeps two flags.
    return rows * (1 if plan.by_columns else plan.design.width)


def least_bytes(plan: Plan, node: str) -> int:
    """Give a floor on the memory that a node needs in its role.

    An owner holds its own rows, and a holder the pooled table. The whole core also holds a share and an opening of
    each value and its gradient.
    """
    if plan.job.data.text_label and plan.rows_of(node):
        return WORKER_BYTES + owner_bytes(plan)
    own_table = own_table_words(plan, plan.rows_of(node)) if plan.job.reads_rows else 0
    if node in plan.topology.input_only:
        return INPUT_WORKER_BYTES + 8 * own_table
    if plan.is_large:  # Its masked rows are on the disk.
        return WORKER_BYTES + 8 * own_table
    slots = plan.layout.slots("training")
    step = plan.model.parameters
    if (net := plan.model.net) and not plan.job.privacy:
        batch = min(plan.job.training.batch_size or 0, slots)
        step += batch * sum(net.widths[1:] if net.is_dense else net.row_values)
    further_width = max((fits.plan.design.width for fits in further_fits_of(plan)), default=0)  # One at a time.
    pooled_table = slots * (plan.design.width + plan.model.indicators + further_width)
    table = pooled_table if node in plan.topology.holders else own_table
    return WORKER_BYTES + 8 * (table + 4 * step)


def _check_expressions(plan: Plan) -> None:
    """Compile the formula afresh, and hold the derived columns to those of any stored model."""
    data = plan.job.data
    if key := departure_from_formula(plan.job):
        raise JobError((key, "the plan's columns are not those of its formula"))
    if any(map(data.expression_of, plan.complete)):
        raise JobError(("data.derive", "the plan takes a derived column for complete"))
    if plan.stored and plan.job.reads_rows:
        trained = plan.stored.job.data
        for name in [*plan.job.encoded_features, *data.labels]:
            if data.expression_of(name) != trained.expression_of(name):
                raise JobError((f"data.derive.{name}", "this comes from the stored model; remove it"))


def _check_parties(plan: Plan) -> None:
    """The keepers of a stored model follow the parties that the job names, and a filler follows a single party."""
    named = plan.job.data.parties or []
    leading = plan.parties[: len(named)] if plan.stored else plan.parties
    if named != leading or not set(plan.sources) <= set(named):
        raise JobError(("data.parties", "the plan's sizes are not those of these parties"))
    needed = needed_parties(plan)
    filler = plan.parties[1:2] if len(needed) == 1 else []  # Which it must be depends on the roster.
    if plan.format >= 7 and plan.parties != [party for party in dict.fromkeys(needed + filler) if party in plan.rows]:
        raise JobError(("data.parties", "the plan has a party that neither its job nor its model calls for"))
    if not 2 <= len(plan.parties) <= limits.PARTIES:
        message = f"a job takes 2 to {limits.PARTIES} parties, and this has {len(plan.parties)}; change that"
        raise JobError(("data.parties", message))


def _check_roles(plan: Plan) -> None:
    """Whether they are the defaults depends on the roster, so each node checks that apart."""
    topology = plan.topology
    asked = plan.job.compute or Compute()
    if asked.dealer and asked.dealer != (topology.named_dealer or NOBODY):
        raise JobError(("compute.dealer", "the plan's dealer is not that of its job"))
    if asked.holders and set(asked.holders) != set(topology.holders):
        raise JobError(("compute.holders", "the plan's holders are not those of its job"))
    if len(topology.holders) > (limits.HOLDERS if topology.all_hold_shares else 2):
        message = f"name two holders or, if the job has at most {limits.HOLDERS} parties, all of those"
        raise JobError(("compute.holders", message))
    if topology.named_dealer in topology.holders and plan.roles:
        raise JobError(("compute.dealer", "the plan's dealer also holds shares"))
    if not topology.named_dealer and not plan.only_sums:
        raise JobError(("compute.dealer", NEEDS_DEALER))


def _check_sources(plan: Plan) -> None:
    data = plan.job.data
    all_bring_rows = plan.sources == data.parties
    if plan.matches is not None or not (all_bring_rows or plan.contributed or not plan.job.reads_rows):
        raise JobError(("data", "the plan's sizes are not valid"))
    if plan.by_columns and len(plan.sources) < 2:
        raise JobError(("data.parties", "split: columns takes at least 2 parties; name more, or set split: rows"))
    owned = set(map(fold, data.columns)) - set(map(fold, data.keys)) if plan.by_columns else set()
    if plan.owners.keys() != owned or not set(plan.owners.values()) <= set(plan.sources):
        raise JobError(("data", "the plan does not say who brings each column"))
    idle = [party for party in plan.sources if plan.by_columns and party not in plan.owners.values()]
    if idle and not plan.job.only_counts:
        raise JobError(("data.parties", f"the job uses no column of {', '.join(idle)}; use one, or leave it out"))
    for expression in data.expressions if plan.by_columns else []:
        if (
            len({plan.owners.get(fold(name)) for name in expression.columns} - {None}) != 1
            or set(map(fold, expression.columns)) - owned
        ):
            raise JobError(("data", "an expression reads the ID, or the columns of several parties"))
    label = data.label
    if isinstance(label, SurvivalLabel) and label.start and plan.owner(label.start) != plan.owner(label.column):
        message = f"one party must have both this and {label.column!r}, to check their order"
        raise JobError(("data.label.start", message))
    if data.distinct and plan.contributed:
        raise JobError(("data.distinct", "contributed rows have no IDs; set data.contributions to false"))
    if data.distinct and len(plan.sources) > limits.DISTINCT_PARTIES:
        raise JobError(("data.distinct", f"this takes at most {limits.DISTINCT_PARTIES} parties; name fewer"))
    if plan.contributed and data.weights:
        raise JobError(("data.weights", "contributed rows cannot have weights; set data.contributions to false"))
    if plan.contributed and data.verbatim:  # One answer could match several levels, and so count several times.
        raise JobError(("data.verbatim", "contributed rows keep no spellings; set data.contributions to false"))
    if plan.contributed:
        plan.contributed.terms.check(plan.job)


def _check_model(plan: Plan) -> None:
    stored = plan.stored
    named_id = plan.job.model.id if plan.job.model else None
    needs_graph = bool(plan.job.model) and plan.model.kind.is_imported and not stored
    if named_id != (stored.id if stored else None) or needs_graph != bool(plan.graph):
        raise JobError(("model", "the plan's model is not that of its job"))
    if stored and bool(stored.net) != isinstance(kind_of(stored), LayeredKind):
        raise JobError(("model", "the plan's model is not of its kind"))
    if plan.model.is_baseline and (not stored or stored.model_dump() != baseline_card(plan.job).model_dump()):
        raise JobError(("model", "the plan's baseline is not that of its job"))
    if plan.model.net:  # A misfit would fail only where a party has a row, and so tell whether it has.
        check_fit(plan.model.net, plan.model.card.design, plan.model.card.by_newton)
    if stored and (stored.settings.kind != plan.model.settings.kind or not set(stored.keepers) <= set(plan.parties)):
        raise JobError(("model", "the plan lacks a holder or a guardian of its model"))


def _check_privacy(plan: Plan) -> None:
    job = plan.job
    data = job.data
    if not (privacy := job.privacy):
        return
    check_colluders(plan)
    rows = plan.layout.size
    if plan.design.survival and plan.design.survival.is_exact:
        raise JobError(("data.label.step", "a private curve is counted in steps; give one"))
    if privacy.delta and privacy.delta * rows >= 1:
        message = f"with {rows:,} rows, that would allow one to be published; set it below {1 / rows:.1e}"
        raise JobError(("privacy.delta", message))
    if plan.by_columns and privacy.unit and [fold(privacy.unit)] != list(map(fold, data.keys)):
        raise JobError(("privacy.unit", "under a column split the unit is the linked row; name the id, or none"))
    if not plan.by_columns and privacy.unit and not data.group:
        raise JobError(("privacy", "the plan does not say how the unit is bounded"))
    if plan.model.is_federated and plan.layout.shared_rows:
        raise JobError(("training.mode", "no party can take gradients of linked or contributed rows; use shared"))
    if plan.model.is_federated and job.release != "analyst" and set(job.to_parties) != set(plan.parties):
        raise JobError(("training.mode", "every party learns a federated model; use shared, or change release"))
    if job.model and data.group and not plan.only_sums:
        message = "training on shares bounds single rows only; use federated training, which all parties learn"
        raise JobError(("privacy.unit", message))


def _check_sizes(plan: Plan) -> None:
    rows = plan.largest_table
    most_steps = limits.FEDERATED_STEPS if plan.model.is_federated else limits.STEPS
    obstacle = obstacle_to_size(plan)
    most_rows, most_cells = (limits.ROWS, limits.CELLS) if obstacle else (limits.LARGE_ROWS, limits.LARGE_CELLS)
    or_else = f", or {obstacle}" if obstacle else ""
    for key, what, size, limit, fix in [
        ("data", "rows", rows, most_rows, f"sums over more could overflow; use fewer{or_else}"),
        ("data.features", "columns", plan.design.inputs, limits.COLUMNS, "use fewer features or levels"),
        ("data.features", "cells", rows * plan.design.width, most_cells, f"use fewer features or rows{or_else}"),
        ("model", "parameters", plan.model.parameters, limits.PARAMETERS, "use a smaller one"),
        ("model", "bins in all rows", rows * plan.model.indicators, limits.INDICATOR_CELLS, "use fewer"),
        ("training", "steps", plan.model.steps, most_steps, "use fewer epochs or larger batches"),
    ]:
        if size > limit:
            raise JobError((key, f"the job has {size:,} {what} and the limit is {limit:,}: {fix}"))
