"""Sixteen float32 values as one SIMD value, and bit operations on 64-bit words.

These are LLVM's generic vectors, so the same code serves AVX2, AVX-512, NEON and plain SSE.
Offsets count elements of the flattened array and are not checked.
"""

from collections.abc import Callable
from itertools import chain
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, config
from numba.extending import intrinsic, models, register_model

LANES = 16
_FLOAT, _INT32, _INT64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_VECTOR, _INTEGERS = ir.VectorType(_FLOAT, LANES), ir.VectorType(_INT32, LANES)
_CODE = ir.IntType(16)

# The queries in a tile: as many as leave registers for the operands. Sixteen lanes take one of
# AVX-512's 32 registers, or two of AVX2's 16. Loading a query's word for just one register of
# rows would take as long as using it, so a tile spans a *strip* of two registers.
# Numba keys its cache on these same features.
_CHOSEN = getattr(config, "CPU_FEATURES", None)
_FEATURES = codegen.get_host_cpu_features() if _CHOSEN is None else _CHOSEN
FULL_TILE, STRIP_PANELS = (8, 2) if "+avx512bw" in _FEATURES else (6, 1)
HALF_TILE, STRIP = FULL_TILE // 2, STRIP_PANELS * LANES


class LanesType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="pdd_stream.Lanes")


@register_model(LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: LanesType) -> None:
        super().__init__(manager, numba_type, _VECTOR)


_lanes = LanesType()
ARRAY = object()


