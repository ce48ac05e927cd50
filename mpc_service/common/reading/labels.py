"""Puts the value labels of a SAS, Stata or SPSS file in place of a column's codes."""

from collections import Counter

import numpy as np

from mpc_service.common.reading.cells import Cells
from mpc_service.common.reading.doubts import Doubt
from mpc_service.common.reading.source import Source
from mpc_service.contract.levels import level_key


def with_labels(source: Source, name: str, cells: Cells) -> dict[str, str]:
    """Return what replaces each code of a column: the meaning that its owner gives it, or else its label.

    The owner may name a code by its label. Labels are used only if every value has one, or if the owner has typed the
    column as a category. Among plain numbers a label, such as 99 for "refused", is a doubt.
    """
    conversion = source.conversion(name)
    labels = source.labels.get(name)
    if not labels:
        return conversion.codes
    meanings = {level_key(code): meaning for code, meaning in conversion.codes.items()}
    meanings |= dict.fromkeys(map(level_key, conversion.missing), "")
    by_label = {code: meanings[level_key(label)] for code, label in labels.items() if level_key(label) in meanings}
    codes = by_label | conversion.codes

    is_open = ~cells.missing() & ~cells.among(codes)
    is_labelled = cells.among(labels) & is_open
    used = {cells.keys[place]: labels[cells.keys[place]] for place in np.flatnonzero(is_labelled)}
    labels_all = conversion.type is None and not conversion.is_scaled and (is_labelled == is_open).all()
    if labels_all or conversion.type == "category":
        return {code: label for code, label in _distinct(labels).items() if code in used} | codes
    if used and conversion.type is None:
        what = "only some of its values have labels, so it is read as numbers, and those values count as numbers too"
        options = ("--missing COLUMN=CODE", "--type COLUMN=category", "--type COLUMN=number")
        evidence = ", ".join(f"{code} is {label!r}" for code, label in list(used.items())[:5])
        source.doubts.append(Doubt("labels", name, what, options, evidence, tuple(used)[:5]))
    return codes


def _distinct(labels: dict[str, str]) -> dict[str, str]:
    """Add its code to each label that several codes share, so that they stay different levels."""
    uses = Counter(map(level_key, labels.values()))
    return {code: f"{label} ({code})" if uses[level_key(label)] > 1 else label for code, label in labels.items()}
