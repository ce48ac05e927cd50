"""An attested dealer's card, its folder and its entry in configfs-tsm, without any node that runs."""

import json
from datetime import UTC, datetime

import pytest
from pydantic import ValidationError
from support.chips import Configfs, SnpChip, TdxChip
from support.deployment import QUICK
from support.members import answer_of, enrolled, planned_in
from support.programs import call

from mpc_service.common.backup import back_up
from mpc_service.common.home import Home, read_document
from mpc_service.contract.attestation.evidence import Binding
from mpc_service.contract.errors import InputError, ServiceError
from mpc_service.contract.members.roster import Member, Roster
from mpc_service.contract.plan.trust import attestation_warnings
from parties.node.attestation.attester import Attester, boot
from parties.node.attestation.tsm import Tsm

CARD = "attest card dealer --address=10.0.0.9:7000 --out=dealer.json --chip=genoa"
MEASURED = f"--measurement={'AB' * 48} --least-tcb=bootloader=9,tee=0,snp=23,microcode=72"


@pytest.fixture
def homes(tmp_path):
    return enrolled(tmp_path, "ab", outside="dealer")


def attested(homes, chip, /, **changes):
    """Have all accept a roster in which the dealer is attested."""
    card = chip.card("10.0.0.9:7000")
    card = card.model_copy(update={"attestation": card.attestation.model_copy(update=changes)})
    roster = Roster(members=[card if name == "dealer" else home.card() for name, home in homes.items()])
    for home in homes.values():
        home.save_roster(roster)
    return roster


def test_an_operator_writes_a_card_and_an_owner_sees_what_it_accepts(homes, tmp_path):
    def run(command, status=0):
        return call("mpc-party", *command.split(), cwd=tmp_path, status=status)

    assert "96 hexadecimal digits" in run(f"{CARD} {MEASURED} --measurement=abc", status=2)
    assert "exactly these parts: bootloader, tee" in run(f"{CARD} {MEASURED} --least-tcb=snp=23", status=2)
    assert "MRTD, RTMR0" in run(f"{CARD} {MEASURED} --chip=tdx", status=2)
    assert "--allow-milan" in run(f"{CARD} {MEASURED} --chip=milan", status=2)
    run(f"{CARD} {MEASURED}")
    run("roster add roster.json a/card.json b/card.json frontend/card.json dealer.json")
    fingerprint = read_document(tmp_path / "roster.json", Roster).fingerprint
    shown = run(f"roster accept roster.json --fingerprint={fingerprint} --home=a")
    assert "attested  10.0.0.9:7000 (NEW KEY OR ROLE)" in shown and "ab" * 48 in shown
    assert "Linux 6.7" in run("attest serve roster.json --folder=. --tsm=missing", status=1)
    assert not list(tmp_path.glob("mpc-dealer-*"))


def test_the_fingerprint_covers_all_of_the_requirement(homes):
    chip = SnpChip()
    changes = [{}, {"vmpl": 1}, {"chip": "milan"}, {"measurements": ["00" * 48]}, {"test_root": None}]
    changes.append({"least_tcb": chip.tcb | {"snp": 0}})
    assert len({attested(homes, chip, **change).fingerprint for change in changes}) == len(changes)


def test_no_file_can_give_an_attested_dealer_a_certificate(homes):
    roster = attested(homes, SnpChip())
    certificate = homes["dealer"].card().certificate
    trusting = roster.trusting(certificate)
    assert trusting.attested_dealer.certificate == certificate
    assert (trusting.fingerprint, trusting.model_dump_json()) == (roster.fingerprint, roster.model_dump_json())
    with pytest.raises(ValidationError, match="no keys"):
        Member.model_validate_json(json.dumps(roster.attested_dealer.model_dump() | {"certificate": certificate}))
    with pytest.raises(ValidationError, match="not made for dealer"):
        roster.trusting(homes["a"].card().certificate)


def test_the_front_end_cannot_leave_out_or_weaken_the_requirement(homes):
    chip = SnpChip()
    attested(homes, chip, test_root=None)
    plan = planned_in(homes, QUICK, "ab")
    assert answer_of(homes["a"], plan).verdict == "approved" and not attestation_warnings(plan)
    for number, requirement in enumerate([None, plan.attestation.model_copy(update={"measurements": ["00" * 48]})]):
        roles = plan.roles.model_copy(update={"attestation": requirement})
        request = answer_of(homes["a"], plan.model_copy(update={"id": f"job-{number}", "roles": roles}))
        assert "different attestations" in request.reason


def test_a_request_under_a_test_root_needs_that_very_root_in_the_policy(homes):
    chip = SnpChip()
    attested(homes, chip)
    for pin, verdict in [("", "rejected"), (SnpChip(root=1).pin, "rejected"), (chip.pin, "approved")]:
        homes["a"].write("policy.yaml", f"auto_approve: all\n{pin}".encode())
        assert answer_of(homes["a"], planned_in(homes, QUICK, "ab")).verdict == verdict


def test_a_milan_chip_needs_each_owners_consent_and_every_result_warns(homes):
    attested(homes, SnpChip("milan"), test_root=None)
    assert "allow_milan: true" in answer_of(homes["a"], planned_in(homes, QUICK, "ab")).reason
    homes["a"].write("policy.yaml", b"{auto_approve: all, allow_milan: true}")
    assert answer_of(homes["a"], planned_in(homes, QUICK, "ab")).verdict == "approved"
    assert "can be forged" in attestation_warnings(planned_in(homes, QUICK, "ab"))[0]


@pytest.mark.parametrize("make_chip", [SnpChip, TdxChip])
def test_the_key_leaves_neither_in_a_backup_nor_as_the_hosts_file_of_certificates(homes, tmp_path, make_chip):
    chip = make_chip()
    roster = attested(homes, chip)
    home = Home(tmp_path / "booted")
    boot(home, roster)
    with pytest.raises(InputError, match="no backup"):
        back_up(home, tmp_path / "backup.tar.gz")

    binding = Binding(nonce="0" * 64, certificate=home.card().certificate, roster=roster.fingerprint, plan="")
    hosts_file = tmp_path / "certificates"
    hosts_file.write_bytes(chip.certificates())
    with Configfs(tmp_path / "tsm", chip) as configfs:
        with pytest.raises(InputError, match="cannot be used"):
            Attester(home, configfs.folder, home.path / "key.pem")
        attester = Attester(home, configfs.folder, hosts_file)
        attester.evidence_for(binding).check(chip.requirement, binding, datetime.now(UTC))
        hosts_file.unlink()
        hosts_file.symlink_to(home.path / "key.pem")
        with pytest.raises(ServiceError, match=r"certificate|collateral"):
            attester.evidence_for(binding)


def test_a_report_is_not_used_if_another_process_wrote_to_the_entry(tmp_path):
    chip = SnpChip()
    with Configfs(tmp_path / "tsm", chip) as configfs:
        tsm = Tsm(configfs.folder, chip.requirement)
        report, certificate = tsm.report(bytes(range(64)))
        assert bytes(range(64)) in report and b"Genoa-B1" in certificate
        configfs.other_writes = 1
        with pytest.raises(ServiceError, match="another process"):
            tsm.report(bytes(64))
        with pytest.raises(ServiceError, match="those of sev_guest, and the roster asks for Intel TDX"):
            Tsm(configfs.folder, TdxChip().requirement)
