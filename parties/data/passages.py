"""Finds the passages that several privacy units share, exactly or nearly. Those are what a language model memorises."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from mpc_service.common.language.windows import CHAT
from mpc_service.common.reading.cells import Cells
from mpc_service.contract.errors import required
from mpc_service.contract.job.sections import BaseJob
from parties.data.duplicates import near_clusters
from parties.learning.inputs import TextRow

_BREAK = re.compile(r"(?<=[.!?])\s+|\n")
_LEAST_CHARACTERS = 20
_MOST_PASSAGES = 500_000
_SHOWN_PASSAGES = 5
_SHOWN_LINES = 5
_SHOWN_CHARACTERS = 100


def predicted_texts(job: BaseJob, row: TextRow) -> list[str]:
    """List what the model learns to write of a row: its text or, in a chat, each of the assistant's messages."""
    if not row.text or required(job.data.text_label).type == "text":
        return [row.text]
    return [message.content for message in CHAT.validate_json(row.text) if message.role == "assistant"]


def repeated_passages(job: BaseJob, units: list[list[TextRow]]) -> list[str]:
    """Tell an owner which sentences and lines the most units have. The text is private, and is for the owner alone."""
    passages = list(itertools.islice(_passages(job, units), _MOST_PASSAGES))
    if not passages:
        return []
    texts, unit_numbers, lines = zip(*passages, strict=True)
    clusters = near_clusters(Cells.of(pa.array(texts, pa.large_string()), np.array(lines)))
    line_by_unit: dict[int, dict[int, int]] = defaultdict(dict)  # For each cluster, which its first passage names.
    for first, unit, line in zip(clusters.tolist(), unit_numbers, lines, strict=True):
        line_by_unit[first].setdefault(unit, line)
    shared = {first: sorted(found.values()) for first, found in line_by_unit.items() if len(found) > 1}
    if not shared:
        return []

    among = f", among the first {_MOST_PASSAGES:,}" if len(passages) == _MOST_PASSAGES else ""
    report = [
        f"Passages that recur in several privacy units, exactly or nearly{among}: {len(shared):,}. A model is "
        "likeliest to repeat those, and epsilon covers one unit's copy alone. The commonest follow."
    ]
    for first in sorted(shared, key=lambda first: -len(shared[first]))[:_SHOWN_PASSAGES]:
        listed = ", ".join(map(str, shared[first][:_SHOWN_LINES]))
        report.append(f"In {len(shared[first]):,} units, as on lines {listed}: {texts[first][:_SHOWN_CHARACTERS]}")
    return report


def _passages(job: BaseJob, units: list[list[TextRow]]) -> Iterator[tuple[str, int, int]]:
    """Yield each passage of the used rows, with the number of its unit and its line."""
    for number, unit in enumerate(units):
        for row in unit:
            if not row.is_used:
                continue
            for text in predicted_texts(job, row):
                yield from ((part, number, row.line) for part in _BREAK.split(text) if len(part) >= _LEAST_CHARACTERS)
