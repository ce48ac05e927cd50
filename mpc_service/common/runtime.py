"""Loads an ONNX model that this package has built into onnxruntime, with its telemetry off."""

import logging
import os
from typing import Any

from mpc_service.common.devices import CPU, gpu_index
from mpc_service.contract.errors import ServiceError

# As it loads, onnxruntime would store an ID for this device and queue telemetry. Nothing after its import stops that.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

_CUDA_PROVIDER = "CUDAExecutionProvider"
_CUDA_FAILED = (
    "onnxruntime could not load the encoder on its GPU; its operator must check the GPU's free memory and that CUDA "
    "and cuDNN match onnxruntime-gpu, or serve with --device cpu"
)

_log = logging.getLogger(__name__)


def session_of(model: bytes, device: str = CPU) -> Any:
    """Return an inference session for a serialised model. On the CPU, it computes in the calling thread alone."""
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4  # Fatal errors only.
    index = gpu_index(device)
    if index is None:
        return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return _gpu_session(model, options, index)


def _gpu_session(model: bytes, options: Any, index: int) -> Any:
    """Return a session that computes in full float32 on one GPU, or raise. It never falls back to the CPU."""
    if _CUDA_PROVIDER not in onnxruntime.get_available_providers():
        raise ServiceError(
            "its onnxruntime cannot use a GPU; its operator must install onnxruntime-gpu in place of onnxruntime, or "
            "serve with --device cpu"
        )
    onnxruntime.preload_dlls()  # It finds the CUDA and cuDNN that pip has installed, also where torch is not loaded.
    options.use_deterministic_compute = True
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")  # This is for single operators.
    settings = {
        "device_id": str(index),
        "use_tf32": "0",  # TF32 keeps only 10 bits of each factor's mantissa.
        "cudnn_conv_algo_search": "HEURISTIC",  # The default chooses by timing, which may differ from run to run.
    }
    providers = [(_CUDA_PROVIDER, settings)]
    try:
        session = onnxruntime.InferenceSession(model, options, providers=providers, enable_fallback=False)
    except Exception as error:  # onnxruntime's errors have no other base class. No row has been given to it yet.
        _log.error(f"onnxruntime failed on the GPU {index}: {error}")
        raise ServiceError(_CUDA_FAILED) from error
    if _CUDA_PROVIDER not in session.get_providers():  # onnxruntime only warns of a provider that does not load.
        raise ServiceError(_CUDA_FAILED)
    return session
