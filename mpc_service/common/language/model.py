"""Loads a pinned base model with an adapter, through transformers and peft, and has it complete prompts."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from mpc_service.common.language.files import NEEDS_EXTRA, pinned_files
from mpc_service.common.language.windows import CHAT, Prompter
from mpc_service.contract.errors import InputError, ServiceError
from mpc_service.contract.models import adapters

try:
    import peft
    import transformers
except ImportError:
    raise ServiceError(NEEDS_EXTRA) from None


class TextGenerator:
    """A fine-tuned language model that runs on this machine, in single precision.

    Attributes:
        usage: Its base model, and the form of the texts that it was trained on.
        model: The `peft.PeftModel`.
        prompter: What writes texts as its tokens.
    """

    def __init__(self, adapter: Mapping[str, bytes], device: str = "cpu") -> None:
        """Load the files of an adapter, and the base model that they name. That is downloaded if need be."""
        try:
            self.usage = adapters.Usage.model_validate_json(adapter[adapters.USAGE_FILE])
        except ValidationError:
            raise InputError(f"The adapter's {adapters.USAGE_FILE} is damaged, or is of a later release.") from None
        files = pinned_files(self.usage.base, self.usage.pin)
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        with tempfile.TemporaryDirectory() as base_folder, tempfile.TemporaryDirectory() as adapter_folder:
            for name, path in files.items():  # The libraries then see no file that the digest does not cover.
                Path(base_folder, name).symlink_to(path.absolute())
            for name, content in adapter.items():
                Path(adapter_folder, name).write_bytes(content)
            tokenizer = transformers.AutoTokenizer.from_pretrained(base_folder, trust_remote_code=False)
            self.prompter = Prompter(tokenizer, self.usage.pin.vocabulary)
            self.model: Any = peft.PeftModel.from_pretrained(
                self._base(base_folder), adapter_folder, torch_device="cpu"
            )
        self.model.to(device).eval()

    def generate(self, prompt: str | Sequence[Mapping[str, str]] = "", max_new_tokens: int = 128) -> str:
        """Complete a prompt by greedy decoding, in the form that the model was trained on.

        Args:
            prompt: A prompt, the start of a document, or a user's message. A chat model also takes a list of messages,
                each with its `role` and its `content`.
            max_new_tokens: The most tokens to write, if the model does not end its text before.

        Returns:
            The new text alone.
        """
        tokens = self._tokens_of(prompt)
        if len(tokens) + max_new_tokens > self.usage.pin.positions:
            raise InputError(
                f"The model reads {self.usage.pin.positions:,} tokens in all, and the prompt has {len(tokens):,}. "
                "Shorten it, or lower max_new_tokens."
            )
        return self.prompter.text(self.continued(tokens, max_new_tokens))

    def continued(self, tokens: list[int], count: int) -> list[int]:
        """Give the up to `count` tokens that follow these by greedy decoding, with any that ends the text."""
        inputs = transformers.BatchEncoding(
            {"input_ids": [tokens], "attention_mask": [[1] * len(tokens)]}, tensor_type="pt"
        ).to(self.model.device)
        ends = sorted(self.prompter.special)
        output = self.model.generate(
            **inputs, max_new_tokens=count, do_sample=False, eos_token_id=ends, pad_token_id=ends[0]
        )
        return list(output[0, len(tokens) :].tolist())

    def _tokens_of(self, prompt: str | Sequence[Mapping[str, str]]) -> list[int]:
        if self.usage.form == "chat":
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            try:
                return self.prompter.chat_prompt(CHAT.validate_python(messages))
            except ValidationError:
                raise InputError("Give each message a role (system, user or assistant) and a content.") from None
        if not isinstance(prompt, str):
            raise InputError("This model was not trained on chats. Give its prompt as one text.")
        if self.usage.form == "documents":
            return self.prompter.prompt("") + self.prompter.plain(prompt)
        return self.prompter.prompt(prompt)

    def _base(self, folder: str) -> Any:
        """The attention is named here, since a model's settings could otherwise have a kernel downloaded for it."""
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype="float32", attn_implementation="sdpa", trust_remote_code=False, output_loading_info=True
        )
        model, loading = loaded
        if loading["missing_keys"]:  # transformers would draw those at random.
            raise InputError(f"the model {self.usage.base!r} lacks weights of a causal language model; use a whole one")
        return model


def load_adapter(folder: Path) -> TextGenerator:
    """Load the adapter that a job has saved in this folder, or in its folder `adapter`."""
    if (folder / adapters.FOLDER).is_dir():
        folder = folder / adapters.FOLDER
    if absent := [name for name in adapters.FILES if not (folder / name).is_file()]:
        raise InputError(f"{folder} lacks {', '.join(absent)}. Give a job's folder adapter, or its file model.onnx.")
    return TextGenerator({name: (folder / name).read_bytes() for name in adapters.FILES})
