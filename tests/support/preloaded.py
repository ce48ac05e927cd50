"""What the fork server of `support.programs` imports: both programs, and what they import only when they need it."""

import importlib

for _name in (
    "parties.node.preload",
    "parties.cli",
    "parties.node.auditing",
    "parties.page.server",
    "mpc_service.cli",
    "mpc_service.cli.demo",
    "mpc_service.client.contributor",
    "mpc_service.common.inference",
    "mpc_service.common.pages.report",
    "mpc_service.contract.models.onnx.export",
    "mpc_service.contract.models.onnx.importer",
    "mpc_service.frontend.server",
    "mpc_service.local",
    "support.programs",
    "dp_accounting",
    "grpc._channel",
    "grpc._server",
    "grpc.experimental",
    "httpcore",
    "matplotlib.backends.backend_svg",
    "matplotlib.figure",
    "pyarrow.parquet",
    "sqlalchemy.dialects.postgresql.psycopg",
    "sqlalchemy.dialects.sqlite",
    "psycopg",
    "uvicorn.protocols.http.h11_impl",
):
    importlib.import_module(_name)
