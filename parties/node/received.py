"""Stores what a job has released to this party: its predictions, or the result."""

import numpy as np

from mpc_service.common.home import Home
from mpc_service.contract.attestation.evidence import Attestation
from mpc_service.contract.errors import DataError, ServiceError, required
from mpc_service.contract.kinds import words_of
from mpc_service.contract.members.entries import Entry
from mpc_service.contract.members.identity import Membership
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.receipts import seal
from mpc_service.contract.tasks.opening import reconstruct
from parties.data.encoding import encode_table
from parties.data.predictions import predictions_csv
from parties.learning.inputs import Floats
from parties.node.models import HeldModel, Models
from parties.node.policy import read_policy
from parties.node.release import Released
from parties.node.requests import Request
from parties.node.vault import Vault


def save_predictions(home: Home, request: Request, opened: Floats) -> None:
    """Write this party's predictions as CSV. If a check has failed they are all empty, and the job fails."""
    plan = request.parsed
    snapshot = Vault(home).read(plan.job.data.dataset, request.snapshot)
    enforced_count = read_policy(home).enforced_count
    own = encode_table(plan, home.card().name, snapshot, request.split, enforced_count=enforced_count)
    places = required(own.places)
    home.write(f"results/{plan.id}/predictions.csv", predictions_csv(plan, snapshot, places, opened))
    if own.notes:
        home.write(f"results/{plan.id}/warnings.txt", "".join(f"{note}\n" for note in own.notes).encode())


def save_result(
    home: Home, membership: Membership, plan: Plan, released: Released, attestation: Attestation | None
) -> None:
    """Reconstruct and store a result that was released to this party.

    It is sealed under the `membership` that the attempt ran with, since any attestation names that roster. Why a fit
    failed is a fact about the pooled rows, so it too is for the recipients alone.
    """
    entries = [Entry.model_validate_json(line) for line in released.receipts]
    try:
        result, onnx = seal(membership, plan, released.shares, entries, cost=None, attestation=attestation)
    except ServiceError as error:
        raise DataError("the job gave no result", str(error)) from None
    if onnx:
        save_model(home, plan, onnx)
    if onnx and plan.job.trains and (card := plan.model.card).holders == [home.card().name]:
        words = words_of(card, reconstruct(plan, released.shares))
        Models(home).keep(HeldModel(card, np.frombuffer(words, "<i8")))
    home.write(f"results/{plan.id}/result.json", result.model_dump_json(indent=2).encode())


def save_model(home: Home, plan: Plan, exported: bytes) -> None:
    """Write the files of a released model beside its job's result."""
    for name, content in plan.model.kind.files(exported).items():
        home.write(f"results/{plan.id}/{name}", content)
