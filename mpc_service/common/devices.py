"""The device on which an owner's work in the clear runs. It is named as in torch: `cpu`, `cuda` or `cuda:N`."""

import ctypes
import re

from mpc_service.contract.errors import InputError

CPU = "cpu"

_GPU_NAME = re.compile(r"cuda(?::(0|[1-9][0-9]{0,2}))?")
_DRIVER = "libcuda.so.1"


def gpu_index(device: str) -> int | None:
    """Return the number of the GPU that `device` names, or None for the CPU. Raises `InputError` for any other name."""
    if device == CPU:
        return None
    match = _GPU_NAME.fullmatch(device)
    if not match:
        raise InputError(f"{device!r} is not a device. Give cpu, cuda, or cuda:N for the GPU with the number N.")
    return int(match[1] or 0)


def require_device(device: str) -> None:
    """Raise `InputError` unless this is the CPU, or a GPU that NVIDIA's driver offers.

    For a GPU this initialises CUDA, which does not survive a fork. So neither a daemon nor a fork server may call it.
    """
    index = gpu_index(device)
    if index is None:
        return
    if why := _why_no_gpu(index):
        raise InputError(f"The device {device} cannot be used: {why}. Check `nvidia-smi`, or give --device cpu.")


def _why_no_gpu(index: int) -> str | None:
    """Ask the driver itself, since an input-only node may have no torch, and not every job needs onnxruntime."""
    try:
        driver = ctypes.CDLL(_DRIVER)
    except OSError:
        return "NVIDIA's driver is not installed"
    count = ctypes.c_int()
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.pointer(count))
    if status:
        return f"NVIDIA's driver offers no GPU (CUDA error {status})"
    if index >= count.value:
        return f"GPUs are numbered from 0, and this process sees {count.value}"
    return None
