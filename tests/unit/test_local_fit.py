"""The start of Newton's method, from the owners' own fits."""

import numpy as np
import statsmodels.api as sm

from parties.learning.local.local_fit import class_pairs, local_expansion, logistic_correction, multinomial_model


def test_the_correction_brings_the_start_of_fifty_owners_near_the_pooled_fit():
    random = np.random.default_rng(0)
    inputs = sm.add_constant(random.normal(size=(10_000, 6)))
    label = (inputs[:, 1] - inputs[:, 2] - 1 + random.logistic(size=10_000) > 0).astype(int)
    pooled = sm.Logit(label, inputs).fit(disp=0)
    pairs, pattern = class_pairs(2)

    def standard_errors_off(is_corrected):
        gradient, hessian = 0, 0
        for owner in range(50):
            basis, factor = np.linalg.qr(inputs[owner::50])
            model = multinomial_model(basis, np.eye(2)[label[owner::50]], pairs)
            correction = logistic_correction(basis, 1 / 50) if is_corrected else None
            at_zero, (gram,) = local_expansion(model, pattern, basis.shape, correction)
            gradient = gradient + factor.T @ at_zero[:, 0]
            hessian = hessian + factor.T @ gram @ factor
        return np.abs((np.linalg.solve(hessian, gradient) - pooled.params) / pooled.bse).max()

    assert standard_errors_off(is_corrected=True) < 0.4 < 1.2 < standard_errors_off(is_corrected=False)
