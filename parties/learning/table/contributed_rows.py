"""Encoding contributed rows on shares, as `data.encoding` does an owner's in the clear.

No one can be told of a fault in them. A value that the job does not list counts as missing, and the rows of an upload
that any party cannot open are dropped at all.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mpc_service.common.reading.cells import Index
from mpc_service.contract.errors import required
from mpc_service.contract.job.contributions import TOP, Question
from mpc_service.contract.job.declarations import CONTRIBUTORS, Rule
from mpc_service.contract.job.design import SPAN, Group, bin_edges
from mpc_service.contract.job.resolved import ResolvedCategory, ResolvedNumber
from mpc_service.contract.levels import Level, is_number, level_key
from mpc_service.contract.plan.changes import ChangeKind, counted_changes
from mpc_service.contract.plan.plan import Plan
from parties.learning.linear_algebra import PRECISION
from parties.learning.local.blocks import VALUE_PRECISION, public_stream
from parties.learning.local.rows import UPLOAD_SIZE_UNIT, contributed_shares, upload_states
from parties.learning.owners import Asked, Owners
from parties.learning.table.pooled import total
from parties.learning.table.shared_rows import RawRows
from parties.tensor import (
    WORD_PRECISION,
    SecretTensor,
    from_untrusted_shares,
    linear,
    opened_to_core,
    reaches,
)

_WORD = 2.0**-WORD_PRECISION
_ENCODING_ERROR = 2.0**-28
_LOGARITHM_ERROR = 1e-8
_PARTY = Question(type="category", values=[CONTRIBUTORS])


class _Answers:
    """One column of some contributed rows, on shares. Its methods give 0s and 1s unless they say otherwise."""

    def __init__(self, asked: Question, share: Index) -> None:
        self._asked = asked
        self._value, self._present, self.clamped = from_untrusted_shares(share, asked.top)

    def matches(self, kinds: Sequence[Sequence[Level]]) -> SecretTensor:
        """Flag which of these sets of values each row's answer is in.

        Numbers that differ by less than a word's step are one word. It goes to the first set, so a row is in one.
        """
        kind_of: dict[int, int] = {}
        for place, values in enumerate(kinds):
            for word in sorted(self._words(values)):
                kind_of.setdefault(word, place)
        words, places = np.array([(-1, 0), *kind_of.items()]).T
        reached = reaches(self._value, np.concatenate([words, words + 1]) * _WORD)
        equal = (reached[:, : len(words)] - reached[:, len(words) :]) @ np.eye(len(kinds))[places]
        return equal * self._present.unsqueeze(1)

    def given(self, codes: Sequence[Level]) -> SecretTensor:
        """Flag the rows that have an answer which is none of the missing-value `codes`."""
        return self._present - self.matches([codes])[:, 0] if codes else self._present

    def holds(self, rule: Rule, codes: Sequence[Level]) -> SecretTensor:
        """Flag the rows that satisfy a rule."""
        tests = [self.given([*codes, *(rule.not_in or [])])]
        if rule.among:
            tests.append(self.matches([rule.among])[:, 0])
        if rule.bounds and self._asked.values:
            low, high = rule.bounds
            within = [value for value in self._asked.values if low <= float(level_key(value)) <= high]
            tests.append(self.matches([within])[:, 0])
        elif rule.bounds:
            reached = reaches(self._value, (self._asked.words(rule.bounds) + np.arange(2)) * _WORD)
            tests.append(reached[:, 0] - reached[:, 1])
        return functools.reduce(SecretTensor.__mul__, tests)

    def levels(
        self, kinds: list[list[Level]], other: bool, codes: Sequence[Level]
    ) -> tuple[SecretTensor, SecretTensor]:
        """One-hot encode each set of values and, with `other`, the rest. Also flag the rows that have a level."""
        if not other:
            matches = self.matches(kinds)
            return matches, matches.sum(1)
        with_codes = self.matches([*kinds, codes])  # The codes come last, since a listed value is never missing.
        matches = with_codes[:, :-1]
        given = self._present - with_codes[:, -1]
        return SecretTensor.cat([matches, (given - matches.sum(1)).unsqueeze(1)], 1), given

    def number(self, feature: ResolvedNumber, group: Group) -> tuple[SecretTensor, SecretTensor]:
        """Give the encoded number or its bins, and whether it was clamped. For a missing one both are arbitrary."""
        if group.is_log_coded:
            encoded, outside = self.number(feature, replace(group, is_log_coded=False))
            return self._log_code(encoded, feature, group), outside
        low, high = feature.range
        start, stop = required(self._asked.range)
        first, last = self._asked.words([low, high]).tolist()
        reached = reaches(self._value, np.array([first, last + 1]) * _WORD)
        first, last = np.clip([first, last], 0, TOP).tolist()
        value = self._value.clamp(first * _WORD, last * _WORD)
        outside = reached[:, 1] - reached[:, 0] + 1
        if feature.bins:
            edges = bin_edges(feature)
            # An edge beyond the range is decided by the range alone.
            words = np.where(
                np.array(edges) > high, 2 * TOP, np.where(np.array(edges) <= low, -1, self._asked.words(edges))
            )
            reached = reaches(value, np.array([-1, *words[1:-1], 2 * TOP]) * _WORD)
            return reached[:, :-1] - reached[:, 1:], outside
        # The first and the last word stand for the very ends of the range, which rounding to words could pass.
        base, top = (min(max(end, low), high) for end in (start, stop))
        step = (top - base) / max(1, last - first) / _WORD
        beyond = (value - first * _WORD).at(PRECISION)
        if not feature.transform:
            return (beyond * (step / group.unit) + (base - group.origin) / group.unit).unsqueeze(1), outside
        logarithm = (beyond * (step * SPAN / high) + base * SPAN / high).log() + (math.log(high / SPAN) - group.origin)
        encoded = (logarithm * (1 / group.unit)).clamp(*map(group.encoded, group.bounds)).at(VALUE_PRECISION)
        # The logarithm is approximate, and the disclosure limits must see which values are at an end.
        reached = reaches(value, np.array([first + 1, max(first + 1, last)]) * _WORD)
        is_past_first = reached[:, 0]
        is_last = reached[:, 1]
        lowest, highest = (group.encoded(math.log(end)) for end in (base, top))
        exact = (encoded - lowest) * (is_past_first - is_last) + is_last * (highest - lowest) + lowest
        return exact.unsqueeze(1), outside

    def _log_code(self, encoded: SecretTensor, feature: ResolvedNumber, group: Group) -> SecretTensor:
        """Do as `Group.log_code` does. A value that is within its own rounding error of the origin is at the origin."""
        start, stop = required(self._asked.range)
        error = _LOGARITHM_ERROR if feature.transform else (stop - start) / TOP
        least = max(error / group.unit, _ENCODING_ERROR)
        reached = reaches(encoded[:, 0].at(PRECISION), np.array([-least, least]))
        sign = reached.sum(1, keepdim=True) - 1
        is_origin = reached[:, :1] - reached[:, 1:]
        logarithm = (encoded.at(PRECISION) * sign + is_origin).log() - math.log(group.log_floor)
        return logarithm * sign * group.log_gain

    def _words(self, values: Sequence[Level]) -> set[int]:
        keys = set(map(level_key, values))
        if self._asked.values:
            return {word for word, value in enumerate(self._asked.values) if level_key(value) in keys}
        return set(self._asked.words([float(key) for key in keys if is_number(key)]).tolist())


class ContributedRows:
    """The rows that contributors uploaded as shares, in a public random order."""

    def __init__(self, plan: Plan, owners: Owners) -> None:
        contributed = required(plan.contributed)
        self._plan = plan
        self._terms = contributed.terms
        self._words = owners.summed(Asked(contributed_shares, (contributed.rows, len(self._terms.columns)), 0))
        states = opened_to_core("flags", owners.summed(Asked(upload_states, (contributed.uploads,), 0)))
        sizes, objections = np.divmod(states, UPLOAD_SIZE_UNIT)
        self._is_sound = np.ones(contributed.rows, bool)
        self._is_sound[np.flatnonzero(objections.repeat(sizes))] = False
        self._order = public_stream(plan, "contributors").permutation(contributed.rows)

    def read(self, index: slice) -> RawRows:
        """Encode some rows on shares, and apply the job's rules to them."""
        data = self._plan.job.data
        design = self._plan.design
        rows = self._order[index]
        answers = functools.cache(lambda place: self._answers(place, rows))
        groups = {group.column: group for group in design.main_effects}
        imputes = data.incomplete == "impute"
        zeros = SecretTensor(np.zeros(len(rows)), precision=0)
        values = []
        present = [zeros.unsqueeze(1)[:, :0]]
        missing = zeros
        changed: dict[tuple[str, ChangeKind], SecretTensor] = {}
        tests = [zeros + 1]  # A row is usable if it passes all of them.
        for name, feature in self._plan.job.encoded_features.items():
            column = answers(self._terms.place(name))
            codes = data.missing_codes(name)
            if isinstance(feature, ResolvedNumber):
                given = column.given(codes)
                encoded, outside = column.number(feature, groups.get(name, Group(name, name, "level")))
                encoded = encoded.at(0 if feature.bins else VALUE_PRECISION) * given.unsqueeze(1)
                changed[name, "clamped"] = (outside + column.clamped - outside * column.clamped) * given
            elif isinstance(feature, ResolvedCategory):
                encoded, given = column.levels([[value] for value in feature.values], feature.other, codes)
                changed[name, "clamped"] = column.clamped
                if feature.other:
                    changed[name, "merged"] = encoded[:, -1]
            if isinstance(feature, ResolvedCategory) or getattr(feature, "bins", None):
                indicators = [encoded[:, 1:]]  # The first level is the reference.
                if imputes:
                    indicators.append((given.neg() + 1).unsqueeze(1))
                encoded = SecretTensor.cat(indicators, 1) * SPAN
            elif imputes:
                present.append(given.unsqueeze(1))
            values.append(encoded.at(VALUE_PRECISION))
            missing = missing - given + 1
            changed[name, "omitted" if self._plan.job.statistics else "imputed"] = given.neg() + 1
            if name in data.required:
                tests.append(given)

        for name in data.labels:
            column = answers(self._terms.place(name))
            if design.label:
                label, outside = column.number(ResolvedNumber(type="number", range=design.label.bounds), design.label)
                given = column.given(data.missing)
                changed[name, "clamped"] = outside + column.clamped - outside * column.clamped
            else:
                label, given = column.levels(design.class_values, False, [])
                label = label * SPAN
            values.append(label.at(VALUE_PRECISION))
            tests.append(given)
        is_complete = missing.le(0)
        if not imputes:
            tests.append(is_complete)
        holding = [
            answers(self._terms.place(rule.column)).holds(rule, data.missing_codes(rule.column)) for rule in data.rules
        ]
        usable = functools.reduce(SecretTensor.__mul__, tests + holding[: len(data.where)])
        # A contributor's own range sets the digits of its numbers, so nothing here rounds them.
        changes = [changed.get((change.column, change.kind), zeros) for change in counted_changes(self._plan)]
        return RawRows(
            SecretTensor.cat(values, 1),
            SecretTensor.cat(present, 1),
            linear(usable, lambda ring: ring * self._is_sound[rows]),
            total(iter([zeros, *holding[len(data.where) :]])),
            SecretTensor.cat([zeros.unsqueeze(1)[:, :0], *(flags.at(0).unsqueeze(1) for flags in changes)], 1),
        )

    def _answers(self, place: int | None, rows: Index) -> _Answers:
        if place is None:
            return _Answers(_PARTY, np.zeros(len(rows), np.int64))
        return _Answers(list(self._terms.columns.values())[place], self._words[rows, place].number.ring.share)
