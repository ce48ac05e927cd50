"""The entry point for reading a table, whatever its format."""

import errno
from collections.abc import Callable
from pathlib import Path

import pyarrow.compute as pc

from mpc_service.common.reading import columnar, statistical
from mpc_service.common.reading.cells import Cells
from mpc_service.common.reading.codes import holds_codes, merged_by_conversion
from mpc_service.common.reading.conversions import conversions_of, convert, with_named_limits, without_missing
from mpc_service.common.reading.dates import respell_dates
from mpc_service.common.reading.detection_limits import COMPARISON
from mpc_service.common.reading.durations import DAYS, as_days
from mpc_service.common.reading.json_lines import is_json_lines, read_json_lines
from mpc_service.common.reading.labels import has_lookalikes
from mpc_service.common.reading.numbers import respell_numbers
from mpc_service.common.reading.queries import read_query
from mpc_service.common.reading.rows import unpadded
from mpc_service.common.reading.settings import Settings
from mpc_service.common.reading.source import Source, check_bytes, too_long_error
from mpc_service.common.reading.text import read_text
from mpc_service.common.reading.units import strip_unit
from mpc_service.common.reading.workbooks import read_workbook
from mpc_service.contract import limits
from mpc_service.contract.errors import DataError

_READERS: dict[str, Callable[[Path, Settings], Source]] = {
    **dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], read_workbook),
    **dict.fromkeys(statistical.FORMATS, statistical.read_statistical),
    ".parquet": columnar.read_parquet,
    ".npz": columnar.read_npz,
}
_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}"
_UNSUPPORTED = (".zip", ".json", ".npy", ".por", ".sas7bcat", ".rds", ".rda", ".rdata", ".feather", ".pkl")


def read_source(settings: Settings, skips_absent: bool = False) -> Source:
    """Read a file or a query, check it, normalise its numbers and dates, and apply the owner's conversions.

    Any fault in the data raises a `DataError`. So does a setting for a column that the table lacks, unless the settings
    are for several tables and the caller `skips_absent` columns.
    """
    source = _read_file(settings.file, settings) if settings.file else read_query(settings)
    if source.failed and not settings.skip_failed:
        has_header = not (settings.file and is_json_lines(settings.file))
        fix = "correct them, set --separator or --header-line" if has_header else "write one JSON object on each"
        raise DataError(
            f"some lines cannot be read as rows; {fix}, or add --skip-failed",
            "\n".join(f"line {line} {why}" for line, why in source.failed),
        )
    if not len(source.lines):
        raise DataError("the file has no rows; give one with a header and rows")
    conversions, source.absent = conversions_of([*source.columns, *source.omitted], settings, skips_absent)
    source.original_names = list(conversions)
    source.select(conversions)
    _type_nested(source)
    for name, cells in source.single_columns():
        if pc.max(pc.utf8_length(cells.spellings)).as_py() > limits.CELL_CHARACTERS:
            raise too_long_error(column=name)
        plain = _with_plain_spaces(cells)
        if holds_codes(plain, source.conversions[name]) or has_lookalikes(source.labels.get(name, {})):
            source.coded.add(name)
        else:
            source.doubts += merged_by_conversion(name, plain, source.conversions[name])
        source.columns[name] = without_missing(plain, source.conversions[name], name in source.coded)
    _type_censored(source, settings)
    _respell(source, settings)
    for name in source.columns:
        convert(source, name)
    return source


def _read_file(path: Path, settings: Settings) -> Source:
    suffix = path.suffix.lower()
    try:
        read = read_json_lines if is_json_lines(path) else _READERS.get(suffix, read_text)
        is_read_by_columns = read in (read_text, columnar.read_parquet) and suffix != ".gz"
        size = path.stat().st_size
        check_bytes(size, limits.LARGE_FILE_BYTES if is_read_by_columns else limits.FILE_BYTES)
        if not size:
            raise DataError("the file is empty; give one with a header and rows")
        if suffix in _UNSUPPORTED:
            raise DataError(f"{suffix} files are not read; save it as CSV, JSON Lines (.jsonl), .xlsx, Parquet or .npz")
        return read(path, settings)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise DataError("the disk has no room for the table while it is read; free some space") from None
        raise DataError(f"the file cannot be opened ({error.strerror or 'damaged'}); check it and its path") from None


def _with_plain_spaces(cells: Cells) -> Cells:
    """Replace no-break spaces, which make a second level that looks like the first. A file's name keeps its own."""
    is_changing = cells.matching(_NO_BREAK_SPACE)
    if not is_changing.any():
        return cells
    is_changing = is_changing & ~cells.matching(r"\.[A-Za-z]{3,4}$")
    return cells.respelt(is_changing, pc.replace_substring(cells.spellings.filter(is_changing), _NO_BREAK_SPACE, " "))


def _type_nested(source: Source) -> None:
    """Type as text each column with lists or objects that its owner has not typed, so that no value is published."""
    for name in source.nested:
        if not source.conversions[name].type:
            source.conversions[name] = source.conversions[name].model_copy(update={"type": "text"})


def _type_censored(source: Source, settings: Settings) -> None:
    """Type as numbers a column that has only values like `<1.5`, if the owner names it as one with limits."""
    named = with_named_limits(source.original_names, settings)
    for name, cells in source.single_columns(read_as="number"):
        if name not in named:
            continue
        is_limit = cells.matching(f"^{COMPARISON}")
        if is_limit.any() and is_limit[cells.matching("[0-9]")].all():
            source.conversions[name] = source.conversions[name].model_copy(update={"type": "number"})


def _respell(source: Source, settings: Settings) -> None:
    """Give each number, duration and date one spelling, in the columns that the owner has not given another type."""
    for name, cells in source.single_columns(read_as="number"):
        source.columns[name] = strip_unit(source, name, cells)
    respell_numbers(source, settings.decimal)
    for name, cells in source.single_columns():
        source.columns[name] = unpadded(cells)
    for name, cells in source.single_columns(read_as="number"):
        days: Cells | None = as_days(cells)
        if days is not None:
            source.columns[name] = days
            source.units[name] = DAYS
    respell_dates(source, settings.dates)
