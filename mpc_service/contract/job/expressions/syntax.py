"""Parses an expression or a formula into a tree, within limits on its size. docs/formulas.md describes the language.

As in R, the two sides of a formula have the syntax of an expression, and only their meaning differs.
"""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from mpc_service.contract import limits
from mpc_service.contract.errors import JobError
from mpc_service.contract.levels import fold

if TYPE_CHECKING:
    from lark import Lark

DEPTH = 40  # The nesting of brackets, calls and operators, counted through derived columns.
TEXT_CHARACTERS = 200  # The characters in a text or a name.
LARGEST_LITERAL = 1e100

_GRAMMAR = r"""
formula: any "~" any
?any: all | all (OR all)+ -> chain
?all: negated | negated (AND negated)+ -> chain
?negated: compared | NOT negated -> prefix
?compared: sum | sum (COMPARISON sum)+ -> chain | sum IN atom -> chain | sum NOT IN atom -> not_in
?sum: product | product ((PLUS | MINUS) product)+ -> chain
?product: crossed | crossed ((TIMES | OVER) crossed)+ -> chain
?crossed: signed | signed (COLON signed)+ -> chain
?signed: power | (PLUS | MINUS) signed -> prefix
?power: atom | atom POWER signed -> chain
?atom: NUMBER -> number
    | TEXT -> text
    | (NAME | QUOTED) -> name
    | (TRUE | FALSE | NULL) -> word
    | NAME "(" [argument ("," argument)*] CLOSE -> call
    | OPEN_LIST [any ("," any)*] CLOSE_LIST -> items
    | OPEN any CLOSE -> brackets
?argument: any | NAME "=" any -> keyword

OR: "or"
AND: "and"
NOT: "not"
IN: "in"
TRUE: "true"
FALSE: "false"
NULL: "null"
COMPARISON.2: "==" | "!=" | "<=" | ">=" | "<" | ">"
POWER.2: "^" | "**"
PLUS: "+"
MINUS: "-"
TIMES: "*"
OVER: "/"
COLON: ":"
OPEN: "("
CLOSE: ")"
OPEN_LIST: "["
CLOSE_LIST: "]"
NUMBER: /([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?/
NAME: /[^\W\d][\w.]*/
QUOTED: /`([^`]|``)+`/
TEXT: /"([^"]|"")*"|'([^']|'')*'/
%ignore /\s+/
"""
_HINTS = {
    "=": "compare with ==",
    "&": "write and",
    "|": "write or; random effects are not supported",
    "!": "write not",
    "%": "there is no remainder, and %in% is written in [...]",
    ".": "name each column",
    "~": "only a formula has a ~, and just one",
    '"': "close the quotes",
    "'": "close the quotes",
    "`": "close the backticks around the name",
    "[": "nothing can be indexed",
}
_GENERAL_HINT = "check the operators and brackets, and put a name with spaces or signs in `backticks`"
_EXCERPT = 30  # The characters that an error quotes on each side of its place.

Kind = Literal["number", "text", "name", "word", "call", "keyword", "items", "brackets", "prefix", "chain", "formula"]


class Node(NamedTuple):
    """One part of a parsed text, from the character `start` up to `stop`.

    `value` is a literal's value, a name, or a prefix operator. A chain has its operators there, one between each two
    of its children.
    """

    kind: Kind
    value: Any
    children: tuple["Node", ...]
    start: int
    stop: int

    def walk(self) -> Iterator["Node"]:
        """Yield this node and all below it, from left to right."""
        yield self
        for child in self.children:
            yield from child.walk()


class Source(NamedTuple):
    """The text of an expression or a formula, with the key of the job that has it."""

    key: str
    text: str

    def expression(self) -> Node:
        """Parse the text as an expression, or raise a `JobError`."""
        return _parse(self, "any")

    def formula(self) -> Node:
        """Parse the text as a formula, whose two children are its sides, or raise a `JobError`."""
        return _parse(self, "formula")

    def written(self, node: Node) -> str:
        """Give a part of the text as it is written."""
        return self.text[node.start : node.stop]

    def error(self, node: Node, message: str) -> JobError:
        """Make an error that points at a part of the text."""
        return JobError((self.key, f"{message} {self.pointer(node.start, node.stop)}"))

    def pointer(self, start: int, stop: int) -> str:
        """Show a place in the text, on one line."""
        stop = min(stop, start + 2 * _EXCERPT)
        before = ("..." if start > _EXCERPT else "") + self.text[max(0, start - _EXCERPT) : start]
        after = self.text[stop : stop + _EXCERPT] + ("..." if len(self.text) > stop + _EXCERPT else "")
        excerpt = f"{before}>>{self.text[start:stop]}<<{after}"
        return f"[character {start + 1}: {''.join(letter if letter.isprintable() else ' ' for letter in excerpt)}]"


