"""Standardising a caller's rows under a model's secret means and scales, in few rounds."""

import numpy as np

from mpc_service.contract.models.cards import LOG_CODE_SCALE, MISSING_INPUT
from mpc_service.contract.models.scaling import UNUSED_MEAN
from mpc_service.contract.plan.endpoint import INPUT_PRECISION, VALUE_PRECISION, Endpoint
from parties.learning.table.pooled import Outputs
from parties.learning.table.pooling import STANDARDISED_BOUND
from parties.learning.table.range_guard import reach_of
from parties.tensor import SecretTensor, linear, padded

_FINE_PRECISION = 30  # For an affine model, whose weights can be large. It costs such a model no further round.


class Standardiser:
    """Takes the vectors of `contract.models.query_inputs` to a model's inputs. All that can be is worked out once."""

    def __init__(self, endpoint: Endpoint, values: Outputs) -> None:
        card = endpoint.card
        design = card.design
        cases = endpoint.inputs.cases
        means = values["means"][: len(design.features)]
        inverse_scales = values["gains"][: len(design.features)]
        self._input_groups = design.input_groups
        self._first_cases = np.flatnonzero(np.diff(endpoint.inputs.case_groups, prepend=-1))
        self._precision = _FINE_PRECISION if endpoint.plan.model.kind.is_affine(card) else INPUT_PRECISION
        self._inverse_scales = inverse_scales.masked()[self._input_groups]

        # A case is imputed if any of its one or two missing levels is unused. The last place stands for no level.
        is_used = padded(means.abs().lt(UNUSED_MEAN).at(0).neg(), [(0, 1)]) + 1
        first, second = np.array([(*case.missing, -1, -1)[:2] for case in cases]).T
        self._is_kept = (is_used[first] * is_used[second]).masked()
        offsets = means[endpoint.inputs.case_groups].neg() + np.array([case.value for case in cases])
        self._offsets = (offsets * self._is_kept).at(VALUE_PRECISION).masked()

        is_log_coded = np.array([group.is_log_coded for group in design.features])[self._input_groups]
        is_number = ~np.array([group.is_indicator for group in design.features])[self._input_groups]
        self._log_code_scales = LOG_CODE_SCALE * is_log_coded
        self._missing_marks = MISSING_INPUT * (is_number & endpoint.plan.model.kind.keeps_missing_values)

        self._checked = np.flatnonzero(np.isin(self._input_groups, endpoint.checked_groups))
        if len(self._checked):
            self._reach = reach_of(inverse_scales[endpoint.checked_groups]).masked()

    def __call__(self, values: SecretTensor, cases: SecretTensor) -> tuple[SecretTensor, SecretTensor | None]:
        """Give the inputs, and a flag for each of `Endpoint.checked_groups` that says whether its value is too far."""
        cases = cases.masked()
        centred = (values + self._by_input(cases.mul(self._offsets, bound=1))).masked()
        inputs = centred.mul(self._inverse_scales, bound=STANDARDISED_BOUND).at(self._precision)
        if self._log_code_scales.any():
            inputs = inputs + (values * self._log_code_scales).at(self._precision)
        if self._missing_marks.any():
            inputs = inputs + (self._by_input(cases * self._is_kept).neg() + 1) * self._missing_marks
        if not len(self._checked):
            return inputs, None
        numbers = centred[:, self._checked].unsqueeze(0)
        is_below = SecretTensor.cat([numbers + self._reach, numbers - self._reach]).lt(0).at(0)
        return inputs, is_below[0] - is_below[1] + 1

    def _by_input(self, by_case: SecretTensor) -> SecretTensor:
        """Add up each group's cases, of which at most one is set, and give the sum to each of its inputs."""
        return linear(by_case, lambda ring: np.add.reduceat(ring, self._first_cases, axis=1)[:, self._input_groups])
