"""From the parties' shares of the outputs to a result and an exported model, at whoever receives them."""

from collections.abc import Iterator, Sequence

from mpc_service.contract.models.scaling import padded_size
from mpc_service.contract.plan import earlier_formats
from mpc_service.contract.plan.outputs import WITHHELD
from mpc_service.contract.plan.plan import FORMAT, Plan
from mpc_service.contract.plan.trust import attestation_warnings, trust_of
from mpc_service.contract.privacy.disclosure_limits import read_disclosure
from mpc_service.contract.privacy.guarantee import guarantee_of
from mpc_service.contract.results.account import add_account
from mpc_service.contract.results.flow import add_flow
from mpc_service.contract.results.linkage import add_linkage
from mpc_service.contract.results.result import GateVerdict, Result
from mpc_service.contract.tasks import task_of
from mpc_service.contract.tasks.faults import raise_fault
from mpc_service.contract.tasks.opening import reconstruct


def empty_result(plan: Plan) -> Result:
    """Give the part of a result that follows from its plan alone."""
    warnings = [*attestation_warnings(plan), *plan.notes]
    return Result(id=plan.id, parties=plan.parties, privacy=guarantee_of(plan), trust=trust_of(plan), warnings=warnings)


def assemble(plan: Plan, shares: Sequence[bytes]) -> tuple[Result, bytes]:
    """Work out the result and any exported model. Raise, with the cause and the fix, if the job found no sound one."""
    opened = reconstruct(plan, shares)
    raise_fault(plan, opened)
    if plan.by_columns:
        plan = plan.linked(int(opened["matches"]))
    if plan.format < FORMAT:
        opened = earlier_formats.upgraded(
            plan, opened, padded_size(plan.layout.size), padded_size(plan.layout.slots("holdout"))
        )

    result = empty_result(plan)
    if plan.job.gate:
        result.gate = GateVerdict(limit=plan.job.gate, passed=not opened[WITHHELD])
        result.warnings += _gate_warnings(plan, result.gate)
        if not result.gate.passed:
            plan = plan.withheld()
    add_account(result, plan, opened)
    task_of(plan.job).assemble(result, plan, opened)
    add_flow(result, plan, opened)
    add_linkage(result, plan, opened)
    result.disclosure, warnings = read_disclosure(plan, opened)
    result.warnings += warnings

    if not plan.releases_model:
        return result, b""
    return result, plan.model.kind.export(plan.model.card, opened, describes_columns=plan.format > 1)


def _gate_warnings(plan: Plan, verdict: GateVerdict) -> Iterator[str]:
    if plan.stored:
        yield f"The gate judges only what this job added to {plan.stored.id}."
    if not verdict.passed:
        yield (
            f"The model failed the release gate: the loss attack's AUC is not clearly below {verdict.limit:g}. Train "
            "with privacy, with fewer epochs or a smaller model, or hold out more rows."
        )
