"""The checks on a job's formula and expressions that need no schema, and where in them a column is named."""

from mpc_service.contract.errors import Faults, JobError
from mpc_service.contract.job.declarations import NO_TERM, SurvivalLabel
from mpc_service.contract.job.expressions.compiler import compile_definitions
from mpc_service.contract.job.expressions.syntax import Source, mention
from mpc_service.contract.job.formulas import CompiledFormula, compile_formula
from mpc_service.contract.job.sections import BaseJob
from mpc_service.contract.kinds import kind_named
from mpc_service.contract.levels import fold


def expression_faults(job: BaseJob) -> Faults:
    """Compile the job's expressions and its formula, and find the keys that disagree with the formula."""
    data = job.data
    try:
        compile_definitions(data.definitions)
        data.rule_expressions  # noqa: B018 (compiling them is the check)
        compiled = outline(job, job.formula) if job.formula else None
    except JobError as error:
        yield from error.faults
        return
    if not job.reads_rows and (data.derive or data.operands):
        yield "data.derive" if data.derive else "data.operands", f"task: {job.task} has no use for this; remove it"
    for name in data.derive or {}:
        stratum = getattr(data.label, "strata", {}).get(name)
        if data.missing_codes(name) or (stratum and stratum.missing):
            message = f"{name!r} is derived, and takes no codes for a missing value; list them for its raw columns"
            yield "data.features", f"{message}, or write ifelse(test, null, value)"
    if compiled and (not job.trains or (job.model and job.model.id)):
        yield "formula", "this is for training a new model, and a stored one has its own columns; remove it"
    elif compiled:
        yield from _disagreements(job, compiled)


def outline(job: BaseJob, formula: str) -> CompiledFormula:
    """Compile a formula but for the interactions that are multiplied out, which depend on their columns' levels."""
    return compile_formula(Source("formula", formula), job.data.definitions, levels=None)


def place_of(job: BaseJob, column: str) -> tuple[str, str] | None:
    """Give the key of the first formula or expression that names a column, and a pointer to that place in it."""
    data = job.data
    sources = [Source("formula", job.formula)] if job.formula else []
    sources += [Source(f"data.derive.{name}", text) for name, text in data.definitions]
    sources += [Source(f"data.where.{place}", rule) for place, rule in enumerate(data.where) if isinstance(rule, str)]
    for source in sources:
        if node := mention(source.formula() if source.key == "formula" else source.expression(), column):
            return source.key, source.pointer(node.start, node.stop)
    return None


def _disagreements(job: BaseJob, compiled: CompiledFormula) -> Faults:
    """A planned job has both its formula and the keys that follow from it, so those may be given if they agree."""
    data = job.data
    label = data.label
    is_survival = isinstance(label, SurvivalLabel)
    given = [label.column, getattr(label, "event", None), getattr(label, "start", None)] if label else []
    wanted = [compiled.label, compiled.event, compiled.start]
    if label and ([fold(name or "") for name in given] != [fold(name or "") for name in wanted]):
        yield "data.label", "the formula names another label; remove this, or have it declare that same one"
    if data.interactions and data.interactions != compiled.interactions:
        yield "data.interactions", "the formula says which there are; write them there as a:b, and remove this"
    if data.exclude:
        yield "data.exclude", "the formula says which columns are used; remove this"
    if compiled.offset and (data.exposure or (data.offset and fold(data.offset.column) != fold(compiled.offset))):
        yield "formula", "the job has an offset or an exposure besides that of offset(); give one of the two"
    if NO_TERM in compiled.features and (job.privacy or data.split == "columns"):
        yield "formula", "a model without terms is only for split: rows without privacy; add a term"
    if not job.model or not job.model.kind:
        return
    if compiled.strata and job.model.strata and job.model.strata != compiled.strata:
        yield "model.strata", "the formula has strata(); name them all there, and remove this"
    kind = kind_named(job.model.kind)
    if compiled.event and "survival" not in kind.label_types and not is_survival:
        yield "formula", f"kind: {kind.name} cannot learn Surv(); use kind: cox"
    elif not compiled.event and kind.label_types == ("survival",):
        yield "formula", f"kind: {kind.name} needs Surv(time, event) before the ~; write that"
