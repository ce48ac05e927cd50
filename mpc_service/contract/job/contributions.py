"""Rows from contributors, who run no node: the terms of an invitation, and an upload of encrypted secret shares.

Each cell is one ring word. A number is its position in its range, from 0 to TOP. A category is the index of its value
in the list.
"""

import hashlib
import os
from collections.abc import Iterable
from typing import Annotated, Literal, Self

import numpy as np
from cryptography.exceptions import InvalidTag
from numpy.typing import ArrayLike, NDArray
from pydantic import AfterValidator, AwareDatetime, BaseModel, ConfigDict, Field, model_validator

from mpc_service.contract import limits
from mpc_service.contract.errors import JobError, required
from mpc_service.contract.job.declarations import PARTY, BinaryLabel, CategoryFeature, CategoryLabel, TextLabel
from mpc_service.contract.job.design import level_name
from mpc_service.contract.job.fields import ColumnName, Parties, Range, Section, Values, check_distinct
from mpc_service.contract.job.resolved import EncodedFeature, ResolvedJob, ResolvedLabel, ResolvedNumber
from mpc_service.contract.job.schema import Column, Schema
from mpc_service.contract.levels import fold, is_number
from mpc_service.contract.members import sealing
from mpc_service.contract.members.roster import Name, Roster
from mpc_service.contract.members.signing import canonical, sha256

Words = NDArray[np.int64]

TOP = 1 << 42
MISSING = -(1 << 62)
_SALT_BYTES = 32
_OR_OPT_OUT = "or set data.contributions to false"
_MIN_RANGE_RATIO = 1e-6  # A job's range over the question's. Rescaling to a narrower one would overflow on shares.


class Question(Section):
    """One column that contributors are asked for: a number within a range, or a category from a list."""

    type: Literal["number", "category"]
    range: Range | None = None
    values: Annotated[Values, AfterValidator(check_distinct)] | None = None

    @property
    def top(self) -> int:
        """The largest word that encodes a valid answer."""
        return len(self.values) - 1 if self.values else TOP

    def words(self, numbers: ArrayLike) -> Words:
        """Encode numbers as ring words, identically on every machine.

        A number outside the range gets the word just outside it, which is -1 or TOP + 1.
        """
        low, high = required(self.range)
        positions = np.rint((np.asarray(numbers, float) - low) / (high - low) * TOP)
        return np.asarray(np.clip(positions, -1, TOP + 1), np.int64)

    @model_validator(mode="after")
    def _check_declaration(self) -> Self:
        if (bool(self.range), bool(self.values)) != (self.type == "number", self.type == "category"):
            raise ValueError("give a number its range, and a category its values")
        return self


class Terms(Section):
    """What contributors are asked for, and who holds the shares. All uploads to one data set have the same terms."""

    dataset: Name = "data"
    parties: Annotated[Parties, Field(min_length=2, max_length=limits.HOLDERS)]
    columns: Annotated[dict[ColumnName, Question], Field(min_length=1, max_length=limits.CONTRIBUTED_COLUMNS)]
    two_holders: bool = Field(
        False,
        description="Whether contributors are told that a job may have any two holders, and a party as its dealer.",
        exclude_if=lambda is_told: not is_told,  # Earlier terms keep their JSON, to which their uploads are bound.
    )

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        if len({PARTY, *map(fold, self.columns)}) <= len(self.columns):
            raise ValueError("two columns have the same name, or one is called party; rename it")
        return self

    def place(self, column: str) -> int | None:
        """Return the index of a column in an upload, or None if contributors are not asked for it."""
        return next((place for place, name in enumerate(self.columns) if fold(name) == fold(column)), None)

    def schema_at(self, rows: int) -> Schema:
        """Describe that many contributed rows as a schema, so that planning can treat them like a party's."""
        columns = {}
        for name, question in self.columns.items():
            values = [level_name(value) for value in question.values] if question.values else None
            columns[name] = Column(type=question.type, range=question.range, values=values)
        return Schema(rows=rows, columns=columns)

    def check(self, job: ResolvedJob) -> None:
        """Raise a JobError unless the job can use rows that were contributed under these terms."""
        data = job.data
        questions = {fold(name): question for name, question in self.columns.items()}
        if not data.contributions or data.dataset != self.dataset or not set(self.parties) <= set(data.parties or []):
            raise JobError(("data.contributions", "the plan has contributed rows that are not for this job"))
        if data.group or data.split != "rows":
            message = f"contributed rows cannot be grouped, linked or in units; remove that, {_OR_OPT_OUT}"
            raise JobError(("data.group", message))
        if data.label and data.label.type in ("survival", "text", "chat"):
            message = f"contributed rows cannot have a {data.label.type} label; set data.contributions to false"
            raise JobError(("data.label", message))
        if data.expressions:
            message = (
                "nobody holds contributed rows in the clear, so no expression can be worked out on them; use plain "
                f"columns, C(), cut(), a*b and rules like {{column: age, at_least: 35}}, {_OR_OPT_OUT}"
            )
            raise JobError(
                ("data.where" if data.rule_expressions else "formula" if job.formula else "data.derive", message)
            )
        if lacking := [name for name in data.columns if fold(name) not in [*questions, PARTY]]:
            raise JobError(("data.features", f"contributors give no {lacking[0]!r}; leave it out, {_OR_OPT_OUT}"))

        for name, feature in job.encoded_features.items():
            _check_numeric_column(name, feature, questions.get(fold(name)))
        if data.label:
            _check_numeric_column(data.label.column, data.label, questions.get(fold(data.label.column)))
        for rule in data.rules:
            question = questions.get(fold(rule.column))
            is_numeric = question is not None and all(map(is_number, question.values or []))
            if rule.bounds and (rule.is_on_dates or not is_numeric):
                message = f"contributors give no number for {rule.column!r}; use in, {_OR_OPT_OUT}"
                raise JobError(("data.where", message))


