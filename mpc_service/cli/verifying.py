"""`mpc-service verify`: checking the result of a job or of a study offline."""

from pathlib import Path
from typing import Annotated

import typer

from mpc_service.cli.options import Fingerprint
from mpc_service.client.finished_study import ANALYSES_FOLDER, is_study_result, verify_study
from mpc_service.contract import receipts
from mpc_service.contract.errors import InputError, required
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.results.summary import MADE_UP

app = typer.Typer()


@app.command()
def verify(result: Annotated[Path, typer.Argument(help="A result.json.")], fingerprint: Fingerprint = None) -> None:
    """Check offline that a result, and each model that was saved with it, are what the parties computed."""
    content = result.read_bytes()
    if is_study_result(content):
        analyses = verify_study(content, fingerprint)
        lines = _study_lines(analyses, result.parent)
        verified = list(analyses.values())
    else:
        verified = [receipts.verify(content, fingerprint)]
        lines = [_line(verified[0].plan.id, verified[0], result.parent)]
    for attested in dict.fromkeys(_attested(own.plan) for own in verified if own.plan.attestation):
        lines.append(attested)
    print(*lines, sep="\n")
    if any(MADE_UP in own.plan.notes for own in verified):
        print(MADE_UP)
    if fingerprint is None:
        found = " and then ".join(dict.fromkeys(own.receipts.roster.fingerprint for own in verified))
        print(f"That holds if your roster has the fingerprint {found}. --fingerprint checks it.")


def _attested(plan: Plan) -> str:
    """Say what the dealer has proved. This comes from the signed plan, and so no front end can leave it out."""
    claims = [f"    {line}" for line in required(plan.attestation).described()]
    return "\n".join(["The dealer's evidence was valid when the job began, and shows:", *claims])


def _study_lines(analyses: dict[str, receipts.Verified], folder: Path) -> list[str]:
    if not analyses:
        raise InputError("No analysis of this study has a result, so there is nothing to verify.")
    part = required(next(iter(analyses.values())).plan.study)
    return [
        _line(f"{name} of {part.id}", analyses[name], folder / ANALYSES_FOLDER / name)
        if name in analyses
        else f"{name} has no result. Nobody signs the reason that is given."
        for name in part.analyses
    ]


def _line(name: str, verified: receipts.Verified, folder: Path) -> str:
    """Say who signed a result, once any model in its folder has been checked too."""
    files = verified.plan.model.kind.files(verified.onnx) if verified.onnx else {}
    saved = {folder / path: content for path, content in files.items() if (folder / path).exists()}
    message = f"{name} is as {', '.join(verified.plan.topology.signers)} signed it"
    for path, content in saved.items():
        if path.read_bytes() != content:
            raise receipts.VerificationError(f"{path} is not the model that the parties' shares give")
    if saved:
        message += ", and so is its model"
    return f"{message}."
