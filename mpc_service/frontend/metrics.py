"""Prometheus metrics. Those of requests are this process's own, and the rest come from the database."""

import time
from collections.abc import Iterator, Mapping
from typing import get_args

from prometheus_client import CollectorRegistry, Histogram, Metric, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from sqlalchemy import func, select
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mpc_service.contract.wire.views import State
from mpc_service.frontend.nodes import is_online, known_nodes
from mpc_service.frontend.service import Service
from mpc_service.frontend.tables import JobRow


def make_registry(service: Service) -> CollectorRegistry:
    """Create the registry that /metrics serves, with the process's metrics and the consortium's."""
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_Consortium(service))
    return registry


class TimeRequests:
    """ASGI middleware that keeps a histogram of request latency.

    A request is timed until its response starts, and is labelled with nothing that its sender chose.
    """

    def __init__(self, app: ASGIApp, registry: CollectorRegistry) -> None:
        self._app = app
        self._seconds = Histogram("mpc_request_seconds", "REST requests.", ["route", "status"], registry=registry)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Pass a request on to the application, and time it."""
        started = time.perf_counter()

        async def timed(message: Message) -> None:
            if message["type"] == "http.response.start":
                route = getattr(scope.get("route"), "name", "unknown")
                self._seconds.labels(route, message["status"]).observe(time.perf_counter() - started)
            await send(message)

        await self._app(scope, receive, timed)


class _Consortium(Collector):
    """Collects the numbers of jobs, which nodes are online and when certificates expire, at each scrape."""

    def __init__(self, service: Service) -> None:
        self._service = service

    def collect(self) -> Iterator[Metric]:
        with self._service.database() as session:
            counts = dict(session.execute(select(JobRow.state, func.count()).group_by(JobRow.state)).all())
            nodes = known_nodes(session)
        roster = self._service.home.roster()
        online = {member.name: is_online(nodes.get(member.name), self._service.clock) for member in roster.nodes}
        expiries = {member.name: member.parsed.not_valid_after_utc.timestamp() for member in roster.pinned}
        jobs = {state: counts.get(state, 0) for state in get_args(State)}
        yield _gauge("mpc_jobs", "Jobs in each state.", "state", jobs)
        yield _gauge("mpc_node_online", "1 if the node is calling the front end.", "node", online)
        yield _gauge("mpc_certificate_expiry_seconds", "When a certificate ends, since 1970.", "member", expiries)


def _gauge(name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
    gauge = GaugeMetricFamily(name, meaning, labels=[label])
    for key, value in values.items():
        gauge.add_metric([key], value)
    return gauge
