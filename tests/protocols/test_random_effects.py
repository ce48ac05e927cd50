"""The meta-analysis on shares, against metafor."""

import numpy as np
import pytest
from support.cluster import secret
from support.r import run_r

from parties.learning.glm import random_effects
from parties.learning.local.heterogeneity import ABSENT

# The sites' estimates and standard errors. A site without an estimate has NaN.
CASES = {
    "alike": ([0.5, 0.52, 0.48, 0.5], [0.2, 0.3, 0.25, 0.4]),
    "different": ([1.9, 2.8, 0.3, 0.9], [0.3, 0.35, 0.7, 0.4]),
    "one absent": ([1.0, np.nan, -1.0, 0.2], [0.3, np.nan, 0.2, 0.5]),
    "one dominates": ([3.0, 1.0, -2.0, 9.0], [1e-3, 0.5, 1.0, 300.0]),
    "far apart": ([80.0, -70.0, 10.0, 0.0], [0.01, 0.01, 0.02, 0.05]),
}
UNITS = {"alike": 1e-30, "different": 1.0, "one absent": 1e40, "one dominates": 1.0, "far apart": 1.0}


@pytest.mark.slow
def test_sites_are_pooled_as_metafor_pools_them_in_any_unit(clusters):
    def program():
        pooled = {}
        for name, (estimates, errors) in CASES.items():
            z = np.nan_to_num(np.divide(estimates, errors))
            log_errors = np.nan_to_num(np.log(np.multiply(errors, UNITS[name])), nan=ABSENT)
            count = secret([np.isfinite(errors).sum()], 0)[0]
            pooled[name] = list(random_effects.pool(secret(z, 40), secret(log_errors, 40), count))
        return pooled

    found = clusters(2).compute(program)

    def vector(values):
        return f"c({', '.join(str(value) for value in values if np.isfinite(value))})"

    fits = [f"metafor::rma({vector(y)}, sei = {vector(s)}, method = 'DL')" for y, s in CASES.values()]
    expected = run_r(f"lapply(list({', '.join(fits)}), function(fit) c(fit$zval, fit$se, fit$tau2, fit$QE))")
    for (name, (z, log_error, log_tau2, q)), oracle in zip(found.items(), expected, strict=True):
        unit = UNITS[name]
        ours = [z, np.exp(log_error) / unit, np.exp(log_tau2) / unit**2, q * random_effects.Q_UNIT]
        np.testing.assert_allclose(ours, oracle, rtol=1e-3, atol=1e-6, err_msg=name)
