"""Sixteen float32 values as one SIMD value, and bit operations on 64-bit words.

These are LLVM's generic vectors, so the same code serves AVX2, AVX-512, NEON and plain SSE.
Offsets count elements of the flattened array and are not checked.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

LANES = 16
_FLOAT, _INT32, _INT64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_VECTOR = ir.VectorType(_FLOAT, LANES)


class LanesType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="pdd_stream.Lanes")


@register_model(LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: LanesType) -> None:
        super().__init__(manager, numba_type, _VECTOR)


_lanes = LanesType()
_ARRAY = object()


def _operation(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(builder, *values)` into an intrinsic. An `_ARRAY` arrives as its data pointer."""

    def define(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            operands = [
                context.make_array(kind)(context, builder, value).data
                if wanted is _ARRAY
                else context.cast(builder, value, kind, wanted)
                for wanted, kind, value in zip(
                    parameters, signature.args[0], cgutils.unpack_tuple(builder, values[0]),
                    strict=True,
                )
            ]  # fmt: skip
            value = emit(builder, *operands)
            return context.get_dummy_value() if result is types.void else value

        def typer(context: Any, *arguments: Any) -> Any:
            return result(types.StarArgTuple.from_types(arguments)), generate

        typer.__name__ = emit.__name__
        return intrinsic(typer)

    return define


def _call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def _address(builder: Any, data: Any, offset: Any) -> Any:
    return builder.bitcast(builder.gep(data, [offset], inbounds=True), _VECTOR.as_pointer())


def _shuffle(builder: Any, vector: Any, picks: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(_INT32, LANES), picks))


def _splat(builder: Any, value: Any) -> Any:
    first = builder.insert_element(ir.Constant(_VECTOR, ir.Undefined), value, _INT32(0))
    return _shuffle(builder, first, [0] * LANES)


def _pick(builder: Any, comparison: str, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(comparison, a, b), a, b)


def _fold(builder: Any, comparison: str, vector: Any) -> Any:
    for step in (8, 4, 2, 1):
        moved = _shuffle(builder, vector, [lane ^ step for lane in range(LANES)])
        vector = _pick(builder, comparison, vector, moved)
    return builder.extract_element(vector, _INT32(0))


def _bits(builder: Any, comparison: str, a: Any, b: Any) -> Any:
    flags = builder.fcmp_ordered(comparison, a, b)
    return builder.zext(builder.bitcast(flags, ir.IntType(LANES)), _INT64)


@_operation(_lanes, _ARRAY, types.int64)
def load(builder: Any, data: Any, offset: Any) -> Any:
    return builder.load(_address(builder, data, offset), align=4)


@_operation(types.void, _ARRAY, types.int64, _lanes)
def store(builder: Any, data: Any, offset: Any, vector: Any) -> None:
    builder.store(vector, _address(builder, data, offset), align=4)


@_operation(types.void, _ARRAY, types.int64)
def prefetch(builder: Any, data: Any, offset: Any) -> None:
    """Start loading an element that will be read soon."""
    address = builder.bitcast(builder.gep(data, [offset]), cgutils.voidptr_t)
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, _INT32(0), _INT32(3), _INT32(1))


@_operation(_lanes, types.float32)
def splat(builder: Any, value: Any) -> Any:
    return _splat(builder, value)


@_operation(_lanes, _ARRAY, types.int64)
def broadcast(builder: Any, data: Any, offset: Any) -> Any:
    return _splat(builder, builder.load(builder.gep(data, [offset], inbounds=True)))


@_operation(_lanes, _lanes, _lanes)
def add(builder: Any, a: Any, b: Any) -> Any:
    return builder.fadd(a, b)


@_operation(_lanes, _lanes, _lanes)
def subtract(builder: Any, a: Any, b: Any) -> Any:
    return builder.fsub(a, b)


@_operation(_lanes, _lanes, _lanes, _lanes)
def multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return _call(builder, "llvm.fmuladd.v16f32", _VECTOR, a, b, c)


@_operation(_lanes, _lanes)
def absolute(builder: Any, a: Any) -> Any:
    return _call(builder, "llvm.fabs.v16f32", _VECTOR, a)


@_operation(_lanes, _lanes)
def square_root(builder: Any, a: Any) -> Any:
    return _call(builder, "llvm.sqrt.v16f32", _VECTOR, a)


@_operation(_lanes, _lanes, _lanes)
def minimum(builder: Any, a: Any, b: Any) -> Any:
    return _pick(builder, "<", a, b)


@_operation(_lanes, _lanes, _lanes)
def maximum(builder: Any, a: Any, b: Any) -> Any:
    return _pick(builder, ">", a, b)


@_operation(types.float32, _lanes)
def lowest(builder: Any, a: Any) -> Any:
    return _fold(builder, "<", a)


@_operation(types.float32, _lanes)
def highest(builder: Any, a: Any) -> Any:
    return _fold(builder, ">", a)


@_operation(types.int64, _lanes, _lanes)
def at_most(builder: Any, a: Any, b: Any) -> Any:
    """Bit i is set where a[i] <= b[i]."""
    return _bits(builder, "<=", a, b)


@_operation(types.int64, _lanes, _lanes)
def below(builder: Any, a: Any, b: Any) -> Any:
    """Bit i is set where a[i] < b[i]."""
    return _bits(builder, "<", a, b)


@_operation(_lanes, _lanes, types.int64)
def only(builder: Any, a: Any, bits: Any) -> Any:
    """`a` where the low sixteen `bits` are set, and infinity elsewhere."""
    narrow = builder.trunc(bits, ir.IntType(LANES))
    flags = builder.bitcast(narrow, ir.VectorType(ir.IntType(1), LANES))
    return builder.select(flags, a, _splat(builder, _FLOAT(float("inf"))))


@_operation(types.int64, types.int64)
def count_bits(builder: Any, word: Any) -> Any:
    return builder.ctpop(word)


@_operation(types.int64, types.int64)
def first_bit(builder: Any, word: Any) -> Any:
    return builder.cttz(word, ir.IntType(1)(0))


@_operation(types.int64, types.int64)
def drop_first_bit(builder: Any, word: Any) -> Any:
    return builder.and_(word, builder.sub(word, _INT64(1)))
