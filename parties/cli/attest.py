"""`mpc-party attest`: checking recorded evidence, and setting up and running a dealer in a confidential VM."""

import contextlib
import re
import signal
import sys
import tempfile
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer
from pydantic import ValidationError

from mpc_service.common.clock import Clock
from mpc_service.common.home import Home, read_document
from mpc_service.common.installation import require_full_install
from mpc_service.common.member_commands import Listen, RosterFile
from mpc_service.common.process import Lifeline, exit_when_closed, start_logging
from mpc_service.common.resources import usable_cores
from mpc_service.contract import limits
from mpc_service.contract.attestation import snp, tdx
from mpc_service.contract.attestation.evidence import BLOB_BYTES
from mpc_service.contract.attestation.requirement import (
    MILAN_RISK,
    AttestationError,
    Chip,
    Requirement,
    claim_lines,
)
from mpc_service.contract.errors import InputError, ServiceError
from mpc_service.contract.members.enrolment import check_name
from mpc_service.contract.members.roster import Member, Roster
from parties.cli.options import Jobs, Memory, Threads, Workers, memory_bytes

_TSM = Path("/sys/kernel/config/tsm/report")
_CERTIFICATES_HELP = "The chip's certificate (VCEK) under SEV-SNP, or Intel's collateral under TDX."

AllowMilan = Annotated[bool, typer.Option("--allow-milan", help="Accept AMD's Milan, whose reports may be forgeable.")]

app = typer.Typer(help="A dealer in a confidential VM, and its evidence.", no_args_is_help=True)


@app.command()
def verify(
    context: typer.Context,
    evidence: Annotated[Path, typer.Argument(help="An SEV-SNP report or a TDX quote, in binary or hexadecimal.")],
    certificates: Annotated[Path, typer.Option(metavar="FILE", help=_CERTIFICATES_HELP)],
    at: Annotated[str | None, typer.Option(metavar="TIME", help="An ISO time in UTC.", show_default="now")] = None,
    allow_milan: AllowMilan = False,
) -> None:
    """Check recorded evidence offline, and print its measurement. The status is 1 if it is refused."""
    clock: Clock = context.obj
    time = clock.utc_now() if at is None else _parsed_time(at)
    try:
        report = _read(evidence)
        with contextlib.suppress(ValueError):
            report = bytes.fromhex(report.decode("utf-8-sig"))
        if len(report) == snp.REPORT_BYTES:
            claims = snp.verify_report(report, _read(certificates), time, None)
        elif tdx.is_quote(report):
            claims = tdx.verify_quote(report, _read(certificates), time, None)
        else:
            raise AttestationError("it is no SEV-SNP report and no TDX quote; for a result, run `mpc-service verify`")
        if claims.chip == "milan" and not allow_milan:
            raise AttestationError(f"it comes from a Milan chip. {MILAN_RISK}. --allow-milan accepts it all the same")
    except AttestationError as error:
        raise ServiceError(f"The evidence is refused: {error}.") from None

    print(f"The evidence is genuine at {time:%Y-%m-%d %H:%M} UTC, and the VM allows neither debugging nor migration.")
    print(*claim_lines(claims.chip, claims.measurements, claims.tcb, claims.vmpl, tcb_heading="TCB"), sep="\n")
    print(f"Report data: {claims.report_data.hex()}")
    print("Nothing here shows that the evidence is fresh, or that this measurement and TCB are those that you want.")


