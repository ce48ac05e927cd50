"""`kind: cox`: Cox's proportional hazards regression."""

import math
from typing import TYPE_CHECKING

from mpc_service.contract.errors import Faults
from mpc_service.contract.job.sections import BaseJob, ModelSettings
from mpc_service.contract.kinds.regression import FitStatistics, Regression
from mpc_service.contract.models.cards import Card, Opened, Output
from mpc_service.contract.models.fitted import FittedModel
from mpc_service.contract.models.proportional_hazards import add_trend_tests, trend_findings
from mpc_service.contract.models.scaling import INVERSE_UNIT

if TYPE_CHECKING:  # Importing onnx would double every command's start.
    from mpc_service.contract.models.onnx.export import ModelGraph


class CoxRegression(Regression):
    """Cox regression with Breslow's or Efron's ties, and a baseline hazard for each stratum."""

    name = "cox"
    title = "Cox regression"
    label_types = ("survival",)
    keys = (*Regression.keys, "strata", "ties", "proportional_hazards")
    predicts_logarithm = True
    ratio_name = "hazard ratio"
    has_intercept = False
    separation = "the events all fall on one side or no stratum varies"

    def faults(self, job: BaseJob, settings: ModelSettings) -> Faults:
        """Refuse private metrics and the release gate, which need a loss for each row that this model lacks."""
        if job.task == "evaluate" and job.privacy:
            yield "privacy", "concordance has no private form; remove this"
        yield from super().faults(job, settings)
        if settings.proportional_hazards and (settings.l2 or job.data.incomplete == "multiple"):
            yield "model.proportional_hazards", "the test is not for l2 or multiple imputation; keep one of them"
        if job.gate and job.can_be_gated and job.data.holdout_fraction:
            yield (
                "release",
                "the release gate, which the job or an owner's policy sets, needs each row's loss, which Cox's model "
                "lacks; write none, and ask for a release",
            )

    def further_findings(self, card: Card) -> dict[str, Output]:
        """A release opens the statistics of any test of proportional hazards too."""
        return super().further_findings(card) | trend_findings(card)

    def disclosure(self, card: Card) -> str:
        """Name any test of proportional hazards too."""
        if not trend_findings(card):
            return super().disclosure(card)
        return f"{super().disclosure(card)} A test of proportional hazards for each term, and one for all together."

    def summarise(self, fitted: FittedModel, card: Card, opened: Opened) -> list[str]:
        """Add any test of proportional hazards."""
        return super().summarise(fitted, card, opened) + add_trend_tests(fitted, card, opened)

    def training_faults(self, card: Card) -> dict[str, tuple[int, ...]]:
        """Also name the flag for times that are all tied."""
        faults = super().training_faults(card)
        if card.format >= 2:
            faults["tied"] = ()
        return faults

    def divergence_remedy(self) -> str:
        """Also name the limit on the range of the hazards."""
        return (
            f"{super().divergence_remedy()} More iterations do not help if a row's fitted hazard is over about a "
            "million times the typical one, or if those at risk at an event have under a millionth of it together."
        )

    def fit_statistics(self, card: Card, opened: Opened) -> FitStatistics:
        """Read the partial log-likelihood, which the opened `fit` holds divided by the padded size."""
        size = float(opened["size"])
        return FitStatistics(math.sqrt(INVERSE_UNIT / size), float(opened["fit"]) * size)

    def cluster_correction(self, card: Card, opened: Opened) -> float:
        """Apply no small-sample correction, since statsmodels has none for this model."""
        return 1

    def value_in_onnx(self, graph: "ModelGraph", scores: str) -> str:
        """Predict the hazard, relative to that at the mean inputs."""
        return graph("Exp", scores)
