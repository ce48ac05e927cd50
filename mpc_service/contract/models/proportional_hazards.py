"""The test of proportional hazards: what a Cox model's release opens for it, and the tests that follow.

`parties.learning.glm.proportional_hazards` works the statistics out.
"""

from mpc_service.contract.models.cards import Card, Opened, Output
from mpc_service.contract.models.estimates import chi_square_test
from mpc_service.contract.models.fitted import ChiSquareTest, FittedModel
from mpc_service.contract.models.hypotheses import WALD_UNIT, estimated_terms

GLOBAL = "GLOBAL"
TRENDS = "trends"  # The root of each test's statistic, over WALD_UNIT and the padded size.
TRENDS_RESOLVED = "trends_resolved"
_LEVEL = 0.05  # A global test below this gets a warning.


def tested_terms(card: Card) -> dict[str, list[int]]:
    """Give the columns of each term and then of all together, or nothing if the model is not tested.

    A job with a formula is tested unless it says otherwise, or has estimates to which the score test does not apply.
    """
    settings = card.settings
    is_wanted = settings.proportional_hazards
    if is_wanted is None:
        is_wanted = bool(card.job.formula) and not settings.l2 and card.job.data.incomplete != "multiple"
    terms = estimated_terms(card)
    if not (is_wanted and terms and card.format >= 4):
        return {}
    by_name = {f"`{name}`" if name == GLOBAL else name: columns for name, columns in terms.items()}
    return by_name | {GLOBAL: [column for columns in terms.values() for column in columns]}


def trend_findings(card: Card) -> dict[str, Output]:
    """Lay out what the tests follow from."""
    count = len(tested_terms(card))
    return {TRENDS: Output((count,), 40), TRENDS_RESOLVED: Output((count,))} if count else {}


def add_trend_tests(fitted: FittedModel, card: Card, opened: Opened) -> list[str]:
    """Add any tests to a result, and give the warnings that go with them."""
    terms = tested_terms(card)
    if not terms:
        return []
    is_kept = opened["kept"] > 0
    is_separated = (opened["separated"][0] > 0) & is_kept
    tests = {}
    for (name, columns), root, is_resolved in zip(terms.items(), opened[TRENDS], opened[TRENDS_RESOLVED], strict=True):
        count = int(is_kept[columns].sum())
        if count and is_resolved and not is_separated[columns].any():
            tests[name] = chi_square_test(float(root**2 * WALD_UNIT * opened["size"]), count)
        else:
            tests[name] = ChiSquareTest(chi2=None, df=count, p=None)
    fitted.proportional_hazards = tests
    fitted.time_transform = "km"

    warnings = []
    if untested := [name for name, test in tests.items() if test.p is None]:
        warnings.append(
            f"There is no test of proportional hazards for {', '.join(untested)}. It needs finite estimates, of inputs "
            "that vary among those at risk at several event times."
        )
    if (p := tests[GLOBAL].p) is not None and p < _LEVEL:
        warnings.append(
            f"The hazards do not look proportional (global p = {p:.2g}), so a hazard ratio may be an average over "
            "time. See which terms fail the test, and consider making them strata."
        )
    if card.has_sandwich_errors:
        warnings.append(
            "The test of proportional hazards uses the model's own variance, as R's cox.zph does. It makes no "
            "allowance for clusters or sampling weights, under which its p-values can be too small."
        )
    return warnings