def _check_numeric_column(name: str, declared: EncodedFeature | ResolvedLabel, question: Question | None) -> None:
    """If the job reads the column as a number, check that contributors give one that can be rescaled to its range."""
    if isinstance(declared, BinaryLabel | CategoryFeature | CategoryLabel | TextLabel):
        return
    if declared.type == "array" or not question or not question.range:
        raise JobError(("data.features", f"contributors give no number for {name!r}; change its type, {_OR_OPT_OUT}"))
    if isinstance(declared, ResolvedNumber) and declared.bins:
        return
    low, high = declared.range
    asked_low, asked_high = question.range
    if high - low < (asked_high - asked_low) * _MIN_RANGE_RATIO:
        message = f"the range of {name!r} is under a millionth of what contributors can give; widen it"
        raise JobError(("data.features", f"{message}, {_OR_OPT_OUT}"))


class Contributed(Section):
    """The uploads that a job uses, which are the earliest `uploads` of those made to its data set."""

    terms: Terms
    uploads: Annotated[int, Field(ge=1)]
    rows: Annotated[int, Field(ge=1)]
    digest: str

    @classmethod
    def of(cls, terms: Terms, sizes: Iterable[tuple[str, int]]) -> Self:
        """Count and hash a list of uploads, each given as its ID and its number of rows."""
        listed = [(upload, rows) for upload, rows in sizes]
        rows = sum(rows for _, rows in listed)
        return cls(terms=terms, uploads=len(dict(listed)), rows=rows, digest=sha256(canonical(listed)))


class Invitation(BaseModel):
    """Permission to make one upload, with all that a contributor needs for it. The `code` is a secret."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    format: Literal[1] = 1
    url: str
    code: str = Field(repr=False)
    expires: AwareDatetime
    most_rows: int
    terms: Terms
    roster: Roster


class Upload(BaseModel):
    """A contributor's rows, as one encrypted additive share for each party.

    The ID is the hash of a salt inside every share, so the front end cannot forge a share that a party accepts.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, ser_json_bytes="base64", val_json_bytes="base64")

    format: Literal[1] = 1
    id: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
    rows: Annotated[int, Field(ge=1, le=limits.UPLOAD_CELLS)]
    shares: dict[Name, bytes]

    @classmethod
    def create(cls, terms: Terms, roster: Roster, words: Words) -> Self:
        """Split encoded rows into additive secret shares, and encrypt each to its party's key."""
        salt = os.urandom(_SALT_BYTES)
        upload_id = hashlib.sha256(salt).hexdigest()
        randomness = os.urandom(words.nbytes * (len(terms.parties) - 1))
        random_shares = np.frombuffer(randomness, np.int64).reshape(-1, *words.shape)
        shares = [*random_shares, words - random_shares.sum(0)]

        sealed = {}
        for member, share in zip(roster.members_of(terms.parties), shares, strict=True):
            context = _context(terms, upload_id, len(words), member.name)
            sealed[member.name] = sealing.seal(member.sealing_key, salt + share.astype("<i8").tobytes(), context)
        return cls(id=upload_id, rows=len(words), shares=sealed)

    def fits(self, terms: Terms) -> bool:
        """Tell whether there is one share of the right length for each party of the terms, and no other."""
        size = sealing.OVERHEAD + _SALT_BYTES + 8 * self.rows * len(terms.columns)
        return {party: len(share) for party, share in self.shares.items()} == dict.fromkeys(terms.parties, size)

    def share(self, terms: Terms, party: str, key: bytes) -> Words | None:
        """Decrypt a party's share. Return None if it is not what the contributor sealed for it under these terms."""
        try:
            content = sealing.unseal(key, self.shares[party], _context(terms, self.id, self.rows, party))
            words = np.frombuffer(content[_SALT_BYTES:], "<i8").reshape(self.rows, len(terms.columns))
        except (InvalidTag, ValueError, KeyError):
            return None
        return words if hashlib.sha256(content[:_SALT_BYTES]).hexdigest() == self.id else None


def _context(terms: Terms, upload: str, rows: int, party: str) -> bytes:
    """Return the associated data that binds a ciphertext to its terms, its upload and its recipient."""
    return f"mpc-service upload {sha256(canonical([terms.model_dump_json(), upload, rows, party]))}".encode()
