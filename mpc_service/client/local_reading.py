"""The options of `data add` for the parties of a local consortium, and the reviews that come back from them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from mpc_service.common.reading.doubts import SharedReview
from mpc_service.common.reading.options import FILE_OPTIONS, OPTION_KINDS
from mpc_service.common.reading.settings import Settings
from mpc_service.contract.errors import InputError
from mpc_service.contract.job.parsing import near
from mpc_service.contract.levels import fold

Options = Mapping[str, Any]  # By name, as `detection_limits`.


@dataclass(frozen=True)
class LocalReading:
    """How the parties read their files: options for all of them, and further ones by party.

    A repeatable option takes one value, a list, or a dictionary by column.
    """

    shared: Options = field(default_factory=dict)
    by_party: Mapping[str, Options] = field(default_factory=dict)

    @classmethod
    def from_command_line(cls, shared: Options, party_options: list[str]) -> Self:
        """Take the shared options, and each `--party-option` of the form NAME:OPTION=VALUE or NAME:FLAG."""
        by_party: dict[str, dict[str, Any]] = {}
        for text in party_options:
            party, _, assignment = text.partition(":")
            flag, equals, value = assignment.partition("=")
            name = flag.removeprefix("--").replace("-", "_")
            if not name or (name in OPTION_KINDS and bool(equals) == (OPTION_KINDS[name] is bool)):
                raise InputError(f"--party-option {text}: write NAME:OPTION=VALUE, or NAME:OPTION for a flag.")
            own = by_party.setdefault(party, {})
            if OPTION_KINDS.get(name) == list[str]:
                own.setdefault(name, []).append(value)
            else:
                own[name] = value if equals else True
        return cls(shared, by_party)

    def arguments(self, files: Mapping[str, Path]) -> dict[str, list[str]]:
        """Check the options, and give each party's as arguments of `data add`."""
        if unknown := [party for party in self.by_party if party not in files]:
            raise InputError(f"There are options for {unknown[0]!r}, which is no party{near(unknown[0], files)}.")
        arguments = {}
        for party, file in files.items():
            options = _normalised(self.shared)
            for name, value in _normalised(self.by_party.get(party, {})).items():
                options[name] = options.get(name, []) + value if isinstance(value, list) else value
            Settings().changed(file=file, **options)  # A wrong value is reported now, before anything starts.
            arguments[party] = list(_as_arguments(options))
        return arguments


def review_lines(reviews: Mapping[str, SharedReview]) -> list[str]:
    """Put the parties' reviews together. Raises `InputError` if an option names a column that no party has."""
    columns = [name for review in reviews.values() for name in review.columns]
    lines = []
    for party, review in reviews.items():
        for name in dict.fromkeys(review.absent):
            if fold(name) not in map(fold, columns):
                raise InputError(f"An option names the column {name!r}, which no party has{near(name, columns)}.")
            lines.append(f"{party}: There is no column {name!r}, so its options do not apply.")
        lines += [line if line.startswith(" ") else f"{party}: {line}" for line in review.lines]
    return lines


def _normalised(options: Options) -> dict[str, Any]:
    """Give each option that is set in the form that the command line has."""
    normalised: dict[str, Any] = {}
    for name, value in options.items():
        if name not in FILE_OPTIONS:
            raise InputError(f"{name!r} is no option for reading a file{near(name, FILE_OPTIONS)}.")
        if value is None:
            continue
        if OPTION_KINDS[name] == list[str]:
            normalised[name] = _repeated(value)
        elif OPTION_KINDS[name] is Path:
            if isinstance(value, Mapping):
                raise InputError(f"{name} takes the path of a file.")
            normalised[name] = Path(value).expanduser().absolute()
        else:
            normalised[name] = value if OPTION_KINDS[name] is bool else str(value)
    return normalised


def _repeated(value: Any) -> list[str]:
    if isinstance(value, Mapping):
        return [f"{column}={item}" for column, items in value.items() for item in _repeated(items)]
    if isinstance(value, list | tuple | set):
        return [text for item in value for text in _repeated(item)]
    return [str(value)]


def _as_arguments(options: Options) -> Iterator[str]:
    for name, value in options.items():
        flag = f"--{name.replace('_', '-')}"
        if isinstance(value, list):
            yield from (f"{flag}={item}" for item in value)
        elif OPTION_KINDS[name] is not bool:
            yield f"{flag}={value}"
        elif value:
            yield flag
