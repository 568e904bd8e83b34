"""A vector of float32 lanes for Numba kernels, and the register tile of a matrix product.

LLVM auto-vectorizes loops over 12 or 16 channels poorly or not at all. `Vector` supports the arithmetic operators (a
scalar operand is broadcast), and LLVM lowers it to the target's SIMD instructions.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, overload, register_model

# Numba's target can have fewer features than the host, and LLVM aborts on an instruction that the target lacks.
_TARGET_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2]
AVX512 = "+avx512f" in _TARGET_FEATURES.split(",")
LANES = 16 if AVX512 else 8
# The number of entries that one AVX-512 instruction can look up.
TABLE_SIZE = 32

_FLOAT = ir.FloatType()
_INT = ir.IntType(32)
_FLOATS = ir.VectorType(_FLOAT, LANES)
_INTS = ir.VectorType(_INT, LANES)
_FUSE = ("contract",)

Vector = Any  # Exists only inside compiled code.


class _VectorType(types.Type):
    pass


_vector = _VectorType("Vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOATS)


def _emit_splat(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, _INT(0))
    return builder.shuffle_vector(first, first, _INTS([0] * LANES))


def _call(builder: Any, name: str, return_type: Any, *args: Any, flags: tuple[str, ...] = ()) -> Any:
    signature = ir.FunctionType(return_type, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args, fastmath=flags)


def _get_address(context: Any, builder: Any, array_type: Any, array: Any, *index: Any, element: Any = _FLOATS) -> Any:
    struct = context.make_array(array_type)(context, builder, array)
    return builder.bitcast(cgutils.get_item_pointer(context, builder, array_type, struct, index), element.as_pointer())


def _make_operation(arity: int, emit: Callable[..., Any], return_type: Any = _vector) -> Any:
    """Return an intrinsic that emits `emit(builder, *vectors)`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        operands = [
            arg if arg_type == _vector else _emit_splat(builder, context.cast(builder, arg, arg_type, types.float32))
            for arg, arg_type in zip(args, signature.args, strict=True)
        ]
        return emit(builder, *operands)

    typers = {
        1: lambda _, a: (return_type(a), generate),
        2: lambda _, a, b: (return_type(a, b), generate),
        3: lambda _, a, b, c: (return_type(a, b, c), generate),
    }
    return intrinsic(typers[arity])


def _overload_operator(operation: Any, instruction: str) -> None:
    apply = _make_operation(2, lambda builder, a, b: getattr(builder, instruction)(a, b, flags=_FUSE))
    overload(operation)(lambda a, b: (lambda a, b: apply(a, b)) if _vector in (a, b) else None)


_overload_operator(operator.add, "fadd")
_overload_operator(operator.sub, "fsub")
_overload_operator(operator.mul, "fmul")
_overload_operator(operator.truediv, "fdiv")


def _emit_exp2(builder: Any, integers: Any) -> Any:
    exponent = builder.add(builder.fptosi(integers, _INTS), _INTS([127] * LANES))
    return builder.bitcast(builder.shl(exponent, _INTS([23] * LANES)), _FLOATS)


_SUFFIX = f"v{LANES}f32"
splat = _make_operation(1, lambda builder, a: a)
absolute = _make_operation(1, lambda builder, a: _call(builder, f"llvm.fabs.{_SUFFIX}", _FLOATS, a))
round_nearest = _make_operation(1, lambda builder, a: _call(builder, f"llvm.rint.{_SUFFIX}", _FLOATS, a))
exp2 = _make_operation(1, _emit_exp2)
# Both clamps propagate a NaN in `a`, as torch does.
clamp_min = _make_operation(2, lambda builder, a, b: builder.select(builder.fcmp_ordered(">", b, a), b, a))
clamp_max = _make_operation(2, lambda builder, a, b: builder.select(builder.fcmp_ordered("<", b, a), b, a))
select_if_positive = _make_operation(
    3, lambda builder, a, b, c: builder.select(builder.fcmp_ordered(">", a, _FLOATS(None)), b, c)
)
_REDUCE_ADD = f"llvm.vector.reduce.fadd.{_SUFFIX}"
sum_lanes = _make_operation(
    1, lambda builder, a: _call(builder, _REDUCE_ADD, _FLOAT, _FLOAT(-0.0), a, flags=("reassoc",)), types.float32
)


def make_lookup(entries: Sequence[float]) -> Any:
    """Return an operation that indexes `TABLE_SIZE` `entries` by each lane's lowest five bits. Requires AVX-512."""

    def emit(builder: Any, index: Any) -> Any:
        lower = _FLOATS(list(entries[:LANES]))
        upper = _FLOATS(list(entries[LANES:]))
        return _call(builder, "llvm.x86.avx512.vpermi2var.ps.512", _FLOATS, lower, builder.bitcast(index, _INTS), upper)

    return _make_operation(1, emit)


