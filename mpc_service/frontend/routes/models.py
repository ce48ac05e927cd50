"""The routes /v1/models and /v1/graphs, for stored models and uploaded ONNX files."""

import hashlib
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from sqlalchemy import delete, func, select
from sqlalchemy.exc import IntegrityError

from mpc_service.common.pages.serving import read_body
from mpc_service.contract import limits
from mpc_service.contract.kinds import kind_named, kind_of
from mpc_service.contract.wire.views import ModelPage, StoredModel, UploadedGraph
from mpc_service.frontend.models import brought_models, holdings
from mpc_service.frontend.routes.dependencies import FIRST_PAGE, Caller, Cursor, Id, Limit, TheService
from mpc_service.frontend.routes.problems import documented
from mpc_service.frontend.service import Service
from mpc_service.frontend.tables import GraphRow, ModelRow, TokenRow
from mpc_service.frontend.tokens import visible

router = APIRouter(tags=["models"])

MAX_GRAPHS = 100
_OCTET_STREAM = "application/octet-stream"
_NOT_FOUND = "You have no model with this ID. GET /v1/models lists yours."
_BINARY_BODY = {
    "requestBody": {"required": True, "content": {_OCTET_STREAM: {"schema": {"type": "string", "format": "binary"}}}}
}


@router.get("/models")
def list_models(token: Caller, service: TheService, limit: Limit = 50, cursor: Cursor = FIRST_PAGE) -> ModelPage:
    """List your trained models, the newest first, and the models that parties have brought."""
    query = select(ModelRow).where(ModelRow.number <= cursor, visible(ModelRow.requester, token))
    with service.database() as session:
        rows = session.scalars(query.order_by(ModelRow.number.desc()).limit(limit + 1)).all()
        held = holdings(session, service.home.roster())
    items = [StoredModel.model_validate(row, from_attributes=True) for row in rows[:limit]]
    for item in items:
        item.lost = [party for party in item.holders if item.id not in held.get(party, {})]
    return ModelPage(
        items=items,
        next=rows[limit].number if len(rows) > limit else None,
        brought=[
            StoredModel(id=card.id, kind=kind_of(card).name, holders=card.holders)
            for card in brought_models(held).values()
        ],
    )


@router.get(
    "/models/{model_id}/onnx",
    response_class=Response,
    responses={200: {"content": {_OCTET_STREAM: {}}}, **documented(404, 409)},
)
def download_model(model_id: Id, token: Caller, service: TheService) -> Response:
    """Download a released model as ONNX. It includes its preprocessing, and so takes the raw columns."""
    return _download(model_id, token, service, wants_adapter=False)


@router.get(
    "/models/{model_id}/adapter",
    response_class=Response,
    responses={200: {"content": {_OCTET_STREAM: {}}}, **documented(404, 409)},
)
def download_adapter(model_id: Id, token: Caller, service: TheService) -> Response:
    """Download a language model's adapter, as a ZIP archive of the files that PEFT loads."""
    return _download(model_id, token, service, wants_adapter=True)


def _download(model_id: str, token: TokenRow, service: Service, wants_adapter: bool) -> Response:
    query = select(ModelRow.kind, ModelRow.onnx).where(ModelRow.id == model_id, visible(ModelRow.requester, token))
    with service.database() as session:
        row = session.execute(query).first()
    if not row:
        raise HTTPException(404, _NOT_FOUND)
    if not row.onnx:
        raise HTTPException(409, "Parties hold this model. If it is in shares, a job with `task: release` opens it.")
    if kind_named(row.kind).is_pretrained != wants_adapter:
        route = "onnx" if wants_adapter else "adapter"
        raise HTTPException(409, f"This kind of model has no such file. Ask for /v1/models/{model_id}/{route}.")
    name = f"{model_id}.zip" if wants_adapter else f"{model_id}.onnx"
    return Response(row.onnx, 200, {"Content-Disposition": f'attachment; filename="{name}"'}, _OCTET_STREAM)


@router.delete("/models/{model_id}", responses=documented(404))
def delete_model(model_id: Id, token: Caller, service: TheService) -> StoredModel:
    """Delete a model, so that no new job can use it.

    Its holders erase their own parts, with `mpc-party models remove`.
    """
    with service.database() as session:
        row = session.scalar(select(ModelRow).where(ModelRow.id == model_id, visible(ModelRow.requester, token)))
        if not row:
            raise HTTPException(404, _NOT_FOUND)
        deleted = StoredModel.model_validate(row, from_attributes=True)
        session.execute(delete(ModelRow).filter_by(id=model_id))
        session.commit()
    return deleted


async def _file(request: Request) -> bytes:
    return await read_body(request, limits.GRAPH_BYTES)


@router.post("/graphs", responses=documented(413), openapi_extra=_BINARY_BODY)
def upload_graph(token: Caller, content: Annotated[bytes, Depends(_file)], service: TheService) -> UploadedGraph:
    """Check an ONNX file, and keep it for twice as long as a request stands."""
    from mpc_service.contract.models.onnx.graphs import read_graph  # Importing onnx would slow the front end's start.

    read_graph(content).net()  # Raises unless the layers are supported.
    name = f"sha256:{hashlib.sha256(content).hexdigest()}"
    now = service.clock.now()
    with service.database() as session:
        session.execute(delete(GraphRow).where(GraphRow.created < now - 2 * service.settings.expiry))
        others = select(func.count()).where(GraphRow.requester == token.name, GraphRow.name != name)
        if (session.scalar(others) or 0) >= MAX_GRAPHS:
            raise HTTPException(429, f"You have uploaded {MAX_GRAPHS} files, which is the limit until some expire.")
        try:
            session.merge(GraphRow(requester=token.name, name=name, created=now, content=content))
            session.commit()
        except IntegrityError:  # The same file has just been uploaded.
            session.rollback()
    return UploadedGraph(file=name)
