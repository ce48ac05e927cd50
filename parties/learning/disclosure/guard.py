"""The owners' thresholds on shares, and the one place where the verdict of a disclosure check is opened."""

import itertools
from collections.abc import Callable
from typing import Literal, TypeVar

import numpy as np

from mpc_service.contract import limits
from mpc_service.contract.models.cards import Opened
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.disclosure_limits import ENFORCED, FLAGS, DisclosureError, breaches_in, checks_of
from mpc_service.contract.privacy.reports import Breach, Limit
from parties.engine.ring import Array
from parties.learning.local.counts import identifiers, overlapping, thresholds
from parties.learning.owners import Asked, Owners
from parties.learning.table.pooled import Outputs
from parties.tensor import SecretTensor, known_to_parties, linear, opened_to_core, padded

Flags = dict[Limit, SecretTensor]  # For each limit, a 0 or a 1 for each of its terms.
Vector = TypeVar("Vector", SecretTensor, Array)

_COUNT_BITS = 8  # A count of cells can pass the engine's range, so it is compared in units of 2 to this.


class Guard:
    """Tests counts against the owners' secret thresholds, and opens the verdicts of the disclosure limits.

    The limits hold at the strictest owner's `least_count`, and are enforced if any owner enforces them. The verdicts go
    to the holders and to an owner who deals, since each owner must hear of a breach. `tell_owner` gets them.
    """

    def __init__(self, plan: Plan, owners: Owners, tell_owner: Callable[[list[Breach], bool], None]) -> None:
        self.plan = plan
        self.checks = checks_of(plan)
        self.outputs = Outputs()  # The verdicts so far, for the result.
        self._opened_so_far = Opened()
        self._tell_owner = tell_owner
        self._owners = owners
        by_party = owners.each(Asked(thresholds, (3,), 0))
        entrants = by_party[:, :2]
        if not plan.topology.all_hold_shares:
            # The maximum is found by a tournament. With a place for every owner that a job can have, its cost is fixed.
            entrants = padded(entrants, [(0, limits.PARTIES - len(entrants)), (0, 0)])
        strictest = _in_large_units(entrants).amax(0)[0].words(_COUNT_BITS)
        self.least_count = strictest[0]
        self.enforces = strictest[1]
        self.least_rows = by_party[:, 2]

    def is_below(self, counts: SecretTensor) -> SecretTensor:
        """Flag each count that is below the threshold, as that of an empty set is too."""
        return is_negative(counts.at(0) - self.least_count)

    def is_small(self, counts: SecretTensor, possible: SecretTensor | None = None) -> SecretTensor:
        """Flag each count that is below the threshold, unless its set is empty.

        With `possible`, a set counts as empty only where that count is 0.
        """
        nonempty = counts if possible is None else possible
        tests = SecretTensor.cat([(counts.at(0) - self.least_count).unsqueeze(0), nonempty.at(0).neg().unsqueeze(0)])
        passed = is_negative(tests).masked()
        return passed[0] * passed[1]

    def is_hidden(self, counts: SecretTensor, possible: SecretTensor) -> SecretTensor:
        """Flag the counts that `is_small` does, if the limits are enforced."""
        return self.is_small(counts, possible) * self.enforces

    def reports(self, limit: Literal["identifier", "differencing"]) -> SecretTensor:
        """Count, for each term of a limit that owners check in the clear, the owners at which it is breached."""
        flags = identifiers if limit == "identifier" else overlapping
        return self._owners.summed(Asked(flags, (len(self.checks.get(limit, [])),), 0))

    def by_limit(self, names: list[Limit], flags: Vector) -> dict[Limit, Vector]:
        """Cut one vector of flags into those of each of these limits' terms."""
        ends = itertools.accumulate(len(self.checks[limit]) for limit in names)
        return {limit: flags[end - len(self.checks[limit]) : end] for limit, end in zip(names, ends, strict=True)}

    def withhold_if(self, by_limit: Flags) -> None:
        """End the job if a limit that is enforced has a flag set. Only the first such term is then opened.

        The later ones could tell what the first was there to hide. An owner's `least_rows` is always enforced.
        """
        always = np.array([limit == "least_rows" for limit in by_limit for _ in self.checks[limit]])
        flags = SecretTensor.cat(list(by_limit.values())).at(0)
        stops = flags * ((self.enforces - 1) * (1 - always) + 1)
        earlier = linear(stops, lambda ring: ring.cumsum() - ring)
        breaches, is_enforced = self._opened(list(by_limit), is_negative(earlier - flags))
        stopping = [breach for breach in breaches if is_enforced or breach.limit == "least_rows"]
        if breaches:
            self._tell_owner(breaches, bool(stopping))
        if stopping:
            raise DisclosureError(stopping[0])

    def note(self, flags: Flags) -> None:
        """Open the flags of the limits that never withhold a whole result, and tell the owner of any breach."""
        breaches, is_enforced = self._opened(list(flags), SecretTensor.cat(list(flags.values())))
        breaches = [breach for breach in breaches if not is_enforced or breach.limit == "differencing"]
        if breaches:
            self._tell_owner(breaches, False)

    def _opened(self, names: list[Limit], flags: SecretTensor) -> tuple[list[Breach], bool]:
        words = opened_to_core("limits", SecretTensor.cat([flags, self.enforces.reshape(1)]).at(0))
        opened = {FLAGS + limit: own for limit, own in self.by_limit(names, 1.0 * words).items()}
        opened[ENFORCED] = np.array(1.0 * words[-1])
        for name, values in opened.items():  # A limit that is applied to several tables is breached if any is.
            self._opened_so_far[name] = np.asarray(np.maximum(values, self._opened_so_far.get(name, 0)))
            self.outputs[name] = known_to_parties(self._opened_so_far[name], 0)
        return breaches_in(self.plan, opened), bool(opened[ENFORCED])


def is_negative(counts: SecretTensor) -> SecretTensor:
    """Flag the negative ones among whole numbers of up to 2^30 in magnitude."""
    return _in_large_units(counts).lt(0).at(0)


def _in_large_units(counts: SecretTensor) -> SecretTensor:
    """Move the binary point of whole numbers, which loses nothing and sends nothing."""
    return (counts.at(0) * 2.0**-_COUNT_BITS).at(_COUNT_BITS)


def is_any(flags: SecretTensor, dim: int | None = None) -> SecretTensor:
    """Test whether any flag is set, among all of them or along one dimension."""
    return is_negative(flags.sum(dim).neg())
