"""Finds an encoder's files. They are settings, a vocabulary and tensors, and nothing in them is run as code."""

import hashlib
import json
import logging
import os
from pathlib import Path

# Unless this is set before its import, the hub's library calls home even for a file that it has cached.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

from huggingface_hub import hf_hub_download

from mpc_service.contract.errors import InputError, ServiceError
from mpc_service.contract.job.encoders import ENCODERS, Medium
from mpc_service.contract.members.signing import sha256

Files = dict[str, Path]

_IMAGE_FILES = ["config.json", "model.safetensors"]
_TEXT_FILES = [*_IMAGE_FILES, "tokenizer.json", "sentence_bert_config.json", "modules.json", "1_Pooling/config.json"]


def locate(name: str, medium: Medium) -> Files:
    """Return the paths of an encoder's files, by their names.

    They are in the folder of that name under MPC_ENCODERS if there is one. Otherwise a known encoder is downloaded from
    the Hugging Face Hub at its pinned revision, unless it is already cached.
    """
    names = _TEXT_FILES if medium == "text" else _IMAGE_FILES
    root = os.environ.get("MPC_ENCODERS")
    if root and (folder := Path(root, name)).is_dir():
        if medium == "text" and _lacks_length(folder / "sentence_bert_config.json"):
            names = [*names, "tokenizer_config.json"]
        if absent := [file for file in names if not (folder / file).is_file()]:
            raise InputError(f"its folder of the encoder {name!r} lacks {', '.join(absent)}; copy the whole model")
        return {file: folder / file for file in names}
    fix = f"put its files in a folder {name} under the one that MPC_ENCODERS names"
    known = ENCODERS.get(name)
    if not known:
        raise InputError(f"it has no encoder {name!r}; {fix}")
    try:
        return {
            file: Path(hf_hub_download(known.repository, file, revision=known.revision, token=False)) for file in names
        }
    except Exception as error:  # The library's own errors, and those of whichever HTTP client it uses.
        logging.getLogger(__name__).info(f"The download failed: {error}")
        raise ServiceError(
            f"the encoder {name!r} cannot be downloaded from {known.repository} at Hugging Face; allow that, or {fix}"
        ) from None


def _lacks_length(settings: Path) -> bool:
    """Tell whether the limit on tokens is left to the tokenizer's settings, as sentence-transformers 6 saves it.

    Only then are those among an encoder's files, so that other encoders keep their digests.
    """
    try:
        return not json.loads(settings.read_bytes()).get("max_seq_length")
    except (OSError, ValueError, AttributeError):  # Loading the encoder reports the fault.
        return False


def digest_of(files: Files) -> str:
    """Return the digest by which a job pins an encoder: the SHA-256 of what `sha256sum` prints for its files."""
    lines = []
    for name, path in files.items():
        with path.open("rb") as file:
            lines.append(f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {name}\n")
    return sha256("".join(lines))
