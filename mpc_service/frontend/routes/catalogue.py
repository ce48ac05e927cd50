"""The routes /v1/parties and /v1/datasets, which say who takes part and what data they offer."""

from fastapi import APIRouter

from mpc_service.contract.job.declarations import CONTRIBUTORS
from mpc_service.contract.wire.views import Dataset, Node
from mpc_service.frontend.nodes import catalogues, is_online, known_nodes
from mpc_service.frontend.routes.dependencies import TheService
from mpc_service.frontend.uploads import all_contributed

router = APIRouter(tags=["catalogue"])


@router.get("/parties")
def list_parties(service: TheService) -> list[Node]:
    """List the roster's parties and any outside dealer, and whether each is online."""
    with service.database() as session:
        known = known_nodes(session)
    nodes = []
    for member in service.home.roster().nodes:
        row = known.get(member.name)
        fields = {
            "name": member.name,
            "role": member.role,
            "input_only": member.input_only,
            "online": is_online(row, service.clock),
            "version": row.version if row else None,
            "seen": row.seen if row else None,
        }
        nodes.append(Node.model_validate(fields))
    return nodes


@router.get("/datasets")
def list_datasets(service: TheService) -> list[Dataset]:
    """List the data sets, with the schema that each party publishes for each."""
    with service.database() as session:
        offers = catalogues(session, service.home.roster())
        offers[CONTRIBUTORS] = {
            name: contributed.terms.schema_at(contributed.rows)
            for name, contributed in all_contributed(session).items()
        }
    names = sorted({name for offer in offers.values() for name in offer})
    return [
        Dataset(name=name, parties={party: offer[name] for party, offer in offers.items() if name in offer})
        for name in names
    ]
