"""Puts the value labels of a SAS, Stata or SPSS file in place of a column's codes."""

from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpc_service.common.reading.cells import Cells
from mpc_service.common.reading.doubts import Doubt
from mpc_service.common.reading.source import Source
from mpc_service.contract.levels import level_key, verbatim_key


def has_lookalikes(labels: dict[str, str]) -> bool:
    """Return whether a file labels codes that would be one number, as `0389` and `389` would."""
    return len(set(map(verbatim_key, labels))) > len(set(map(level_key, labels)))


def with_labels(source: Source, name: str, cells: Cells) -> NDArray[Any]:
    """Return what replaces each spelling, or None: the meaning that the owner gives its label, or else that label.

    Labels are used only if every value has one, or if the owner has typed the column as a category. Among plain numbers
    a label, such as 99 for "refused", is a doubt.
    """
    conversion = source.conversion(name)
    new = np.full(len(cells.spellings), None, object)
    labels = source.labels.get(name)
    if not labels:
        return new
    if name in source.coded:
        cells = cells.verbatim()
    meanings = {level_key(code): meaning for code, meaning in conversion.codes.items()}
    meanings |= dict.fromkeys(map(level_key, conversion.missing), "")

    is_open = ~cells.missing() & ~cells.among(conversion.codes)
    used = {}
    for place, code in _labelled_codes(cells, labels).items():
        if level_key(labels[code]) in meanings:
            new[place] = meanings[level_key(labels[code])]
        elif is_open[place]:
            used[place] = code
        is_open[place] = False
    labels_all = conversion.type is None and not conversion.is_scaled and not is_open.any()
    if labels_all or conversion.type == "category":
        distinct = _distinct(labels, cells.spellings.filter(is_open).to_pylist())
        new[list(used)] = [distinct[code] for code in used.values()]
    elif used and conversion.type is None:
        what = "only some of its values have labels, so it is read as numbers, and those values count as numbers too"
        options = ("--missing COLUMN=CODE", "--type COLUMN=category", "--type COLUMN=number")
        shown = tuple(dict.fromkeys(used.values()))[:5]
        evidence = ", ".join(f"{code} is {labels[code]!r}" for code in shown)
        source.doubts.append(Doubt("labels", name, what, options, evidence, shown))
    return new


def _labelled_codes(cells: Cells, labels: dict[str, str]) -> dict[int, str]:
    """Return the code of each spelling that has a label, by the spelling's place.

    A code stands for its exact spelling. Only if the column lacks that does it stand for others of the same level.
    """
    spellings = cells.spellings.to_pylist()
    present = set(spellings)
    by_key = {cells.key(code): code for code in labels if code not in present}
    codes = {}
    for place, spelling in enumerate(spellings):
        if spelling in labels:
            codes[place] = spelling
        elif cells.keys[place] in by_key:
            codes[place] = by_key[cells.keys[place]]
    return codes


def _distinct(labels: dict[str, str], unlabelled: list[str]) -> dict[str, str]:
    """Add its code to each label that is also another's, or is an unlabelled value, so that the levels stay apart."""
    uses = Counter(map(level_key, [*labels.values(), *unlabelled]))
    return {code: f"{label} ({code})" if uses[level_key(label)] > 1 else label for code, label in labels.items()}
