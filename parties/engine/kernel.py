"""Writes the matrix product of wrapping integers in LLVM's intermediate representation, and compiles it.

No library has a fast one on every processor: without AVX-512, torch's is fifteen times as slow as this. numba could
compile a similar one, but would add seconds to each node's start.

The loops are those of a blocked matrix product, with `out += left @ right`:

    for each panel of the inner dimension:
        for each strip of `columns` columns of `right`:
            copy the strip's part of the panel to where the nearest cache holds it
            for each tile of `rows` rows of `left`:
                sum the tile's products over the panel in vector registers
                add the sums to `out`
"""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from typing import NamedTuple

from llvmlite import binding as llvm
from llvmlite import ir

_STRIP_BYTES = 16_384
_INDEX = ir.IntType(64)
_HALF = ir.IntType(32)
_BYTE = ir.IntType(8)
_POINTER = ir.PointerType()


class Tiling(NamedTuple):
    """The shape of the results that are summed in registers, and how their words are multiplied.

    Only AVX-512 multiplies vectors of 64-bit words. Other processors do it `by_halves`: with x = x0 + 2^32 x1 and y
    alike, xy = x0 y0 + 2^32 (x0 y1 + x1 y0). The bracket is needed only modulo 2^32, and they have both those products.
    """

    word_bytes: int
    rows: int
    columns: int
    by_halves: bool = False


class _Matrix(NamedTuple):
    """An argument of the kernel. Its strides are in bytes."""

    start: ir.Value
    row_stride: ir.Value
    column_stride: ir.Value


class CompiledProduct:
    """The kernel in this processor's machine code.

    `add` takes the address and the two strides of `left`, of `right` and of `out`, and then the numbers of rows, terms
    and columns. None of those may be 0. The rows of `out` must be contiguous, and it must be padded to whole tiles.
    """

    def __init__(self, tiling: Tiling) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = llvm.Target.from_default_triple().create_target_machine(
            llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), jit=True
        )
        module = llvm.parse_assembly(str(_Writer(tiling).module))
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()  # This moves the variables into registers.
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        self._engine = llvm.create_mcjit_compiler(module, machine)
        self._engine.finalize_object()
        matrix = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64]
        signature = ctypes.CFUNCTYPE(None, *matrix * 3, *[ctypes.c_int64] * 3)
        self.add: Callable[..., None] = signature(self._engine.get_function_address("product"))