def _make_lane_mask(builder: Any, count: Any) -> Any:
    lanes = _emit_splat(builder, builder.trunc(count, _INT))
    return builder.icmp_signed("<", _INTS(list(range(LANES))), lanes)


@intrinsic
def load(_: Any, array: Any, row: Any, col: Any) -> Any:
    """`array[row, col : col + LANES]`, unchecked."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_get_address(context, builder, array, *args), align=4)

    return _vector(array, types.intp, types.intp), generate


@intrinsic
def store(_: Any, array: Any, row: Any, col: Any, value: Any) -> Any:
    """`array[row, col : col + LANES] = value`, unchecked."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[3], _get_address(context, builder, array, *args[:3]), align=4)

    return types.none(array, types.intp, types.intp, _vector), generate


@intrinsic
def prefetch(_: Any, array: Any, row: Any, col: Any) -> Any:
    """A hint to bring `array[row, col]` into the cache."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = _get_address(context, builder, array, *args)
        read_access, max_locality, data_cache = _INT(0), _INT(3), _INT(1)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, read_access, max_locality, data_cache)

    return types.none(array, types.intp, types.intp), generate


@intrinsic
def load_partial(_: Any, array: Any, row: Any, col: Any, count: Any) -> Any:
    """As `load`, but lanes from `count` on are not read, and are zero."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _get_address(context, builder, array, *args[:3])
        mask = _make_lane_mask(builder, args[3])
        return _call(builder, f"llvm.masked.load.{_SUFFIX}.p0", _FLOATS, address, _INT(4), mask, _FLOATS(None))

    return _vector(array, types.intp, types.intp, types.intp), generate


@intrinsic
def store_partial(_: Any, array: Any, row: Any, col: Any, count: Any, value: Any) -> Any:
    """As `store`, but lanes from `count` on are not written."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = _get_address(context, builder, array, *args[:3])
        mask = _make_lane_mask(builder, args[3])
        _call(builder, f"llvm.masked.store.{_SUFFIX}.p0", ir.VoidType(), args[4], address, _INT(4), mask)

    return types.none(array, types.intp, types.intp, types.intp, _vector), generate


def make_tile_operation(height: int, width: int, *, ragged: bool = False) -> Any:
    """Return an operation `(out, start, a, b, row, col, depth)` that sets a block of `out` to `start + a @ b`.

    The block has `height` rows and `width` vectors from (row, col), and is accumulated in registers.
    `start` may have a single row, for a bias. Only a `ragged` block may extend past the last row of `out` or `a`.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        row, col, depth = args[4:]
        # Each array is a pair of its Numba type and its LLVM value.
        out, start, a, b = zip(signature.args[:4], args[:4], strict=True)

        def get_last_row(array: Any) -> Any:
            shape = context.make_array(array[0])(context, builder, array[1]).shape
            return builder.sub(builder.extract_value(shape, 0), row.type(1))

        def emit_min(first: Any, second: Any) -> Any:
            return builder.select(builder.icmp_signed("<", first, second), first, second)

        def get_address(array: Any, i: Any, j: Any, element: Any = _FLOATS) -> Any:
            return _get_address(context, builder, array[0], array[1], i, j, element=element)

        rows = [builder.add(row, row.type(i)) for i in range(height)]
        if ragged:
            rows = [emit_min(i, emit_min(get_last_row(a), get_last_row(out))) for i in rows]
        cols = [builder.add(col, col.type(j * LANES)) for j in range(width)]
        start_step = emit_min(get_last_row(start), row.type(1))
        start_rows = [builder.mul(i, start_step) for i in rows]
        initial = [[builder.load(get_address(start, i, j), align=4) for j in cols] for i in start_rows]
        sums = [[cgutils.alloca_once_value(builder, value) for value in values] for values in initial]
        with cgutils.for_range(builder, depth) as loop:
            rights = [builder.load(get_address(b, loop.index, j), align=4) for j in cols]
            for i, row_sums in zip(rows, sums, strict=True):
                left = _emit_splat(builder, builder.load(get_address(a, i, loop.index, _FLOAT)))
                for right, partial in zip(rights, row_sums, strict=True):
                    product = builder.fmul(left, right, flags=_FUSE)
                    builder.store(builder.fadd(builder.load(partial), product, flags=_FUSE), partial)
        for i, row_sums in zip(rows, sums, strict=True):
            for j, partial in zip(cols, row_sums, strict=True):
                builder.store(builder.load(partial), get_address(out, i, j), align=4)

    return intrinsic(
        lambda _, out, start, a, b, row, col, depth: (types.none(out, start, a, b, *[types.intp] * 3), generate)
    )
