"""`kind: logistic`: binary and multinomial logistic regression."""

import math

from mpc_service.contract import limits
from mpc_service.contract.errors import Faults, JobError, required
from mpc_service.contract.job.design import Design
from mpc_service.contract.job.resolved import ResolvedJob
from mpc_service.contract.job.sections import BaseJob, ModelSettings
from mpc_service.contract.kinds.base import TableRows
from mpc_service.contract.kinds.regression import FitStatistics, Regression
from mpc_service.contract.models.cards import Card, Opened
from mpc_service.contract.models.scaling import INVERSE_UNIT, intercept_divisor, likelihood_unit

_PROBABILITY_ERROR = 2.0**-23  # That of the sigmoid on shares near a logit of 16, beyond which it is 0 or 1.
_NEGLIGIBLE_MOVE = 0.05  # In standard errors.


class LogisticRegression(Regression):
    """Logistic regression, with the first class as the reference."""

    name = "logistic"
    title = "logistic regression"
    label_types = ("binary", "category")
    keys = (*Regression.keys, "firth")
    trains_privately = True
    ratio_name = "odds ratio"
    separation = "the classes are separable"

    def full_title(self, design: Design) -> str:
        """Call it multinomial if there are more than two classes."""
        return f"multinomial {self.title}" if design.classes > 2 else self.title

    def faults(self, job: BaseJob, settings: ModelSettings) -> Faults:
        """Refuse Firth's penalty beside another penalty or weights."""
        yield from super().faults(job, settings)
        if settings.firth and (settings.l2 or settings.class_weight or job.data.weights):
            yield "model.firth", "this does not go with l2, class_weight or data.weights; keep one of them"

    def check_limits(self, job: ResolvedJob, design: Design, rows: TableRows) -> None:
        """Also refuse the keys that need a single linear predictor, if there are more than two classes."""
        for key, value in (("model.firth", required(job.model).firth), ("data.offset", job.data.offset)):
            if value and design.classes > 2:
                raise JobError((key, "this is for a label of two classes; remove it"))
        super().check_limits(job, design, rows)

    def takes_large_tables(self, design: Design) -> bool:
        """With two classes, whose passes are sums over blocks of rows."""
        return design.classes == 2

    def separation_remedy(self, card: Card) -> str:
        """Offer Firth's penalty too, where it applies."""
        if card.design.classes > 2 or card.settings.class_weight or card.settings.l2 or card.job.data.weights:
            return super().separation_remedy(card)
        return "To have finite estimates, set model.firth or model.l2 (1 is usual), or merge rare levels."

    def fit_statistics(self, card: Card, opened: Opened) -> FitStatistics:
        """Read the log-likelihood, which the opened `fit` holds in units of `likelihood_unit`."""
        size = int(opened["size"])
        error_scale = math.sqrt(INVERSE_UNIT / size)
        warnings = _rare_events_warning(card, opened, error_scale) if opened["tallies"][0] > limits.ROWS else []
        return FitStatistics(error_scale, float(opened["fit"]) * likelihood_unit(size), warnings=warnings)


def _rare_events_warning(card: Card, opened: Opened, error_scale: float) -> list[str]:
    """Warn if the error of the smallest probabilities adds up to enough events to matter.

    That error has one sign in all rows. So it moves an estimate by up to its sum times the standard error of the
    standardised coefficient, counted in standard errors.
    """
    errors = opened["spread"][0] * error_scale
    is_estimated = (opened["kept"] > 0) & (opened["separated"][0] <= 0)
    of_intercept = errors[0] * float(opened["intercept_scale"]) * intercept_divisor(card)
    largest = max(errors[1:][is_estimated[1:]], default=of_intercept)
    move = _PROBABILITY_ERROR * opened["tallies"][0] * largest
    if move <= _NEGLIGIBLE_MOVE:
        return []
    return [
        "One class is so rare among so many rows, in all or part of the table, that rounding may have moved some "
        f"estimates by up to {move:.2f} standard errors, and their standard errors too. Nearly collinear features can "
        "cause this warning as well. Fit all rows of the rare class with a sample of the others, which changes "
        "only the intercept."
    ]
