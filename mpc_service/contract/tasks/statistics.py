"""`task: statistics`: describe the pooled rows, exactly or with noise."""

from mpc_service.contract.errors import Faults
from mpc_service.contract.job.sections import BaseJob
from mpc_service.contract.levels import fold
from mpc_service.contract.models.cards import Opened, Output
from mpc_service.contract.plan.outputs import EXACT_PRECISION, SHOWN, TEST, TICKS
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.mechanisms import SUM_PRECISION
from mpc_service.contract.results.result import Result
from mpc_service.contract.results.statistics import read_statistics
from mpc_service.contract.stats.kinds import STATISTICS
from mpc_service.contract.stats.tabulation import tabulations
from mpc_service.contract.tasks.base import Task, add_tallies, exact_outputs

_MOST_CAUSES = 10


class Statistics(Task):
    """Work out the statistics of `contract.stats.kinds`."""

    name = "statistics"
    unused_keys = (
        "model",
        "data.holdout",
        "data.interactions",
        "data.exposure",
        "data.offset",
        "data.weights",
        "training",
        "by_party",
    )

    def required_keys(self, job: BaseJob) -> list[str]:
        """Require at least one statistic."""
        return ["statistics"]

    def faults(self, job: BaseJob) -> Faults:
        """Refuse texts and images, a label unless curves need it, and under privacy the kinds that are only exact."""
        label = job.data.label
        curves = {name: own for name, own in job.statistics.items() if STATISTICS[own.kind].is_of_label}
        for name in job.data.embedded:
            yield f"data.features.{name}", "statistics are of numbers and categories; remove this"
        for name, statistic in job.statistics.items():
            if job.privacy and (instead := STATISTICS[statistic.kind].instead_under_privacy):
                yield f"statistics.{name}", f"{statistic.kind} is exact; remove privacy, or ask for {instead}"
        if label and not curves:
            yield "data.label", "task: statistics has no use for this; remove it"
        for name, statistic in curves.items():
            if not label or label.type != "survival" or label.strata:
                yield "data.label", "survival curves need {column, type: survival, event} here; add that"
            elif label.start:
                yield "data.label.start", "this is for kind: cox, and survival curves start at 0; remove it"
            elif fold(str(statistic.column or label.column)) != fold(label.column):
                message = f"{statistic.kind} is of the label, {label.column!r}; name that, or none"
                yield f"statistics.{name}.column", message
            elif STATISTICS[statistic.kind].is_by_cause and not 2 <= len(label.positive) <= _MOST_CAUSES:
                message = (
                    f"incidence takes each of these as a cause; list 2 to {_MOST_CAUSES} values of {label.event!r}"
                )
                yield "data.label.positive", message

    def purpose(self, plan: Plan) -> str:
        """Say what the job is to do, without naming a model."""
        return "work out statistics"

    def outputs(self, plan: Plan) -> dict[str, Output]:
        """Lay out each statistic's table and, without privacy, which cells are shown and any log-rank test."""
        tables = tabulations(plan)
        shapes = {name: (table.lines, table.cells) for name, table in tables.items()}
        if plan.job.privacy:
            return {name: Output(shape, SUM_PRECISION) for name, shape in shapes.items()}
        outputs = exact_outputs(plan)
        outputs |= {name: Output(shape, EXACT_PRECISION) for name, shape in shapes.items()}
        outputs |= {name + SHOWN: Output(shape) for name, shape in shapes.items()}
        for name, table in tables.items():
            if table.has_exact_times:
                outputs[name + TICKS] = Output((table.times,))
            if table.has_log_rank:
                outputs[name + TEST] = Output((table.lines, 1 + table.lines), EXACT_PRECISION)
        return outputs

    def disclose(self, plan: Plan) -> list[str]:
        """Name the sums, and what exact ones can give away."""
        if plan.job.privacy:
            return ["The sums that the statistics follow from, each with noise."]
        lines = [
            "The exact statistics, with the counts, means and variances that they follow from. A quantile opens the "
            "two values around it, each of which is one row's own."
        ]
        if any(STATISTICS[statistic.kind].has_parts for statistic in plan.job.statistics.values()):
            lines.append(
                "A baseline table opens, for all rows and for each group: the number of rows and of missing values, "
                "each number's mean, standard deviation, median and quartiles, and each category's counts. Its tests "
                "and standardised differences follow from those."
            )
        if survival := plan.design.survival:
            times = "each event's exact time" if survival.is_exact else "each time"
            lines.append(
                f"A survival curve opens the events and the rows at risk at {times}. Single events show in it, unless "
                "an owner enforces the disclosure limits."
            )
            if survival.causes:
                lines.append(
                    f"A cumulative incidence opens those events for each cause: {', '.join(survival.causes)}. Its "
                    "intervals and Gray's test follow from them."
                )
        return [
            *lines,
            "A cell with fewer rows than an owner's least_count is hidden. Totals can give it back unless an owner "
            "enforces the disclosure limits, and other jobs can either way.",
            "How many rows were used, how many values of each column were missing, clamped or rounded, and which "
            "column, if any, does not fit.",
        ]

    def assemble(self, result: Result, plan: Plan, opened: Opened) -> None:
        """Add the statistics, and the number of rows."""
        result.statistics, warnings = read_statistics(plan, opened)
        result.warnings += warnings
        if not plan.job.privacy:
            add_tallies(result, opened)
