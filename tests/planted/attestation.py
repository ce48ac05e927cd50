"""Faults in the checks of an attested dealer."""

from planted import Fault

_PACKAGE = "mpc_service/contract/attestation/"
_EVIDENCE = "unit/test_evidence.py::test_"
_ROSTERS = "unit/test_attested_rosters.py::test_"
_JOBS = "system/test_attested_dealer.py::test_"
_STOPS = _JOBS + "a_party_stops_the_job_before_it_links_to_anyone_and_says_why"

FAULTS = [
    Fault(
        "attestation: a report's signature is not checked",
        _PACKAGE + "snp.py",
        "        _check_signature(report, vcek)\n",
        "",
        _EVIDENCE + "any_single_changed_bit_of_the_signed_part_is_refused[snp]",
    ),
    Fault(
        "attestation: anyone may certify a chip",
        _PACKAGE + "snp.py",
        "issuer.verify(vcek.signature, vcek.tbs_certificate_bytes, _PSS, hashes.SHA384())",
        "pass",
        _EVIDENCE + "a_changed_chip_certificate_is_refused",
    ),
    Fault(
        "attestation: a VM may allow debugging",
        _PACKAGE + "requirement.py",
        "    if allows_debugging:",
        "    if False:",
        _STOPS + "[debugging]",
    ),
    Fault(
        "attestation: the TCB at launch is not checked",
        _PACKAGE + "snp.py",
        "(_REPORTED_TCB, *_OTHER_TCBS)",
        "(_REPORTED_TCB,)",
        _EVIDENCE + "a_vm_that_is_not_as_required_is_refused",
    ),
    Fault(
        "attestation: any measurement will do",
        _PACKAGE + "requirement.py",
        "if found != wanted:",
        "if False:",
        _EVIDENCE + "each_register_and_each_part_of_the_tcb_is_held_to_the_roster[tdx]",
    ),
    Fault(
        "attestation: the chip does not sign the dealer's certificate",
        _PACKAGE + "evidence.py",
        "self.nonce, self.certificate, self.roster",
        "self.nonce, self.roster",
        _EVIDENCE + "evidence_for_anything_else_is_refused_whether_it_says_so_or_not",
    ),
    Fault(
        "attestation: the evidence may be for another key",
        _PACKAGE + "evidence.py",
        "if binding.certificate != expected.certificate:",
        "if False:",
        _STOPS + "[key]",
    ),
    Fault(
        "attestation: the nonce is always the same",
        "mpc_service/contract/wire/attesting.py",
        "secrets.token_hex(NONCE_BYTES)",
        "bytes(NONCE_BYTES).hex()",
        _JOBS + "the_result_the_request_and_the_report_say_whom_the_owners_trust",
    ),
    Fault(
        "attestation: a roster's file may name the dealer's certificate",
        "mpc_service/contract/members/roster.py",
        " or self.certificate or self.sealing_key:",
        ":",
        _ROSTERS + "no_file_can_give_an_attested_dealer_a_certificate",
    ),
    Fault(
        "attestation: any test root is accepted",
        "parties/node/policy.py",
        "if root and root not in map(str.lower, self.test_roots):",
        "if root and not self.test_roots:",
        _ROSTERS + "a_request_under_a_test_root_needs_that_very_root_in_the_policy",
    ),
    Fault(
        "attestation: the host's file leaves the VM as it is",
        "parties/node/attestation/attester.py",
        "certificates=self._rewritten(certificates)",
        "certificates=certificates",
        _ROSTERS + "the_key_leaves_neither_in_a_backup_nor_as_the_hosts_file_of_certificates",
    ),
    Fault(
        "attestation: verify takes the evidence on trust",
        "mpc_service/contract/receipts.py",
        "evidence.check(plan.attestation, expected, attestation.time)",
        "pass",
        _JOBS + "verify_checks_the_evidence_itself",
    ),
]
