"""An owner's part of a multiple imputation: its encoded rows, completed again and again in the clear.

Each feature is imputed as the model has it, so a derived column is a variable of its own. An interaction is worked out
from its completed factors. The predictors are all other features, the interactions that have no gaps, and the label.
"""

import functools
import hashlib
from typing import TYPE_CHECKING

import numpy as np

from mpc_service.common.reading.cells import Index
from mpc_service.contract import limits
from mpc_service.contract.job.design import SPAN, Survival
from mpc_service.contract.plan.changes import imputed_columns
from mpc_service.contract.plan.plan import Plan
from parties.learning.inputs import Floats, OwnRows, RowsInMemory
from parties.learning.local.survival import keys_in_the_clear

if TYPE_CHECKING:
    from parties.data.chained_equations import ChainedEquations


class SiteImputer:
    """Completes an owner's training rows. All its draws follow from `secret`, so a resumed job repeats them."""

    def __init__(self, plan: Plan, rows: OwnRows, secret: str) -> None:
        self._plan = plan
        self._secret = secret
        self._encoded = rows.encoded("training", slice(None))
        self._main_effects = len(plan.design.main_effects)  # Under Newton's method each group is one column.

    def donor_counts(self) -> Index:
        """Count the observed values of each of the `imputed_columns`. One without gaps counts as having plenty."""
        is_missing = np.isnan(self._encoded)
        places = {group.column: place for place, group in enumerate(self._plan.design.main_effects)}
        gaps = [is_missing[:, places[name]].sum() for name in imputed_columns(self._plan)]
        return np.array([len(is_missing) - count if count else limits.ROWS + 1 for count in gaps], np.int64)

    def filled_with_medians(self) -> OwnRows:
        """Give the rows with each gap at this owner's median. Its mean would follow an outlier, and mask that."""
        values = self._encoded[:, : self._main_effects].copy()
        for column in values.T:
            if (is_missing := np.isnan(column)).any():
                column[is_missing] = np.median(column[~is_missing])
        return self._with_main_effects(values)

    def completed(self, number: int) -> OwnRows:
        """Give the rows of one imputation."""
        if not np.isnan(self._encoded).any():
            return RowsInMemory(self._encoded)
        seed = int.from_bytes(hashlib.sha256(f"{self._secret} imputation {number}".encode()).digest())
        return self._with_main_effects(self._equations.completed(seed)[:, : self._main_effects])

    @functools.cached_property
    def _equations(self) -> "ChainedEquations":
        from parties.data.chained_equations import ChainedEquations  # It loads scikit-learn, which is slow.

        inputs = self._plan.design.inputs
        products = self._encoded[:, self._main_effects : inputs]
        complete_products = products[:, ~np.isnan(products).any(0)]
        label = label_predictors(self._plan, self._encoded[:, inputs:])
        return ChainedEquations(np.hstack([self._encoded[:, : self._main_effects], complete_products, label]))

    def _with_main_effects(self, main_effects: Floats) -> OwnRows:
        """Put in these encoded main effects, and their interactions."""
        design = self._plan.design
        origins, units = np.array([(group.origin, group.unit) for group in design.features]).T
        main = slice(self._main_effects)
        products = slice(self._main_effects, design.inputs)
        raw = main_effects * units[main] + origins[main]
        left, right = design.factor_columns
        completed = self._encoded.copy()
        completed[:, main] = main_effects
        completed[:, products] = (raw[:, left] * raw[:, right] - origins[products]) / units[products]
        return RowsInMemory(completed)


def label_predictors(plan: Plan, label: Floats) -> Floats:
    """Turn an encoded label into the columns by which it predicts the features.

    A count enters with its logarithm too. A time enters as its event and its cumulative hazard, beside any strata.
    """
    design = plan.design
    if survival := design.survival:
        events, hazards = nelson_aalen(survival, label / SPAN)
        return np.column_stack([events, hazards, label[:, survival.first_level :]])
    if design.label and plan.model.kind.predicts_logarithm:
        return np.column_stack([label, np.log1p(label * design.label.unit + design.label.origin)])
    return label


def nelson_aalen(survival: Survival, label: Floats) -> tuple[Floats, Floats]:
    """Give each row's event, and the Nelson-Aalen hazard of its stratum over the time that it was at risk."""
    exits, entries, events = keys_in_the_clear(survival, label)
    keys, counts = np.unique(exits[events > 0], return_counts=True)
    at_risk = np.searchsorted(np.sort(entries), keys) - np.searchsorted(np.sort(exits), keys)
    cumulative = np.append(0, np.cumsum(counts / at_risk))
    return events, cumulative[keys.searchsorted(exits, "right")] - cumulative[keys.searchsorted(entries, "right")]
