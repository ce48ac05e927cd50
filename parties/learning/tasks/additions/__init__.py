"""What the nodes compute for each addition of `contract.tasks.additions`, by its key."""

from collections.abc import Callable

from mpc_service.contract.tasks.additions.folds import Folds
from mpc_service.contract.tasks.additions.heterogeneity import SiteHeterogeneity
from mpc_service.contract.tasks.additions.imputation import MultipleImputation
from mpc_service.contract.tasks.additions.propensity import PropensityWeighting
from parties.learning.evaluation.scoring import Scored
from parties.learning.table.pooled import Outputs
from parties.learning.tasks.additions import folds, heterogeneity, imputation, propensity
from parties.learning.tasks.fitting import Fit
from parties.learning.tasks.steps import CheckedRows, Work

# For an addition that replaces the fit: what fits the job's model.
FITTERS: dict[str, Callable[[Work, CheckedRows], Fit]] = {
    PropensityWeighting.key: propensity.fit,
    MultipleImputation.key: imputation.fit,
}

# For one that takes the place of a holdout: what predicts the rows that the metrics are of, and gives its outputs.
SCORERS: dict[str, Callable[[Work, CheckedRows, Fit], tuple[Scored, Outputs]]] = {Folds.key: folds.cross_validate}

# For any other: what gives its outputs, once the model has been fitted.
FOLLOWERS: dict[str, Callable[[Work, CheckedRows, Fit], Outputs]] = {SiteHeterogeneity.key: heterogeneity.follow}
