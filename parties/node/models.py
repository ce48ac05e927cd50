"""The models that a party holds: its shares of one, or the whole of one that it brought or was given.

Of a secret model that it is a guardian of, it has the card alone.
"""

import io
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mpc_service.common.clock import SYSTEM_CLOCK, Clock
from mpc_service.common.home import Home
from mpc_service.common.reading.cells import Index
from mpc_service.contract.errors import InputError
from mpc_service.contract.job.parsing import near
from mpc_service.contract.kinds import model_shape
from mpc_service.contract.models.cards import Card, count_of
from mpc_service.contract.plan.plan import Plan
from parties.node import log
from parties.node.endpoints import Endpoints

_FORMAT = 1


class HeldModel(NamedTuple):
    """A model as this party holds it. `words` are its fixed-point weights, or this party's shares of them."""

    card: Card
    words: Index
    is_trainable: bool = True


class Models:
    """The store of the models that this party holds, with one file in its folder for each."""

    def __init__(self, home: Home, clock: Clock = SYSTEM_CLOCK) -> None:
        self._home = home
        self._clock = clock
        self._folder = home.path / "models"

    def keep(self, held: HeldModel) -> None:
        """Store a model, in place of any with the same ID."""
        card = np.frombuffer(held.card.model_dump_json().encode(), np.uint8)
        content = io.BytesIO()
        np.savez(content, format=_FORMAT, card=card, words=held.words, trainable=held.is_trainable)
        self._home.write(f"models/{held.card.id}.npz", content.getvalue())

    def keep_card(self, card: Card) -> None:
        """Store the card of a secret model whose shares are elsewhere, if this party is one of its guardians."""
        if self._home.card().name in card.guardians:
            self.keep(HeldModel(card, np.empty(0, np.int64)))

    def ids(self) -> list[str]:
        """Return the IDs of the stored models, sorted."""
        return sorted(path.stem for path in self._folder.glob("[!.]*.npz"))

    def read(self, model: str) -> HeldModel | None:
        """Return a stored model, or None if its file is gone or damaged."""
        try:
            with np.load(self._path(model)) as file:
                if file["format"] == _FORMAT:
                    card = Card.model_validate_json(file["card"].tobytes())
                    return HeldModel(card, file["words"], bool(file["trainable"]))
        except (OSError, zipfile.BadZipFile, ValueError, KeyError, EOFError):
            pass
        return None

    def checked_weights(self, plan: Plan, card: Card) -> Index:
        """Return this party's weights or shares. Raises unless it holds that very model, and the plan may use it."""
        return self.check(plan, card).words

    def check(self, plan: Plan, card: Card) -> HeldModel:
        """Return what this party has of a model, as a holder or a guardian. Raises unless the plan may use it."""
        held = self.read(card.id)
        is_guardian = self._home.card().name in card.guardians
        if is_guardian and not held:
            raise InputError(f"it has withdrawn {card.id}, or was never told of it; train the model again")
        if not held or (not is_guardian and len(held.words) < count_of(model_shape(card).values)):
            raise InputError(
                f"it has lost or deleted its {'copy' if len(card.holders) == 1 else 'shares'} of {card.id}; "
                "have it restore a backup, or train the model again"
            )
        if held.card.model_dump_json() != card.model_dump_json():
            raise InputError(f"its {card.id} is not the model that the job describes; submit the job again")
        if plan.job.trains and not held.is_trainable:
            raise InputError(f"training from {card.id} would give it away, and its owner has not allowed that")
        return held

    def remove(self, model: str, by: str) -> list[str]:
        """Log that a model is withdrawn, erase it, and close its endpoints. Returns their IDs."""
        if model not in self.ids():
            raise InputError(f"This party holds no {model[:80]!r}{near(model, self.ids())}. `models list` shows them.")
        log.record(self._home, "withdrawn", self._clock, model=model, by=by)
        self._path(model).unlink()
        endpoints = Endpoints(self._home, self._clock)
        return endpoints.close_all(lambda record: record.model == model, "it withdrew the model", by)

    def holdings(self) -> dict[str, Card | None]:
        """Return what the front end is told: every model's ID, with its card if this party brought it."""
        cards = {}
        for model in self.ids():
            held = self.read(model) if "." in model else None  # A model that a party brought is named PARTY.NAME.
            cards[model] = held.card if held else None
        return cards

    def revision(self) -> int:
        """Return a number that changes whenever a model is added, replaced or removed."""
        return self._folder.stat().st_mtime_ns if self._folder.exists() else 0

    def _path(self, model: str) -> Path:
        return self._folder / f"{model}.npz"
