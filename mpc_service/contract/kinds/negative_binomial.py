"""`kind: negative_binomial`: regression for counts that vary more than Poisson's do."""

import math

from mpc_service.contract.kinds.poisson import PoissonRegression, mean_count
from mpc_service.contract.kinds.regression import FitStatistics
from mpc_service.contract.models.cards import Card, Opened, Output
from mpc_service.contract.models.fitted import FittedModel

# The nodes estimate the excess variance: the dispersion times the mean count. Below this, rounding would decide it.
MINIMUM_EXCESS = 2.0**-10


class NegativeBinomialRegression(PoissonRegression):
    """The NB2 model, in which a count's variance is mean + dispersion * mean^2.

    Its labels, limits, predictions and export are those of Poisson regression.
    """

    name = "negative_binomial"
    title = "negative binomial regression"
    menu_text = "Negative binomial regression, for overdispersed counts"
    assumes_no_dispersion = False

    def further_findings(self, card: Card) -> dict[str, Output]:
        """A release opens the excess variance too."""
        return super().further_findings(card) | {"excess": Output((), 40)}

    def disclosure(self, card: Card) -> str:
        """A release opens the dispersion too."""
        return f"{super().disclosure(card)} Its dispersion too."

    def fit_statistics(self, card: Card, opened: Opened) -> FitStatistics:
        """The information in a row is Poisson's over 1 + the excess variance."""
        statistics = super().fit_statistics(card, opened)
        return statistics._replace(error_scale=statistics.error_scale * math.sqrt(1 + float(opened["excess"])))

    def summarise(self, fitted: FittedModel, card: Card, opened: Opened) -> list[str]:
        """Add the dispersion, with a warning if it is at its lower limit."""
        warnings = super().summarise(fitted, card, opened)
        excess = float(opened["excess"])
        fitted.dispersion = excess / mean_count(card, opened)
        if excess < 1.01 * MINIMUM_EXCESS:
            warnings.append(
                f"The dispersion is held at {fitted.dispersion:.2g}, the lowest that can be estimated for these "
                "counts. They vary no more than that, so use kind: poisson."
            )
        return warnings
