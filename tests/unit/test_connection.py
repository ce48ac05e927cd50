"""What the client does when a gateway or a proxy answers in place of the front end."""

import json
from datetime import UTC, datetime
from unittest import mock

import httpx
import pytest
from support.clock import SkippingClock

from mpc_service.client import Client, UnreachableError
from mpc_service.contract.errors import ServiceError
from mpc_service.contract.validation.draft import Job

NOW = datetime.now(UTC).isoformat()
STATUS = json.dumps(
    {"id": "job-1", "state": "cancelled", "requester": "ana", "approvals": {}, "interruptions": []}
    | dict.fromkeys(["progress", "error", "started", "finished"])
    | dict.fromkeys(["created", "expires"], NOW)
)
JOB = {"data": {"dataset": "data", "label": {"column": "y", "type": "number"}}, "model": {"kind": "linear"}}
WITH_NETWORK = Job.model_validate(JOB | {"model": {"kind": "onnx", "file": __file__}})
CALLS = {
    "status": (lambda client, _: client.status("job-1"), STATUS),
    "submit": (lambda client, _: client.submit(JOB), STATUS),
    "cancel": (lambda client, _: client.cancel("job-1"), STATUS),
    "follow": (lambda client, _: list(client.follow("job-1")), f"data: {STATUS}\n\n"),
    "with_graph": (lambda client, folder: client.with_graph(WITH_NETWORK, folder), "{}"),
    "contribute": (lambda client, _: client.contribute(mock.Mock(model_dump_json=lambda: "{}")), ""),
}


@pytest.fixture(scope="module")
def client():
    return Client("http://127.0.0.1:1", "token", clock=SkippingClock())


def answering(*answers):
    """No request leaves the process. Each gets the next of these responses, or errors."""
    return mock.patch.object(httpx.HTTPTransport, "handle_request", side_effect=answers)


@pytest.mark.parametrize("status", [502, 503, 504])
@pytest.mark.parametrize("name", CALLS)
def test_a_gateways_failure_is_retried(client, tmp_path, name, status):
    call, body = CALLS[name]
    failures = [httpx.Response(status, html="<h1>Bad gateway</h1>") for _ in range(2)]
    with answering(*failures, httpx.Response(200, text=body)) as sent:
        call(client, tmp_path)
    requests = [arguments[0] for arguments, _ in sent.call_args_list]
    assert len(requests) == 3
    assert len({request.headers.get("Idempotency-Key") for request in requests}) == 1


def test_a_gateway_that_keeps_failing_is_named(client):
    problem = {"json": {"title": "Gateway Timeout"}, "headers": {"content-type": "application/problem+json"}}
    failures = [httpx.Response(504, **problem) for _ in range(4)]
    with answering(*failures), pytest.raises(UnreachableError, match=r"A gateway .* answered 504"):
        client.status("job-1")


def test_an_error_of_the_front_end_itself_is_not_retried(client):
    with answering(httpx.Response(500)), pytest.raises(ServiceError, match="answered 500") as caught:
        client.status("job-1")
    assert not isinstance(caught.value, UnreachableError)


def test_a_proxy_that_refuses_is_named(client):
    with answering(httpx.ProxyError("403 Forbidden")), pytest.raises(UnreachableError, match=r"The proxy .*403"):
        client.nodes()
