"""Draws the windows that are read of one privacy unit.

A draw ignores whether the job uses a row. The work on a unit is therefore the same whatever an analyst's rules are.
"""

import random
from typing import Literal

from mpc_service.common.language.windows import CHAT, Message, Prompter, Window, cut
from mpc_service.contract.errors import InputError, required
from mpc_service.contract.job.resolved import ResolvedJob
from mpc_service.contract.kinds.language import example_pairs
from mpc_service.contract.models.adapters import Usage
from parties.learning.inputs import TextRow

_TURN_ROLES: tuple[Literal["user", "assistant"], ...] = ("user", "assistant")
_SAMPLE_CHAT = [Message(role="user", content="Hello."), Message(role="assistant", content="Good morning.")]


class WindowDrawer:
    """Cuts an owner's rows into windows as a job asks, after any of its public examples.

    Attributes:
        longest: The most tokens that a window can have.
    """

    def __init__(self, job: ResolvedJob, prompter: Prompter) -> None:
        settings = required(job.model)
        self._prompter = prompter
        self._is_chat = Usage.of(job).form == "chat"
        self._context = required(settings.context)
        self._most_windows = required(settings.windows)
        self._most_rows = required(job.privacy).rows_per_unit
        self._examples = example_pairs(job)
        self._example_messages = [
            Message(role=role, content=content)
            for pair in self._examples
            for role, content in zip(_TURN_ROLES, pair, strict=True)
        ]
        self._example_tokens = self._examples_alone()
        self.longest = len(self._example_tokens) + self._context
        if self.longest > (positions := required(settings.pin).positions):
            raise InputError(
                f"the examples have {len(self._example_tokens):,} tokens, and with model.context that passes the "
                f"{positions:,} which the base model reads; give fewer examples, or lower model.context"
            )

    def draw(self, unit: list[TextRow], coins: random.Random) -> list[tuple[TextRow, list[Window]]]:
        """Choose as many of a unit's rows, and of each one's windows, as the job's caps allow."""
        rows = coins.sample(unit, min(len(unit), self._most_rows))
        return [(row, self.windows(row, coins)) for row in rows]

    def windows(self, row: TextRow, coins: random.Random) -> list[Window]:
        """Choose among the windows of one row. An empty text has none."""
        windows = [window for pair in self.pairs(row, coins) for window in self._cut(*pair)]
        return coins.sample(windows, min(len(windows), self._most_windows))

    def pairs(self, row: TextRow, coins: random.Random) -> list[tuple[list[int], list[int]]]:
        """Give a row's tokens as prompts with their completions. A chat has a pair for some of its answers."""
        if not row.text:
            return []
        if not self._is_chat:
            return [(self._prompter.prompt(row.prompt, self._examples), self._prompter.completion(row.text))]
        messages = CHAT.validate_json(row.text)
        answers = [place for place, message in enumerate(messages) if place and message.role == "assistant"]
        chosen = coins.sample(answers, min(len(answers), self._most_windows))
        return [turn for place in chosen if (turn := self._turn(messages[: place + 1]))]

    def _cut(self, prompt: list[int], completion: list[int]) -> list[Window]:
        """The examples have room of their own in the first window, and stay whole if the prompt must be shortened."""
        head = prompt[: min(len(self._example_tokens), len(prompt) - 1)]
        rest = prompt[len(head) :]
        first, *later = cut(rest, completion, self._context)
        is_whole = len(first.tokens) - first.targets == len(rest)
        before = head if is_whole else self._example_tokens
        return [Window(before + first.tokens, first.targets), *later]

    def _turn(self, messages: list[Message]) -> tuple[list[int], list[int]] | None:
        """The examples are a chat's first turns, after any system message."""
        first = int(messages[0].role == "system")
        return self._prompter.chat_turn([*messages[:first], *self._example_messages, *messages[first:]])

    def _examples_alone(self) -> list[int]:
        if not self._is_chat:
            return self._prompter.prompt("", self._examples) if self._examples else []
        last_turn = self._prompter.chat_turn(self._example_messages or _SAMPLE_CHAT)
        if not (last_turn and self._turn(_SAMPLE_CHAT)):
            raise InputError("the base model's chat template cannot write a chat turn by turn; use another model")
        prompt, completion = last_turn
        return prompt + completion if self._examples else []
