"""Gathers an owner's texts for a language model, by privacy unit."""

from collections import defaultdict

import numpy as np

from mpc_service.contract.errors import required
from mpc_service.contract.plan.plan import Plan
from parties.data import selection
from parties.data.checking import CheckedTable
from parties.data.texts import is_sound_chat
from parties.learning.inputs import OwnTexts, TextRow


def own_texts(plan: Plan, table: CheckedTable) -> OwnTexts:
    """Sort all of a table's rows into units, and those into the ones to train on and the ones that may be scored.

    Only `TextRow.is_used` depends on the job's rules and codes.
    """
    data = plan.job.data
    label = required(data.text_label)
    texts = _column(table, label.column)
    if label.type == "chat":
        texts = [text if is_sound_chat(text) else "" for text in texts]
    prompts = _column(table, data.prompt) if data.prompt else [""] * len(texts)
    lines = table.cells(label.column).lines

    everyone = np.ones(len(texts), bool)
    is_scorable = everyone
    if plan.job.trains:  # These are the coins of `table.held`, for the rows that the job leaves out too.
        is_scorable = selection.bernoulli_holdout(everyone, table.groups, data.holdout_fraction, table.holdout_secret)
    training: dict[int, list[TextRow]] = defaultdict(list)
    scorable: dict[int, list[TextRow]] = defaultdict(list)
    for row, (prompt, text) in enumerate(zip(prompts, texts, strict=True)):
        part = scorable if is_scorable[row] else training
        unit = row if table.groups is None else int(table.groups[row])
        part[unit].append(TextRow(prompt, text, bool(table.usable[row]), int(lines[row])))
    return OwnTexts(list(training.values()), list(scorable.values()))


def _column(table: CheckedTable, name: str) -> list[str]:
    """Give each row's text, which is empty if it has none."""
    cells = table.cells(name)
    spellings = cells.spellings.to_pylist()
    texts = ["" if is_missing else text for text, is_missing in zip(spellings, cells.missing(), strict=True)]
    return [texts[code] for code in cells.codes]
