"""The data sets that a party offers: a copy of each file, and the schema that is published for it."""

import hashlib
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from mpc_service.contract import limits
from mpc_service.contract.home import Home
from mpc_service.contract.schema import CATALOGUE, Schema
from parties.data.draft import draft_schema
from parties.data.errors import DataError
from parties.data.files import Source, read_file
from parties.node import log


class _Entry(BaseModel):
    file: str
    published: Schema

    @property
    def hash(self) -> str:
        return Path(self.file).stem


class _Index(BaseModel):
    format: Literal[1] = 1
    datasets: dict[str, _Entry] = {}


class Vault:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._path = home.path / "datasets.json"

    def add(self, name: str, path: Path) -> Schema:
        """Offer a file under `name`, in place of any before it. Later changes to the original have no effect."""
        schema = draft_schema(read_file(path))
        content = path.read_bytes()
        entry = _Entry(
            file=f"data/{hashlib.sha256(content).hexdigest()}{''.join(path.suffixes[-1:])}", published=schema
        )
        index = self._index()
        index.datasets[name] = entry
        if len(CATALOGUE.dump_json(self.catalogue() | {name: schema})) > limits.CATALOGUE_BYTES:
            raise DataError(f"its schemas would pass {limits.CATALOGUE_BYTES:,} bytes in all; offer fewer columns")
        self._home.write(entry.file, content)
        published = schema.model_dump_json(exclude_defaults=True)
        log.record(self._home, "published", dataset=name, file_hash=entry.hash, schema=published)
        self._home.write(self._path.name, index.model_dump_json(indent=2).encode())
        for unused in set(self._home.path.glob("data/*")) - {self._home.path / e.file for e in index.datasets.values()}:
            unused.unlink()
        return schema

    def catalogue(self) -> dict[str, Schema]:
        return {name: entry.published for name, entry in self._index().datasets.items()}

    def revision(self) -> int:
        """Changes whenever the catalogue does."""
        return self._path.stat().st_mtime_ns if self._path.exists() else 0

    def snapshot(self, name: str) -> str | None:
        """The SHA-256 of the file that is offered under this name."""
        entry = self._index().datasets.get(name)
        return entry.hash if entry else None

    def read(self, name: str, snapshot: str | None) -> Source:
        entry = self._index().datasets[name]
        if entry.hash != snapshot:
            raise DataError(f"its data set {name!r} has changed since the job was approved; submit it again")
        return read_file(self._home.path / entry.file)

    def _index(self) -> _Index:
        return _Index.model_validate_json(self._path.read_bytes()) if self._path.exists() else _Index()
