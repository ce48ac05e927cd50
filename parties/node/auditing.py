"""Runs the leak audit: membership inference attacks on a model, with the owner's training and holdout rows."""

import csv
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np

from mpc_service.common.home import Home
from mpc_service.common.inference import InputWarning, Predictor
from mpc_service.common.reading.cells import Flags, Index
from mpc_service.common.resources import usable_cores
from mpc_service.contract import receipts
from mpc_service.contract.errors import DataError, InputError, required
from mpc_service.contract.job.declarations import ArrayFeature
from mpc_service.contract.models import adapters
from mpc_service.contract.plan.plan import Plan
from parties.data.checking import CheckedTable
from parties.data.embedding import EmbeddingOptions
from parties.data.selection import seeded_stream
from parties.data.text_units import own_texts
from parties.engine.randomness import Stream
from parties.learning.inputs import Floats
from parties.learning.kinds import learner_of
from parties.node.audits import (
    FALSE_ALARMS,
    MINIMUM_UNITS,
    TEXT_FALSE_ALARMS,
    Attack,
    Audit,
    Figure,
    save_audit,
    why_not_auditable,
)
from parties.node.planting import canaries_of
from parties.node.requests import Request, Requests
from parties.node.vault import Vault
from parties.privacy import attacks, membership

_MAX_ROWS = 50_000
_REFERENCE_PAIRS = 4  # How many pairs of reference models are trained.
_EXPOSED_ROWS = 10  # How many of the most exposed rows are listed.


def audit_model(home: Home, model: str | bytes, report: Callable[[str, int, int], None], device: str = "cpu") -> Audit:
    """Attack a model that this party helped to train, store the audit in its folder, and return it.

    `model` is an ID, or the content of the result.json that released it. `report` is told of the progress.
    `device` is where pretrained models run.
    """
    model_id, onnx = _released_model(home, model)
    request = _training_request(home, model_id)
    party = home.card().name
    plan = request.parsed
    if why := why_not_auditable(plan, party):
        raise InputError(f"{model_id} cannot be audited: {why}.")
    try:
        snapshot = Vault(home).read(plan.job.data.dataset, request.snapshot)
    except DataError:
        raise InputError(f"The snapshot that {model_id} learnt from is gone. Offer that very file again.") from None
    table = CheckedTable(plan, party, snapshot, request.split, EmbeddingOptions(report, usable_cores(), device))
    if table.fault:
        raise table.fault
    if plan.job.data.text_label:
        audit = _audit_language_model(home, request, table, onnx, report, device)
        save_audit(home, audit)
        return audit

    generator = seeded_stream(request.split + " audit")
    rows, units = _sample_units(table, generator)
    is_member = np.bincount(units, table.held[rows]) == 0
    privacy = plan.job.privacy
    audit = _new_audit(plan, is_member)
    if min(audit.members, audit.others) >= MINIMUM_UNITS:
        if onnx:
            predicted = _predict(plan, table, rows, onnx, device)
        else:
            predicted = _stored_predictions(home, request, model_id)[rows]
        if np.isnan(predicted).any():
            raise InputError("The predictions leave out some training rows. Predict again with no rules of their own.")
        inputs, label = np.split(table.raw(rows), [-plan.design.label_width], axis=1)
        label = label.argmax(1) if plan.design.classes else label[:, 0]

        def report_reference_models(done: int) -> None:
            report("reference models", done, 2 * _REFERENCE_PAIRS)

        # Each row's log-likelihood under the audited model, and under the reference models.
        target = attacks.log_likelihoods(predicted, label)
        new_model = learner_of(plan.model.card).reference_model
        reference = attacks.reference_likelihoods(
            plan, new_model, inputs, label, units, generator, _REFERENCE_PAIRS, report_reference_models
        )
        row_scores = {"loss": target, "likelihood ratio": target - reference}
        unit_scores = {name: np.bincount(units, values) / np.bincount(units) for name, values in row_scores.items()}
        delta = privacy.delta if privacy and privacy.delta else 0
        judge(audit, unit_scores, is_member, delta)

        member_rows = np.flatnonzero(is_member[units])
        most_exposed = member_rows[np.argsort((reference - target)[member_rows])[:_EXPOSED_ROWS]]
        audit.exposed_lines = snapshot.lines[rows[most_exposed]].tolist()
    save_audit(home, audit)
    return audit


