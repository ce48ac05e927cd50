"""What the fork server loads once, so that each worker starts with it."""

import ctypes

import pyarrow as pa
import threadpoolctl
import torch

import parties.node.dry_run
import parties.node.on_shares
import parties.node.serving.on_shares
import parties.node.serving.worker
import parties.node.worker  # noqa: F401

_M_ARENA_MAX = -8  # From glibc's malloc.h.

pa.array([0])  # Its first conversion imports pandas, where that is installed, which takes a second.


def prepare(threads: int) -> None:
    """Set the thread counts and warm the allocator in the fork server, so that every worker inherits them."""
    torch.set_num_threads(threads)
    threadpoolctl.threadpool_limits(1, "blas")
    # glibc would hand large arrays back to the kernel and fault them in again at every step. Once it has freed a block,
    # it keeps those up to that size.
    bytes(31 << 20)
    # It would also keep a heap for each thread, and protocols that run together would leave a gigabyte in those.
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(_M_ARENA_MAX, 1)
