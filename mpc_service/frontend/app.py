"""The REST application."""

from fastapi import APIRouter, Depends, FastAPI
from pydantic.json_schema import models_json_schema
from sqlalchemy import select

from mpc_service.contract.job import Job
from mpc_service.contract.plan import VERSION
from mpc_service.frontend import catalogue_routes, job_routes
from mpc_service.frontend.dependencies import Service, Store, requester
from mpc_service.frontend.problems import Problem, answer_with_problems, documented


def make_app(service: Service) -> FastAPI:
    app = FastAPI(title="mpc-service", version=VERSION, summary="Train a model across parties on secret shares.")
    app.state.service = service
    answer_with_problems(app)
    guarded = APIRouter(prefix="/v1", dependencies=[Depends(requester)], responses=documented(401, 422))
    guarded.include_router(job_routes.router)
    guarded.include_router(catalogue_routes.router)
    app.include_router(guarded)

    @app.get("/healthz", tags=["operation"])
    def check_health(session: Store) -> dict[str, str]:
        session.execute(select(1))
        return {"status": "ok", "version": VERSION}

    # Jobs are parsed, and problems written, outside FastAPI's own models, so it cannot find these two itself.
    _, schemas = models_json_schema(
        [(Job, "validation"), (Problem, "serialization")], ref_template="#/components/schemas/{model}"
    )
    app.openapi()["components"]["schemas"].update(schemas["$defs"])
    return app
