"""The data sets that a party offers: a snapshot of each, how it was read, and the schema that is published for it."""

import contextlib
import hashlib
import os
from typing import Literal

import numpy as np
from pydantic import BaseModel

from mpc_service.common.clock import SYSTEM_CLOCK, Clock
from mpc_service.common.home import Home
from mpc_service.common.reading.settings import Settings
from mpc_service.common.reading.source import Source
from mpc_service.common.spool import Spool, spooling_in
from mpc_service.contract import limits
from mpc_service.contract.errors import DataError, InputError
from mpc_service.contract.job.parsing import near
from mpc_service.contract.job.schema import CATALOGUE, Budget, Schema
from parties.data.images import folder_of
from parties.data.snapshot import Snapshot, TableOptions, serialise_snapshot
from parties.node import log
from parties.node.database import transaction
from parties.node.endpoints import Endpoints
from parties.node.ledger import Ledger
from parties.node.policy import POLICY, read_policy


class Offer(BaseModel):
    """One data set that a party offers: its snapshot, the settings that read it, and its published schema."""

    fingerprint: str  # The SHA-256 of the snapshot.
    settings: Settings
    published: Schema
    is_edited: bool  # Whether the owner wrote the schema, which an update then keeps.
    handling: TableOptions = TableOptions()
    draft: Schema | None = None  # What an edited schema stands in for. It is never published.

    @property
    def file(self) -> str:
        """The snapshot's path within the node's folder."""
        return f"data/{self.fingerprint}.arrow"


class _Index(BaseModel):
    format: Literal[1, 2] = 2  # The second has the settings and the doubts of the owner's review.
    datasets: dict[str, Offer] = {}


class Vault:
    """The store of the data sets that a party offers. Jobs read its snapshots, and never the owner's originals."""

    def __init__(self, home: Home, clock: Clock = SYSTEM_CLOCK) -> None:
        self._home = home
        self._clock = clock
        self._path = home.path / "datasets.json"

    def add(
        self,
        name: str,
        source: Source,
        settings: Settings,
        schema: Schema,
        is_edited: bool = False,
        handling: TableOptions | None = None,
        draft: Schema | None = None,
    ) -> Offer:
        """Offer a table under `name`, in place of any before it. Later changes to the original have no effect."""
        if len(CATALOGUE.dump_json(self.catalogue() | {name: schema})) > limits.CATALOGUE_BYTES:
            raise DataError(f"its schemas would pass {limits.CATALOGUE_BYTES:,} bytes in all; offer fewer columns")
        handling = handling or TableOptions()
        with spooling_in(self._home.path):  # The file's name is its hash, so its pieces must wait for the last one.
            spool = Spool()
        pieces = []
        digest = hashlib.sha256()
        for piece in serialise_snapshot(source, handling.duplicates):
            digest.update(piece)
            pieces.append(spool.keep(np.frombuffer(piece, np.uint8)))
        fingerprint = digest.hexdigest()
        offer = Offer(
            fingerprint=fingerprint,
            settings=settings,
            published=schema,
            is_edited=is_edited,
            handling=handling,
            draft=draft if is_edited else None,
        )
        self._home.write(offer.file, (piece[:].tobytes() for piece in pieces))
        published = schema.model_dump_json(exclude_defaults=True)
        with transaction(self._home) as database:
            Ledger(database, self._home, self._clock).note_snapshot(name, fingerprint)
            log.append(
                database, self._home, self._clock, "published", dataset=name, file_hash=fingerprint, schema=published
            )
        self._save_index(self.offers() | {name: offer})
        return offer

    def remove(self, name: str) -> list[str]:
        """Log that a data set is withdrawn, and delete its snapshot unless another name uses that.

        Returns the endpoints that looked its people up, which are closed.
        """
        log.record(self._home, "withdrawn", self._clock, dataset=name, file_hash=self.find(name).fingerprint)
        self._save_index({other: offer for other, offer in self.offers().items() if other != name})
        endpoints = Endpoints(self._home, self._clock)
        return endpoints.close_all(lambda record: record.dataset == name, "it withdrew its rows")

    def offers(self) -> dict[str, Offer]:
        """Return every data set that is offered, by name."""
        return _Index.model_validate_json(self._path.read_bytes()).datasets if self._path.exists() else {}

    def find(self, name: str) -> Offer:
        """Return the data set of this name. Raises `InputError` if there is none."""
        offers = self.offers()
        if name not in offers:
            raise InputError(f"This party offers no data set {name!r}{near(name, offers)}. `data list` shows them.")
        return offers[name]

    def catalogue(self) -> dict[str, Schema]:
        """Return the published schema of every data set, by name."""
        return {name: offer.published for name, offer in self.offers().items()}

    def with_terms(self) -> dict[str, Schema]:
        """Return the catalogue as the other members see it, with each data set's budget and the policy's gate."""
        gate = None
        with contextlib.suppress(DataError):  # While the policy is wrong, every job is refused.
            gate = read_policy(self._home).gate
        with transaction(self._home, writes=False) as database:
            ledger = Ledger(database, self._home, self._clock)
            return {
                name: schema.model_copy(update={"budget": ledger.budget(name), "gate": gate})
                for name, schema in self.catalogue().items()
            }

    def set_budget(self, name: str, budget: Budget, by: str) -> None:
        """Set a data set's privacy budget, and have the daemon publish it."""
        with transaction(self._home) as database:
            Ledger(database, self._home, self._clock).set_budget(name, budget, by)
        with contextlib.suppress(FileNotFoundError):
            os.utime(self._path)  # This changes the revision.

    def revision(self) -> int:
        """Return a number that changes whenever the catalogue, a budget or the policy does."""
        return sum(path.stat().st_mtime_ns for path in (self._path, self._home.path / POLICY) if path.exists())

    def fingerprint(self, name: str) -> str | None:
        """Return the SHA-256 of a data set's current snapshot, or None if no such data set is offered."""
        offer = self.offers().get(name)
        return offer.fingerprint if offer else None

    def read(self, name: str, approved: str | None) -> Snapshot:
        """Open a data set's snapshot. Raises `DataError` unless its content has the `approved` fingerprint."""
        offer = self.offers().get(name)
        if not offer or offer.fingerprint != approved:
            raise DataError(f"its data set {name!r} has changed since the job was approved; submit it again")
        path = self._home.path / offer.file
        with path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != approved:
                raise DataError(f"its copy of {name!r} is damaged; its operator must run `data update`")
        images = folder_of(offer.settings, offer.handling.images)
        return Snapshot(path, offer.published, images, self._home.reserve(f"embeddings/{approved}.db"))

    def _save_index(self, offers: dict[str, Offer]) -> None:
        """Write the index, and delete the snapshots and cached embeddings that it no longer names."""
        self._home.write(self._path.name, _Index(datasets=offers).model_dump_json(indent=2).encode())
        used = {offer.fingerprint for offer in offers.values()}
        for path in [*self._home.path.glob("data/*.arrow"), *self._home.path.glob("embeddings/*")]:
            if path.stem not in used:
                path.unlink()
