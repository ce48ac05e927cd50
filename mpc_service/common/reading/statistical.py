"""Reads the files of SAS, Stata and SPSS through pyreadstat, with their value labels and declared missing codes.

Dates and times are converted here. pyreadstat leaves the dates of many formats as plain numbers, and takes whole days
off a duration.
"""

import functools
import mmap
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mpc_service.common.reading.cells import Cells
from mpc_service.common.reading.durations import DAY_SECONDS, DAYS
from mpc_service.common.reading.settings import Settings
from mpc_service.common.reading.source import Source, check_names, check_size
from mpc_service.common.reading.spooled_columns import Columns
from mpc_service.contract import limits
from mpc_service.contract.errors import DataError
from mpc_service.contract.levels import composed, level_key

_TRANSPORT_RECORD = 80  # A SAS transport file consists of records of this many bytes.
_TRANSPORT_MEMBER = b"HEADER RECORD*******MEMB"  # Each of its tables starts with this.


class _Program(NamedTuple):
    """How a program stores dates and times. The patterns are matched with the start of a column's display format."""

    name: str
    epoch: str
    moments: dict[str, float]  # For the formats of dates, with or without a time, the seconds in one stored unit.
    clock: str | None  # The formats of a number of seconds, which is a time of day or a duration.


_SAS_WIDTH = r"\d*\.?\d*$"  # Nothing else follows a name, so that a user's format such as DTHCAUS is no date.
_SAS_DATETIMES = (
    "DATETIME|DATEAMPM|MDYAMPM|DTDATE|DTMONYY|DTWKDATX|DTYEAR|DTYYQC|EURDFDT|(E|B|IS)8601(D[NTXZ]|LX)|"
    "NLDATM(AP|DT|[LMS]|MD[LMS]?|MN|TM|TZ|W[NZ]?|Y[MQ][LMS]?|Y[RW]|Z)?"
)
_SAS_DATES = (
    "DATE|(DDMMYY|MMDDYY|YYMMDD|YYMM|MMYY|YYQR?)[BCDNPS]?|MONYY|YYMON|(WEEK|WORD)DAT[EX]|(YY)?WEEK[UVW]|"
    "DAY|DOWNAME|WEEKDAY|MONNAME|MONTH|QTRR?|YEAR|JULDAY|JULIAN|MINGUO|NENGO|(E|B|IS)8601DA|"
    "EURDF(DD|DE|DN|DWN|MN|MY|WDX|WKX)|NLDATE([LMS]|MD[LMS]?|MN|WN?|Y[MQ][LMS]?|Y[RW])?"
)
_SAS = _Program(
    "SAS",
    "1960-01-01",
    {f"({_SAS_DATETIMES}){_SAS_WIDTH}": 1, f"({_SAS_DATES}){_SAS_WIDTH}": DAY_SECONDS},
    f"(TIME|TIMEAMPM|HHMM|MMSS|TOD|(E|B|IS)8601TM){_SAS_WIDTH}",
)
_STATA = _Program("Stata", "1960-01-01", {"%-?t[cC]": 0.001, "%-?t?d": DAY_SECONDS}, None)
_STATA_PERIODS = {"w": 52, "m": 12, "q": 4, "h": 2}  # By the letter after `%t`, the periods in a year.
_SPSS = _Program("SPSS", "1582-10-14", {"[AEJS]?DATE|YMDHMS|MOYR|QYR|WKYR": 1}, "[DM]?TIME")
# By suffix, the program and the name of pyreadstat's function.
FORMATS = {
    ".sas7bdat": (_SAS, "read_sas7bdat"),
    ".xpt": (_SAS, "read_xport"),
    ".dta": (_STATA, "read_dta"),
    ".sav": (_SPSS, "read_sav"),
    ".zsav": (_SPSS, "read_sav"),
}


def read_statistical(path: Path, settings: Settings) -> Source:
    """Read a table of SAS, Stata or SPSS. A value that the file declares as missing becomes a blank."""
    import pyreadstat

    suffix = path.suffix.lower()
    program, function = FORMATS[suffix]
    read = functools.partial(getattr(pyreadstat, function), path, encoding=settings.encoding)
    try:
        _, layout = read(metadataonly=True)
        if suffix == ".dta":
            _check_stata_end(path)
        check_names(layout.column_names)
        stated_rows = _transport_rows(path, layout) if suffix == ".xpt" else layout.number_rows
        check_size(stated_rows or 0, layout.number_columns)
        most_rows = min(limits.ROWS, limits.CELLS // max(1, layout.number_columns))  # A file need not state its rows.
        frame, layout = read(disable_datetime_conversion=True, row_limit=most_rows + 1)
        labels = _catalog_labels(layout, settings) if settings.catalog else layout.variable_value_labels
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError) as error:
        if isinstance(error, UnicodeError) or re.search("encoding|character set", str(error)):
            raise DataError("the file's texts are not in the encoding that it states; set --encoding") from None
        raise DataError(f"the file is not a whole {suffix} file of {program.name}; save it again", str(error)) from None
    check_size(*frame.shape)

    source = Source(Columns(), np.arange(1, len(frame) + 1), {"format": program.name})
    for name in list(frame) if len(frame) else []:
        stored_type = layout.readstat_variable_types[name]
        values = frame.pop(name)
        if stored_type == "string":
            texts = pa.array(values.to_numpy(object, na_value=None), pa.large_string())
            source.add(name, Cells.of(texts, source.lines))
        else:
            # A number of single precision keeps its short spelling: 99.9, and not 99.9000015.
            numbers = values.to_numpy(np.float32 if stored_type == "float" else np.float64, na_value=np.nan)
            _add_numbers(source, name, numbers, layout.original_variable_types.get(name) or "", program)
        if name in labels:
            source.labels[name] = {_spelling(code): label for code, label in labels[name].items() if label.strip()}
    return source


