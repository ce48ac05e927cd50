"""The device of an owner's work in the clear. No test needs a GPU: the driver and the provider are stand-ins."""

import os
import subprocess
import sys
from unittest import mock

import pytest
from typer.testing import CliRunner

from mpc_service.common import devices, runtime
from mpc_service.common.home import Home
from mpc_service.contract.errors import InputError, ServiceError
from mpc_service.contract.members.identity import Identity
from mpc_service.contract.members.roster import Roster
from parties.cli import node

CUDA = "CUDAExecutionProvider"
CPU = "CPUExecutionProvider"

# It runs in a new interpreter, since a fork server must start before any thread does.
WORKERS = """
import sys, threading
from pathlib import Path
from unittest import mock

import torch

from mpc_service.common.home import Home
from mpc_service.contract.errors import ServiceError
from parties.node import supervisor


def tell_effort(home, request, attempt, effort, clock):
    raise ServiceError(f"{effort.threads} on {effort.device}")


def tell_device(home, model, report, device):
    raise ServiceError(device)


# Either call would initialise CUDA in the fork server.
torch._C._cuda_getDeviceCount = torch._C._cuda_init = lambda: sys.exit("CUDA was initialised.")
mock.patch("parties.node.worker.Requests").start()
mock.patch("parties.node.worker._notices", return_value={}).start()
mock.patch("parties.node.worker._Attempt", tell_effort).start()
mock.patch("parties.node.auditing.audit_model", tell_device).start()
with supervisor.start_fork_server(3, device="cuda:1") as forks:
    for task in [supervisor.Attempt("attempt", "job", None), supervisor.Auditing("model", b"")]:
        finished = threading.Event()
        work = supervisor.Work(forks, Home(Path(sys.argv[1])), task, finished)
        finished.wait()
        print(work.outcome.failure.message)
"""


def home_of(folder):
    home = Home(folder / "north")
    home.save_identity(Identity.create("north", "party", None))
    home.save_roster(Roster(members=[home.card()]))
    return home


def driver_with(gpus, status=0):
    def count(pointer):
        pointer.contents.value = gpus
        return 0

    driver = mock.Mock(cuInit=lambda _: status, cuDeviceGetCount=count)
    return mock.patch.object(devices.ctypes, "CDLL", return_value=driver)


@pytest.fixture
def gpu_build():
    """Stand in for onnxruntime-gpu, and give its class of sessions."""
    session_class = mock.Mock()
    session_class.return_value.get_providers.return_value = [CUDA, CPU]
    parts = {"get_available_providers": lambda: [CUDA, CPU], "preload_dlls": mock.Mock()}
    with mock.patch.multiple(runtime.onnxruntime, InferenceSession=session_class, **parts):
        yield session_class


@pytest.mark.parametrize(("device", "index"), [("cpu", None), ("cuda", 0), ("cuda:0", 0), ("cuda:12", 12)])
def test_a_device_is_named_as_in_torch(device, index):
    assert devices.gpu_index(device) == index


@pytest.mark.parametrize("device", ["", "gpu", "CUDA", "cuda:", "cuda:-1", "cuda:01", "cuda:0\n", "cpu:0"])
def test_any_other_name_is_refused(device):
    with pytest.raises(InputError, match="Give cpu, cuda, or cuda:N"):
        devices.gpu_index(device)


def test_the_driver_must_offer_the_gpu():
    with driver_with(gpus=2):
        devices.require_device("cuda:1")
        with pytest.raises(InputError, match=r"cuda:2 cannot be used.* sees 2"):
            devices.require_device("cuda:2")
    with driver_with(gpus=0, status=100), pytest.raises(InputError, match="CUDA error 100"):
        devices.require_device("cuda")
    with mock.patch.object(devices.ctypes, "CDLL", side_effect=OSError):
        devices.require_device("cpu")
        with pytest.raises(InputError, match="driver is not installed"):
            devices.require_device("cuda")


@pytest.mark.parametrize("command", [["serve"], ["audit", "model-1"]])
def test_a_command_stops_at_once_without_its_gpu(tmp_path, command):
    home = home_of(tmp_path)
    line = [sys.executable, "-m", "parties", *command, f"--home={home.path}", "--device=cuda"]
    done = subprocess.run(
        line, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True, timeout=120
    )
    assert done.returncode != 0
    assert "The device cuda cannot be used" in done.stderr
    assert "--device cpu" in done.stderr
    assert "Traceback" not in done.stderr


def test_serve_leaves_the_driver_to_a_child_of_its_fork_server(tmp_path):
    home = home_of(tmp_path)
    parts = dict.fromkeys(["start_logging", "start_fork_server", "check_device", "Daemon"], mock.DEFAULT)
    with mock.patch.multiple(node, **parts), mock.patch.object(devices, "_why_no_gpu", side_effect=AssertionError):
        done = CliRunner().invoke(node.app, ["serve", f"--home={home.path}", "--threads=1", "--device=cuda:1"])
        assert done.exit_code == 0, done.output
        node.start_fork_server.assert_called_once_with(1, False, "cuda:1", 1, None)
        node.check_device.assert_called_once_with(mock.ANY, "cuda:1")


def test_jobs_and_audits_get_the_device_from_a_fork_server_that_leaves_cuda_alone(tmp_path):
    line = [sys.executable, "-c", WORKERS, home_of(tmp_path).path]
    done = subprocess.run(line, capture_output=True, text=True, timeout=120)
    assert done.stdout.splitlines() == ["At party north: 3 on cuda:1.", "cuda:1"], done.stderr


def test_the_cpu_is_the_default_even_where_there_is_a_gpu(gpu_build):
    runtime.session_of(b"model")
    assert gpu_build.call_args.kwargs == {"providers": [CPU]}


def test_a_gpu_computes_in_float32_with_no_fallback(gpu_build):
    assert runtime.session_of(b"model", "cuda:1") is gpu_build.return_value
    settings = {"device_id": "1", "use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"}
    assert gpu_build.call_args.kwargs == {"providers": [(CUDA, settings)], "enable_fallback": False}
    options = gpu_build.call_args.args[1]
    assert options.get_session_config_entry("session.disable_cpu_ep_fallback") == "1"
    assert options.use_deterministic_compute


def test_a_provider_that_does_not_load_is_an_error(gpu_build):
    gpu_build.return_value.get_providers.return_value = [CPU]
    with pytest.raises(ServiceError, match="could not load the encoder on its GPU"):
        runtime.session_of(b"model", "cuda")
    gpu_build.side_effect = RuntimeError("CUDA failure 2: out of memory")
    with pytest.raises(ServiceError, match="could not load the encoder on its GPU"):
        runtime.session_of(b"model", "cuda")


def test_a_missing_provider_names_the_fix():
    with (
        mock.patch.object(runtime.onnxruntime, "get_available_providers", return_value=[CPU]),
        pytest.raises(ServiceError, match=r"install onnxruntime-gpu .* --device cpu"),
    ):
        runtime.session_of(b"model", "cuda")
