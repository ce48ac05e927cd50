"""The commands that list and close the scoring endpoints that a node has a part in."""

from pathlib import Path
from typing import Annotated

import typer

from mpc_service.common.home import Home
from mpc_service.contract.plan.endpoint import Endpoint
from parties.cli.options import HOME, operator
from parties.node.endpoints import Endpoints
from parties.node.log import time_text
from parties.node.requests import Requests, checked_reason

app = typer.Typer(help="The scoring endpoints that this node has a part in.", no_args_is_help=True)


@app.command("list")
def list_endpoints(home: Path = HOME) -> None:
    """List them, with the queries that this node has counted. `log show` has each query."""
    node_home = Home(home)
    name = node_home.card().name
    for record in Endpoints(node_home).all():
        holders = Endpoint(Requests(node_home).find(record.id).parsed).holders
        used = f"{record.used:,} of {record.queries:,} queries"
        if name not in holders:
            used = f"up to {record.queries:,} queries, counted by {' and '.join(holders)}"
        state = f"closed: {record.closed}" if record.closed else f"open until {time_text(record.until)}"
        print(f"{record.id}  {record.model}  {used}  {state}")


@app.command()
def close(
    endpoint: Annotated[str, typer.Argument(help="Its ID, which is that of the job that opened it.")],
    reason: Annotated[str, typer.Option(help="Its callers will read this.")] = "its owner chose to",
    home: Path = HOME,
) -> None:
    """Close an endpoint for good, and erase this node's shares for it."""
    node_home = Home(home)
    Endpoints(node_home).close(endpoint, checked_reason(reason), operator())
    print_closed(node_home, [endpoint])


def print_closed(home: Home, endpoints: list[str]) -> None:
    """Tell the operator of endpoints that this node has closed, and whether that alone ends each."""
    for endpoint in endpoints:
        nodes = Endpoint(Requests(home).find(endpoint).parsed).nodes
        print(f"Closed the endpoint {endpoint}.")
        if home.card().name not in nodes:
            print(f"It ends once the front end passes that on. To be sure, ask one of {', '.join(nodes)} to close it.")