def _spelling(code: str | float) -> str:
    """Write a labelled code as its cells have it. A text keeps its zeros and its letter case."""
    return composed(code).strip() if isinstance(code, str) else level_key(code)


def _check_stata_end(path: Path) -> None:
    """Refuse a file of format 117 or later that lacks its closing tag. It would lose its value labels."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if content[:11] == b"<stata_dta>" and content.rfind(b"</stata_dta>") < 0:
            raise DataError("the file is not a whole .dta file of Stata; save or copy it again")


def _transport_rows(path: Path, layout: Any) -> int:
    """Check that a SAS transport file is whole and has one table, and return a lower bound on its rows."""
    size = path.stat().st_size
    if size % _TRANSPORT_RECORD:
        raise DataError("the file is not a whole .xpt file of SAS; save or copy it again")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if content.find(_TRANSPORT_MEMBER) != content.rfind(_TRANSPORT_MEMBER):
            raise DataError("the .xpt file holds several tables; save the one that you offer in a file of its own")
    most_header_bytes = 1000 * (layout.number_columns + 1)
    return int(max(0, size - most_header_bytes) // max(1, sum(layout.variable_storage_width.values())))


def _catalog_labels(layout: Any, settings: Settings) -> dict[str, dict[Any, str]]:
    """Return each column's value labels from a SAS catalog, which has them by the name of the column's format."""
    import pyreadstat

    try:
        _, catalog = pyreadstat.read_sas7bcat(str(settings.catalog), encoding=settings.encoding)
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError) as error:
        raise DataError("--catalog names no whole .sas7bcat file; check it and its path", str(error)) from None
    by_format = {_format_name(form): labels for form, labels in catalog.value_labels.items()}
    shown_as = layout.original_variable_types
    formats = {name: _format_name(form) for name, form in shown_as.items() if form}
    return {name: by_format[form] for name, form in formats.items() if form in by_format}


def _format_name(form: str) -> str:
    """Take the width off a SAS format such as `SEXF8.`."""
    return form.rstrip("0123456789.").upper()


def _add_numbers(source: Source, name: str, numbers: NDArray[Any], form: str, program: _Program) -> None:
    """Add a column that is stored as numbers, as the dates, times or durations that its display format shows."""
    unit_seconds = next((seconds for pattern, seconds in program.moments.items() if re.match(pattern, form)), None)
    is_clock = bool(program.clock and re.match(program.clock, form))
    is_duration = is_clock and (form.startswith("DTIME") or ((numbers < 0) | (numbers >= DAY_SECONDS)).any())
    if is_duration:
        values = pa.array(numbers / DAY_SECONDS, from_pandas=True)
        source.units[name] = DAYS
    elif is_clock:
        values = _moments(numbers, program.epoch).cast(pa.time32("ms"))
    elif unit_seconds:
        values = _moments(numbers.astype(np.float64) * unit_seconds, program.epoch)
    elif period := re.match("%-?t([wmqh])", form):
        values = _period_starts(numbers, _STATA_PERIODS[period[1]])
    else:
        values = pa.array(numbers, from_pandas=True)
    source.add(name, Cells.of(values, source.lines), is_typed=True)


def _moments(seconds: NDArray[Any], epoch: str) -> Any:
    """Return an Arrow array of the times that lie so many seconds after an epoch."""
    milliseconds = np.round(1000 * seconds).astype("timedelta64[ms]")
    return pa.array(np.datetime64(epoch, "ms") + milliseconds, from_pandas=True)


def _period_starts(periods: NDArray[Any], in_a_year: int) -> Any:
    """Return an Arrow array of the first days of Stata's periods. Its weeks start anew on each 1 January."""
    years, within = np.divmod(np.floor(periods), in_a_year)
    months, days = (
        (0 * within, 7 * within) if in_a_year == _STATA_PERIODS["w"] else (within * 12 / in_a_year, 0 * within)
    )
    first_months = np.datetime64(_STATA.epoch, "M") + (12 * years + months).astype("timedelta64[M]")
    return pa.array(first_months.astype("datetime64[ms]") + days.astype("timedelta64[D]"), from_pandas=True)
