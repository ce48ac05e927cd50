"""The settings that say how to read a table. One that is left out is guessed. docs/data.md describes each."""

import codecs
import os
import re
from pathlib import Path
from typing import Annotated, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, FiniteFloat, TypeAdapter, ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from mpc_service.contract.errors import InputError
from mpc_service.contract.job.fields import ColumnName
from mpc_service.contract.job.schema import Substitute

Document = TypeVar("Document")
Notes = Literal["leave-out", "keep"]
ColumnType = Literal["number", "category", "code", "date", "id", "text"]


def _known_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError("name one like utf-8, utf-16 or cp1252") from None
    return codecs.lookup(name).name


class Conversion(BaseModel):
    """How one of the owner's columns is read, and converted to the consortium's name, codes and unit.

    A value that is in `missing` becomes a blank, and one in `codes` is replaced. Any other number is multiplied by
    `times`, and `plus` is then added.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    name: ColumnName | None = None
    codes: dict[str, str] = {}
    times: FiniteFloat = 1
    plus: FiniteFloat = 0
    leave_out: bool = False
    missing: list[str] = []
    type: ColumnType | None = None
    detection_limits: Substitute | None = None
    as_is: bool = False  # Whether the owner has checked the column's doubts, and accepts how it is read.

    @property
    def is_scaled(self) -> bool:
        """Whether the column's numbers are converted to another unit."""
        return (self.times, self.plus) != (1, 0)


class Settings(BaseModel):
    """Where a table comes from, a file or a query, and how to read it."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    file: Path | None = None
    database: str | None = Field(None, repr=False)
    query: str | None = None
    encoding: Annotated[str, AfterValidator(_known_encoding)] | None = None
    separator: Annotated[str, Field(pattern=r'^([^\r\n"]|tab|space)$')] | None = None
    quote: Literal["double", "single", "none"] | None = None
    header_line: Annotated[int, Field(ge=1)] | None = None
    row_names: bool = False
    sheet: str | None = None
    catalog: Path | None = None
    decimal: Literal["point", "comma"] | None = None
    dates: Literal["day-first", "month-first", "year-first"] | None = None
    skip_failed: bool = False
    notes: Notes | None = None
    merged_cells: Literal["fill", "blank"] | None = None
    map: dict[str, Conversion] = {}
    # Each of these is short for a key of `map`, and is kept as it was typed. `conversions.py` puts them together.
    missing: list[str] = []
    type: list[str] = []
    detection_limits: list[str] = []
    rename: list[str] = []
    leave_out: list[str] = []
    as_is: list[str] = []

    def changed(self, **given: object) -> Self:
        """Return these settings overridden by a command line's options, of which None is one that was left out.

        A repeatable option adds to its earlier values.
        """
        given = {name: value for name, value in given.items() if value is not None}
        for name, values in given.items():
            if isinstance(values, list):
                earlier = [value for value in getattr(self, name) if value not in values]
                given[name] = earlier + values
        if isinstance(path := given.get("catalog"), Path):
            given["catalog"] = path.absolute()
        if isinstance(path := given.get("map"), Path):
            given["map"] = read_yaml(path, TypeAdapter(dict[str, Conversion]))
        if isinstance(path := given.get("file"), Path):
            given["file"] = path.absolute()
            given.setdefault("database", None)
            given.setdefault("query", None)
        elif "query" in given:
            given["file"] = None
            given.setdefault("database", self.database or os.environ.get("MPC_SOURCE_DATABASE"))
        for path in (given.get("file"), given.get("catalog")):
            if path and re.search("[\\ud800-\\udfff]", str(path)):  # Python's stand-ins for bytes that are no text.
                raise InputError(f"The path {path} is not in this system's encoding, so it cannot be kept. Rename it.")
        try:
            settings = self.model_validate(dict(self) | given)
        except ValidationError as error:
            fault = error.errors()[0]
            option = str(fault["loc"][0]).replace("_", "-")
            raise InputError(f"--{option}: {fault['msg']}.") from None
        is_file = settings.file and not settings.database and not settings.query
        is_query = settings.database and settings.query and not settings.file
        if not (is_file or is_query):
            raise InputError("Give a file, or else --database and --query.")
        return settings

    def without_columns(self, names: list[str]) -> Self:
        """Return these settings without those for the named columns."""
        prefixes = tuple(f"{name}=" for name in names)
        changes: dict[str, object] = {"map": {name: own for name, own in self.map.items() if name not in names}}
        for option in ("leave_out", "as_is"):
            changes[option] = [name for name in getattr(self, option) if name not in names]
        for option in ("missing", "type", "detection_limits", "rename"):
            changes[option] = [pair for pair in getattr(self, option) if not pair.startswith(prefixes)]
        return self.model_copy(update=changes)


def read_yaml(path: Path, kind: TypeAdapter[Document]) -> Document:
    """Read and validate a YAML file that a user wrote. Every value is read as text, so `NO` and `007` are kept."""
    try:
        return kind.validate_python(YAML(typ="base", pure=True).load(path.read_bytes()))
    except YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, fault["loc"])) or "the top"
        raise InputError(f"{path}: {key}: {fault['msg']}.") from None
