"""Finds a base model's files and describes them as a pin. They are settings, a vocabulary and tensors, and never code.

This needs no torch, so a node's daemon and a light client can check a model without loading it.
"""

import json
import logging
import math
import os
import sys
from pathlib import Path
from typing import Any, get_args

from safetensors import SafetensorError, safe_open

from mpc_service.contract.errors import InputError, ServiceError
from mpc_service.contract.job.base_models import KNOWN_BASES, Family, Pin

NEEDS_EXTRA = "language models need the extra [language]; install your package again with it"

try:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    from mpc_service.common.encoders.files import Files, digest_of
except ImportError:
    raise ServiceError(NEEDS_EXTRA) from None

_REQUIRED = ["config.json", "tokenizer.json", "tokenizer_config.json", "model*.safetensors"]
_PATTERNS = [*_REQUIRED, "special_tokens_map.json", "chat_template.jinja", "model.safetensors.index.json"]


def locate(name: str) -> Files:
    """Return the paths of a base model's files, by their names. No other file of the model is ever read.

    They are in the folder of that name under MPC_MODELS, or in the one whose full path it is. Otherwise they are
    downloaded from the Hugging Face Hub, unless they are cached.
    """
    folder = Path(name) if Path(name).is_absolute() else named_folder(name) or _download(name)
    if absent := [pattern for pattern in _REQUIRED if not any(folder.glob(pattern))]:
        raise InputError(f"the model {name!r} lacks {', '.join(absent)}; use a whole model with safetensors weights")
    return {path.name: path for path in sorted(path for pattern in _PATTERNS for path in folder.glob(pattern))}


def named_folder(name: str) -> Path | None:
    """Return the folder of this name under MPC_MODELS, if there is one."""
    root = os.environ.get("MPC_MODELS")
    return Path(root, name) if root and Path(root, name).is_dir() else None


def pin_of(name: str, files: Files) -> Pin:
    """Hash and measure a base model, and refuse one that is not supported."""
    try:
        config = json.loads(files["config.json"].read_bytes())
        tokenizer = json.loads(files["tokenizer_config.json"].read_bytes())
        _check_supported(name, config, tokenizer)
        return Pin(
            digest=digest_of(files),
            family=config["model_type"],
            parameters=_count_parameters(files),
            vocabulary=config["vocab_size"],
            chat="chat_template.jinja" in files or bool(tokenizer.get("chat_template")),
            **_sizes(config),
        )
    except (AttributeError, KeyError, OSError, TypeError, ValueError, SafetensorError):
        raise InputError(f"the files of the model {name!r} are damaged or incomplete; copy them again") from None


def pinned_files(name: str, pin: Pin) -> Files:
    """Locate a base model, and raise unless it is the very one that a job has pinned."""
    files = locate(name)
    found = pin_of(name, files)
    if found.digest != pin.digest:
        raise InputError(
            f"its copy of {name!r} has the digest {found.digest[:12]}, and the job's is {pin.digest[:12]}; give "
            "everyone the same files, as `mpc-party base-model` shows"
        )
    if found != pin:
        raise InputError(f"model.pin misstates the sizes of {name!r}; give what `mpc-party base-model` prints")
    return files


def _download(name: str) -> Path:
    """The revision is never a job's to choose, since anyone can add one to a model by proposing a change."""
    known = KNOWN_BASES.get(name)
    if not sys.stderr.isatty():  # It is then a log.
        disable_progress_bars()
    try:
        return Path(
            snapshot_download(name, revision=known.revision if known else None, allow_patterns=_PATTERNS, token=False)
        )
    except Exception as error:  # The library's own errors, and those of whichever HTTP client it uses.
        logging.getLogger(__name__).info(f"The download failed: {error}")
        raise ServiceError(
            f"the model {name!r} cannot be downloaded from Hugging Face; check its name and allow that, or put its "
            "files in a folder of that name under the one that MPC_MODELS names"
        ) from None


def _check_supported(name: str, config: dict[str, Any], tokenizer: dict[str, Any]) -> None:
    families = ", ".join(get_args(Family))
    if "auto_map" in config or "auto_map" in tokenizer:
        raise InputError(f"the model {name!r} needs its own code, and none is run; use one of the families {families}")
    if config["model_type"] not in get_args(Family):
        raise InputError(f"the model {name!r} is of no supported family; use one of {families}")
    if config.get("quantization_config"):
        raise InputError(f"the model {name!r} is quantised; use its original weights")


def _sizes(config: dict[str, Any]) -> dict[str, int]:
    if config["model_type"] == "gpt2":
        hidden = config["n_embd"]
        return {
            "layers": config["n_layer"],
            "hidden": hidden,
            "values": 3 * hidden,
            "attended": hidden,
            "intermediate": config.get("n_inner") or 4 * hidden,
            "positions": config["n_positions"],
        }
    heads = config["num_attention_heads"]
    head_width = config.get("head_dim") or config["hidden_size"] // heads
    return {
        "layers": config["num_hidden_layers"],
        "hidden": config["hidden_size"],
        "values": head_width * (config.get("num_key_value_heads") or heads),
        "attended": head_width * heads,
        "intermediate": config["intermediate_size"],
        "positions": config["max_position_embeddings"],
    }


def _count_parameters(files: Files) -> int:
    count = 0
    for name, path in files.items():
        if name.endswith(".safetensors"):
            tensors: Any = safe_open(path, "numpy")
            count += sum(math.prod(tensors.get_slice(key).get_shape()) for key in tensors.keys())  # noqa: SIM118
    return count
