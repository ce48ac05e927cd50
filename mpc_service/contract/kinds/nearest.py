"""`kind: nearest`: a text belongs to the class whose public examples are, on average, most like it."""

from collections.abc import Callable

import numpy as np

from mpc_service.contract.errors import Faults, JobError, required
from mpc_service.contract.job.design import SPAN, Design
from mpc_service.contract.job.resolved import ResolvedJob
from mpc_service.contract.job.sections import BaseJob, ModelSettings
from mpc_service.contract.kinds.layered import LayeredKind
from mpc_service.contract.models.cards import BASELINE, Card, encoded, network_layout
from mpc_service.contract.models.layers import Dense, Net

_SHARPNESS = 20  # From cosines to logits, as the text encoders were trained.


class NearestExamples(LayeredKind):
    """A nearest-centroid classifier on a public encoder's vectors, which is one dense layer."""

    name = "nearest"
    title = "baseline of public examples"
    label_types = ("binary", "category")
    keys = ("examples",)
    is_baseline = True

    def faults(self, job: BaseJob, settings: ModelSettings) -> Faults:
        """Require an evaluation, with one text as its only feature, and with examples."""
        if job.task != "evaluate":
            yield "task", "kind: nearest learns nothing from the rows; write task: evaluate"
        types = [feature.type for feature in (job.data.features or {}).values()]
        if types != ["text"] or job.data.interactions:
            yield "data.features", "kind: nearest takes one text, and nothing else"
        if not settings.examples or isinstance(settings.examples, list):
            yield "model.examples", "this is required; give each class a description, or a list of public examples"


def baseline_card(job: ResolvedJob) -> Card:
    """Make the baseline's card. It follows from the job alone, and each party works out its values."""
    design = Design.of(job)
    examples_by_class(job)
    return Card(id=BASELINE, job=job, net=Net(inputs=design.inputs, layers=[Dense(units=design.classes)]))


def examples_by_class(job: ResolvedJob) -> list[list[str]]:
    """List the example texts of each class, or raise a JobError if a class has none or a value is unknown."""
    design = Design.of(job)
    examples = required(required(job.model).examples)
    assert isinstance(examples, dict)
    key = job.data.key_of(required(job.data.label).column)
    classes = {key(value): place for place, values in enumerate(design.class_values) for value in values}
    grouped: list[list[str]] = [[] for _ in design.class_values]
    for value, texts in examples.items():
        if key(value) not in classes:
            raise JobError((f"model.examples.{value}", f"the label has no such value; use {', '.join(classes)}"))
        grouped[classes[key(value)]] += texts
    if lacking := [name for name, texts in zip(design.class_names, grouped, strict=True) if not texts]:
        raise JobError(("model.examples", f"every class needs one; add {', '.join(lacking)}"))
    return grouped


def baseline_words(card: Card, embed: Callable[[list[str]], np.ndarray]) -> bytes:
    """Compute the baseline's values as ring words. A class's weights are the direction of its examples' centroid."""
    centres = np.array([embed(texts).mean(0, np.float64) for texts in examples_by_class(card.job)])
    weights = _SHARPNESS * centres / np.linalg.norm(centres, axis=1, keepdims=True)
    scaling = {"means": np.zeros(1), "gains": np.full(1, 1 / SPAN)}
    return encoded(network_layout(card), scaling | {"weight:0": weights, "bias:0": np.zeros(len(weights))})
