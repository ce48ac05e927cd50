"""ONNX nodes that compare a column with levels, as an owner's node does."""

import math
import re
from typing import Literal

import numpy as np
from onnx import TensorProto

from mpc_service.contract.levels import ALWAYS_MISSING, Level, fold, is_number, level_key, verbatim_key
from mpc_service.contract.models.onnx.export_layers import Graph

Form = Literal["number", "text", "code"]  # How an input is compared with a level. A code must have its very spelling.


def is_missing(graph: Graph, source: str, codes: list[Level], form: Form) -> str:
    """Test whether each value is missing, as some always are and those in `codes` are too."""
    if form != "number":
        return is_any(graph, source, [*ALWAYS_MISSING, *codes], form)
    numbers = [code for code in codes if is_number(code)]
    return graph("Or", graph("IsNaN", source), is_any(graph, source, numbers or [math.nan], form))


def is_any(graph: Graph, source: str, values: list[Level], form: Form) -> str:
    """Test whether each value is one of these levels."""
    if form != "number":
        spellings = "|".join(escaped(verbatim_key(value)) if form == "code" else _pattern(value) for value in values)
        return graph("RegexFullMatch", source, pattern=rf"(?i)\s*(?:{spellings})\s*")
    equal = graph("Equal", source, np.array([float(level_key(value)) for value in values]))
    any_equal = graph("ReduceMax", graph("Cast", equal, to=TensorProto.INT32), np.array([1]))
    return graph("Cast", any_equal, to=TensorProto.BOOL)


def _pattern(value: Level) -> str:
    """Make a regular expression for the value as the job spells it and, for a number, with zeros before or after it."""
    key = level_key(value)
    spellings = [escaped(fold(str(value))), escaped(key)]
    if number := re.fullmatch(r"(-?)([0-9]+)(?:\.([0-9]+))?", key):
        sign, whole, fraction = number.groups()
        tail = rf"\.{fraction}0*" if fraction else r"(?:\.0*)?"
        head = "0+" if key == "0" else f"0*{whole.lstrip('0')}"
        spellings.append((sign or r"\+?") + head + tail)
    return "|".join(dict.fromkeys(spellings))


def escaped(text: str) -> str:
    """Escape text for RE2, the syntax of ONNX's regular expressions."""
    return "".join(letter if letter.isalnum() else rf"\x{{{ord(letter):x}}}" for letter in text)
