"""Vectors for Numba kernels, where LLVM would not find the vectorisation by itself.

They are LLVM's portable vectors: one AVX-512 register, or several narrower ones. Offsets count elements from the
start of a contiguous array of any shape and are not checked, so callers leave room for a whole vector.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import models, overload, register_model

from adaptdet.jit import compile_kernel

LANES = 16
REGISTER = 16 if "+avx512f" in get_host_cpu_features() else 8  # Lanes, for loops that hold many sums at once
_INT = ir.IntType(32)

# Compiled code follows Numba's typing rules, which mypy does not know.
intrinsic: Any = numba.extending.intrinsic
# Contraction alone: the other fast-math flags would let LLVM assume that no score is ever -inf.
kernel: Any = compile_kernel(fastmath={"contract"}, error_model="numpy")
# A callee that is not inlined is linked in one form when it has just been compiled, and in another, optimised again,
# when its caller comes from the cache. The two round differently, so a first run would differ from later ones.
subroutine: Any = compile_kernel(fastmath={"contract"}, error_model="numpy", forceinline=True)
inline: Any = numba.njit(inline="always")


class Vector(types.Type):
    """Numba's type for a vector of float32 or, given their bits, of integers."""

    def __init__(self, lanes: int, bits: int = 0) -> None:
        self.lanes = lanes
        self.bits = bits
        super().__init__(name=f"int{bits}x{lanes}" if bits else f"float32x{lanes}")

    @property
    def llvm(self) -> ir.VectorType:
        return ir.VectorType(ir.IntType(self.bits) if self.bits else ir.FloatType(), self.lanes)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm)


def _get_address(context: Any, builder: Any, signature: Any, arguments: Any, vector: ir.VectorType) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    offset = context.cast(builder, arguments[1], signature.args[1], types.intp)
    return builder.bitcast(builder.gep(array.data, [offset]), vector.as_pointer())


