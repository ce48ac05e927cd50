"""The console's pages of the parties and their data sets."""

from fastapi import APIRouter, HTTPException, Response

from mpc_service.contract.wire.views import Dataset
from mpc_service.frontend.console.pages import page
from mpc_service.frontend.routes.catalogue import list_datasets, list_parties
from mpc_service.frontend.routes.dependencies import Id, TheService

router = APIRouter()


@router.get("/")
def overview(service: TheService) -> Response:
    """Show the nodes, whether each is online, and the data sets that they offer."""
    return page("overview.html", nodes=list_parties(service), datasets=list_datasets(service))


@router.get("/datasets/{name}")
def show_dataset(name: Id, service: TheService) -> Response:
    """Show the schema that each party publishes for a data set."""
    return page("dataset.html", dataset=find_dataset(list_datasets(service), name))


def find_dataset(datasets: list[Dataset], name: str) -> Dataset:
    """Return the data set of this name, or raise 404."""
    for dataset in datasets:
        if dataset.name == name:
            return dataset
    raise HTTPException(404, "No party offers a data set of this name. Parties and data lists them.")