def _new_audit(plan: Plan, is_member: Flags) -> Audit:
    return Audit(
        model=plan.model.card.id,
        unit=f"{plan.job.data.group} groups" if plan.job.data.group else "rows",
        members=is_member.sum(),
        others=(~is_member).sum(),
        epsilon=plan.job.privacy.epsilon if plan.job.privacy else None,
        start=plan.stored.id if plan.stored else None,
        verdict="too few",
    )


def _audit_language_model(
    home: Home,
    request: Request,
    table: CheckedTable,
    adapter: bytes,
    report: Callable[[str, int, int], None],
    device: str,
) -> Audit:
    """Add canaries and extraction to membership inference, for which the base model is the reference."""
    plan = request.parsed
    if not adapter:
        raise InputError(f"This node has no copy of {plan.model.card.id}. Give the analyst's result.json.")
    from parties.node.text_attacks import TextAttacks  # It loads transformers.

    values = adapters.trained_values(plan.model.settings, adapters.unzipped(adapter))
    parameters = np.concatenate([matrix.reshape(-1) for matrix in values.values()])
    text_attacks = TextAttacks(plan.job, own_texts(plan, table), parameters, device, report)
    scores, is_member, lines = text_attacks.membership()
    privacy = required(plan.job.privacy)
    audit = _new_audit(plan, is_member)
    if min(audit.members, audit.others) >= MINIMUM_UNITS:
        judge(audit, scores, is_member, privacy.delta or 0, TEXT_FALSE_ALARMS)
        most_exposed = np.argsort(-scores["likelihood ratio"][is_member])[:_EXPOSED_ROWS]
        audit.exposed_lines = lines[is_member][most_exposed].tolist()

    audit.format = 2
    audit.memorisation = found = text_attacks.memorisation(canaries_of(home, plan.id, request.secret))
    canaries = found.canaries
    gives_canaries_away = bool(canaries and (canaries.epsilon_clearly_above or canaries.extracted.found))
    writes_texts_out = found.prefixes.trained.is_clearly_above(found.prefixes.held_out, TEXT_FALSE_ALARMS)
    if canaries and canaries.epsilon_clearly_above > privacy.epsilon:
        audit.verdict = "past its bound"
    elif (gives_canaries_away or writes_texts_out) and audit.verdict != "past its bound":
        audit.verdict = "leaks"
    return audit


def judge(
    audit: Audit, scores: dict[str, Floats], is_member: Flags, delta: float, false_alarms: float = FALSE_ALARMS
) -> None:
    """Fill in the audit's figures and verdict, from each attack's membership score for each unit.

    The figures are shown with 95% intervals. The verdict uses wider ones, with a Bonferroni correction for all the
    figures of all the attacks.
    """
    rates = np.geomspace(1 / audit.others, 1, 60)
    names = ["AUC", *(f"Members found at {rate:.1%} false positives" for rate in membership.FALSE_POSITIVES)]
    chance_levels = [0.5, *membership.FALSE_POSITIVES]
    bounds: list[float | None] = [None] * len(names)
    if epsilon := audit.epsilon:
        audit.bounds = membership.true_positive_bound(rates, epsilon, delta).tolist()
        at_rates = membership.true_positive_bound(np.array(membership.FALSE_POSITIVES), epsilon, delta)
        bounds = [membership.auc_bound(epsilon, delta), *at_rates.tolist()]
    audit.false_positives = rates.tolist()

    is_above_chance = False
    is_above_bound = False
    for name, values in scores.items():
        members = values[is_member]
        others = values[~is_member]
        shown = _estimates(members, others, tail=0.025)
        corrected = _estimates(members, others, tail=false_alarms / len(scores) / len(names))
        figures = [_figure(*parts) for parts in zip(names, shown, chance_levels, bounds, strict=True)]
        true_positives = membership.curve(members, others, rates).tolist()
        audit.attacks.append(Attack(name=name, figures=figures, true_positives=true_positives))
        for figure, estimate in zip(figures, corrected, strict=True):
            if estimate and estimate.low > figure.chance:
                is_above_chance = True
                is_above_bound |= estimate.low > (figure.bound or 1)
    if is_above_bound:
        audit.verdict = "past its bound"
    elif is_above_chance:
        audit.verdict = "leaks"
    else:
        audit.verdict = "nothing found"