class _Writer:
    """Writes the function `product` into its `module`."""

    def __init__(self, tiling: Tiling) -> None:
        self._tiling = tiling
        self._word = ir.IntType(8 * tiling.word_bytes)
        self._vector = ir.VectorType(self._word, tiling.columns)
        self._halves = ir.VectorType(_HALF, 2 * tiling.columns)
        panel_terms = _STRIP_BYTES // (tiling.word_bytes * tiling.columns)

        self.module = ir.Module()
        signature = ir.FunctionType(ir.VoidType(), [_POINTER, _INDEX, _INDEX] * 3 + [_INDEX] * 3)
        function = ir.Function(self.module, signature, "product")
        self._left, self._right, self._out = (_Matrix(*function.args[start : start + 3]) for start in (0, 3, 6))
        self._rows, terms, self._columns = function.args[9:]
        self._code = code = ir.IRBuilder(function.append_basic_block())
        self._strip = code.alloca(self._vector, panel_terms)
        self._strip.type = _POINTER  # It is written both by vector and by word.
        self._sums = [code.alloca(self._vector) for _ in range(tiling.rows)]
        self._cross_sums = [code.alloca(self._halves) for _ in range(tiling.rows)]

        with self._loop(terms, panel_terms) as first_term:
            term_count = self._least(code.sub(terms, first_term), _INDEX(panel_terms))
            with self._loop(self._columns, tiling.columns) as first_column:
                self._copy_strip(first_term, term_count, first_column)
                with self._loop(self._rows, tiling.rows) as first_row:
                    self._sum_tile(first_row, first_term, term_count)
                    self._store_tile(first_row, first_column)
        code.ret_void()

    def _copy_strip(self, first_term: ir.Value, term_count: ir.Value, first_column: ir.Value) -> None:
        """Copy a vector at a time where `right` has a whole one in a row, and otherwise a word at a time."""
        code = self._code
        tiling = self._tiling
        column_count = self._least(code.sub(self._columns, first_column), _INDEX(tiling.columns))
        is_full = code.icmp_signed("==", column_count, _INDEX(tiling.columns))
        is_contiguous = code.icmp_signed("==", self._right.column_stride, _INDEX(tiling.word_bytes))
        with self._loop(term_count) as term:
            row = code.add(first_term, term)
            with code.if_else(code.and_(is_full, is_contiguous)) as (by_vector, by_word):
                with by_vector:
                    vector = code.load(self._address(self._right, row, first_column), typ=self._vector, align=1)
                    code.store(vector, self._in_strip(term))
                with by_word, self._loop(column_count) as lane:
                    source = self._address(self._right, row, code.add(first_column, lane))
                    target = code.gep(self._in_strip(term), [lane], source_etype=self._word)
                    code.store(code.load(source, typ=self._word, align=1), target)

    def _sum_tile(self, first_row: ir.Value, first_term: ir.Value, term_count: ir.Value) -> None:
        """Sum a tile's products over the panel. A tile that passes the last row repeats that row."""
        code = self._code
        last_row = code.sub(self._rows, _INDEX(1))
        rows = [self._least(code.add(first_row, _INDEX(place)), last_row) for place in range(self._tiling.rows)]
        for variable in self._sums + self._cross_sums:
            code.store(variable.allocated_type(None), variable)
        with self._loop(term_count) as term:
            right = code.load(self._in_strip(term), typ=self._vector)
            for place, row in enumerate(rows):
                word = code.load(self._address(self._left, row, code.add(first_term, term)), typ=self._word, align=1)
                self._add_product(place, self._broadcast(word), right)

    def _add_product(self, place: int, left: ir.Value, right: ir.Value) -> None:
        code = self._code
        if not self._tiling.by_halves:
            self._add_to(self._sums[place], code.mul(left, right))
            return
        lower_half = self._vector(2**32 - 1)
        self._add_to(self._sums[place], code.mul(code.and_(left, lower_half), code.and_(right, lower_half)))
        right_halves = code.bitcast(right, self._halves)
        swap = self._halves([lane ^ 1 for lane in range(self._halves.count)])
        swapped = code.shuffle_vector(right_halves, right_halves, swap)
        self._add_to(self._cross_sums[place], code.mul(code.bitcast(left, self._halves), swapped))

    def _store_tile(self, first_row: ir.Value, first_column: ir.Value) -> None:
        code = self._code
        for place in range(self._tiling.rows):
            total = code.load(self._sums[place])
            if self._tiling.by_halves:  # Each word has one cross sum in either half, and both go into its upper one.
                crosses = code.bitcast(code.load(self._cross_sums[place]), self._vector)
                total = code.add(total, code.shl(crosses, self._vector(32)))
                total = code.add(total, code.and_(crosses, self._vector(-(2**32))))
            target = self._address(self._out, code.add(first_row, _INDEX(place)), first_column)
            code.store(code.add(code.load(target, typ=self._vector, align=1), total), target, align=1)

    @contextlib.contextmanager
    def _loop(self, end: ir.Value, step: int = 1) -> Iterator[ir.Value]:
        """Repeat the code that is written in this block for each index in range(0, end, step), which is not empty."""
        code = self._code
        before = code.block
        body = code.append_basic_block()
        code.branch(body)
        code.position_at_end(body)
        index = code.phi(_INDEX)
        index.add_incoming(_INDEX(0), before)
        yield index
        following = code.add(index, _INDEX(step))
        index.add_incoming(following, code.block)
        after = code.append_basic_block()
        code.cbranch(code.icmp_signed("<", following, end), body, after)
        code.position_at_end(after)

    def _address(self, matrix: _Matrix, row: ir.Value, column: ir.Value) -> ir.Value:
        code = self._code
        row_start = code.gep(matrix.start, [code.mul(row, matrix.row_stride)], source_etype=_BYTE)
        return code.gep(row_start, [code.mul(column, matrix.column_stride)], source_etype=_BYTE)

    def _in_strip(self, term: ir.Value) -> ir.Value:
        return self._code.gep(self._strip, [term], source_etype=self._vector)

    def _broadcast(self, word: ir.Value) -> ir.Value:
        in_first_lane = self._code.insert_element(self._vector(None), word, _HALF(0))
        return self._code.shuffle_vector(in_first_lane, in_first_lane, ir.VectorType(_HALF, self._vector.count)(None))

    def _add_to(self, variable: ir.Value, term: ir.Value) -> None:
        self._code.store(self._code.add(self._code.load(variable), term), variable)

    def _least(self, first: ir.Value, second: ir.Value) -> ir.Value:
        return self._code.select(self._code.icmp_signed("<", first, second), first, second)
