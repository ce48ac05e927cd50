"""Reads a contrast, which is a linear combination of a regression's coefficients, from its text.

A coefficient's name can hold any character, as `cp=1` and `I(thalach/10)` do, so no grammar can tell where it ends.
The text is therefore cut into tokens by the model's own names, the longest first. Between them stand numbers,
`+ - * /` and parentheses.
"""

import difflib
import re
from collections.abc import Iterator
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from mpc_service.contract.errors import JobError

LARGEST_MULTIPLIER = 1e12  # The reciprocal of this is the smallest.
_DEEPEST = 8  # Of nested parentheses.
_NUMBER = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_TOKEN_END = r"(?=[-+*/)\s]|$)"
_LISTED_NAMES = 12
_QUOTED_CHARACTERS = 80

Form = NDArray[np.float64]  # A multiplier for each name, and then a constant.


def read_contrast(key: str, text: str, names: list[str]) -> NDArray[np.float64]:
    """Give the multiplier of each of the named coefficients, or raise a `JobError` for that key of the job."""
    return _Reader(key, text, names).multipliers()


class _Reader:
    """Parses by recursive descent, and works the linear form out on the way."""

    def __init__(self, key: str, text: str, names: list[str]) -> None:
        self._key = key
        self._text = text
        self._names = names
        self._tokens = list(self._scan())[::-1]

    def multipliers(self) -> NDArray[np.float64]:
        with np.errstate(all="ignore"):
            form = self._sum(depth=0)
        if self._tokens:
            self._refuse_token("+, -, * or /")
        sizes = np.abs(form[form != 0])
        if not np.all((sizes <= LARGEST_MULTIPLIER) & (sizes >= 1 / LARGEST_MULTIPLIER)):
            self._refuse(f"a multiplier lies from {1 / LARGEST_MULTIPLIER:g} to {LARGEST_MULTIPLIER:g}; rescale it")
        if not form[:-1].any():
            self._refuse("no coefficient is left in this; write a combination such as a - b")
        if form[-1]:
            self._refuse("a number may only multiply or divide coefficients; remove the one that is added")
        return form[:-1]

    def _scan(self) -> Iterator[tuple[int, str | Form]]:
        """Yield each token with its place in the text. It is an operator, or the form of a name or a number."""
        longest_first = "|".join(map(re.escape, sorted(self._names, key=len, reverse=True))) or "(?!)"
        token = re.compile(
            rf"(?:(?P<name>{longest_first})|(?P<number>{_NUMBER})){_TOKEN_END}|(?P<operator>[-+*/()])|\s+"
        )
        place = 0
        while place < len(self._text):
            match = token.match(self._text, place) or self._refuse_name(place)
            form = np.zeros(len(self._names) + 1)
            if match["name"]:
                form[self._names.index(match["name"])] = 1
                yield place, form
            elif match["number"]:
                form[-1] = float(match["number"])
                yield place, form
            elif match["operator"]:
                yield place, match["operator"]
            place = match.end()

    def _sum(self, depth: int) -> Form:
        form = self._product(depth)
        while sign := self._take("+", "-"):
            term = self._product(depth)
            form = form + term if sign == "+" else form - term
        return form

    def _product(self, depth: int) -> Form:
        form = self._operand(depth)
        while operator := self._take("*", "/"):
            other = self._operand(depth)
            if operator == "*" and not form[:-1].any():
                form, other = other, form
            if other[:-1].any():
                self._refuse("a contrast is linear, so multiply and divide by numbers only; an interaction is a:b")
            if operator == "/" and not other[-1]:
                self._refuse("this divides by 0; correct the divisor")
            form = form * other[-1] if operator == "*" else form / other[-1]
        return form

    def _operand(self, depth: int) -> Form:
        sign = -1 if self._take("+", "-") == "-" else 1
        if self._take("("):
            if depth == _DEEPEST:
                self._refuse(f"the limit is {_DEEPEST} nested parentheses; multiply some out")
            form = self._sum(depth + 1)
            if not self._take(")"):
                self._refuse_token("a closing parenthesis")
            return sign * form
        if not self._tokens or isinstance(operand := self._tokens[-1][1], str):
            self._refuse_token("a coefficient or a number")
        self._tokens.pop()
        return sign * operand

    def _take(self, *operators: str) -> str | None:
        """Pass over the next token, and give it, if it is one of these operators."""
        if self._tokens and isinstance(operator := self._tokens[-1][1], str) and operator in operators:
            self._tokens.pop()
            return operator
        return None

    def _refuse_token(self, expected: str) -> NoReturn:
        where = f"at character {self._tokens[-1][0] + 1}" if self._tokens else "at the end"
        self._refuse(f"{expected} is missing {where}; write a combination such as a + 2 * b")

    def _refuse_name(self, place: int) -> NoReturn:
        word = _word_at(self._text, place)[:_QUOTED_CHARACTERS]
        levels = [name for name in self._names if name.startswith(f"{word}=")]
        reordered = [name for name in self._names if sorted(name.split(":")) == sorted(word.split(":"))]
        if close := reordered or levels[:_LISTED_NAMES] or difflib.get_close_matches(word, self._names):
            advice = f"did you mean {' or '.join(map(repr, close))}?"
        else:
            rest = " and others" if len(self._names) > _LISTED_NAMES else ""
            advice = f"it has {', '.join(map(repr, self._names[:_LISTED_NAMES])) or 'none'}{rest}."
        if "=" in word:
            advice += " A reference level has no coefficient, and counts as 0."
        self._refuse(f"the model has no coefficient {word!r}, at character {place + 1}; {advice}")

    def _refuse(self, message: str) -> NoReturn:
        raise JobError((self._key, message))


def _word_at(text: str, start: int) -> str:
    """Give what was probably meant as one name: all up to the next operator or space that is outside brackets."""
    depth = 0
    for place in range(start, len(text)):
        character = text[place]
        if not depth and (character in "+-*/)" or character.isspace()):
            return text[start:place]
        depth += (character in "([") - (character in ")]" and depth > 0)
    return text[start:]
