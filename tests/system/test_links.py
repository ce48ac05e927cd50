"""Jobs over awkward networks: a party that only dials out, behind gateways that drop idle connections."""

import time

import numpy as np
import onnx
import pytest
from support.deployment import FEATURES, QUICK, Deployment, assert_right, eventually
from support.gateway import IDLE_SECONDS, Gateway
from support.oracles import job

from mpc_service.contract.wire import relay


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    """The relay runs in this process, and keeps the start of all that it carries."""
    with Deployment(tmp_path_factory.mktemp("links"), relay=True) as made, pytest.MonkeyPatch.context() as patch:
        made.carried, made.gateways, carry = {}, [], relay.Relay._carry

        def noting(self, packets):
            stream = object()
            for packet in carry(self, packets):
                start = made.carried.get(stream, b"")
                if len(start) < 1 << 20:
                    made.carried[stream] = start + packet.data
                yield packet

        patch.setattr(relay.Relay, "_carry", noting)
        for name in ("north", "dealer", "frontend", "relay"):
            inside = made.hosts.address(name)
            made.gateways.append(made.enter_context(Gateway(made.homes[name].card().address, inside)))
            made.options[name].append(f"--listen={inside}")
        made.callback(relay.start_relay(made.homes["relay"], inside).stop, None)
        yield made.start("frontend", "north", "south", "dealer")


def test_the_relay_carries_only_the_parties_own_tls(deployment):
    """The nodes probe each other through the relay from their start, and those streams are checked too."""
    earlier = set(deployment.carried)
    assert_right(deployment.result(deployment.submit()))
    carried = dict(deployment.carried)
    assert sum(len(carried[stream]) for stream in carried.keys() - earlier) > 10_000
    for stream in carried.values():
        kinds, at = [], 0
        while at + 5 <= len(stream):
            kinds.append(stream[at])
            at += 5 + int.from_bytes(stream[at + 3 : at + 5])
        # One record of handshake is in the clear. TLS 1.3 encrypts all that follows, but for a constant.
        assert kinds[0] == 22
        assert set(kinds[1:]) <= {20, 23}
        assert b"commitment" not in stream


def test_a_proxy_in_the_environment_is_not_used(deployment):
    assert deployment.environment["HTTPS_PROXY"]
    assert "through the relay" in deployment.call("north", "doctor")


@pytest.mark.slow
def test_values_past_four_megabytes_cross_links_that_take_no_such_message(deployment):
    """Every gRPC end, the relay's too, keeps the default limit of 4 MB. Each share of this model is larger."""
    training = {"epochs": 1, "batch_size": 200, "learning_rate": 0.001}
    spec = job("mlp", model={"hidden": [800, 800]}, training=training, features=FEATURES)
    result = deployment.result(deployment.submit(spec), spec)
    assert min(map(len, result.receipts.shares)) * 3 / 4 > 4 * 2**20
    constants = onnx.load_from_string(deployment.client.onnx(result.model.id)).graph.initializer
    weights = max(map(onnx.numpy_helper.to_array, constants), key=np.size)
    assert weights.std() == pytest.approx(np.sqrt(2 / 800), rel=0.01)  # One small step away from He's start.


@pytest.mark.parametrize("seconds", [IDLE_SECONDS + 3, 125])
@pytest.mark.slow
def test_a_long_step_is_not_taken_for_a_dead_peer_or_an_idle_connection(deployment, seconds):
    with deployment.held("sharing", QUICK, computing=seconds) as job_id:
        time.sleep(seconds)
    assert_right(deployment.result(job_id))
    assert deployment.client.status(job_id).interruptions == []


@pytest.mark.slow
def test_nodes_that_lose_their_connections_come_back_by_themselves(deployment):
    with deployment.held("sharing", QUICK) as job_id:
        for gateway in deployment.gateways:
            gateway.drop_all()
    eventually(lambda: deployment.client.status(job_id).interruptions)
    assert_right(deployment.result(job_id))
