"""What the regressions have in common: Newton's method, and the way from its outputs to estimates in raw units."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar, Literal, NamedTuple

import numpy as np

from mpc_service.contract import limits
from mpc_service.contract.errors import Faults, JobError, required
from mpc_service.contract.job.design import Design
from mpc_service.contract.job.resolved import ResolvedJob
from mpc_service.contract.job.sections import BaseJob, ModelSettings, Training
from mpc_service.contract.kinds.base import TableRows
from mpc_service.contract.kinds.layered import LayeredKind
from mpc_service.contract.models.cards import TALLIES, Card, Opened, Output
from mpc_service.contract.models.estimates import Floats, add_ratio_intervals, estimates_table
from mpc_service.contract.models.fitted import FittedModel
from mpc_service.contract.models.hypotheses import Fit, Hypotheses, contrast_multipliers
from mpc_service.contract.models.layers import Net
from mpc_service.contract.models.scaling import (
    INVERSE_UNIT,
    absent_references,
    intercept_divisor,
    raw_scaling,
    unused_levels,
)

_FEW_CLUSTERS = 30


class FitStatistics(NamedTuple):
    """What a fit's outputs say about its precision."""

    error_scale: float  # What takes the opened `spread` to standard errors.
    log_likelihood: float
    degrees_of_freedom: float = math.inf
    warnings: Sequence[str] = ()


def newton_key(job: BaseJob) -> str | None:
    """Name a key of the job that only Newton's method can serve, if it has one."""
    settings = required(job.model)
    given = {
        "data.offset": job.data.offset,
        "data.weights": job.data.weights,
        "model.errors": settings.errors,
        "model.firth": settings.firth,
        "model.contrasts": settings.contrasts,
    }
    return next((key for key, value in given.items() if value), None)


