"""Turns prompts, completions and chats into windows of tokens. Training, scoring and generating all go through here."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, Field, TypeAdapter

from mpc_service.contract import limits
from mpc_service.contract.errors import InputError


class Message(BaseModel):
    """One message of a chat. Any other keys are ignored."""

    role: Literal["system", "user", "assistant"]
    content: str


CHAT: TypeAdapter[list[Message]] = TypeAdapter(
    Annotated[list[Message], Field(min_length=1, max_length=limits.CHAT_MESSAGES)]
)


class Window(NamedTuple):
    """Consecutive tokens, of which the model predicts the last `targets`, each from all that come before it."""

    tokens: list[int]
    targets: int


class Prompter:
    """Writes texts as the tokens of one base model. What looks like a special token in a text stays text.

    Attributes:
        special: The tokens that no text can give. Each of them ends a completion.
    """

    def __init__(self, tokenizer: Any, vocabulary: int) -> None:
        if max(tokenizer.get_vocab().values()) >= vocabulary:  # A job would fail just if some text had such a token.
            raise InputError("the base model's tokenizer has tokens that its weights lack; use another model")
        self._tokenizer = tokenizer
        specials = {token: own.content for token, own in tokenizer.added_tokens_decoder.items() if own.special}
        self.special = frozenset(specials)
        self._special_texts = re.compile("|".join(map(re.escape, specials.values())))
        self._end = tokenizer.eos_token_id
        if self._end not in self.special:
            raise InputError("the base model's tokenizer has no token that ends a text; use another model")
        self._first = self._end if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        self._start = [self._first] if tokenizer.encode("a")[0] == self._first else []  # If its own texts have one.

    def prompt(self, text: str, examples: Sequence[tuple[str, str]] = ()) -> list[int]:
        """Give the tokens that a completion follows, after any examples. A document has an empty prompt."""
        shown = "".join(f"{_line(prompt)}{completion}\n\n" for prompt, completion in examples)
        if text:
            return self._start + self.plain(shown + _line(text))
        # Before a word, as between the examples, two line breaks are two tokens.
        return [self._first, *self.plain(shown[:-1]), *self.plain(shown[-1:])]

    def completion(self, text: str) -> list[int]:
        """Give the tokens of a completion or a document, with the one that ends it."""
        return [*self.plain(text), self._end]

    def chat_prompt(self, messages: Sequence[Message]) -> list[int]:
        """Give the tokens that the assistant's next message follows, by the model's own template."""
        return self._marked_up(self._rendered(messages, is_open=True))

    def chat_turn(self, messages: Sequence[Message]) -> tuple[list[int], list[int]] | None:
        """Give the prompt and the completion of a chat's last message, or None if the template cannot write it."""
        try:
            before = self._rendered(messages[:-1], is_open=True)
            whole = self._rendered(messages, is_open=False)
        except Exception:  # A template can raise anything, and a job that failed would tell of this chat.
            return None
        prompt = self._marked_up(before)
        completion = self._marked_up(whole.removeprefix(before))
        if not (whole.startswith(before) and prompt and completion):
            return None
        end = next((place for place, token in enumerate(completion) if token in self.special), len(completion))
        return prompt, completion[: end + 1]

    def plain(self, text: str) -> list[int]:
        """Give the tokens of a text, with none added."""
        return self._marked_up(self._defused(text))

    def text(self, tokens: Sequence[int]) -> str:
        """Write tokens as a text, without the special ones."""
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

    def _marked_up(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _defused(self, text: str) -> str:
        """Break up the spelling of any special token with a space."""
        return self._special_texts.sub(lambda found: f"{found[0][0]} {found[0][1:]}", text)

    def _rendered(self, messages: Sequence[Message], is_open: bool) -> str:
        chat = [{"role": message.role, "content": self._defused(message.content)} for message in messages]
        return str(self._tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=is_open))


def cut(prompt: list[int], completion: list[int], context: int) -> list[Window]:
    """Cut a prompt and its completion into windows of at most `context` tokens, which predict each token once.

    Where room is short, the first window keeps the end of the prompt in up to half of it. A later one starts with the
    last quarter of the window before.
    """
    tokens = prompt + completion
    windows = []
    predicted = len(prompt)  # The place of the next token to predict.
    lead = min(len(prompt), max(context // 2, context - len(completion)))
    while predicted < len(tokens):
        end = min(len(tokens), predicted - lead + context)
        windows.append(Window(tokens[predicted - lead : end], end - predicted))
        predicted = end
        lead = context // 4
    return windows


def _line(prompt: str) -> str:
    return f"{prompt}\n" if prompt else ""
