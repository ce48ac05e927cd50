"""Fitting and scoring boosted trees."""

from typing import Any

from mpc_service.contract.kinds.trees import BoostedTrees, TreeSettings
from mpc_service.contract.models.cards import Card
from mpc_service.contract.plan.plan import Plan
from parties.learning.learner import Fitting, Learner, Scorer
from parties.learning.table.pooled import Outputs
from parties.learning.trees.boosting import Boosting
from parties.learning.trees.forest import Forest, median_splits
from parties.tensor import SecretTensor


class TreesLearner(Learner):
    """Trains by gradient boosting on secret bins."""

    kinds = (BoostedTrees,)

    def fit(self, fitting: Fitting) -> Outputs:
        """Bin the features, and grow the trees."""
        with fitting.timed:
            return Boosting(fitting.plan, fitting.table, fitting.progress).train()

    def scorer(self, card: Card, values: Outputs) -> Scorer:
        """Send the rows down the trees."""
        return Forest(card, values)

    def typical_inputs(self, card: Card, values: Outputs) -> SecretTensor:
        """Take each number's median split, since trees keep no means. An indicator is not set."""
        return median_splits(card.design, values)

    def reference_model(self, plan: Plan, seed: int) -> Any:
        """Use histogram boosting with the job's settings."""
        from sklearn import ensemble  # Only the audit needs it, and it is slow to import.

        settings = TreeSettings.of(plan.model.settings)
        if plan.design.classes:
            estimator = ensemble.HistGradientBoostingClassifier
        else:
            estimator = ensemble.HistGradientBoostingRegressor
        return estimator(
            max_iter=settings.trees,
            max_depth=settings.depth,
            learning_rate=settings.learning_rate,
            min_samples_leaf=settings.leaf_rows,
            early_stopping=False,
            random_state=seed,
        )