@app.command()
def card(
    name: Annotated[str, typer.Argument(help="What the other members call the dealer.")],
    address: Annotated[str, typer.Option(metavar="HOST:PORT", help="Where every other member reaches it.")],
    chip: Annotated[Chip, typer.Option(help="A generation of AMD's with SEV-SNP, or Intel's TDX.")],
    measurement: Annotated[
        list[str], typer.Option(metavar="HEX", help="The launch digest. For TDX, give MRTD and then the four RTMRs.")
    ],
    least_tcb: Annotated[str, typer.Option(metavar="PART=N,...", help="As `attest verify` prints a TCB.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="Where to write the card.")],
    vmpl: Annotated[int, typer.Option(min=0, max=3, help="The privilege level of the guest, under SEV-SNP.")] = 0,
    allow_milan: AllowMilan = False,
    test_root: Annotated[
        Path | None, typer.Option(metavar="FILE", help="For trials: a certificate in place of the maker's root.")
    ] = None,
) -> None:
    """Write the card of an attested dealer, which names its measurement in place of a certificate."""
    check_name(name)
    if chip == "milan" and not allow_milan:
        raise InputError(f"{MILAN_RISK}. Rent a later chip, or give --allow-milan.")
    try:
        requirement = Requirement(
            chip=chip,
            measurements=[text.strip().lower() for text in measurement],
            least_tcb=_parsed_tcb(least_tcb),
            vmpl=vmpl,
            test_root=test_root.read_text(errors="replace") if test_root else None,
        )
    except ValidationError as error:
        fault = error.errors()[0]
        why = "a measurement has 96 hexadecimal digits" if "measurements" in fault["loc"] else fault["msg"]
        raise InputError(f"The card cannot be made: {why.removeprefix('Value error, ')}.") from None
    dealer = Member(name=name, role="dealer", address=address, attestation=requirement)
    out.write_text(dealer.model_dump_json(indent=2) + "\n")
    print(f"Wrote {out}. Add it with `roster add`, and have each owner work the measurement out for itself.")


@app.command()
def serve(
    context: typer.Context,
    roster: RosterFile,
    certificates: Annotated[
        Path | None, typer.Option(metavar="FILE", help=_CERTIFICATES_HELP, show_default="what the host supplies")
    ] = None,
    folder: Annotated[
        Path, typer.Option(metavar="DIR", exists=True, file_okay=False, help="For its key. It must be in memory.")
    ] = Path("/dev/shm"),
    tsm: Annotated[Path, typer.Option(metavar="DIR", help="Linux's folder of reports.")] = _TSM,
    listen: Listen = None,
    threads: Threads = None,
    workers: Workers = 1,
    memory: Memory = None,
    jobs: Jobs = limits.DEFAULT_JOBS,
    lifeline: Lifeline = False,
) -> None:
    """Run the roster's attested dealer with a new key, until stopped. This is for the inside of its VM."""
    require_full_install("A dealer")
    from parties.node.attestation.attester import Attester, boot  # An auditor has this module, but no gRPC.
    from parties.node.daemon import Daemon
    from parties.node.supervisor import start_fork_server

    start_logging()
    members = read_document(roster, Roster)
    with tempfile.TemporaryDirectory(prefix="mpc-dealer-", dir=folder) as path:
        home = Home(Path(path))
        boot(home, members)
        attester = Attester(home, tsm, certificates)
        with start_fork_server(threads or usable_cores(), workers=workers) as forks:
            signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # So that the folder goes too, and the key with it.
            if lifeline:
                exit_when_closed(0)
            Daemon(forks, home, listen, memory_bytes(memory), context.obj, jobs=jobs, attester=attester).run()


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        content = file.read(BLOB_BYTES + 1)
    if len(content) > BLOB_BYTES:
        raise AttestationError(f"{path} has more than {BLOB_BYTES:,} bytes, which is the limit")
    return content


def _parsed_time(text: str) -> datetime:
    try:
        time = datetime.fromisoformat(text)
        return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise InputError(f"{text!r} is no time. Write one like 2025-06-20T10:16:03Z.") from None


def _parsed_tcb(text: str) -> dict[str, int]:
    versions = {}
    for item in text.lower().split(","):
        found = re.fullmatch(r"\s*([a-z]+)\s*=\s*([0-9]{1,9})\s*", item)
        if not found or found[1] in versions:
            raise InputError("Give --least-tcb each part once, like bootloader=9,tee=0,snp=23,microcode=72.")
        versions[found[1]] = int(found[2])
    return versions
