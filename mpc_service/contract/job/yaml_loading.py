"""Loads YAML within limits on its size.

The parser is written in Python, and takes seconds for a hundred thousand values. The limits are therefore checked as
it goes, so that it stops at the first value too many. libyaml is faster, but it parses YAML 1.1 and jobs are YAML 1.2.
"""

import functools
from dataclasses import dataclass
from typing import Any

from ruamel.yaml import YAML, events, nodes
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import YAMLError
from ruamel.yaml.parser import Parser

from mpc_service.contract import limits
from mpc_service.contract.errors import JobError

_INTEGER_CHARACTERS = 4300  # Python's own limit on a decimal integer.


def load_yaml(content: bytes, max_written: int) -> Any:
    """Return a document's plain data. Raises `JobError` if it passes a limit, and `YAMLError` if it is not valid.

    `max_written` bounds the keys and values in the text itself, where an alias counts as one.
    """
    reader = YAML(typ="safe", pure=True)
    reader.Parser = functools.partial(_LimitedParser, max_written=max_written)
    reader.Constructor = _Constructor
    try:
        return reader.load(content)
    except (AssertionError, LookupError, OverflowError):  # As for `%YAML 1.3`, or `!!bool maybe`.
        raise YAMLError("it has a version, a tag or a number that cannot be read; remove that") from None


def too_deep() -> JobError:
    """Return the error for a document, in YAML or JSON, that passes the limit on nesting."""
    return JobError(("job", f"it is nested more than {limits.JOB_DEPTH} levels deep; no key needs that"))


class _Constructor(SafeConstructor):
    """Builds plain data, with the two changes below."""


def _short_integer(constructor: SafeConstructor, node: nodes.ScalarNode) -> Any:
    """Build an integer. Under `%YAML 1.1` it may be in base 60, which takes time quadratic in its length."""
    if len(node.value) > _INTEGER_CHARACTERS:
        line = node.start_mark.line + 1
        raise JobError(("job", f"line {line}: a number has more than {_INTEGER_CHARACTERS:,} characters; shorten it"))
    return constructor.construct_yaml_int(node)


_Constructor.add_constructor("tag:yaml.org,2002:int", _short_integer)
# A category that looks like a date is still text. YAML 1.2 already leaves `NO` and `on` alone.
_Constructor.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


@dataclass
class _Collection:
    """A list or a mapping whose end has not been read yet."""

    anchor: str | None
    is_list: bool
    expanded_before: int
    items: int = 0


class _LimitedParser(Parser):
    """Counts the values, both as written and with every alias expanded, before anything is built from them."""

    def __init__(self, loader: YAML, max_written: int) -> None:
        super().__init__(loader)
        self._max_written = max_written
        self._written = 0
        self._expanded = 0
        self._size_of_anchor: dict[str | None, int] = {}
        self._open: list[_Collection] = []

    def get_event(self) -> Any:
        event = super().get_event()
        if isinstance(event, events.CollectionEndEvent):
            ended = self._open.pop()
            self._size_of_anchor[ended.anchor] = self._expanded - ended.expanded_before
        elif isinstance(event, events.NodeEvent):
            self._place(event)
            self._count(event)
        return event

    def _place(self, event: events.NodeEvent) -> None:
        """Note a value as an item of the list that it is in, and as an open collection if it starts one."""
        if self._open and self._open[-1].is_list:
            self._open[-1].items += 1
            if self._open[-1].items > limits.LIST_ITEMS:
                line = event.start_mark.line + 1
                raise JobError(("job", f"line {line}: a list has more than {limits.LIST_ITEMS:,} items; shorten it"))
        if isinstance(event, events.CollectionStartEvent):
            is_list = isinstance(event, events.SequenceStartEvent)
            self._open.append(_Collection(event.anchor, is_list, self._expanded))
            if len(self._open) > limits.JOB_DEPTH:
                raise too_deep()

    def _count(self, event: events.NodeEvent) -> None:
        is_alias = isinstance(event, events.AliasEvent)
        self._expanded += self._size_of_anchor.get(event.anchor, 1) if is_alias else 1
        if self._expanded > limits.JOB_VALUES:
            raise JobError(("job", f"with its aliases it has more than {limits.JOB_VALUES:,} values; shorten it"))
        self._written += 1
        if self._written > self._max_written:
            raise JobError(("job", f"it has more than {self._max_written:,} values; shorten it, or write it as JSON"))
