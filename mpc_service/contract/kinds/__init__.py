"""The registry of model kinds. docs/add-a-model.md shows how to add one."""

from mpc_service.contract.errors import JobError
from mpc_service.contract.kinds.base import ModelKind, ModelShape
from mpc_service.contract.kinds.cnn import ConvolutionalNetwork
from mpc_service.contract.kinds.cox import CoxRegression
from mpc_service.contract.kinds.language import LanguageModel
from mpc_service.contract.kinds.layered import AffineScores, LayeredKind
from mpc_service.contract.kinds.linear import LinearRegression
from mpc_service.contract.kinds.logistic import LogisticRegression
from mpc_service.contract.kinds.mlp import MultilayerPerceptron
from mpc_service.contract.kinds.nearest import NearestExamples
from mpc_service.contract.kinds.negative_binomial import NegativeBinomialRegression
from mpc_service.contract.kinds.onnx import ImportedNetwork
from mpc_service.contract.kinds.ordinal import OrdinalRegression
from mpc_service.contract.kinds.poisson import PoissonRegression
from mpc_service.contract.kinds.regression import Regression
from mpc_service.contract.kinds.trees import BoostedTrees
from mpc_service.contract.models.cards import Card, Opened, encoded
from mpc_service.contract.models.hypotheses import Hypotheses

# The first kind that can learn a type of label is the default for it.
KINDS: dict[str, ModelKind] = {
    kind.name: kind
    for kind in [
        LinearRegression(),
        LogisticRegression(),
        OrdinalRegression(),
        PoissonRegression(),
        NegativeBinomialRegression(),
        CoxRegression(),
        BoostedTrees(),
        MultilayerPerceptron(),
        ConvolutionalNetwork(),
        ImportedNetwork(),
        NearestExamples(),
        LanguageModel(),
    ]
}


def kind_named(name: str | None) -> ModelKind:
    """Look up a kind, and refuse one that this release lacks."""
    if name not in KINDS:
        raise JobError(("model.kind", f"this version has no such kind; use one of {', '.join(KINDS)}"))
    return KINDS[name]


def kind_of(card: Card) -> ModelKind:
    """The kind of a model."""
    return kind_named(card.settings.kind)


def model_shape(card: Card) -> ModelShape:
    """The sizes and layouts of a model's values."""
    return kind_of(card).shape(card)


def hypotheses_of(card: Card) -> Hypotheses:
    """The terms and contrasts that a regression tests."""
    kind = kind_of(card)
    assert isinstance(kind, Regression)
    return kind.hypotheses(card)


def affine_scores_of(card: Card, values: Opened) -> AffineScores:
    """The weights and biases of a model whose scores are an affine function of its inputs."""
    kind = kind_of(card)
    assert isinstance(kind, LayeredKind)
    return kind.affine_scores(card, values)


def kinds_for(label_type: str) -> list[ModelKind]:
    """The kinds that can be trained on a type of label, with the default first."""
    return [kind for kind in KINDS.values() if label_type in kind.label_types and not kind.is_baseline]


def words_of(card: Card, values: Opened) -> bytes:
    """Encode a model's values as the ring words in which it is stored."""
    return encoded(model_shape(card).values, values)
