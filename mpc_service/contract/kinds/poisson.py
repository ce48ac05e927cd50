"""`kind: poisson`: Poisson regression for counts, with an optional exposure."""

import math
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from scipy import special

from mpc_service.contract import limits
from mpc_service.contract.errors import JobError, required
from mpc_service.contract.job.design import Design
from mpc_service.contract.job.resolved import ResolvedJob
from mpc_service.contract.kinds.base import TableRows
from mpc_service.contract.kinds.layered import AffineScores
from mpc_service.contract.kinds.regression import FitStatistics, Regression
from mpc_service.contract.models.cards import Card, Opened, Output
from mpc_service.contract.models.fitted import FittedModel
from mpc_service.contract.models.scaling import INVERSE_UNIT, raw_scaling

if TYPE_CHECKING:  # Importing onnx would double every command's start.
    from mpc_service.contract.models.onnx.export import ModelGraph

# Pearson's residuals, over the roots of the size and the mean count, are clamped here. Their squares then add up.
LARGEST_RESIDUAL = 256
# The log-likelihood multiplies each count by logarithms that the nodes compute to about eight decimals.
_ROUNDING_PER_EVENT = 1e-8
_NEGLIGIBLE_ROUNDING = 0.1
_HARMLESS_DISPERSION = 1.1  # Up to this, the standard errors are less than 5% too small.


class PoissonRegression(Regression):
    """Poisson regression with a log link. It is fitted to the counts over their mean."""

    name = "poisson"
    title = "Poisson regression"
    menu_text: ClassVar[str | None] = "Poisson regression, for counts"
    label_types = ("number",)
    takes_exposure = True
    predicts_logarithm = True
    ratio_name = "rate ratio"
    separation = "every count is 0"
    assumes_no_dispersion: ClassVar[bool] = True

    def check_limits(self, job: ResolvedJob, design: Design, rows: TableRows) -> None:
        """Also require the label's range to be that of a count."""
        low, high = required(design.label).bounds
        if low < 0 or high > limits.COUNT:
            raise JobError(("data.label.range", f"a count lies from 0 to {limits.COUNT:,}; declare such a range"))
        super().check_limits(job, design, rows)

    def further_findings(self, card: Card) -> dict[str, Output]:
        """A release opens Pearson's statistic over the padded size too, if the model assumes no dispersion."""
        findings = super().further_findings(card)
        if self.assumes_no_dispersion and card.format >= 2:
            findings["pearson"] = Output((), 40)
        return findings

    def summarise(self, fitted: FittedModel, card: Card, opened: Opened) -> list[str]:
        """Add Pearson's dispersion, with a warning if it makes the standard errors too small."""
        warnings = super().summarise(fitted, card, opened)
        if "pearson" not in opened:
            return warnings
        chi_square = float(opened["pearson"] * opened["size"]) * mean_count(card, opened)
        degrees_of_freedom = max(1, opened["tallies"][0] - (opened["kept"] > 0).sum())
        dispersion = float(chi_square / degrees_of_freedom)
        fitted.pearson_dispersion = dispersion
        is_overdispersed = dispersion > _HARMLESS_DISPERSION and special.chdtrc(degrees_of_freedom, chi_square) < 0.01
        if is_overdispersed and not card.has_sandwich_errors:
            warnings.append(
                f"The counts are overdispersed: they vary {dispersion:,.1f} times as much as Poisson's do, so the "
                "standard errors and p-values are too small. Set model.errors: robust, or use kind: negative_binomial."
            )
        if opened["pearson"] > LARGEST_RESIDUAL**2 / 2:
            warnings.append(
                "Pearson's residuals are capped, and some count may lie further from its expected value than the cap. "
                "Take pearson_dispersion as a lower bound, and look for an outlier among the features."
            )
        return warnings

    def label_scaling(self, card: Card, opened: Opened) -> tuple[float, float]:
        """Centre the linear predictor on the logarithm of the mean count."""
        return math.log(mean_count(card, opened)), 1

    def fit_statistics(self, card: Card, opened: Opened) -> FitStatistics:
        """Scale the errors by the mean count, with which the Fisher information grows, and read the log-likelihood.

        The opened `fit` is the log-likelihood divided by the padded size.
        """
        size = float(opened["size"])
        mean = mean_count(card, opened)
        rounding_error = _ROUNDING_PER_EVENT * mean * float(opened["tallies"][0])
        warnings = []
        if rounding_error > _NEGLIGIBLE_ROUNDING:
            warnings.append(
                f"The counts are so large that rounding may have moved the log-likelihood by up to "
                f"{rounding_error:,.1f}. Do not choose between models by a difference of that size. The coefficients "
                "and their standard errors are not affected."
            )
        return FitStatistics(math.sqrt(INVERSE_UNIT / size / mean), float(opened["fit"]) * size, warnings=warnings)

    def affine_scores(self, card: Card, values: Opened) -> AffineScores:
        """Give the logarithm of the expected count. That of any exposure is the first input, with a slope of 1."""
        weights, biases, _ = super().affine_scores(card, values)
        _, inverse_scales = raw_scaling(card, values)
        if card.job.data.exposure:
            weights = weights + np.eye(*weights.shape) / inverse_scales[0]
        return AffineScores(weights, biases + math.log(mean_count(card, values)))

    def value_in_onnx(self, graph: "ModelGraph", scores: str) -> str:
        """Predict the expected count."""
        return graph("Mul", graph("Exp", scores), graph.centres[-1:])


def mean_count(card: Card, opened: Opened) -> float:
    """The mean of the label over the training rows."""
    centres, _ = raw_scaling(card, opened)
    return float(centres[-1])
