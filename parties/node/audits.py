"""The findings of a leak audit, as figures, sentences and a plot. They stay in the node's folder."""

from typing import Any, Literal

import numpy as np
from pydantic import BaseModel

from mpc_service.common.home import Home
from mpc_service.common.pages import plots
from mpc_service.contract.plan.plan import Plan
from parties.node.memorisation import Memorisation

MINIMUM_UNITS = 50  # Among the training rows, and again among the held-out rows.
FALSE_ALARMS = 0.05  # The family-wise error rate of the verdict.
TEXT_FALSE_ALARMS = FALSE_ALARMS / 3  # For each of a language model's membership inference, canaries and prefixes.


class Figure(BaseModel):
    """One measure of an attack's success. It has no value if there were too few held-out rows to estimate it."""

    name: str
    value: float | None
    interval: tuple[float, float] | None  # The 95% confidence interval.
    chance: float  # What random guessing would score.
    bound: float | None  # The most that epsilon allows.

    def shown(self, value: float) -> str:
        """Format a value of this measure: an AUC as a decimal, and a rate as a percentage."""
        return format(value, ".3f" if self.name == "AUC" else ".2%")

    @property
    def text(self) -> str:
        """The estimate with its interval and, for a private model, the bound that its epsilon sets."""
        text = "too few held-out rows to tell"
        if self.value is not None and self.interval:
            low, high = self.interval
            text = f"{self.shown(self.value)} ({self.shown(low)} to {self.shown(high)})"
        if self.bound:
            text += f"; epsilon allows {self.shown(self.bound)}"
        return text


class Attack(BaseModel):
    """The figures and the ROC curve of one membership inference attack."""

    name: str
    figures: list[Figure]
    true_positives: list[float]  # At each of the audit's `false_positives`.


class Audit(BaseModel):
    """The result of a leak audit of one model, as it is stored.

    `members` counts the units that the model was trained on, and `others` those that were held out.
    """

    format: Literal[1, 2] = 1  # The second has `memorisation`.
    model: str
    unit: str
    members: int
    others: int
    epsilon: float | None
    start: str | None = None  # The model from which its training started.
    verdict: Literal["too few", "nothing found", "leaks", "past its bound"]
    attacks: list[Attack] = []
    false_positives: list[float] = []
    bounds: list[float] | None = None
    exposed_lines: list[int] = []  # Of the owner's file, the most exposed first.
    memorisation: Memorisation | None = None

    @property
    def subject(self) -> str:
        """A sentence that says how many units were attacked."""
        if not self.others:
            return f"None of your {self.unit} were held out, so membership inference has none to compare with."
        return f"{self.members:,} of your {self.unit} that it learnt from, against {self.others:,} that were held out."

    @property
    def findings(self) -> list[str]:
        """The verdict in words, followed by its caveats."""
        if self.verdict == "too few":
            findings = [f"There are too few {self.unit} to tell. Each side needs {MINIMUM_UNITS}; hold out more."]
            if self.memorisation:
                findings.append("Extraction has as little to compare with and could miss a leak, so read its rates.")
            return findings
        verdict = {
            "nothing found": "These attacks found no leak.",
            "leaks": "The model leaks: these attacks tell who was in its training rows better than guessing does.",
            "past its bound": "The model leaks MORE THAN ITS EPSILON ALLOWS. Check the unit, and for repeated people.",
        }[self.verdict]
        if self.memorisation and self.verdict == "leaks":
            verdict = (
                "The model leaks: it tells its training texts from others, or writes them out, beyond chance. What it "
                "writes out is not compared with epsilon, and may be more than that allows."
            )
        elif self.epsilon and self.verdict != "past its bound":
            verdict += f" No figure is clearly above what epsilon {self.epsilon:g} allows."
        if self.start:
            verdict += f" THAT COVERS ONLY WHAT THIS JOB ADDED TO {self.start}, which needs an audit of its own."
        return [
            verdict,
            f"The verdict allows for all the figures, and is a false alarm at most {FALSE_ALARMS:.0%} of the time.",
            "A failed attack proves nothing: a stronger one may succeed. Only privacy bounds them all.",
        ]

    def plot(self) -> str:
        """Draw the attacks' ROC curves on logarithmic axes, as SVG."""

        def draw(axes: Any) -> None:
            rates = np.array(self.false_positives)
            for attack in self.attacks:
                axes.loglog(rates, np.maximum(attack.true_positives, rates[0] / 2), label=attack.name)
            axes.loglog(rates, rates, ":", color="grey", label="guessing")
            if self.bounds:
                axes.loglog(rates, self.bounds, "--", color="black", label=f"the bound of epsilon {self.epsilon:g}")
            axes.set(xlabel="held-out rows taken for members", ylabel="members found")
            plots.log_axis(axes.xaxis)
            plots.log_axis(axes.yaxis)
            axes.legend(loc="lower right")

        return plots.svg(draw)


def why_no_audits(home: Home) -> str | None:
    """Return why this node can audit no model at all, or None if it can."""
    if home.identity().member.input_only:
        return "an audit needs torch, which an input-only party does not load; ask a party that computes for its own"
    return None


def why_not_auditable(plan: Plan, party: str) -> str | None:
    """Return why this party cannot audit the plan's model, or None if it can."""
    if not plan.rows_of(party):
        return "it learnt from no row of this party's"
    if plan.by_columns:
        return "under a column split no owner has whole rows; set `gate` in policy.yaml, which works on shares"
    if plan.job.data.distinct:
        return (
            "under data.distinct no owner knows which rows were used; set `gate` in policy.yaml, which works on shares"
        )
    if not plan.job.data.holdout_fraction and not plan.job.data.text_label:  # Canaries need no holdout.
        return "no rows were held out at random, to compare with; train with a data.holdout like 0.2"
    if plan.design.survival:
        return "Cox's model has no loss for a single row"
    return None


def save_audit(home: Home, audit: Audit) -> None:
    """Store an audit and its plot in the node's folder, in place of any earlier one of that model."""
    home.write(f"audits/{audit.model}.json", audit.model_dump_json(indent=2).encode())
    if audit.attacks:
        home.write(f"audits/{audit.model}.svg", audit.plot().encode())


def stored_audits(home: Home) -> dict[str, Audit]:
    """Return the stored audits by model ID, the newest first."""
    paths = sorted(home.path.glob("audits/[!.]*.json"), key=lambda path: -path.stat().st_mtime)
    return {path.stem: Audit.model_validate_json(path.read_bytes()) for path in paths}