class Regression(LayeredKind):
    """A regression with standard errors. One that trains privately can also be fitted by gradient descent.

    Attributes:
        has_intercept: Whether the model has an intercept to report.
        separation: Why a coefficient can lack a finite estimate, or None if none can.
    """

    keys: ClassVar[tuple[str, ...]] = ("errors", "contrasts", "heterogeneity", "site_estimates")
    has_intercept: ClassVar[bool] = True
    separation: ClassVar[str | None] = None

    def hypotheses(self, card: Card) -> Hypotheses:
        """Give the terms and contrasts that a fit by Newton's method tests."""
        return Hypotheses(card, self.has_intercept, self.thresholds(card.design))

    def thresholds(self, design: Design) -> list[str]:
        """Name any thresholds between classes. The intercept stands for the first, and the others follow the inputs."""
        return []

    def coefficient_names(self, design: Design) -> list[str]:
        """Name the parameters of one linear predictor, in the order in which the nodes hold them."""
        first, *later = self.thresholds(design) or ["intercept"]
        return [first, *design.input_names, *later]

    def newton_training(self, mode: Literal["shared", "federated"] | None) -> Training:
        """Give the default `training`, in which Newton's method stops as soon as it has converged."""
        return Training(mode=mode, iterations=limits.NEWTON_PASSES, early_stopping=True)

    def separation_remedy(self, card: Card) -> str:
        """Say how to get finite estimates."""
        if card.settings.l2:
            return "The penalty is too weak for this table. Raise model.l2 tenfold, or merge rare levels."
        return "To have finite estimates, set model.l2 (1 is usual) or merge rare levels."

    def divergence_remedy(self) -> str:
        """Say what to try when Newton's method has not converged, for no cause that is known."""
        return "Raise training.iterations, narrow the ranges of features with far outliers, or set model.l2."

    @abstractmethod
    def fit_statistics(self, card: Card, opened: Opened) -> FitStatistics:
        """Read the scale of the model-based standard errors, and the log-likelihood."""

    def label_scaling(self, card: Card, opened: Opened) -> tuple[float, float]:
        """Give the centre and the inverse scale under which the linear predictor was fitted."""
        return 0, 1

    def sandwich(self, card: Card, opened: Opened, statistics: FitStatistics) -> FitStatistics:
        """Replace the model-based scale by that of robust or cluster-robust standard errors."""
        scale = 2 * math.sqrt(self.cluster_correction(card, opened) / float(opened["size"]))
        return statistics._replace(error_scale=scale * INVERSE_UNIT)

    def cluster_correction(self, card: Card, opened: Opened) -> float:
        """Give the small-sample correction of a clustered variance, as statsmodels has it. HC0 has none."""
        if not card.job.data.group:
            return 1
        groups = int(opened["groups"])
        rows = opened["tallies"][0]
        coefficients = (opened["kept"] > 0).sum() * len(opened["spread"])
        return float(groups / (groups - 1) * (rows - 1) / max(1, rows - coefficients))

    def faults(self, job: BaseJob, settings: ModelSettings) -> Faults:
        """Refuse the keys of gradient descent if this kind cannot be fitted that way."""
        if job.trains and job.training.asks_for_descent and not self.trains_privately:
            yield "training", f"kind: {self.name} is fitted by Newton's method; give at most iterations"
        if job.trains and job.privacy and (key := newton_key(job)):
            yield key, "private training lacks this; remove it"

    def suits_newton(self, design: Design, rows: int) -> bool:
        """Whether a table is within the limits of Newton's method."""
        columns = 1 + design.inputs
        class_pairs = math.comb(design.classes, 2) if design.classes > 2 else 0  # Two have the limits of any job.
        return (
            design.classes <= limits.NEWTON_CLASSES
            and columns * max(1, design.classes - 1) <= limits.NEWTON_PARAMETERS
            and rows * class_pairs <= limits.NEWTON_PAIR_CELLS
            and rows * class_pairs * columns <= limits.NEWTON_MULTINOMIAL_CELLS
        )

    def check_limits(self, job: ResolvedJob, design: Design, rows: TableRows) -> None:
        """Check the limits that Newton's method has besides, and that the contrasts are of this design."""
        contrast_multipliers(job, design, self.has_intercept)
        if job.data.weight_column and job.data.weight_column.range[1] <= 0:
            raise JobError(("data.weights", "weights are above 0; name a column that has such"))
        if not job.training.iterations or self.suits_newton(design, rows.pooled):
            return
        if self.trains_privately:
            raise JobError(("training.iterations", "the job is too large for Newton's method; remove this key"))
        message = f"kind: {self.name} takes fewer than {limits.NEWTON_PARAMETERS} inputs; use fewer"
        raise JobError(("data.features", message))

    def default_training(self, job: ResolvedJob, rows: int, net: Net | None) -> tuple[Training, list[str]]:
        """Choose Newton's method wherever it applies."""
        if job.training.iterations:
            return job.training, []
        reason = self._reason_for_descent(job, rows)
        if not reason:
            return self.newton_training(job.training.mode), []
        training, notes = super().default_training(job, rows, net)
        method = f"Fitted by gradient descent, approximately and without standard errors, because {reason}."
        return training, [method, *notes]

    def _reason_for_descent(self, job: ResolvedJob, rows: int) -> str | None:
        settings = required(job.model)
        if job.training.asks_for_descent or settings.id:
            return "the job sets one of its keys, or goes on from a model"
        if self.trains_privately and job.data.embedded:
            return "an embedding has hundreds of inputs with no meaning of their own"
        if self.trains_privately and not self.suits_newton(Design.of(job), rows):
            return "it is too large for Newton's method"
        return None

    def further_findings(self, card: Card) -> dict[str, Output]:
        """Lay out what the standard errors and the log-likelihood follow from, after Newton's method."""
        if not card.by_newton:
            return {}
        if required(card.net).scores != self.predictors(card.design):
            raise JobError(("model", f"its layer does not have the linear predictors of kind: {self.name}"))
        columns = len(self.coefficient_names(card.design))
        coefficients = (self.predictors(card.design), columns)
        findings = {
            "tallies": Output((len(TALLIES),)),
            "size": Output(()),
            "kept": Output((columns,)),
            "spread": Output(coefficients, 40),
            "intercept_scale": Output((), 40),
            "fit": Output((), 40),
        }
        if card.job.data.group:
            findings["groups"] = Output(())
        if self.separation:
            findings["separated"] = Output(coefficients)
        return findings | self.hypotheses(card).findings

    def training_faults(self, card: Card) -> dict[str, tuple[int, ...]]:
        """Name the flags of Newton's method: a singular table, one cluster, an absent class, and why it failed."""
        if not card.by_newton:
            return super().training_faults(card)
        faults: dict[str, tuple[int, ...]] = {"collinear": ()}
        if card.job.data.group:
            faults["groups"] = ()
        if card.job.data.weights:
            faults["weights"] = (2,)
        if card.design.classes:
            faults["class"] = (card.design.classes,)
        if self.separation:
            faults["newton"] = ()
        if self.separation and card.format >= 2:
            faults |= {"outlier": (len(card.design.features),), "separation": ()}
        return faults

    def disclosure(self, card: Card) -> str:
        """Tell an owner what a release opens, which includes standard errors after Newton's method."""
        if not card.by_newton:
            return super().disclosure(card)
        count = self.shape(card).parameters
        coefficients = f"The model's {count:,} coefficients, with their standard errors and how well they fit."
        return " ".join([coefficients, *self.hypotheses(card).disclosure()])

    def summarise(self, fitted: FittedModel, card: Card, opened: Opened) -> list[str]:
        """Add the coefficients in the units of the raw columns and, after Newton's method, the inference on them."""
        design = card.design
        names = np.array(self.coefficient_names(design))
        values = self._raw_coefficients(card, opened)
        is_shown = np.zeros(len(names), bool)
        is_shown[: 1 + design.inputs] = [self.has_intercept, *~unused_levels(card, opened)[design.input_groups]]
        if card.job.data.has_fixed_term:
            is_shown[1] = False

        fit = None
        warnings: list[str] = []
        if card.by_newton:
            statistics = self._final_statistics(card, opened)
            fit = self._fit(card, opened, values, statistics)
            warnings += statistics.warnings
            if card.job.data.group:
                fitted.groups = int(opened["groups"])
            fitted.log_likelihood = statistics.log_likelihood
            fitted.redundant = names[is_shown & ~fit.is_kept[0]].tolist()
            fitted.separated = names[fit.is_separated.any(0) & fit.is_kept[0]].tolist()
            fitted.converged = not fitted.separated

        tables = []
        for place, row in enumerate(values):
            errors = fit.errors[place, is_shown] if fit else None
            degrees_of_freedom = fit.degrees_of_freedom if fit else math.inf
            shown_names = names[is_shown].tolist()
            table = estimates_table(shown_names, row[is_shown], errors, degrees_of_freedom, bool(self.ratio_name))
            if fit and card.format >= 4:
                add_ratio_intervals(table, names[fit.is_separated[place]].tolist())
            tables.append(table)
        if len(tables) > 1:
            fitted.classes = dict(zip(design.class_names[1:], tables, strict=True))
        else:
            for field, value in tables[0]:
                setattr(fitted, field, value)
        if card.format >= 4:
            fitted.references = design.references or None
            warnings += _replace_absent_references(fitted, card, opened)
        warnings += self._caveats(fitted, card)
        if fit and card.format >= 4:
            warnings += self.hypotheses(card).summarise(fitted, opened, fit)
        return warnings

    def _final_statistics(self, card: Card, opened: Opened) -> FitStatistics:
        """The fit's statistics, with the scale of the standard errors that the job asks for."""
        statistics = self.fit_statistics(card, opened)
        if card.has_sandwich_errors:
            statistics = self.sandwich(card, opened, statistics)
        if card.job.data.incomplete != "multiple":
            return statistics
        # Errors that are pooled from several fits already hold each fit's own scale.
        _, inverse_scale = self.label_scaling(card, opened)
        scale = math.sqrt(self.cluster_correction(card, opened) / float(opened["size"])) / inverse_scale
        return statistics._replace(error_scale=scale)

    def _fit(self, card: Card, opened: Opened, values: Floats, statistics: FitStatistics) -> Fit:
        _, label_inverse_scale = self.label_scaling(card, opened)
        return Fit(
            values=values,
            errors=_unscaled_errors(card, opened) * statistics.error_scale,
            is_kept=np.broadcast_to(opened["kept"] > 0, values.shape),
            is_separated=opened["separated"] > 0 if self.separation else np.zeros(values.shape, bool),
            degrees_of_freedom=statistics.degrees_of_freedom,
            correction=self.cluster_correction(card, opened),
            label_scale=1 / label_inverse_scale,
        )

    def _raw_coefficients(self, card: Card, opened: Opened) -> Floats:
        """A row for each class but the first, or else one row. Each has the intercept first."""
        groups = card.design.input_groups
        centres, inverse_scales = raw_scaling(card, opened)
        label_centre, label_inverse_scale = self.label_scaling(card, opened)
        slopes = opened["weight:0"] * inverse_scales[groups] / label_inverse_scale
        if card.job.data.has_fixed_term:
            slopes[:, 0] = 1
        intercepts = opened["bias:0"] / label_inverse_scale + label_centre - slopes @ centres[groups]
        values = np.column_stack([intercepts, slopes])
        if "thresholds" in opened:
            return np.append(values, [opened["thresholds"]], axis=1)
        if len(values) == card.design.classes:
            return np.asarray(values[1:] - values[0])
        return values

    def _caveats(self, fitted: FittedModel, card: Card) -> Iterator[str]:
        if fitted.groups and fitted.groups < _FEW_CLUSTERS:
            yield f"With only {fitted.groups} groups, clustered standard errors tend to be too small."
        if fitted.redundant:
            yield (
                f"Left out as constant, or as redundant beside earlier columns: {', '.join(fitted.redundant)}. "
                "Each has the coefficient 0."
            )
        if fitted.separated:
            yield (
                f"No finite estimate exists for {', '.join(fitted.separated)}, because {self.separation} there. "
                f"Those figures show only a direction. {self.separation_remedy(card)}"
            )
        if fitted.separated and card.job.data.weight_column:
            yield (
                "A coefficient that rests on a few events with tiny weights looks separated too. If one of those does, "
                "raise the bottom of the range of data.weights."
            )
        if card.by_newton and (card.job.data.weights or card.settings.class_weight):
            yield (
                "The weights are scaled to a mean of 1 and taken as sampling weights, not as frequencies, so the "
                "standard errors are robust ones. Any metrics are unweighted."
            )
        if card.job.privacy:
            yield "Noise and clipping shift these coefficients, so they have no standard errors."


