"""The models that a job can name: trained ones, those that parties brought, and uploaded ONNX files."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from mpc_service.common.clock import Clock
from mpc_service.contract.errors import JobError, required
from mpc_service.contract.job.sections import BaseJob
from mpc_service.contract.kinds import KINDS, words_of
from mpc_service.contract.members.roster import Roster
from mpc_service.contract.models.cards import HOLDINGS, Card
from mpc_service.contract.models.layers import Net
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.tasks.opening import reconstruct
from mpc_service.contract.validation.draft import Job
from mpc_service.frontend.tables import GraphRow, ModelRow, NodeRow, TokenRow
from mpc_service.frontend.tokens import visible


def holdings(session: Session, roster: Roster) -> dict[str, dict[str, Card | None]]:
    """Return the models that each party last reported that it holds, by party and model ID."""
    parties = [member.name for member in roster.having("party")]
    rows = session.execute(select(NodeRow.name, NodeRow.models).where(NodeRow.name.in_(parties)))
    return {name: HOLDINGS.validate_json(models) for name, models in rows}


def brought_models(held: dict[str, dict[str, Card | None]]) -> dict[str, Card]:
    """Return the cards of the models that parties have brought, by ID.

    A party speaks only for itself: a card counts if its ID has that party's prefix and it names no other holder.
    One of an unknown kind is left out, so that it cannot spoil the list of all models.
    """
    cards = {}
    for party, models in held.items():
        for card in models.values():
            if not card or not card.job.model or card.job.model.kind not in KINDS:
                continue
            if card.holders == [party] and card.id.rpartition(".")[0] == party:
                cards[card.id] = card
    return cards


def source_of(session: Session, roster: Roster, job: Job, token: TokenRow) -> Card | Net | None:
    """Return the card of the stored model that the job names, or the layers of an ONNX file without weights."""
    if not job.model or not (job.model.id or job.model.file):
        return None
    if not job.model.id:
        return _read_uploaded(session, token.name, job)[0]
    row = session.scalar(select(ModelRow).where(ModelRow.id == job.model.id, visible(ModelRow.requester, token)))
    if row and row.card:
        return Card.model_validate_json(row.card)
    if card := brought_models(holdings(session, roster)).get(job.model.id):
        return card
    fix = "it was stored without what jobs need; train it again" if row else "`mpc-service models list` shows yours"
    raise JobError(("model.id", f"you have no model {job.model.id!r} to use; {fix}"))


def public_weights(session: Session, plan: Plan) -> bytes:
    """Return the fixed-point weights of the plan's released or uploaded model, or no bytes if it has none here."""
    card = plan.stored
    if not card or card.holders:
        return b""
    if words := session.scalar(select(ModelRow.words).filter_by(id=card.id)):
        return words
    if not card.settings.file:
        return b""
    try:
        return _read_uploaded(session, plan.requester, card.job)[1]
    except JobError:
        return b""


def store_model(session: Session, plan: Plan, requester: str, shares: list[bytes], onnx: bytes, clock: Clock) -> None:
    """Record the model that a job has trained or released. Of a model that parties hold, only the card is stored."""
    if not plan.job.trains and not onnx:
        return
    card = plan.model.card
    words = words_of(card, reconstruct(plan, shares)) if onnx else None
    if words:
        card = card.published(words)
    row = session.scalar(select(ModelRow).filter_by(id=card.id))
    if not row:
        row = ModelRow(id=card.id, job=plan.id, requester=requester, kind=card.settings.kind, created=clock.now())
    row.onnx = onnx
    row.words = words
    row.card = card.model_dump_json()
    row.holders = card.holders
    session.add(row)


def _read_uploaded(session: Session, requester: str, job: BaseJob) -> tuple[Card | Net, bytes]:
    """Return the card and weights of the job's uploaded ONNX file or, if it has no weights, its layers alone."""
    from mpc_service.contract.models.onnx.graphs import read_graph  # Importing onnx would slow the front end's start.
    from mpc_service.contract.validation.imported_models import import_network

    model = required(job.model)
    name = required(model.file)
    content = session.scalar(select(GraphRow.content).filter_by(requester=requester, name=name))
    if not content:
        raise JobError(("model.file", "no path is opened here; send the file to POST /v1/graphs, and give its answer"))
    chain = read_graph(content)
    if not chain.has_weights:
        if not job.trains:
            raise JobError(("model.file", "it has no weights, so it can only be trained"))
        return chain.net(), b""
    card, words = import_network(chain, job.data, model, f"onnx-{name[-16:]}")
    return card.published(words), words
