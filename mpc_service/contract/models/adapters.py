"""A language model's low-rank adapter: where it attaches, the layout of its values, and its files for PEFT.

See Hu and others, "LoRA: Low-Rank Adaptation of Large Language Models" (ICLR 2022). An adapted projection adds B A x to
its output. Here A is public and frozen, so only B is trained, and the noise of DP-SGD enters the model linearly.
"""

import hashlib
import io
import json
import math
import zipfile
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel
from safetensors.numpy import load, save

from mpc_service.contract.errors import required
from mpc_service.contract.job.base_models import KNOWN_BASES, BaseName, Family, Pin
from mpc_service.contract.job.sections import BaseJob, ModelSettings
from mpc_service.contract.models.cards import Opened, Output

FOLDER = "adapter"  # Where its files go, beside a result.
USAGE_FILE = "mpc_service.json"
_WEIGHTS_FILE = "adapter_model.safetensors"
FILES = ("adapter_config.json", _WEIGHTS_FILE, USAGE_FILE)

_PRECISION = 30
_SCALE = 2  # LoRA's alpha over its rank.

# By family, the names of a block's value, output and down projections. GPT-2 has its queries and keys in the first.
_LIKE_LLAMA = ("model.layers.{}.self_attn.v_proj", "model.layers.{}.self_attn.o_proj", "model.layers.{}.mlp.down_proj")
_PROJECTIONS: dict[Family, tuple[str, str, str]] = {
    "llama": _LIKE_LLAMA,
    "qwen2": _LIKE_LLAMA,
    "qwen3": _LIKE_LLAMA,
    "gpt2": ("transformer.h.{}.attn.c_attn", "transformer.h.{}.attn.c_proj", "transformer.h.{}.mlp.c_proj"),
}


class Projection(NamedTuple):
    """One linear layer of the base model that the adapter adds to."""

    name: str
    inputs: int
    outputs: int


class Usage(BaseModel):
    """What it takes to prompt a model as it was trained, beside what PEFT's own files say."""

    format: Literal[1] = 1
    base: BaseName
    pin: Pin
    form: Literal["pairs", "documents", "chat"]

    @classmethod
    def of(cls, job: BaseJob) -> "Usage":
        """Read it off a planned job."""
        settings = required(job.model)
        form: Literal["pairs", "documents", "chat"] = "pairs" if job.data.prompt else "documents"
        if required(job.data.text_label).type == "chat":
            form = "chat"
        return cls(base=required(settings.base), pin=required(settings.pin), form=form)


def projections(pin: Pin) -> list[Projection]:
    """List the adapted layers. They are in the upper half of the blocks, where backpropagation can then stop."""
    sizes = [(pin.hidden, pin.values), (pin.attended, pin.hidden), (pin.intermediate, pin.hidden)]
    return [
        Projection(name.format(block), *size)
        for block in range(pin.layers // 2, pin.layers)
        for name, size in zip(_PROJECTIONS[pin.family], sizes, strict=True)
    ]


def adapter_layout(settings: ModelSettings) -> dict[str, Output]:
    """Lay out the matrix B of each adapted layer, by the layer's name."""
    rank = required(settings.rank)
    return {layer.name: Output((layer.outputs, rank), _PRECISION) for layer in projections(required(settings.pin))}


def adapter_files(job: BaseJob, values: Opened) -> dict[str, bytes]:
    """Write the adapter with these matrices B as `FILES`, which `peft.PeftModel.from_pretrained` loads."""
    usage = Usage.of(job)
    rank = required(required(job.model).rank)
    layers = projections(usage.pin)
    tensors = {}
    for layer in layers:
        tensors[_tensor_name(layer.name, "A")] = _frozen_matrix(layer, rank)
        tensors[_tensor_name(layer.name, "B")] = values[layer.name].astype(np.float32)
    known = KNOWN_BASES.get(usage.base)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": usage.base,
        "revision": known.revision if known and known.pin == usage.pin else None,
        "r": rank,
        "lora_alpha": _SCALE * rank,
        "fan_in_fan_out": usage.pin.family == "gpt2",
        "target_modules": [layer.name for layer in layers],
    }
    contents = [
        json.dumps(config, indent=2).encode(),
        save(tensors, {"format": "pt"}),
        usage.model_dump_json(indent=2).encode(),
    ]
    return dict(zip(FILES, contents, strict=True))


def trained_values(settings: ModelSettings, files: dict[str, bytes]) -> Opened:
    """Read back the matrices B that `adapter_files` was given."""
    tensors = load(files[_WEIGHTS_FILE])
    return {name: tensors[_tensor_name(name, "B")].astype(np.float64) for name in adapter_layout(settings)}


def zipped(files: dict[str, bytes]) -> bytes:
    """Put an adapter's files in one archive, under `FOLDER`. It has no dates, so the same files give the same bytes."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, file in files.items():
            archive.writestr(zipfile.ZipInfo(f"{FOLDER}/{name}"), file)
    return content.getvalue()


def unzipped(content: bytes) -> dict[str, bytes]:
    """Give back the files that `zipped` was given."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name: archive.read(f"{FOLDER}/{name}") for name in FILES}


def _tensor_name(layer: str, matrix: Literal["A", "B"]) -> str:
    return f"base_model.model.{layer}.lora_{matrix}.weight"


def _frozen_matrix(layer: Projection, rank: int) -> NDArray[np.float32]:
    """Give a layer's matrix A: pseudorandom signs, with the variance that PEFT would draw it with.

    Stored adapters hold B alone, so this must never change.
    """
    count = rank * layer.inputs
    bits = np.frombuffer(hashlib.shake_128(f"lora_A {layer.name}".encode()).digest(count), np.uint8) & 1
    magnitude = 1 / math.sqrt(3 * layer.inputs)
    return np.where(bits, magnitude, -magnitude).astype(np.float32).reshape(rank, layer.inputs)
