"""Writes a made-up table for each party of a data set."""

import zlib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from PIL import Image
from pyarrow import csv, parquet
from pydantic import TypeAdapter, ValidationError

from mpc_service.client.mock_columns import IMAGES, made_up_columns
from mpc_service.contract import limits
from mpc_service.contract.errors import InputError, ServiceError
from mpc_service.contract.job.schema import Schema
from mpc_service.contract.levels import is_number
from mpc_service.contract.members.roster import Name
from mpc_service.contract.wire.views import Dataset

NOTICE = "MADE-UP.txt"
_NOTICE_TEXT = (
    "MADE-UP DATA. `mpc-service mock` wrote the tables in this folder from the parties' published schemas alone.\n"
    "No row is a real person's, and no figure that follows from them means anything.\n"
)
_NAMES = TypeAdapter(list[Name])


def write_tables(datasets: Sequence[Dataset], folder: Path, keys: Collection[str] = ()) -> dict[str, dict[str, Path]]:
    """Write each party's table, and return the files by data set and party. Several data sets get a folder each.

    The same schemas always give the same tables. The columns in `keys` link the parties' rows.
    """
    try:
        _NAMES.validate_python([name for dataset in datasets for name in (dataset.name, *dataset.parties)])
    except ValidationError:
        raise ServiceError("The front end lists a name that no party or data set can have. Do not trust it.") from None
    if folder.is_dir() and any(folder.iterdir()) and not (folder / NOTICE).exists():
        raise InputError(f"{folder} has other files, which made-up ones must not replace or join. Name a new folder.")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / NOTICE).write_text(_NOTICE_TEXT, encoding="utf-8")
    files: dict[str, dict[str, Path]] = {}
    for dataset in datasets:
        place = folder / dataset.name if len(datasets) > 1 else folder
        place.mkdir(exist_ok=True)
        files[dataset.name] = {party: _write_table(dataset, party, place, keys) for party in dataset.parties}
    return files


def _write_table(dataset: Dataset, party: str, folder: Path, keys: Collection[str]) -> Path:
    schema = dataset.parties[party]
    width = sum(int(np.prod(column.shape or 1)) for column in schema.columns.values())
    if schema.rows * width > 2 * limits.CELLS:  # A published size is rounded up.
        raise InputError(f"The table of {party} in {dataset.name!r} is too large to make up. Name another data set.")
    random = np.random.default_rng(zlib.crc32(f"{dataset.name} {party}".encode()))
    columns = made_up_columns(schema, list(dataset.parties.values()), random, keys)
    types = {column.type for column in schema.columns.values()}
    if "image" in types:
        _write_images(folder)
    if "array" in types:
        path = folder / f"{party}.npz"
        arrays: dict[str, Any] = dict(columns)
        np.savez(path, **arrays)
    elif _has_formula(schema):
        path = folder / f"{party}.parquet"
        parquet.write_table(pa.table(columns), path)
    else:
        path = folder / f"{party}.csv"
        csv.write_csv(pa.table(columns), path)
    return path


def _has_formula(schema: Schema) -> bool:
    """Tell whether a spreadsheet would run a published name or value as a formula, if it were in a CSV file."""
    texts = [text for name, own in schema.columns.items() for text in (name, *(own.values or []), *own.missing)]
    return any(text.lstrip()[:1] in tuple("=+-@") and text.strip("+- ") and not is_number(text) for text in texts)


def _write_images(folder: Path) -> None:
    random = np.random.default_rng(0)
    for name in IMAGES:
        path = folder / name
        path.parent.mkdir(exist_ok=True)
        pixels: NDArray[np.uint8] = random.integers(256, size=(32, 32, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(path)
