"""The attested dealer's side: it makes its key at boot, and has its chip vouch for that key to whoever asks."""

from pathlib import Path

import grpc
from pydantic import ValidationError

from mpc_service.common.home import Home
from mpc_service.contract.attestation import snp, tdx
from mpc_service.contract.attestation.evidence import BLOB_BYTES, Binding, Evidence
from mpc_service.contract.attestation.requirement import AttestationError
from mpc_service.contract.errors import InputError, ServiceError, required
from mpc_service.contract.members.identity import Identity
from mpc_service.contract.members.roster import Roster
from mpc_service.contract.wire import channels
from mpc_service.contract.wire.stubs.probe_pb2 import Challenge, Proof
from mpc_service.contract.wire.stubs.probe_pb2_grpc import AttesterServicer
from parties.node.attestation.tsm import Tsm
from parties.node.requests import Requests


def boot(home: Home, roster: Roster) -> None:
    """Give an empty folder a new key for the roster's attested dealer, and a copy of that roster.

    The roster comes from outside the VM, since it holds the VM's own measurement. It must not change while the key
    lives, or the host could add a member after the owners have checked its fingerprint.
    """
    dealer = roster.attested_dealer
    if not dealer:
        raise InputError("The roster has no attested dealer. Add the card that `mpc-party attest card` writes.")
    roster.check_complete()
    home.save_identity(Identity.create(dealer.name, "dealer", dealer.address))
    home.save_roster(roster)


class Attester(AttesterServicer):
    """Answers members' challenges. A verifier chooses the nonce alone: the rest comes from the dealer's own folder.

    `certificates` is a file with the chip's certificate or Intel's collateral. It is read for each challenge, so that
    it can be renewed while the dealer runs.
    """

    def __init__(self, home: Home, reports: Path, certificates: Path | None) -> None:
        self._home = home
        self._certificates = certificates
        requirement = required(home.identity().member.attestation)
        self._is_tdx = requirement.chip == "tdx"
        if self._is_tdx and not certificates:
            raise InputError("A TDX quote can be checked only with Intel's collateral. Give --certificates FILE.")
        self._tsm = Tsm(reports, requirement)
        if certificates:  # Nobody can look into the VM later, so a wrong file must stop it now.
            try:
                self._rewritten(_read(certificates))
            except AttestationError as error:
                raise InputError(f"{certificates} cannot be used: {error}.") from None

    def Attest(self, request: Challenge, context: grpc.ServicerContext) -> Proof:
        """Give a member of the roster new evidence."""
        roster = self._home.roster()
        channels.caller(context, roster.members)
        try:
            plan = Requests(self._home).find(request.job).parsed.hash if request.job else ""
        except InputError:
            context.abort(grpc.StatusCode.UNAVAILABLE, "it has yet to take this job in")
        certificate = self._home.card().certificate
        try:
            binding = Binding(nonce=request.nonce, certificate=certificate, roster=roster.fingerprint, plan=plan)
        except ValidationError:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "a nonce is 32 bytes in hexadecimal")
        try:
            return Proof(evidence=self.evidence_for(binding).model_dump_json())
        except ServiceError as error:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        except OSError as error:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"its chip or its certificates: {error.strerror}")

    def evidence_for(self, binding: Binding) -> Evidence:
        """Have the chip sign a binding.

        The host controls the file of certificates, and could make it a link to the dealer's key. So what leaves is
        only what has been parsed as certificates, and written out again.
        """
        report, certificates = self._tsm.report(binding.report_data)
        if self._certificates:
            certificates = _read(self._certificates)
        if not certificates:
            raise ServiceError("its host supplies no certificate for the chip; start it with --certificates FILE")
        return Evidence(binding=binding, report=report, certificates=self._rewritten(certificates))

    def _rewritten(self, certificates: bytes) -> bytes:
        return tdx.rewritten_collateral(certificates) if self._is_tdx else snp.rewritten_certificate(certificates)


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(BLOB_BYTES)
