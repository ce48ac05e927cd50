"""How the front end and the relay come to know an attested dealer, whose certificate is in no roster."""

import logging
import math
from typing import NamedTuple, NoReturn

from mpc_service.common.clock import Clock
from mpc_service.common.home import Home
from mpc_service.contract.attestation.requirement import AttestationError
from mpc_service.contract.errors import ServiceError
from mpc_service.contract.members.identity import Credentials, Identity
from mpc_service.contract.members.roster import Roster
from mpc_service.contract.wire.attesting import DealerUnreachableError, attest, dealer_certificate

_LOOK_SECONDS = 2
_RETRY_SECONDS = 20  # After a refusal, since hosts limit how often a VM gets a report.

_log = logging.getLogger(__name__)


class _Verdict(NamedTuple):
    """The outcome of a challenge to one certificate, under one accepted roster."""

    accepted: Roster
    certificate: str
    trusted: Roster  # It has the certificate, unless that was refused.
    refusal: str = ""
    stands_until: float = math.inf


class DealerWatch:
    """A member's folder as a `Membership`, whose roster has the certificate that the attested dealer last proved.

    That only lets the dealer call this member. No owner relies on it, since each challenges the dealer itself.
    """

    def __init__(self, home: Home, clock: Clock) -> None:
        self._home = home
        self._clock = clock
        self._verdict: _Verdict | None = None

    def identity(self) -> Identity:
        """Return the member's private key and card."""
        return self._home.identity()

    def roster(self) -> Roster:
        """Return the accepted roster, with any certificate that its attested dealer has proved."""
        accepted = self._home.roster()
        verdict = self._verdict_under(accepted)
        return verdict.trusted if verdict else accepted

    @property
    def refusal(self) -> str:
        """Why the dealer's latest evidence was refused, or nothing."""
        verdict = self._verdict_under(self._home.roster())
        return verdict.refusal if verdict else ""

    def run(self) -> NoReturn:
        """Look at intervals until the process ends."""
        last_trouble = ""
        while True:
            try:
                self.look()
                trouble = self.refusal
            except DealerUnreachableError as error:
                trouble = f"The attested dealer {error}."
            except (ServiceError, OSError) as error:
                trouble = str(error)
            except Exception as error:  # The libraries that parse a stranger's bytes must not end the watch.
                trouble = f"The attested dealer's answer could not be read: {type(error).__name__}."
            if trouble and trouble != last_trouble:
                _log.warning(trouble)
            last_trouble = trouble
            self._clock.sleep(_LOOK_SECONDS)

    def look(self) -> None:
        """Challenge the roster's attested dealer, if it has one, unless a verdict on its certificate still stands."""
        accepted = self._home.roster()
        if not accepted.attested_dealer:
            return
        verifier = Credentials(self._home.identity(), accepted)
        verdict = self._verdict_under(accepted)
        try:
            certificate = dealer_certificate(verifier)
            if verdict and verdict.certificate == certificate and self._clock.monotonic() < verdict.stands_until:
                return
            attest(verifier, certificate, None, self._clock.utc_now())
        except DealerUnreachableError:
            if verdict and verdict.refusal:  # What was refused has gone, and jobs can wait for its successor.
                self._verdict = None
            raise
        except AttestationError as error:
            refusal = f"The attestation of {accepted.attested_dealer.name} is refused: {error}."
            self._verdict = _Verdict(accepted, certificate, accepted, refusal, self._clock.monotonic() + _RETRY_SECONDS)
        else:
            self._verdict = _Verdict(accepted, certificate, accepted.trusting(certificate))
            _log.info("The dealer has proved a new key.")

    def _verdict_under(self, accepted: Roster) -> _Verdict | None:
        verdict = self._verdict
        return verdict if verdict and verdict.accepted == accepted else None
