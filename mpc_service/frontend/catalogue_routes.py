"""/v1/models, /v1/parties and /v1/datasets."""

from fastapi import APIRouter, HTTPException, Response
from sqlalchemy import select

from mpc_service.contract.job import CONTRIBUTORS
from mpc_service.frontend.dependencies import FIRST_PAGE, Caller, Cursor, Id, Limit, TheService, visible
from mpc_service.frontend.nodes import catalogues, is_online, known_nodes
from mpc_service.frontend.problems import documented
from mpc_service.frontend.tables import ModelRow
from mpc_service.frontend.uploads import all_contributed
from mpc_service.views import Dataset, ModelPage, Node, StoredModel

router = APIRouter(tags=["catalogue"])

_BYTES = "application/octet-stream"


@router.get("/models")
def list_models(token: Caller, service: TheService, limit: Limit = 50, cursor: Cursor = FIRST_PAGE) -> ModelPage:
    query = select(ModelRow).where(ModelRow.number <= cursor, visible(ModelRow.requester, token))
    with service.database() as session:
        rows = session.scalars(query.order_by(ModelRow.number.desc()).limit(limit + 1)).all()
    items = [StoredModel.model_validate(row, from_attributes=True) for row in rows[:limit]]
    return ModelPage(items=items, next=rows[limit].number if rows[limit:] else None)


@router.get(
    "/models/{model_id}/onnx", response_class=Response, responses={200: {"content": {_BYTES: {}}}, **documented(404)}
)
def download_model(model_id: Id, token: Caller, service: TheService) -> Response:
    """The model with its preprocessing. It takes the raw columns."""
    with service.database() as session:
        onnx = session.scalar(select(ModelRow.onnx).where(ModelRow.id == model_id, visible(ModelRow.requester, token)))
    if onnx is None:
        raise HTTPException(404, "You have no model with this ID. GET /v1/models lists yours.")
    return Response(onnx, 200, {"Content-Disposition": f'attachment; filename="{model_id}.onnx"'}, _BYTES)


@router.get("/parties")
def list_parties(service: TheService) -> list[Node]:
    """The parties of the roster, and its dealer."""
    with service.database() as session:
        known = known_nodes(session)
    return [
        Node.model_validate(
            {
                "name": member.name,
                "role": member.role,
                "online": is_online(node := known.get(member.name)),
                "version": node and node.version,
                "seen": node and node.seen,
            }
        )
        for member in service.home.roster().nodes
    ]


@router.get("/datasets")
def list_datasets(service: TheService) -> list[Dataset]:
    """Each data set, with the schema that each party publishes for it."""
    with service.database() as session:
        offers = catalogues(session, service.home.roster())
        offers[CONTRIBUTORS] = {name: got.terms.schema_at(got.rows) for name, got in all_contributed(session).items()}
    return [
        Dataset(name=name, parties={party: offer[name] for party, offer in offers.items() if name in offer})
        for name in sorted({name for offer in offers.values() for name in offer})
    ]