def _sample_units(table: CheckedTable, generator: Stream) -> tuple[Index, Index]:
    """Take whole units at random, up to `_MAX_ROWS` rows. Return the rows, and the number of each one's unit."""
    rows = np.flatnonzero(table.usable)
    keys = rows if table.groups is None else table.groups[rows]
    units = np.unique(keys, return_inverse=True)[1]
    units = generator.permutation(len(np.bincount(units)))[units]
    is_taken = (np.cumsum(np.bincount(units)) <= _MAX_ROWS)[units]
    return rows[is_taken], units[is_taken]


def _figure(name: str, estimate: membership.Estimate | None, chance: float, bound: float | None) -> Figure:
    if not estimate:
        return Figure(name=name, value=None, interval=None, chance=chance, bound=bound)
    return Figure(name=name, value=estimate.value, interval=estimate[1:], chance=chance, bound=bound)


def _estimates(members: Floats, others: Floats, tail: float) -> list[membership.Estimate | None]:
    """Estimate the AUC, and then the true positive rate at each of the reported false positive rates."""
    true_positives = [membership.true_positives(members, others, rate, tail) for rate in membership.FALSE_POSITIVES]
    return [membership.auc(members, others, tail), *true_positives]


def _released_model(home: Home, model: str | bytes) -> tuple[str, bytes]:
    """Return the model's ID, and its exported file if there is one.

    That file is reconstructed from the result's signed shares, so no one can swap it for another.
    """
    if isinstance(model, str):
        path = _stored_result(home, model)
        if not path:
            return model, b""
        model = path.read_bytes()
    plan, signed, onnx = receipts.verify(model)
    if Requests(home).find(plan.id).receipt not in [entry.line for entry in signed.entries] or not plan.job.model:
        raise InputError("That is not the result of a model that this party helped to make. Give another result.json.")
    return plan.model.card.id, onnx


def _stored_result(home: Home, model: str) -> Path | None:
    """Find the newest result.json that released the model to this party."""
    for request in Requests(home).released():
        if request.parsed.releases_model and request.parsed.model.card.id == model:
            path = home.path / f"results/{request.job}/result.json"
            if path.exists():
                return path
    return None


def _training_request(home: Home, model: str) -> Request:
    for request in Requests(home).released():
        if request.parsed.job.trains and request.parsed.model.card.id == model:
            return request
    raise InputError(f"This party has trained no {model[:80]!r}. Give a result's model.id, or its result.json.")


def _predict(plan: Plan, table: CheckedTable, rows: Index, onnx: bytes, device: str) -> Floats:
    columns = {}
    for name, feature in plan.job.encoded_features.items():
        if isinstance(feature, ArrayFeature):
            columns[name] = table.features[name].raw(rows)
        else:
            for raw in plan.job.data.raw_columns([name]):  # The exported model derives its columns itself.
                cells = table.cells(raw)
                columns[raw] = cells.spellings.take(cells.codes[rows])
    with warnings.catch_warnings(action="ignore", category=InputWarning):  # Training treated these rows alike.
        return Predictor(onnx, device=device).outputs(columns)


def _stored_predictions(home: Home, training: Request, model: str) -> Floats:
    """Return the model's predictions for each row of the snapshot, from the newest job that gave this party any."""
    for request in Requests(home).released():
        path = home.path / f"results/{request.job}/predictions.csv"
        if request.snapshot == training.snapshot and path.exists() and required(request.parsed.stored).id == model:
            with path.open(encoding="utf-8", newline="") as file:
                _, *lines = csv.reader(file)
            classes = training.parsed.design.classes
            values = np.array([[cell or "nan" for cell in line[-max(1, classes) :]] for line in lines], np.float64)
            return values if classes else values[:, 0]
    raise InputError(
        f"This node has neither {model} nor its predictions. Give the analyst's result.json or, for a secret model, "
        f"have a job run `task: predict` on {training.parsed.job.data.dataset!r}."
    )
