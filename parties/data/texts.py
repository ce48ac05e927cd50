"""Checks a column of texts or chats that a language model reads."""

import numpy as np
from pydantic import ValidationError

from mpc_service.common.language.windows import CHAT
from mpc_service.common.reading.cells import Cells
from mpc_service.contract import limits
from parties.data.columns import Checker, Column


def check_text(checker: Checker, cells: Cells, is_chat: bool = False) -> Column:
    """Find the rows that lack a text. One that should be a chat and is not is a fault. No text gives an input."""
    is_missing = cells.missing(checker.codes)
    if is_chat:
        is_wrong = np.array([not is_sound_chat(text) for text in cells.spellings.to_pylist()]) & ~is_missing
        checker.refuse(
            is_wrong[cells.codes],
            cells,
            f"holds what is no chat; give a list of up to {limits.CHAT_MESSAGES} messages, each with a role (system, "
            "user or assistant) and a content, in which the assistant answers",
        )
    return Column(is_missing[cells.codes], {}, lambda rows: np.zeros((len(rows), 0)))


def is_sound_chat(text: str) -> bool:
    """Tell whether a text is the JSON of a chat that has an answer to learn."""
    try:
        return any(message.role == "assistant" for message in CHAT.validate_json(text)[1:])
    except ValidationError:
        return False
