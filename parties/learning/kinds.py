"""The registry of learners. With `contract.kinds`, it joins the two halves of each model kind."""

from mpc_service.contract.kinds import kind_of
from mpc_service.contract.models.cards import Card
from parties.learning.glm.cox import CoxLearner
from parties.learning.glm.linear import LinearLearner
from parties.learning.glm.logistic import LogisticLearner
from parties.learning.glm.negative_binomial import NegativeBinomialLearner
from parties.learning.glm.ordinal import OrdinalLearner
from parties.learning.glm.poisson import PoissonLearner
from parties.learning.learner import Learner
from parties.learning.nn.learner import NetworkLearner
from parties.learning.trees.learner import TreesLearner

LEARNERS: dict[str, Learner] = {
    kind.name: learner
    for learner in [
        LinearLearner(),
        LogisticLearner(),
        OrdinalLearner(),
        PoissonLearner(),
        NegativeBinomialLearner(),
        CoxLearner(),
        TreesLearner(),
        NetworkLearner(),
    ]
    for kind in learner.kinds
}


def learner_of(card: Card) -> Learner:
    """The learner for a model's kind."""
    return LEARNERS[kind_of(card).name]
