"""The product of matrices modulo 2^64, compiled for this processor as the module loads.

No library has a fast one on every processor: without AVX-512, torch's is fifteen times as slow as this. numba could
compile a like one, but would add seconds to each node's start.

With x = x0 + 2^32 x1 and y alike, xy = x0 y0 + 2^32 (x0 y1 + x1 y0), and the bracket is needed only modulo 2^32. Vector
units have both kinds of product. The kernel keeps the two sums of a tile of 4 by 4 results in registers.
"""

import ctypes
import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from llvmlite import binding as llvm
from numpy.typing import NDArray

Words = NDArray[np.int64]

_TILE = 4
_DEPTH = 512  # Terms of the sums at a time, so that a strip of the right matrix stays in the cache.
_THREADED = 1 << 22  # Products of words.


def _each_row(lines: str) -> str:
    return "".join(lines.replace("#", str(row)) for row in range(_TILE))


# A tile that would pass the last row repeats that row. One that would pass the last column moves left.
_SOURCE = f"""
define void @product(ptr %a, ptr %b, ptr %out, i64 %rows, i64 %depth, i64 %width, i64 %down, i64 %along, i64 %pitch) {{
start:
  %last_row = sub i64 %rows, 1
  %last_strip = sub i64 %width, 4
  br label %strip
strip:
  %j = phi i64 [0, %start], [%next_j, %strip_done]
  %column = call i64 @llvm.smin.i64(i64 %j, i64 %last_strip)
  %b_top = getelementptr i64, ptr %b, i64 %column
  %out_top = getelementptr i64, ptr %out, i64 %column
  br label %tile
tile:
  %i = phi i64 [0, %strip], [%next_i, %tile_done]
  {
    _each_row('''
  %i# = add i64 %i, #
  %row# = call i64 @llvm.smin.i64(i64 %i#, i64 %last_row)
  %skip# = mul i64 %row#, %down
  %a# = getelementptr i64, ptr %a, i64 %skip#''')
}
  br label %term
term:
  %k = phi i64 [0, %tile], [%next_k, %term]
  %in_a = phi i64 [0, %tile], [%next_in_a, %term]
  %in_b = phi ptr [%b_top, %tile], [%next_in_b, %term]
  {
    _each_row('''
  %low# = phi <4 x i64> [zeroinitializer, %tile], [%next_low#, %term]
  %cross# = phi <8 x i32> [zeroinitializer, %tile], [%next_cross#, %term]''')
}
  %y = load <4 x i64>, ptr %in_b, align 1
  %y_low = and <4 x i64> %y, splat (i64 4294967295)
  %y_halves = bitcast <4 x i64> %y to <8 x i32>
  %y_swapped = shufflevector <8 x i32> %y_halves, <8 x i32> poison,
    <8 x i32> <i32 1, i32 0, i32 3, i32 2, i32 5, i32 4, i32 7, i32 6>
  {
    _each_row('''
  %at# = getelementptr i64, ptr %a#, i64 %in_a
  %one# = load <1 x i64>, ptr %at#, align 1
  %x# = shufflevector <1 x i64> %one#, <1 x i64> poison, <4 x i32> zeroinitializer
  %x_low# = and <4 x i64> %x#, splat (i64 4294967295)
  %x_halves# = bitcast <4 x i64> %x# to <8 x i32>
  %lows# = mul <4 x i64> %x_low#, %y_low
  %crosses# = mul <8 x i32> %x_halves#, %y_swapped
  %next_low# = add <4 x i64> %low#, %lows#
  %next_cross# = add <8 x i32> %cross#, %crosses#''')
}
  %next_k = add i64 %k, 1
  %next_in_a = add i64 %in_a, %along
  %next_in_b = getelementptr i64, ptr %in_b, i64 %pitch
  %more_terms = icmp slt i64 %next_k, %depth
  br i1 %more_terms, label %term, label %tile_done
tile_done:
  {
    _each_row('''
  %pairs# = bitcast <8 x i32> %next_cross# to <4 x i64>
  %first# = shl <4 x i64> %pairs#, splat (i64 32)
  %second# = and <4 x i64> %pairs#, splat (i64 -4294967296)
  %high# = add <4 x i64> %first#, %second#
  %sum# = add <4 x i64> %high#, %next_low#
  %place# = mul i64 %row#, %width
  %to# = getelementptr i64, ptr %out_top, i64 %place#
  store <4 x i64> %sum#, ptr %to#, align 1''')
}
  %next_i = add i64 %i, 4
  %more_tiles = icmp slt i64 %next_i, %rows
  br i1 %more_tiles, label %tile, label %strip_done
strip_done:
  %next_j = add i64 %j, 4
  %more_strips = icmp slt i64 %next_j, %width
  br i1 %more_strips, label %strip, label %done
done:
  ret void
}}
"""


def _compiled() -> llvm.ExecutionEngine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(
        llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), jit=True
    )
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(_SOURCE), machine)
    engine.finalize_object()
    return engine


_ENGINE = _compiled()  # It owns the kernel's memory.
_KERNEL = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3, *[ctypes.c_int64] * 6)(_ENGINE.get_function_address("product"))


def matmul(left: Words, right: Words) -> Words:
    if left.dtype != np.int64 or right.dtype != np.int64 or left.shape[1] != right.shape[0]:
        raise ValueError(f"cannot multiply {left.dtype}{left.shape} by {right.dtype}{right.shape}")
    (rows, depth), width = left.shape, right.shape[1]
    if width < _TILE <= rows and left.strides[0] == 8:
        return matmul(right.T, left.T).T
    if width < _TILE or not rows * depth:
        return left @ right
    if right.strides[1] != 8:
        right = np.ascontiguousarray(right)
    threads = torch.get_num_threads() if rows * depth * width > _THREADED else 1
    runs = [slice(start, start + _DEPTH) for start in range(0, depth, _DEPTH)]

    def product(part: Words) -> Words:
        return functools.reduce(np.add, (_tiled(part[:, run], right[run]) for run in runs))

    if threads == 1 or rows < threads * _TILE:
        return product(left)
    with ThreadPoolExecutor(threads) as pool:
        return np.concatenate(list(pool.map(product, np.array_split(left, threads))))


def _tiled(left: Words, right: Words) -> Words:
    out = np.empty((len(left), right.shape[1]), np.int64)
    steps = (stride // 8 for stride in (*left.strides, right.strides[0]))
    _KERNEL(left.ctypes.data, right.ctypes.data, out.ctypes.data, *left.shape, right.shape[1], *steps)
    return out
