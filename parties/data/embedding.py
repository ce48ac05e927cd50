"""Embeds an owner's texts or images. The vectors are cached beside the snapshot, so that each is computed once."""

import contextlib
import functools
import sqlite3
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mpc_service.common.devices import CPU
from mpc_service.common.encoders.pictures import PictureError
from mpc_service.common.reading.cells import Cells, Flags, Index
from mpc_service.common.reading.spooled_columns import Values
from mpc_service.contract.errors import DataError, ServiceError, required
from mpc_service.contract.job.encoders import EMBEDDING, is_image_shape
from mpc_service.contract.job.resolved import ResolvedEmbedding
from mpc_service.contract.levels import fold
from parties.data.columns import Checker, Column
from parties.data.images import read_pinned
from parties.data.snapshot import Snapshot
from parties.workers import map_in_clear

if TYPE_CHECKING:
    from mpc_service.common.encoders.embedder import Embedder

_BATCH_ROWS = 32


class EmbeddingOptions(NamedTuple):
    """How an owner's work in the clear runs.

    `report` is told the stage, the batches done and their total. `device` is `cpu`, `cuda` or `cuda:N`.
    """

    report: Callable[[str, int, int], None] = lambda *_: None
    threads: int = 1
    device: str = CPU


def load_embedder(feature: ResolvedEmbedding, threads: int, device: str = CPU) -> "Embedder":
    """Load a feature's encoder, to run on this many threads and on this device."""
    from mpc_service.common.encoders.embedder import Embedder  # Most jobs need none of its libraries.

    return Embedder(feature, threads, device)


def embed_column(
    checker: Checker, feature: ResolvedEmbedding, snapshot: Snapshot, effort: EmbeddingOptions | None
) -> Column:
    """Return a column of texts or images as their vectors.

    Rows that the job leaves out are embedded too, or a failure to load the encoder would tell whether any row is left.
    Without an `effort`, this only finds the rows that lack a value, and all vectors are zero.
    """
    name = checker.name
    values = snapshot.pinned(name)
    items = _find_items(name, feature, values, snapshot)
    codes = items.codes
    is_missing = items.is_blank
    if isinstance(values, Cells):
        is_missing = is_missing | values.missing(checker.codes)
    if not effort:
        width = feature.width
        return Column(is_missing[codes], {}, lambda rows: np.zeros((len(rows), width)))

    vectors = _embed_items(name, feature, items, snapshot, effort)
    vectors[is_missing] = np.nan
    has_no_vector = np.isnan(vectors[:, 0])[codes]
    is_lost = has_no_vector & ~is_missing[codes] & checker.included
    if is_lost.any():
        checker.on_fault(
            is_lost,
            f"images of {name!r} have changed or gone since they were offered, or hold NaN; fix them, and run "
            "`mpc-party data update`",
            f"{is_lost.sum():,} in all, the first on line {snapshot.lines[is_lost.argmax()]}",
        )
    return Column(has_no_vector, {}, lambda rows: vectors[codes[rows]].astype(np.float64).clip(-1, 1))


class _Items(NamedTuple):
    """What a column has to embed: its distinct texts or files, or else an array of pixels for each row."""

    codes: Index  # Each row's item.
    is_blank: Flags  # By item.
    load: Callable[[int], Any]  # Returns an item as the encoder takes it, or raises PictureError.


def _find_items(name: str, feature: ResolvedEmbedding, values: Values, snapshot: Snapshot) -> _Items:
    published = required(snapshot.published.find(name)).type
    if isinstance(values, Cells) and (published == "image") == (feature.type == "image"):

        def load_text_or_file(code: int) -> str | bytes:
            text: str = values.spellings[code].as_py()
            return text if feature.type == "text" else read_pinned(required(snapshot.images), text)

        return _Items(values.codes.astype(np.int64), values.missing(), load_text_or_file)
    if isinstance(values, Cells) or feature.type == "text" or not is_image_shape(values.shape[1:]):
        raise DataError(f"column {name!r} holds no {feature.type}s; correct its type")

    def load_pixels(row: int) -> Any:
        if not np.isfinite(values[row]).all():
            raise PictureError("holds NaN")
        return values[row]

    return _Items(np.arange(len(values)), np.zeros(len(values), bool), load_pixels)


def _embed_items(
    name: str, feature: ResolvedEmbedding, items: _Items, snapshot: Snapshot, effort: EmbeddingOptions
) -> NDArray[np.float32]:
    """Return each item's vector, from the cache if it is there. One that is blank or cannot be loaded gets NaN."""
    vectors = np.full((len(items.is_blank), feature.width), np.nan, np.float32)
    key = fold(name) + feature.model_dump_json()
    with _open_cache(snapshot.cache) as cache:
        for code, vector in cache.execute("SELECT code, vector FROM vectors WHERE key = ?", [key]):
            vectors[code] = np.frombuffer(vector, "<f4")
        pending = np.flatnonzero(np.isnan(vectors[:, 0]) & ~items.is_blank)
        # The number of batches follows from the published size, so the progress tells no exact count.
        batches = np.array_split(pending, 1 + snapshot.published.rows // _BATCH_ROWS)
        embed = _BatchEmbedder(feature, effort.threads, effort.device)
        effort.report(f"{EMBEDDING} {name}", 0, len(batches))
        spread = map_in_clear if len(pending) and effort.device == CPU else map  # A GPU is left to one process.
        results = spread(embed, (_loaded(items, batch) for batch in batches))
        for done, embedded in enumerate(results, start=1):
            for code, vector in embedded.items():
                vectors[code] = vector
            records = ((key, code, vectors[code].astype("<f4").tobytes()) for code in embedded)
            cache.executemany("REPLACE INTO vectors VALUES (?, ?, ?)", records)
            cache.commit()
            if done < len(batches):
                effort.report(f"{EMBEDDING} {name}", done, len(batches))
    return vectors


def _loaded(items: _Items, codes: Index) -> dict[int, Any]:
    """Load these items, but for those that cannot be."""
    loaded = {}
    for code in codes.tolist():
        with contextlib.suppress(PictureError):
            loaded[code] = items.load(code)
    return loaded


class _BatchEmbedder:
    """Embeds loaded items by their codes. Each worker loads the encoder for itself, once it has something to embed."""

    def __init__(self, feature: ResolvedEmbedding, threads: int, device: str) -> None:
        self._arguments = feature, threads, device

    def __call__(self, loaded: dict[int, Any]) -> dict[int, NDArray[np.float32]]:
        return dict(zip(loaded, self._embedder(list(loaded.values())), strict=True)) if loaded else {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _BatchEmbedder, self._arguments

    @functools.cached_property
    def _embedder(self) -> "Embedder":
        return load_embedder(*self._arguments)


@contextlib.contextmanager
def _open_cache(path: Path) -> Iterator[sqlite3.Connection]:
    try:
        with contextlib.closing(sqlite3.connect(path, timeout=60)) as cache:
            cache.execute("PRAGMA synchronous = NORMAL")
            cache.execute(
                "CREATE TABLE IF NOT EXISTS vectors (key TEXT, code INTEGER, vector BLOB, UNIQUE (key, code))"
            )
            yield cache
    except sqlite3.DatabaseError as error:
        raise ServiceError(
            f"its cache failed ({error}); its operator must delete the node's folder embeddings"
        ) from None
