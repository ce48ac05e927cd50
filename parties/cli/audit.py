"""The command that runs the leak audit of a model."""

from pathlib import Path
from typing import Annotated

import typer

from mpc_service.common.devices import CPU, require_device
from mpc_service.common.process import one_line
from mpc_service.contract.errors import InputError
from mpc_service.contract.models.adapters import USAGE_FILE
from parties.cli.options import HOME, Device, party
from parties.node.audits import why_no_audits

app = typer.Typer()


@app.command()
def audit(
    model: Annotated[
        str, typer.Argument(help="A model's ID, or its result.json, or the folder or the model beside that.")
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
    home: Path = HOME,
    device: Device = CPU,
) -> None:
    """Run membership inference: try to tell from a model which of your rows it learnt from.

    A language model is also made to write: its canaries, and the rest of your texts. Nothing leaves this node.
    """
    party_home = party(home)
    if why_not := why_no_audits(party_home):
        raise InputError(f"This node cannot audit a model: {why_not}.")
    require_device(device)
    from parties.node.auditing import audit_model  # It loads scikit-learn and torch.

    stages: set[str] = set()

    def report(stage: str, *_: int) -> None:
        if stage not in stages:
            stages.add(stage)
            typer.echo(f"Working on: {one_line(stage)}", err=True)

    path = Path(model)
    if path.suffix == ".onnx" or (path / USAGE_FILE).exists():
        path = path.parent / "result.json"
    elif path.is_dir():
        path = path / "result.json"
    found = audit_model(party_home, path.read_bytes() if path.suffix == ".json" else model, report, device=device)
    if as_json:
        print(found.model_dump_json(indent=2))
        return
    print(f"{found.model}: {one_line(found.subject)}")
    for attack in found.attacks:
        print(f"By {attack.name}, with 95% intervals:")
        for figure in attack.figures:
            print(f"  {figure.name}: {figure.text}")
    print(*map(one_line, found.findings), sep="\n")
    if found.memorisation:
        print(*map(one_line, found.memorisation.lines), sep="\n")
    if found.attacks:
        print(f"The most exposed rows are on lines {', '.join(map(str, found.exposed_lines))} of your file.")
        print(f"The plot is in {party_home.path / 'audits' / found.model}.svg.")
