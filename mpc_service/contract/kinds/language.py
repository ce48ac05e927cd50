"""`kind: language`: a public causal language model, fine-tuned with LoRA by federated DP-SGD."""

import math
from typing import Any, ClassVar

from mpc_service.contract import limits
from mpc_service.contract.errors import Faults, JobError, required
from mpc_service.contract.job.design import Design
from mpc_service.contract.job.resolved import ResolvedJob
from mpc_service.contract.job.sections import BaseJob, ModelSettings, Training
from mpc_service.contract.kinds.base import ModelKind, ModelShape, TableRows
from mpc_service.contract.kinds.layered import ADAM_RATE
from mpc_service.contract.levels import fold
from mpc_service.contract.models import adapters
from mpc_service.contract.models.cards import Card, Opened, count_of
from mpc_service.contract.models.layers import Net

_STEPS = 72
_BATCH_ROWS = 96
_CLIP = 0.1  # Nearly every gradient of a mean token loss is longer, so each unit has the same say.
_SGD_RATE = 2.6

_NEEDS_PRIVACY = {
    "train": "gradients reveal the texts that they were taken on, so a language model needs privacy; add it",
    "evaluate": "an exact perplexity could confirm a guessed text, so a language model needs privacy; add it",
}


class LanguageModel(ModelKind):
    """A base model that every owner runs in the clear, and an adapter to it. No part of it is ever on shares."""

    name = "language"
    title = "language model"
    menu_text = "Language model"
    label_types = ("text", "chat")
    keys = ("base", "pin", "rank", "context", "windows", "examples")
    defaults: ClassVar[dict[str, Any]] = {"rank": 16, "context": 256, "windows": 4}
    trains_privately = True
    is_pretrained = True

    def faults(self, job: BaseJob, settings: ModelSettings) -> Faults:
        """Require privacy, a base model, and texts that each owner has whole."""
        if job.task not in _NEEDS_PRIVACY:
            yield "task", "a language model is trained or evaluated; to generate text, give load_model its adapter"
            return
        if not job.privacy:
            yield "privacy", _NEEDS_PRIVACY[job.task]
        if not settings.base and not settings.id:
            yield "model.base", "this is required; name a public model, such as HuggingFaceTB/SmolLM2-135M"
        if settings.l2:
            yield "model.l2", "a language model has no penalty; remove it"
        if job.formula:
            yield "formula", "a language model has no formula; give data.label, and any prompt as data.features"
        yield from _data_faults(job)
        if settings.examples:
            yield from _example_faults(job)
        if job.training.mode == "shared":
            yield "training.mode", "a language model is too large for shares, so its training is federated; remove this"
        if job.training.epochs:
            yield "training.epochs", "a language model is planned in steps; give training.steps instead"

    def check_limits(self, job: ResolvedJob, design: Design, rows: TableRows) -> None:
        """Check that the base model is pinned, and can read the job's texts."""
        settings = required(job.model)
        if not settings.pin:
            message = "only a few models need none; add what `mpc-party base-model` prints, or submit with the client"
            raise JobError(("model.pin", f"this is required, since {message}"))
        required(settings.windows)
        if required(settings.context) > settings.pin.positions:
            raise JobError(("model.context", f"the base model reads at most {settings.pin.positions:,}; lower this"))
        if required(job.data.text_label).type == "chat" and not settings.pin.chat:
            raise JobError(("model.base", "it has no chat template; name an instruction-tuned model, which has one"))

    def default_training(self, job: ResolvedJob, rows: int, net: Net | None) -> tuple[Training, list[str]]:
        """Complete the settings of DP-SGD. Planning may lower the learning rate once it knows the noise."""
        is_adam = job.training.optimizer == "adam"
        defaults = {
            "mode": "federated",
            "steps": _STEPS,
            "batch_size": min(_BATCH_ROWS, math.ceil(rows * (1 - job.data.holdout_fraction))),
            "learning_rate": ADAM_RATE if is_adam else _SGD_RATE,
            "momentum": 0.9 if is_adam else 0,
            "clip": _CLIP,
        }
        return Training.model_validate(defaults | job.training.model_dump(exclude_none=True)), []

    def layers(self, job: ResolvedJob, design: Design) -> None:
        """Give none, since the base model has its own."""
        return

    def shape(self, card: Card) -> ModelShape:
        """Lay out the adapter."""
        values = adapters.adapter_layout(card.settings)
        vocabulary = required(card.settings.pin).vocabulary
        return ModelShape(values, values, scores=vocabulary, parameters=count_of(values), widest=vocabulary)

    def disclosure(self, card: Card) -> str:
        """Tell an owner that a release opens the adapter."""
        return f"An adapter of {self.shape(card).parameters:,} weights to {card.settings.base}, from noisy gradients."

    def export(self, card: Card, opened: Opened, describes_columns: bool = True) -> bytes:
        """Write the adapter as a ZIP archive of its files."""
        return adapters.zipped(adapters.adapter_files(card.job, opened))

    def files(self, exported: bytes) -> dict[str, bytes]:
        """Give the adapter's files, in their folder."""
        return {f"{adapters.FOLDER}/{name}": file for name, file in adapters.unzipped(exported).items()}


def example_pairs(job: BaseJob) -> list[tuple[str, str]]:
    """List the job's public examples as prompts with their completions. A document's prompt is empty."""
    examples = required(job.model).examples or {}
    if isinstance(examples, dict):
        return [(prompt, completion) for prompt, completions in examples.items() for completion in completions]
    label = required(job.data.text_label).column
    rows = [{fold(column): text for column, text in row.items()} for row in examples]
    return [(row.get(fold(job.data.prompt or ""), ""), row[fold(label)]) for row in rows]


def _data_faults(job: BaseJob) -> Faults:
    data = job.data
    label = data.text_label
    if data.features and label and (label.type == "chat" or list(data.features) != [data.prompt]):
        wanted = "none beside a chat" if label.type == "chat" else "at most one: the prompt, as {type: text}"
        yield "data.features", f"a language model takes {wanted}"
    for key in ("exclude", "interactions"):
        if getattr(data, key):
            yield f"data.{key}", "a language model has no use for this; remove it"
    if data.split == "columns":
        yield "data.split", "each owner must have its texts whole; split the data by rows"
    if data.holdout_rule:
        yield "data.holdout", "the time that scoring takes would show whom a rule holds out; give a share like 0.02"


def _example_faults(job: BaseJob) -> Faults:
    examples = required(job.model).examples
    label = job.data.text_label
    if job.trains:
        yield "model.examples", "these make a few-shot baseline; remove them, or write task: evaluate"
    if not label:
        return
    columns = job.data.text_columns
    if isinstance(examples, list) and label.type == "chat":
        yield "model.examples", "for a chat, write each as a user's message with its answer, like {Hello: Good morning}"
    elif isinstance(examples, list) and any(set(map(fold, row)) != set(map(fold, columns)) for row in examples):
        yield "model.examples", f"each is a row, and has just these keys: {', '.join(columns)}"
    elif isinstance(examples, dict) and label.type == "text" and not job.data.prompt:
        yield "model.examples", f"documents have no prompts; list rows like [{{{label.column}: Some text}}]"
    elif len(example_pairs(job)) > limits.EXAMPLES:
        yield "model.examples", f"the limit is {limits.EXAMPLES} in all; give fewer"