def mention(tree: Node, column: str) -> Node | None:
    """Find the first place at which a tree names a column."""
    return next((node for node in tree.walk() if node.kind == "name" and fold(node.value) == fold(column)), None)


def literal(node: Node) -> str | int | float | None:
    """Give the value of a text or of a number with any sign, and None for any other node."""
    if node.kind == "prefix" and node.value != "not" and node.children[0].kind == "number":
        number: int | float = node.children[0].value
        return -number if node.value == "-" else number
    return node.value if node.kind in ("number", "text") else None


def quoted(name: str) -> str:
    """Write a column's name so that an expression can hold it, whatever its letters are."""
    return f"`{name.replace('`', '``')}`"


@functools.cache
def _parser() -> "Lark":
    from lark import Lark  # Only a job with an expression pays for this import.

    return Lark(_GRAMMAR, parser="lalr", lexer="basic", start=["any", "formula"], maybe_placeholders=False)


@functools.lru_cache(maxsize=2048)
def _parse(source: Source, start: str) -> Node:
    from lark import UnexpectedInput

    text = source.text
    if len(text) > limits.FORMULA_CHARACTERS:
        raise JobError((source.key, f"this is longer than {limits.FORMULA_CHARACTERS:,} characters; shorten it"))
    for place, letter in enumerate(text):
        if not letter.isprintable() and letter not in "\n\r\t":
            raise JobError(
                (source.key, f"remove the invisible character {letter!a} {source.pointer(place, place + 1)}")
            )
    try:
        return _converted(source, _parser().parse(text, start), 0)
    except UnexpectedInput as error:
        raise _syntax_error(source, error, start) from None


def _syntax_error(source: Source, error: Any, start: str) -> JobError:
    text = source.text
    token = getattr(error, "token", None)
    if start == "formula" and ("~" not in text or text.lstrip().startswith("~")):
        return JobError((source.key, f"write a formula as label ~ terms, like ill ~ age + sex {source.pointer(0, 0)}"))
    if token is not None and token.type == "$END":
        pointer = source.pointer(len(text), len(text))
        return JobError((source.key, f"this ends too early; complete it, and close every bracket {pointer}"))
    place = error.pos_in_stream
    found = text[place] if token is None else str(token)
    hint = _HINTS.get(found, _GENERAL_HINT)
    pointer = source.pointer(place, place + len(found))
    return JobError((source.key, f"{found[:_EXCERPT]!r} cannot stand here; {hint} {pointer}"))


def _converted(source: Source, tree: Any, depth: int) -> Node:
    """Turn lark's tree into nodes. Its parser has no recursion, and this has none past the limit."""
    tokens = [child for child in tree.children if isinstance(child, str)]
    if depth > DEPTH:
        place = _span(tokens[0])[0]
        message = f"this is nested more than {DEPTH} deep; simplify it"
        raise JobError((source.key, f"{message} {source.pointer(place, place + 1)}"))
    children = tuple(_converted(source, child, depth + 1) for child in tree.children if not isinstance(child, str))
    ends = [end for token in tokens for end in _span(token)]
    ends += [end for child in children for end in (child.start, child.stop)]
    words = [str(token) for token in tokens]
    kind: Any = str(tree.data)
    node = Node(kind, words[0] if words else None, children, min(ends), max(ends))
    if kind in ("chain", "not_in"):
        return node._replace(kind="chain", value=tuple(words) if kind == "chain" else ("not in",))
    if kind == "number":
        return node._replace(value=_number(source, node))
    if kind in ("text", "name") and (mark := node.value[0]) in "`'\"":
        node = node._replace(value=node.value[1:-1].replace(2 * mark, mark))
    if len(node.value or "") > TEXT_CHARACTERS:
        raise source.error(node, f"a text or a name has at most {TEXT_CHARACTERS} characters; shorten it")
    if kind in ("text", "name") and (not node.value.isprintable() or not (kind == "text" or node.value.strip())):
        raise source.error(node, "a text or a name stands on one line, and a name is not blank; correct it")
    return node


def _span(token: Any) -> tuple[int, int]:
    return token.start_pos, token.end_pos


def _number(source: Source, node: Node) -> int | float:
    """A whole number keeps all its digits, since it may be a code."""
    number = float(node.value)
    if number > LARGEST_LITERAL or len(node.value) > TEXT_CHARACTERS:
        raise source.error(node, f"a number is at most {LARGEST_LITERAL:g}; use a smaller one")
    return int(node.value) if node.value.isdigit() else number