def make_loader(lanes: int) -> Any:
    """Return an intrinsic that loads `lanes` float32, int16 or int32 values from an array at an offset."""

    @intrinsic
    def load(_: Any, array: Any, offset: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            vector = signature.return_type.llvm
            return builder.load(_get_address(context, builder, signature, arguments, vector), align=1, typ=vector)

        bits = {types.float32: 0, types.int16: 16, types.int32: 32}.get(array.dtype)
        return None if bits is None else (Vector(lanes, bits)(array, offset), generate_code)

    return load


load = make_loader(LANES)


@intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Write a vector into an array at an offset."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _get_address(context, builder, signature, arguments, arguments[2].type), align=4)

    return (types.void(array, offset, vector), generate_code) if array.dtype == types.float32 else None


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Prefetch this offset into the cache. It may lie outside the array."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = builder.bitcast(_get_address(context, builder, signature, arguments, _INT), cgutils.voidptr_t)
        value_type = ir.FunctionType(ir.VoidType(), [address.type, _INT, _INT, _INT])
        function = cgutils.get_or_insert_function(builder.module, value_type, "llvm.prefetch.p0")
        builder.call(function, [address, _INT(0), _INT(2), _INT(1)])

    return types.void(array, offset), generate_code


def _broadcast(context: Any, builder: Any, value: Any, value_type: Any, lanes: int) -> Any:
    """Return a vector unchanged, or broadcast a scalar to every lane."""
    if isinstance(value_type, Vector):
        return value
    empty = ir.Constant(ir.VectorType(ir.FloatType(), lanes), ir.Undefined)
    first = builder.insert_element(empty, context.cast(builder, value, value_type, types.float32), _INT(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(_INT, lanes), [0] * lanes))


@intrinsic
def splat(_: Any, number: Any) -> Any:
    """Broadcast a scalar to every lane."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _broadcast(context, builder, arguments[0], number, LANES)

    return Vector(LANES)(number), generate_code


def _make_lanewise(combine: Callable[[Any, Any, Any], Any]) -> Any:
    @intrinsic
    def apply_lanewise(_: Any, vector: Any, other: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return combine(builder, arguments[0], _broadcast(context, builder, arguments[1], other, vector.lanes))

        return vector(vector, other), generate_code

    return apply_lanewise


def _overload_operators(operations: tuple[Any, ...], apply_lanewise: Any) -> None:
    for operation in operations:
        overload(operation)(lambda a, b: (lambda a, b: apply_lanewise(a, b)) if isinstance(a, Vector) else None)


# The vector goes on the left; the right side is a vector or a number.
_overload_operators(
    (operator.add, operator.iadd), _make_lanewise(lambda builder, a, b: builder.fadd(a, b, flags=["contract"]))
)
_overload_operators(
    (operator.sub, operator.isub), _make_lanewise(lambda builder, a, b: builder.fsub(a, b, flags=["contract"]))
)
_overload_operators(
    (operator.mul, operator.imul), _make_lanewise(lambda builder, a, b: builder.fmul(a, b, flags=["contract"]))
)
_overload_operators((operator.truediv,), _make_lanewise(lambda builder, a, b: builder.fdiv(a, b)))
minimum = _make_lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))
maximum = _make_lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))


@intrinsic
def reduce_sum(_: Any, vector: Any) -> Any:
    """Return the sum of the lanes, as a float32."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        floats = builder.sitofp(arguments[0], Vector(vector.lanes).llvm) if vector.bits else arguments[0]
        value_type = ir.FunctionType(ir.FloatType(), [ir.FloatType(), floats.type])
        reduce = cgutils.get_or_insert_function(
            builder.module, value_type, f"llvm.vector.reduce.fadd.v{vector.lanes}f32"
        )
        return builder.call(reduce, [ir.FloatType()(-0.0), floats], fastmath=("reassoc",))

    return types.float32(vector), generate_code


@intrinsic
def add_products(_: Any, sums: Any, a: Any, b: Any) -> Any:
    """Add the products of two int16 vectors, two to a lane, to an int32 vector of half as many lanes."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        products = builder.mul(*(builder.sext(operand, Vector(a.lanes, 32).llvm) for operand in arguments[1:]))
        lanes = list(range(a.lanes))
        # x86 has one instruction for neighbouring lanes, and other processors have one for each half.
        is_x86 = context.codegen().magic_tuple()[0].startswith("x86")
        halves = (lanes[::2], lanes[1::2]) if is_x86 else (lanes[: sums.lanes], lanes[sums.lanes :])
        first, second = (builder.shuffle_vector(products, products, sums.llvm(half)) for half in halves)
        return builder.add(arguments[0], builder.add(first, second))

    return sums(sums, a, b), generate_code


@intrinsic
def pack_int16(_: Any, first: Any, second: Any) -> Any:
    """Truncate two vectors of 0 to 32767 to int16, and pack them into the bits of one. The result may only be moved."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value_type = Vector(first.lanes, 32).llvm
        low, high = (builder.fptosi(operand, value_type) for operand in arguments)
        return builder.bitcast(builder.or_(low, builder.shl(high, value_type([16] * first.lanes))), first.llvm)

    return first(first, second), generate_code


@intrinsic
def permute_lanes(_: Any, lanes: Any, offset: Any, vector: Any) -> Any:
    """Lane i of the result is `vector[lanes[offset + i]]`, for an int32 array `lanes`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value_type = ir.VectorType(_INT, vector.lanes)
        indices = builder.load(
            _get_address(context, builder, signature, arguments, value_type), align=4, typ=value_type
        )
        permuted = arguments[2]
        if vector.lanes == 16 and "+avx512f" in context.codegen().magic_tuple()[2]:
            # LLVM has no portable shuffle by variable indices, and does not see the loop below as one.
            permute = ir.FunctionType(permuted.type, [permuted.type, value_type])
            name = "llvm.x86.avx512.permvar.sf.512"
            return builder.call(cgutils.get_or_insert_function(builder.module, permute, name), [permuted, indices])
        if vector.lanes == 16 and "+avx2" in context.codegen().magic_tuple()[2]:
            return _permute_halves(builder, permuted, indices)
        for lane in map(_INT, range(vector.lanes)):
            value = builder.extract_element(arguments[2], builder.extract_element(indices, lane))
            permuted = builder.insert_element(permuted, value, lane)
        return permuted

    return (vector(lanes, offset, vector), generate_code) if lanes.dtype == types.int32 else None


def _permute_halves(builder: Any, vector: Any, indices: Any) -> Any:
    def make_indices(first: int, count: int) -> Any:
        return ir.VectorType(_INT, count)(list(range(first, first + count)))

    (low, high), index_halves = (
        [builder.shuffle_vector(operand, operand, make_indices(first, 8)) for first in (0, 8)]
        for operand in (vector, indices)
    )
    permute = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(low.type, [low.type, index_halves[0].type]), "llvm.x86.avx2.permps"
    )
    halves = [
        builder.select(
            builder.icmp_signed(">", index_half, index_half.type([7] * 8)),
            *(builder.call(permute, [half, index_half]) for half in (high, low)),
        )
        for index_half in index_halves
    ]
    return builder.shuffle_vector(*halves, make_indices(0, 16))


def _call_llvm_intrinsic(name: str, context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    lanes = signature.return_type.lanes
    vectors = [_broadcast(context, builder, *typed, lanes) for typed in zip(arguments, signature.args, strict=True)]
    value_type = ir.FunctionType(vectors[0].type, [vector.type for vector in vectors])
    return builder.call(cgutils.get_or_insert_function(builder.module, value_type, f"llvm.{name}.v{lanes}f32"), vectors)


square_root = intrinsic(lambda _, vector: (vector(vector), partial(_call_llvm_intrinsic, "sqrt")))
absolute = intrinsic(lambda _, vector: (vector(vector), partial(_call_llvm_intrinsic, "fabs")))


def _make_selector(comparison: str) -> Any:
    @intrinsic
    def select_lanes(_: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            a, b, *choices = (
                _broadcast(context, builder, value, value_type, LANES)
                for value, value_type in zip(arguments, signature.args, strict=True)
            )
            return builder.select(builder.fcmp_ordered(comparison, a, b), *choices)

        return Vector(LANES)(left, right, then, otherwise), generate_code

    return select_lanes


# `select_if_greater(a, b, x, y)` is x in the lanes where a > b, else y. Any of the four may be a scalar.
select_if_greater = _make_selector(">")
select_if_equal = _make_selector("==")


@intrinsic
def deinterleave(_: Any, first: Any, second: Any) -> Any:
    """Return the even and the odd lanes of two concatenated vectors."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lanes = (ir.VectorType(_INT, first.lanes)(list(range(odd, 2 * first.lanes, 2))) for odd in (0, 1))
        halves = [builder.shuffle_vector(*arguments, half) for half in lanes]
        return context.make_tuple(builder, signature.return_type, halves)

    return types.UniTuple(first, 2)(first, second), generate_code


@intrinsic
def load_pixels(_: Any, array: Any, offset: Any) -> Any:
    """Red, green and blue vectors from interleaved bytes."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value_type = ir.VectorType(ir.IntType(8), 3 * LANES)
        pixels = builder.load(_get_address(context, builder, signature, arguments, value_type), align=1, typ=value_type)
        lanes = (ir.VectorType(_INT, LANES)(list(range(colour, 3 * LANES, 3))) for colour in range(3))
        floats = ir.VectorType(ir.FloatType(), LANES)
        colours = [builder.uitofp(builder.shuffle_vector(pixels, pixels, colour), floats) for colour in lanes]
        return context.make_tuple(builder, signature.return_type, colours)

    return (types.UniTuple(Vector(LANES), 3)(array, offset), generate_code) if array.dtype == types.uint8 else None


@intrinsic
def store_integers(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Truncate the lanes and write them into an integer array, whose dtype must be able to hold them."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        integers = builder.fptosi(arguments[2], ir.VectorType(_INT, vector.lanes))
        narrow = builder.trunc(integers, ir.VectorType(ir.IntType(array.dtype.bitwidth), vector.lanes))
        builder.store(narrow, _get_address(context, builder, signature, arguments, narrow.type), align=1)

    return (types.void(array, offset, vector), generate_code) if isinstance(array.dtype, types.Integer) else None


@intrinsic
def reduce_max(_: Any, vector: Any) -> Any:
    """Return the maximum of the lanes, none of which may be NaN."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value_type = ir.FunctionType(ir.FloatType(), [arguments[0].type])
        reduce = cgutils.get_or_insert_function(
            builder.module, value_type, f"llvm.vector.reduce.fmax.v{vector.lanes}f32"
        )
        return builder.call(reduce, arguments, fastmath=("nnan",))

    return types.float32(vector), generate_code
