"""The cohort's flow: how many rows were offered, and how many are left after each step that selects among them."""

from mpc_service.contract.job.rule_texts import rule_text
from mpc_service.contract.models.cards import Opened
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.disclosure_limits import HIDDEN
from mpc_service.contract.results.result import DataCounts, FlowStep, Result

FLOW = "flow"  # The output with the rows after each of `flow_steps`.

_DUPLICATES = "not a duplicate"


def flow_steps(plan: Plan) -> list[str]:
    """Name the counts of a job's flow, if it has one. The first is of the rows offered, and the last of those used.

    Of linked and contributed rows the parties know only whether each is used, so one step stands for all the others.
    """
    job = plan.job
    if plan.format < 6 or job.privacy or not job.describes_rows:
        return []
    rules = list(map(rule_text, job.data.where))
    complete = "no needed value is missing"
    if plan.by_columns:
        return ["linked", "; ".join([*rules, complete])]
    if plan.contributed:
        return ["offered or contributed", "; ".join([*rules, complete, _DUPLICATES])]
    return ["offered", *rules, complete, _DUPLICATES]


def flow_lines(plan: Plan) -> list[str]:
    """Tell an owner what the flow opens."""
    if not flow_steps(plan):
        return []
    steps = "in the end" if plan.by_columns or plan.contributed else "after each rule, missing values and duplicates"
    return [
        f"The cohort's flow, over all parties together: how many rows there were, and how many are left {steps}. If an "
        "owner enforces the disclosure limits, no two of these counts differ by 1 to least_count - 1."
    ]


def add_flow(result: Result, plan: Plan, opened: Opened) -> None:
    """Add the flow to the result's counts. Duplicates have a step if they were sought, or may have cost a row."""
    steps = flow_steps(plan)
    if not steps or not result.rows:  # The rows of a job of statistics can be too few to be counted.
        return
    counts = [None if rows == HIDDEN else int(rows) for rows in opened[FLOW]]
    if not result.data:
        result.data = DataCounts(
            dropped_rows=None if counts[0] is None else counts[0] - result.rows,
            imputed_cells=None,
            clamped_cells=None,
            matched_rows=plan.matches,
            contributed_rows=plan.contributed.rows if plan.contributed else None,
        )
    result.data.flow = [FlowStep(step=step, rows=rows) for step, rows in zip(steps, counts, strict=True)]
    if plan.job.data.distinct:
        result.data.duplicate_rows = None if counts[-2] is None else counts[-2] - result.rows
    elif len(steps) > 2 and counts[-2] == counts[-1]:
        result.data.flow.pop()
