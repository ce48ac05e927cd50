"""Embeds texts or images as vectors of unit length.

Each item is run alone and on one thread, so that its vector does not depend on other rows, even in the last bit.
"""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpc_service.common.devices import CPU
from mpc_service.common.encoders import transformers
from mpc_service.common.encoders.pictures import Picture, resize_to_square
from mpc_service.common.runtime import session_of
from mpc_service.contract.errors import InputError, ServiceError
from mpc_service.contract.job.declarations import EmbeddedFeature
from mpc_service.contract.job.encoders import Medium, side_of

try:
    from safetensors import SafetensorError, safe_open
    from tokenizers import Tokenizer

    from mpc_service.common.encoders.files import Files, digest_of, locate
except ImportError:
    raise ServiceError("text and images need the extra [encoders]; install your package again with it") from None

Vectors = NDArray[np.float32]

# How sentence-transformers 6 says that what it pools is each token's last hidden state.
_TOKEN_STATES = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}


class Embedder:
    """The encoder of one text or image feature.

    `digest` is the hash of the encoder's files, and `width` is the length of its vectors.
    """

    def __init__(self, feature: EmbeddedFeature, threads: int = 1, device: str = CPU) -> None:
        """Load the feature's encoder, and check it against the job's digest and width.

        A feature without a digest takes whatever files are found. `threads` is how many items are embedded at once.
        `device` is where the model runs. Its input is prepared, and its vector is normalised, on the CPU.
        """
        self._feature = feature
        self._threads = threads
        self._device = device
        files = locate(feature.encoder, feature.type)
        self.digest = digest_of(files)
        if feature.digest not in (None, self.digest):
            raise InputError(
                f"its encoder {feature.encoder!r} has the digest {self.digest[:12]}, and the job's is "
                f"{str(feature.digest)[:12]}; give every party the same files, as `mpc-party encoder` shows"
            )
        try:
            self._load(files, feature.type)
        except (AttributeError, KeyError, TypeError, ValueError, SafetensorError):
            wanted = "a BERT with mean pooling from sentence-transformers" if feature.type == "text" else "a DINOv2"
            raise InputError(f"the encoder {feature.encoder!r} is not {wanted}, in float32; use one that is") from None
        if feature.width not in (None, self.width):
            raise InputError(f"the encoder {feature.encoder!r} has the width {self.width}; give that in the job")

    def __call__(self, items: Sequence[str | Picture]) -> Vectors:
        """Return a matrix with the vector of each text or image as a row."""
        with ThreadPoolExecutor(self._threads) as pool:
            vectors = list(pool.map(self._embed_one, items))
        return np.array(vectors, np.float32).reshape(len(items), self.width)

    def _embed_one(self, item: str | Picture) -> Any:
        if isinstance(item, str):
            tokens = self._tokenizer.encode(item).ids
            given = np.concatenate([self._word_embeddings[token : token + 1] for token in tokens])
        else:
            given = resize_to_square(item, side_of(self._feature.encoder), self._feature.range)[None]
        vector = self._session.run(None, {"in": given})[0][0]
        return vector / np.linalg.norm(vector)

    def _load(self, files: Files, medium: Medium) -> None:
        settings = {name: json.loads(path.read_bytes()) for name, path in files.items() if _is_setting(name)}
        config = settings["config.json"]
        tensors: Any = safe_open(files["model.safetensors"], "numpy")
        dtypes = {tensors.get_slice(name).get_dtype() for name in tensors.keys()} - {"I64"}  # noqa: SIM118
        if dtypes != {"F32"} or not _is_supported(settings, medium):
            raise ValueError
        self.width: int = config["hidden_size"]
        if medium == "image":
            graph = transformers.dinov2(config, tensors, side_of(self._feature.encoder))
            self._session = session_of(graph, self._device)
            return
        self._session = session_of(transformers.bert(config, tensors), self._device)
        self._word_embeddings = tensors.get_slice("embeddings.word_embeddings.weight")  # They stay on the disk.
        self._tokenizer = Tokenizer.from_file(str(files["tokenizer.json"]))
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(_max_tokens(settings))


def _is_setting(name: str) -> bool:
    return name.endswith(("config.json", "modules.json"))


def _max_tokens(settings: dict[str, Any]) -> int:
    """Return how many of a text's tokens are read. A tokenizer may allow more than the model has positions for."""
    declared = settings["sentence_bert_config.json"].get("max_seq_length")
    tokens = declared or settings["tokenizer_config.json"]["model_max_length"]
    return int(min(tokens, settings["config.json"]["max_position_embeddings"]))


def _is_supported(settings: dict[str, Any], medium: Medium) -> bool:
    """Return whether the model has nothing that the graphs in `transformers` leave out."""
    config = settings["config.json"]
    if (config["model_type"], config["hidden_act"]) != ("bert" if medium == "text" else "dinov2", "gelu"):
        return False
    if medium == "image":
        return True
    if config.get("position_embedding_type", "absolute") != "absolute":
        return False
    module = settings["sentence_bert_config.json"]
    if module.get("do_lower_case") or module.get("processing_kwargs"):
        return False
    if module.get("modality_config", _TOKEN_STATES) != _TOKEN_STATES:
        return False
    modules = {entry["type"].rpartition(".")[2] for entry in settings["modules.json"]}
    if not modules <= {"Transformer", "Pooling", "Normalize"}:
        return False
    return _pools_by_mean(settings["1_Pooling/config.json"])


def _pools_by_mean(pooling: dict[str, Any]) -> bool:
    """sentence-transformers 6 names the mode, and its earlier versions have a flag for each mode."""
    if "pooling_mode" in pooling:
        return pooling["pooling_mode"] in ("mean", ["mean"])
    modes = [key for key, is_on in pooling.items() if is_on and key.startswith("pooling_")]
    return modes == ["pooling_mode_mean_tokens"]