def operation(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(builder, *values)` into an intrinsic. An `ARRAY` arrives as its data pointer."""

    def define(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            operands = [
                context.make_array(kind)(context, builder, value).data
                if wanted is ARRAY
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


@operation(_lanes, ARRAY, types.int64)
def load(builder: Any, data: Any, offset: Any) -> Any:
    return builder.load(_address(builder, data, offset), align=4)


@operation(types.void, ARRAY, types.int64, _lanes)
def store(builder: Any, data: Any, offset: Any, vector: Any) -> None:
    builder.store(vector, _address(builder, data, offset), align=4)


@operation(types.void, ARRAY, types.int64)
def prefetch(builder: Any, data: Any, offset: Any) -> None:
    """Start loading an element that will be read soon."""
    address = builder.bitcast(builder.gep(data, [offset]), cgutils.voidptr_t)
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, _INT32(0), _INT32(3), _INT32(1))


@operation(types.int64, ARRAY, types.int64)
def claim(builder: Any, counter: Any, count: Any) -> Any:
    """Add to an int64 counter that threads share, and return what it was."""
    return builder.atomic_rmw("add", counter, count, "monotonic")


@operation(_lanes, types.float32)
def splat(builder: Any, value: Any) -> Any:
    return _splat(builder, value)


@operation(_lanes, ARRAY, types.int64)
def broadcast(builder: Any, data: Any, offset: Any) -> Any:
    return _splat(builder, builder.load(builder.gep(data, [offset], inbounds=True)))


@operation(_lanes, _lanes, _lanes)
def add(builder: Any, a: Any, b: Any) -> Any:
    return builder.fadd(a, b)


@operation(_lanes, _lanes, _lanes)
def subtract(builder: Any, a: Any, b: Any) -> Any:
    return builder.fsub(a, b)


@operation(_lanes, _lanes, _lanes)
def multiply(builder: Any, a: Any, b: Any) -> Any:
    return builder.fmul(a, b)


@operation(_lanes, _lanes, _lanes, _lanes)
def multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return _call(builder, "llvm.fmuladd.v16f32", _VECTOR, a, b, c)


@operation(_lanes, _lanes)
def absolute(builder: Any, a: Any) -> Any:
    return _call(builder, "llvm.fabs.v16f32", _VECTOR, a)


@operation(_lanes, _lanes)
def square_root(builder: Any, a: Any) -> Any:
    return _call(builder, "llvm.sqrt.v16f32", _VECTOR, a)


@operation(_lanes, _lanes, _lanes)
def minimum(builder: Any, a: Any, b: Any) -> Any:
    return _pick(builder, "<", a, b)


@operation(_lanes, _lanes, _lanes)
def maximum(builder: Any, a: Any, b: Any) -> Any:
    return _pick(builder, ">", a, b)


@operation(types.float32, _lanes)
def lowest(builder: Any, a: Any) -> Any:
    return _fold(builder, "<", a)


@operation(types.float32, _lanes)
def highest(builder: Any, a: Any) -> Any:
    return _fold(builder, ">", a)


@operation(types.float32, _lanes)
def total(builder: Any, a: Any) -> Any:
    for step in (8, 4, 2, 1):
        a = builder.fadd(a, _shuffle(builder, a, [lane ^ step for lane in range(LANES)]))
    return builder.extract_element(a, _INT32(0))


@operation(types.int64, _lanes, _lanes)
def at_most(builder: Any, a: Any, b: Any) -> Any:
    """Bit i is set where a[i] <= b[i]."""
    return _bits(builder, "<=", a, b)


@operation(types.int64, _lanes, _lanes)
def below(builder: Any, a: Any, b: Any) -> Any:
    """Bit i is set where a[i] < b[i]."""
    return _bits(builder, "<", a, b)


@operation(_lanes, _lanes, types.int64)
def only(builder: Any, a: Any, bits: Any) -> Any:
    """`a` where the low sixteen `bits` are set, and infinity elsewhere."""
    narrow = builder.trunc(bits, ir.IntType(LANES))
    flags = builder.bitcast(narrow, ir.VectorType(ir.IntType(1), LANES))
    return builder.select(flags, a, _splat(builder, _FLOAT(float("inf"))))


@operation(types.int64, types.int64)
def count_bits(builder: Any, word: Any) -> Any:
    return builder.ctpop(word)


@operation(types.int64, types.int64)
def first_bit(builder: Any, word: Any) -> Any:
    return builder.cttz(word, ir.IntType(1)(0))


@operation(types.int64, types.int64)
def drop_first_bit(builder: Any, word: Any) -> Any:
    return builder.and_(word, builder.sub(word, _INT64(1)))


@operation(_lanes, ARRAY, types.int64, _lanes)
def store_rounded(builder: Any, data: Any, offset: Any, a: Any) -> Any:
    """Round values below 2**15 to whole numbers, store them as int16, and return them."""
    # A float32 of this size has no fraction, and holds the whole number in its low bits.
    large = _splat(builder, _FLOAT(1.5 * 2**23))
    moved, codes = builder.fadd(a, large), ir.VectorType(_CODE, LANES)
    address = builder.bitcast(builder.gep(data, [offset]), codes.as_pointer())
    builder.store(builder.trunc(builder.bitcast(moved, _INTEGERS), codes), address, align=2)
    return builder.fsub(moved, large)


def _add_code_products(builder: Any, sums: Any, a: Any, b: Any) -> Any:
    """Each lane holds two int16 codes. LLVM knows this as one instruction, or two."""
    codes, wide = ir.VectorType(_CODE, 2 * LANES), ir.VectorType(_INT32, 2 * LANES)
    products = builder.mul(*(builder.sext(builder.bitcast(x, codes), wide) for x in (a, b)))
    halves = (_shuffle(builder, products, list(range(odd, 2 * LANES, 2))) for odd in (0, 1))
    return builder.add(sums, builder.add(*halves))


def _add_float_products(builder: Any, sums: Any, a: Any, b: Any) -> Any:
    return _call(builder, "llvm.fmuladd.v16f32", _VECTOR, a, b, sums)


def _tile(size: int, kind: Any, add_products: Callable[..., Any]) -> Any:
    """Define the dot products of `size` queries with the rows of a strip.

    They run over `count` words of 32 bits, from `at` in `panels`, which lie `apart`. With i
    counting from `first`, a query starts in `queries` at `start + stride * members[i]`. Its
    products go to row i of `sums`.
    """
    index = types.int64

    @operation(types.void, ARRAY, index, index, index, ARRAY, index, index, ARRAY, index, ARRAY)
    def tile(builder: Any, *operands: Any) -> None:
        panels, at, apart, count, queries, start, stride, members, first, sums = operands
        starts = [builder.add(at, builder.mul(apart, _INT64(part))) for part in range(STRIP_PANELS)]
        sources, totals, zero = [], [], ir.Constant(kind, None)
        for number in range(size):
            member = builder.load(builder.gep(members, [builder.add(first, _INT64(number))]))
            offset = builder.add(start, builder.mul(stride, builder.sext(member, _INT64)))
            source = builder.gep(queries, [offset], inbounds=True)
            sources.append(builder.bitcast(source, _FLOAT.as_pointer()))
            totals.append([cgutils.alloca_once_value(builder, zero) for _ in starts])
        with cgutils.for_range(builder, count) as loop:
            place = builder.mul(loop.index, _INT64(LANES))
            addresses = [_address(builder, panels, builder.add(at, place)) for at in starts]
            rows = [builder.load(address, align=4) for address in addresses]
            for source, own in zip(sources, totals, strict=True):
                word = builder.load(builder.gep(source, [loop.index], inbounds=True))
                word = _splat(builder, word)
                for panel, so_far in zip(rows, own, strict=True):
                    builder.store(add_products(builder, builder.load(so_far), panel, word), so_far)
        begin = builder.mul(first, _INT64(STRIP))
        for number, so_far in enumerate(chain.from_iterable(totals)):
            found = builder.load(so_far)
            found = found if kind is _VECTOR else builder.sitofp(found, _VECTOR)
            to = builder.add(begin, _INT64(number * LANES))
            builder.store(found, _address(builder, sums, to), align=4)

    return tile


code_tile = _tile(FULL_TILE, _INTEGERS, _add_code_products)
code_half_tile = _tile(HALF_TILE, _INTEGERS, _add_code_products)
code_row = _tile(1, _INTEGERS, _add_code_products)
float_tile = _tile(FULL_TILE, _VECTOR, _add_float_products)
float_row = _tile(1, _VECTOR, _add_float_products)
