"""The reading settings as command-line options, for every command that reads a table."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import typer


def _option(name: str, kind: Any, meaning: str, form: str | None = None) -> inspect.Parameter:
    annotation = Annotated[kind | None, typer.Option(help=meaning, metavar=form, rich_help_panel="Reading")]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


_OPTIONS = [
    _option("database", str, "A PostgreSQL or SQLite URL, in place of a file. Or set MPC_SOURCE_DATABASE."),
    _option("query", str, "The SQL that gives the table."),
    _option("sheet", str, "The workbook's sheet."),
    _option("catalog", Path, "The .sas7bcat file with a SAS table's value labels."),
    _option("encoding", str, "That of the texts, such as utf-8 or cp1252."),
    _option("separator", str, "One character, or tab, or space."),
    _option("quote", Literal["double", "single", "none"], "The marks around values."),
    _option("header_line", int, "The line with the columns' names."),
    _option("row_names", bool, "Each row starts with a name that the header lacks, as R writes it."),
    _option("decimal", Literal["point", "comma"], "The decimal mark."),
    _option("dates", Literal["day-first", "month-first", "year-first"], "How to read 01/02/2024."),
    _option("skip_failed", bool, "Leave out the lines that cannot be read."),
    _option("notes", Literal["leave-out", "keep"], "What to do with lines that look like notes below the table."),
    _option("merged_cells", Literal["fill", "blank"], "Whether a merged cell's value is in each row that it spans."),
    _option("map", Path, "A YAML file that converts names, codes and units."),
    _option("missing", list[str], "A code for a missing value. Repeatable.", "[COLUMN=]CODE"),
    _option("type", list[str], "One of number, category, code, date, id and text. Repeatable.", "COLUMN=TYPE"),
    _option("detection_limits", list[str], "Read <1.5 as limit, half or missing. Repeatable.", "[COLUMN=]WAY"),
    _option("rename", list[str], "Give a column another name. Repeatable.", "COLUMN=NAME"),
    _option("leave_out", list[str], "Leave a column out. Repeatable.", "COLUMN"),
    _option("as_is", list[str], "Accept how a column is read, in spite of the doubts. Repeatable.", "COLUMN"),
]
FORMATS = "CSV, TSV or JSON Lines, also in gzip; Excel or OpenDocument; SAS, Stata or SPSS; Parquet; or .npz."
OPTION_KINDS: dict[str, Any] = {option.name: get_args(get_args(option.annotation)[0])[0] for option in _OPTIONS}
FILE_OPTIONS = [name for name in OPTION_KINDS if name not in ("database", "query")]


def reads_a_table(command: Callable[..., None]) -> Callable[..., None]:
    """Give a Typer command the reading options in place of its parameter `reading`, which gets them as a dictionary."""
    return _with_options(command, _OPTIONS)


def reads_files(command: Callable[..., None]) -> Callable[..., None]:
    """Do as `reads_a_table` does, for a command that takes no query."""
    return _with_options(command, [option for option in _OPTIONS if option.name in FILE_OPTIONS])


def _with_options(command: Callable[..., None], options: list[inspect.Parameter]) -> Callable[..., None]:
    @functools.wraps(command)
    def with_options(**given: Any) -> None:
        reading = {option.name: given.pop(option.name) for option in options}
        command(reading=reading, **given)

    # Typer finds a command's options in its signature and its annotations.
    own = [parameter for parameter in inspect.signature(command).parameters.values() if parameter.name != "reading"]
    parameters = [*own, *options]
    vars(with_options)["__signature__"] = inspect.Signature(parameters)
    with_options.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return with_options