def _replace_absent_references(fitted: FittedModel, card: Card, opened: Opened) -> list[str]:
    """Name the level that takes the place of a reference level that no row has, and warn of it.

    The other levels' indicators then add up to 1, so the last is redundant and the rest are compared with it. Under a
    penalty or gradient descent none is redundant, and no level takes that place.
    """
    warnings = []
    for column, levels in absent_references(card, opened).items():
        references = required(fitted.references)
        absent = references[column]
        outcome = "no coefficient is a comparison with it"
        if len(levels) > 1 and levels[-1] in fitted.redundant:
            references[column] = levels[-1].removeprefix(f"{column}=")
            outcome = "the last level that has rows takes its place"
        warnings.append(
            f"No fitted row has {column}={absent}, the reference level, so {outcome}. "
            "Name a reference level that the rows have."
        )
    return warnings


def _unscaled_errors(card: Card, opened: Opened) -> Floats:
    """The standard errors in raw units, over the kind's error scale. That of a redundant column is NaN."""
    _, inverse_scales = raw_scaling(card, opened)
    intercept_scale = opened["intercept_scale"] * intercept_divisor(card)
    errors = opened["spread"].copy()
    errors[:, : 1 + card.design.inputs] *= [intercept_scale, *inverse_scales[card.design.input_groups]]
    errors[:, opened["kept"] <= 0] = np.nan
    return np.asarray(errors)
