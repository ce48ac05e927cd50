"""The REST application, which joins the API's routes, the console and the routes for operators."""

from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic.json_schema import models_json_schema
from sqlalchemy import select

from mpc_service.contract.job.contributions import Terms, Upload
from mpc_service.contract.validation.draft import Job
from mpc_service.contract.validation.study import Study
from mpc_service.contract.version import VERSION
from mpc_service.frontend import console
from mpc_service.frontend.console.pages import page
from mpc_service.frontend.metrics import TimeRequests, make_registry
from mpc_service.frontend.routes import catalogue, contributions, endpoints, jobs, models, quotes, studies
from mpc_service.frontend.routes.dependencies import caller
from mpc_service.frontend.routes.problems import Problem, answer_with_problems, documented
from mpc_service.frontend.service import Service


def make_app(service: Service) -> FastAPI:
    """Build the front end's ASGI application. It opens no port and starts no scheduler."""
    summary = "Train a model across parties on secret shares."
    app = FastAPI(title="mpc-service", version=VERSION, summary=summary, docs_url=None, redoc_url=None)
    app.state.service = service
    answer_with_problems(app)
    registry = make_registry(service)
    app.add_middleware(TimeRequests, registry)
    authenticated = APIRouter(dependencies=[Depends(caller)], responses=documented(401, 422, 429, 503))
    for routes in (jobs, studies, quotes, models, endpoints, catalogue, contributions):
        authenticated.include_router(routes.router, prefix="/v1")

    @authenticated.get("/metrics", tags=["operation"], response_class=PlainTextResponse)
    def read_metrics() -> Response:
        """Read the front end's metrics, in Prometheus's text format."""
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    app.include_router(authenticated)
    app.include_router(console.router)
    app.include_router(contributions.invited_router, prefix="/v1")

    @app.get("/job.schema.json", include_in_schema=False)
    def describe_jobs() -> dict[str, Any]:
        return Job.model_json_schema()

    @app.get("/docs", include_in_schema=False)
    @app.get("/redoc", include_in_schema=False)
    def describe_routes() -> Response:
        """List the routes on a page of our own.

        FastAPI's pages would run scripts from elsewhere, on the origin whose tab holds the analyst's token.
        """
        return page("routes.html", api=app.openapi())

    @app.get("/healthz", tags=["operation"], responses=documented(503))
    def check_health() -> dict[str, str]:
        """Check that the front end runs and reaches its database. This needs no token."""
        with service.database() as session:
            session.execute(select(1))
        return {"status": "ok", "version": VERSION}

    # Bodies are parsed, and problems written, outside FastAPI's own models, so it cannot find these itself.
    _, schemas = models_json_schema(
        [*((body, "validation") for body in (Job, Study, Terms, Upload)), (Problem, "serialization")],
        ref_template="#/components/schemas/{model}",
    )
    app.openapi()["components"]["schemas"].update(schemas["$defs"])
    return app
