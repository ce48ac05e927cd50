"""The public language models that a job starts from, and how it pins one."""

from pathlib import PurePosixPath
from typing import Annotated, Literal, NamedTuple

from pydantic import AfterValidator, Field

from mpc_service.contract.job.fields import Section

Family = Literal["llama", "qwen2", "qwen3", "gpt2"]  # Each is a `model_type` of transformers.
_Size = Annotated[int, Field(ge=1, le=1 << 20)]


def _check_name(name: str) -> str:
    if ".." in PurePosixPath(name).parts or not name.isprintable():
        raise ValueError("give a name on the hub, like HuggingFaceTB/SmolLM2-135M, or the full path of a folder")
    return name


BaseName = Annotated[str, Field(min_length=1, max_length=400), AfterValidator(_check_name)]


class Pin(Section):
    """The digest of a base model's files, with the sizes that planning needs. Each owner checks all of it.

    Attributes:
        digest: The hash of its settings, tokenizer and weights. See `common.encoders.files.digest_of`.
        family: Its architecture.
        parameters: How many weights it has.
        layers: Its transformer blocks.
        hidden: The width of its hidden states.
        values: The width of the projection that gives attention its values.
        attended: The width of attention's heads together.
        intermediate: The width of a block's feed-forward layer.
        vocabulary: How many tokens it knows.
        positions: The most tokens that it can read at once.
        chat: Whether it has a chat template.
    """

    digest: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
    family: Family
    parameters: Annotated[int, Field(ge=1, le=10**12)]
    layers: Annotated[int, Field(ge=1, le=256)]
    hidden: _Size
    values: _Size
    attended: _Size
    intermediate: _Size
    vocabulary: _Size
    positions: Annotated[int, Field(ge=1)]
    chat: bool


class KnownBase(NamedTuple):
    """A base model that a job can name without a pin, at one revision of its files."""

    revision: str
    pin: Pin


_SMOLLM2 = Pin(
    digest="2ae4445e62b1a66bf9e0bd079daa0139b417e041fbeed56fb3d1151b643f3ca4",
    family="llama",
    parameters=134_515_008,
    layers=30,
    hidden=576,
    values=192,
    attended=576,
    intermediate=1536,
    vocabulary=49_152,
    positions=8192,
    chat=False,
)
_SMOLLM2_INSTRUCT = _SMOLLM2.model_copy(
    update={"digest": "3c904ae70856d6ad570e503e27b877d565295778309b534bbde46ab8311d0acf", "chat": True}
)
USUAL_BASE = "HuggingFaceTB/SmolLM2-135M"  # What a draft names.
USUAL_CHAT_BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
KNOWN_BASES = {
    USUAL_BASE: KnownBase("93efa2f097d58c2a74874c7e644dbc9b0cee75a2", _SMOLLM2),
    USUAL_CHAT_BASE: KnownBase("12fd25f77366fa6b3b4b768ec3050bf629380bac", _SMOLLM2_INSTRUCT),
}
