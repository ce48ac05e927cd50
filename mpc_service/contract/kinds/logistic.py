"""`kind: logistic`: binary and multinomial logistic regression."""

import math

from mpc_service.contract.errors import Faults, JobError, required
from mpc_service.contract.job.design import Design
from mpc_service.contract.job.resolved import ResolvedJob
from mpc_service.contract.job.sections import BaseJob, ModelSettings
from mpc_service.contract.kinds.base import TableRows
from mpc_service.contract.kinds.regression import FitStatistics, Regression
from mpc_service.contract.models.cards import Card, Opened
from mpc_service.contract.models.scaling import INVERSE_UNIT


class LogisticRegression(Regression):
    """Logistic regression, with the first class as the reference."""

    name = "logistic"
    title = "logistic regression"
    label_types = ("binary", "category")
    keys = (*Regression.keys, "firth")
    trains_privately = True
    ratio_name = "odds ratio"
    separation = "the classes are separable"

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

    def separation_remedy(self, card: Card) -> str:
        """Offer Firth's penalty too, where it applies."""
        if card.design.classes > 2 or card.settings.class_weight or card.settings.l2 or card.job.data.weights:
            return super().separation_remedy(card)
        return "To have finite estimates, set model.firth or model.l2 (1 is usual), or merge rare levels."

    def fit_statistics(self, card: Card, opened: Opened) -> FitStatistics:
        """Read the log-likelihood, which the opened `fit` holds as it is."""
        return FitStatistics(math.sqrt(INVERSE_UNIT / float(opened["size"])), float(opened["fit"]))
