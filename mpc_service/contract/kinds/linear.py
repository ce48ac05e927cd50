"""`kind: linear`: least squares."""

import math
from typing import Literal

import numpy as np

from mpc_service.contract.errors import Faults
from mpc_service.contract.job.design import Design
from mpc_service.contract.job.sections import BaseJob, ModelSettings, Training
from mpc_service.contract.kinds.regression import FitStatistics, Regression
from mpc_service.contract.models.cards import Card, Opened
from mpc_service.contract.models.scaling import raw_scaling, table_precision


class LinearRegression(Regression):
    """Linear regression, with t tests. It is fitted to the standardised label."""

    name = "linear"
    title = "linear regression"
    label_types = ("number",)
    trains_privately = True
    is_least_squares = True

    def newton_training(self, mode: Literal["shared", "federated"] | None) -> Training:
        """Take one step to solve the normal equations, and a second to correct its rounding."""
        return Training(mode=mode, iterations=2)

    def faults(self, job: BaseJob, settings: ModelSettings) -> Faults:
        """Also refuse early stopping, since no step passes over the rows."""
        yield from super().faults(job, settings)
        if job.training.early_stopping:
            yield "training.early_stopping", "least squares needs no passes over the rows; remove this"

    def takes_large_tables(self, design: Design) -> bool:
        """Always: the fit needs only sums that the owners take in the clear."""
        return True

    def label_scaling(self, card: Card, opened: Opened) -> tuple[float, float]:
        """Give the label's centre and inverse scale, since it is standardised like a feature."""
        centres, inverse_scales = raw_scaling(card, opened)
        return centres[-1], inverse_scales[-1]

    def fit_statistics(self, card: Card, opened: Opened) -> FitStatistics:
        """Derive the scale of the errors and the log-likelihood from the residual sum of squares."""
        rows = opened["tallies"][0]
        size = float(opened["size"])
        _, inverse_scale = self.label_scaling(card, opened)
        squares = max(float(opened["fit"]), 2.0**-40) * size
        degrees_of_freedom = max(1, rows - (opened["kept"] > 0).sum())
        return FitStatistics(
            error_scale=math.sqrt(squares / degrees_of_freedom / size) / inverse_scale,
            log_likelihood=-rows / 2 * (math.log(2 * math.pi * squares / rows / inverse_scale**2) + 1),
            degrees_of_freedom=degrees_of_freedom,
            warnings=_rounding_warning(card, opened, squares / rows, size / rows),
        )

    def sandwich(self, card: Card, opened: Opened, statistics: FitStatistics) -> FitStatistics:
        """Use robust errors. With clusters there is one degree of freedom fewer than there are clusters."""
        _, inverse_scale = self.label_scaling(card, opened)
        scale = 2 * math.sqrt(self.cluster_correction(card, opened) / float(opened["size"]))
        degrees_of_freedom = int(opened["groups"]) - 1 if card.job.data.group else statistics.degrees_of_freedom
        return statistics._replace(error_scale=scale / inverse_scale, degrees_of_freedom=degrees_of_freedom)


def _rounding_warning(card: Card, opened: Opened, variance: float, padding: float) -> list[str]:
    """Rounding acts as noise on the label. It matters once it is within a fiftieth of the residuals."""
    weights = np.append(opened["weight:0"][0], 1)
    steps = np.maximum(2.0 ** -table_precision(card, int(opened["size"])), opened["gains"] * 2.0**-32)
    in_table = float(((weights * steps) ** 2).sum()) * 50**2 / 6
    in_solver = float((weights**2).sum()) * padding * 2.0**-40 * 50
    if variance > max(in_table, in_solver):
        return []
    return [
        "The fit is exact to near the limit of the arithmetic, so rounding shows in its standard errors, p-values and "
        "log-likelihood. Check whether the features determine the label, and whether a range is far wider than needed."
    ]
