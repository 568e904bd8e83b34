"""Vector operations for kernels in which each lane is a cell with its own weights."""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from . import helper
from .simd import _FLOATS, _INT, _INTS, _SUFFIX, LANES, _call, _get_address, _make_lane_mask, _make_operation

multiply_add = _make_operation(3, lambda builder, total, a, b: builder.fadd(total, builder.fmul(a, b)))
"""`total + a * b` with the product rounded first, as in scalar code. The operators would emit an FMA."""


@helper
def allocate_aligned(rows: int, cols: int) -> NDArray[np.float32]:
    """Return zeros (rows, cols) in which no vector straddles two cache lines, if `cols` is a multiple of `LANES`."""
    flat = np.zeros(rows * cols + LANES, np.float32)
    first = -(np.intp(flat.ctypes.data) // flat.itemsize) % LANES
    return flat[first : first + rows * cols].reshape(rows, cols)


def _make_shuffle_mask(size: int, span: int, parity: int) -> list[int]:
    """Return shuffle indices that fill each `span` of lanes with alternate groups of `size` from two vectors."""
    return [
        vector + start + group + lane
        for start in range(0, LANES, span)
        for vector in (0, LANES)
        for group in range(parity * size, span, 2 * size)
        for lane in range(size)
    ]


def _transpose_vectors(builder: Any, vectors: list[Any]) -> list[Any]:
    """Transpose within each 4×4 block, and then between the blocks, which uses the cheapest shuffles."""
    vectors = list(vectors)
    for stage in range(LANES.bit_length() - 1):
        distance = 2**stage
        size, span = (1, 4) if distance < 4 else (4, LANES)
        for first in range(LANES):
            if not first & distance:
                pair = vectors[first], vectors[first + distance]
                vectors[first] = builder.shuffle_vector(*pair, _INTS(_make_shuffle_mask(size, span, 0)))
                vectors[first + distance] = builder.shuffle_vector(*pair, _INTS(_make_shuffle_mask(size, span, 1)))
    return vectors


@intrinsic
def gather_columns(_: Any, out: Any, table: Any, rows: Any, first: Any, col: Any) -> Any:
    """`out[col : col + LANES] = table[rows[first : first + LANES], col : col + LANES].T`, unchecked.

    Columns past the end of `table` are not read, and are zero. This is several times as fast as gather instructions.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        out_array, table_array, rows_array, first_row, first_col = args
        index = first_row.type
        shape = context.make_array(table)(context, builder, table_array).shape
        mask = _make_lane_mask(builder, builder.sub(cgutils.unpack_tuple(builder, shape)[1], first_col))
        vectors = []
        for lane in range(LANES):
            row_index = builder.add(first_row, index(lane))
            row = builder.load(_get_address(context, builder, rows, rows_array, row_index, element=_INT))
            address = _get_address(context, builder, table, table_array, builder.zext(row, index), first_col)
            operands = address, _INT(4), mask, _FLOATS(None)
            vectors.append(_call(builder, f"llvm.masked.load.{_SUFFIX}.p0", _FLOATS, *operands))
        for lane, vector in enumerate(_transpose_vectors(builder, vectors)):
            row = builder.add(first_col, index(lane))
            builder.store(vector, _get_address(context, builder, out, out_array, row, index(0)), align=4)

    return types.none(out, table, rows, types.intp, types.intp), generate
