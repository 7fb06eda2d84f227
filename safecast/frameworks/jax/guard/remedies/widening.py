"""Runs an op on other element types than the program gave it."""

from __future__ import annotations

from collections.abc import Callable

from jaxlib.mlir import ir

from safecast.frameworks.jax.guard.remedies.converts import convert_through_float32
from safecast.frameworks.jax.ir.builder import Site, Tensor, mlir_type
from safecast.frameworks.jax.ir.dtypes import bits, integer_range, is_float, is_integer, type_of
from safecast.frameworks.jax.ir.ops import body_ops, name_of
from safecast.frameworks.jax.vocabulary import RESHAPING
from safecast.table import TensorType

Cast = Callable[[Tensor, str], Tensor]

# These depend on the width itself.
_COUNTING_BITS = ("count_leading_zeros", "popcnt")
_SHIFTING_RIGHT = ("shift_right_arithmetic", "shift_right_logical")
WIDTH_BOUND = (*_COUNTING_BITS, *_SHIFTING_RIGHT)
_NOT_WIDENED = ("mulhi", "next_after")  # their meaning depends on the width
# XLA turns some reductions into reshapes, and moves a reshape past a narrowing convert.
_ENDING_IN_A_RESHAPE = (*RESHAPING, "reduce", "reduce_window")
_WHOLE_BYTES = {
    "int2": "int8",
    "int4": "int8",
    "uint2": "uint8",
    "uint4": "uint8",
    "float4_e2m1fn": "float32",
}
_TYPE_BLIND = frozenset({"add", "compare", "maximum", "minimum", "multiply", "return", "select"})


def widen(site: Site) -> None:
    """Computes narrow floats in float32 and narrow integers in 32 bits.

    Integers wrap to the same value. float32 has over twice the digits of any narrower float, so
    rounding its result again equals rounding once for +, -, *, / and sqrt.
    """
    if site.name == "convert":
        _widen_convert(site)
    elif site.name in _COUNTING_BITS and bits(site.result_type.dtype) < 32:
        (x,) = site.operands
        count = _low_bits(x.convert("uint32"), x.dtype).apply(site.name)
        added_zeros = 0 if site.name == "popcnt" else 32 - bits(x.dtype)
        site.replace((count - added_zeros).convert(x.dtype))
    elif site.name in _SHIFTING_RIGHT and bits(site.result_type.dtype) < 32:
        # The op, not the type, says what fills the upper bits.
        x, amount = site.operands
        wide = (x.convert("int32") << 32 - bits(x.dtype)).apply(site.name, 32 - bits(x.dtype))
        site.replace(wide.apply(site.name, amount.convert(wide.dtype)).convert(x.dtype))
    elif site.op.regions and site.result_type.dtype in ("int2", "uint2"):
        # Such an op's tensors are stored, and 32 bits would take 16 times the memory.
        retype(site, _in_bytes, _convert_visibly)
    elif site.name not in _NOT_WIDENED:
        retype(site, _wider, _convert_visibly)


def _convert_visibly(x: Tensor, dtype: str) -> Tensor:
    """XLA undoes a bare widen, add, narrow of integers. A mask stops it; LLVM drops the mask."""
    if is_integer(dtype) and bits(dtype) < bits(x.dtype):
        x = _low_bits(x, dtype)
        if bits(dtype) < 8 and x.site.name in _ENDING_IN_A_RESHAPE:
            x = x.barrier()
    return x.convert(dtype)


def widen_to_bytes(site: Site) -> None:
    """Like `widen`, for the types of under 8 bits alone. Integers get 8, for the fast kernels."""
    retype(site, _in_bytes, Tensor.convert)


def _widen_convert(site: Site) -> None:
    (source,), target = site.operands, site.result_type.dtype
    if not is_integer(target) or bits(target) >= 32:
        convert_through_float32(site)
    elif is_float(source.dtype):
        # XLA saturates where a float is out of range, and programs rely on it.
        wide = source.convert(_wider(source.dtype)).convert("int32")
        site.replace(wide.clamp(*integer_range(target)).convert(target))
    elif is_integer(source.dtype):
        wide = source.convert("int32")
        if bits(source.dtype) < 8:
            # XLA computes these in 8 bits, and may hand on the result without wrapping it.
            least, _ = integer_range(source.dtype)
            wide = _low_bits(wide - least, source.dtype) + least
        site.replace(wide.convert(target))


def _low_bits(x: Tensor, dtype: str) -> Tensor:
    return x & ((1 << bits(dtype)) - 1)


def _in_bytes(dtype: str) -> str:
    return _WHOLE_BYTES.get(dtype, dtype)


def _wider(dtype: str) -> str:
    if is_float(dtype) and bits(dtype) < 32:
        return "float32"
    if is_integer(dtype) and bits(dtype) < 32:
        return "uint32" if dtype.startswith("u") else "int32"
    return dtype


def retype(site: Site, stand_in: Callable[[str], str], cast: Cast) -> None:
    """Makes the op work on `stand_in(dtype)` for each dtype, with `cast` on the ways in and out."""

    def change(value: ir.Value) -> str:
        dtype, shape = type_of(value)
        if stand_in(dtype) != dtype:
            value.set_type(mlir_type(TensorType(stand_in(dtype), shape)))
        return dtype

    def cast_unless_same(tensor: Tensor, dtype: str) -> Tensor:
        return tensor if tensor.dtype == dtype else cast(tensor, dtype)

    def cast_operands(op: ir.Operation) -> None:
        site.build_before(op)
        for position, value in enumerate(list(op.operands)):
            operand = Tensor(site, value)
            op.operands[position] = cast_unless_same(operand, stand_in(operand.dtype)).value

    cast_operands(site.op)
    for region in site.op.regions:
        ops, arguments = body_ops(region), list(region.blocks[0].arguments)
        own = arguments + [result for op in ops for result in op.results]
        if all(name_of(op) in _TYPE_BLIND and set(op.operands) <= set(own) for op in ops):
            # A plain reducer accumulates in the stand-in type too, as XLA's own would.
            for value in own:
                change(value)
            continue
        cast_operands(ops[-1])
        site.build_before(body_ops(region)[0])
        for argument in arguments:
            dtype = change(argument)
            site.pass_through(argument, lambda t: cast_unless_same(t, dtype))  # noqa: B023
    original = [change(result) for result in site.op.results]
    site.map_results(lambda position, result: cast_unless_same(result, original[position]))
