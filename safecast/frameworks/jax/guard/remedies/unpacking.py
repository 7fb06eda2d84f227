"""Keeps a whole program's small integers in bytes, since any value may be sent between devices."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from jaxlib.mlir import ir

from safecast.frameworks.jax.guard.remedies.sharding import (
    constrained,
    constrained_for_gspmd,
    whole_along,
)
from safecast.frameworks.jax.guard.remedies.widening import WIDTH_BOUND, widen
from safecast.frameworks.jax.ir.builder import Site, Tensor, mlir_type
from safecast.frameworks.jax.ir.dtypes import bits, integer_range, is_float, type_of
from safecast.frameworks.jax.ir.graph import is_annotation
from safecast.frameworks.jax.ir.ops import all_ops, attribute, body_ops, name_of
from safecast.frameworks.jax.vocabulary import ACCUMULATING, CONTROL_FLOW, MOVEMENT, tagged
from safecast.table import TensorType

_DONE = "safecast.in_bytes"
_BYTES = {"int2": "int8", "int4": "int8", "uint2": "uint8", "uint4": "uint8"}
_STAYING_IN_RANGE = frozenset((
    *MOVEMENT, *CONTROL_FLOW, *tagged("structure"), "all_gather", "all_to_all", "and", "clamp",
    "collective_permute", "compare", "map", "maximum", "minimum", "optimization_barrier", "or",
    "remainder", "select", "sign", "sort", "top_k", "xor",
))  # fmt: skip
_WRAPPING = frozenset((
    *ACCUMULATING, "abs", "add", "convert", "divide", "iota", "multiply", "negate", "not",
    "shift_left", "subtract",
))  # fmt: skip


def carry_in_bytes(site: Site) -> None:
    """Exact. Only arguments and results stay packed, and what a bitcast or custom call meets."""
    module = site.graph.ops[0]
    main = ir.SymbolTable(module)["main"].operation
    if attribute(main, _DONE) is not None:
        return
    main.attributes[_DONE] = ir.UnitAttr.get()
    for op in site.graph.ops:
        if name_of(op) in WIDTH_BOUND and type_of(op.results[0]).dtype in _BYTES:
            widen(site.at(op))  # leaves the op unused
    ops = all_ops(module)[1:]  # with what other remedies have just built
    values = (value for op in ops for value in (*op.results, *_arguments(op)))
    packed = {value: dtype for value in values if (dtype := type_of(value).dtype) in _BYTES}
    operands = [[packed.get(value) for value in op.operands] for op in ops]
    for value, dtype in packed.items():
        _set_dtype(value, _BYTES[dtype])
    for op in ops:
        if name_of(op) == "func":
            _mend_function(site, op, op == main, packed)
    end = body_ops(main.regions[0])[-1]
    for op, dtypes in zip(ops, operands, strict=True):
        name = name_of(op)
        if op == end:
            _pack_operands(site, op, dtypes, functools.partial(_pinned_as_result, main))
        elif name in _WRAPPING and not _is_whole_reducer(op):
            for result in filter(packed.__contains__, op.results):
                _wrap(site, op, result, packed[result])
        elif not (name in _STAYING_IN_RANGE or name in _WRAPPING or is_annotation(op)):
            _pack_operands(site, op, dtypes)
            for result in filter(packed.__contains__, op.results):
                site.build_after(op)
                _unpack(site, result, packed[result])
    site.build_before(site.op)


def _arguments(op: ir.Operation) -> list[Any]:
    return [value for region in op.regions for block in region for value in block.arguments]


def _set_dtype(value: ir.Value, dtype: str) -> None:
    value.set_type(mlir_type(TensorType(dtype, type_of(value).shape)))


def _mend_function(site: Site, function: Any, is_main: bool, packed: dict[Any, str]) -> None:
    arguments, body = _arguments(function), body_ops(function.regions[0])
    if not is_main:
        types = ([value.type for value in own] for own in (arguments, body[-1].operands))
        function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(*types))
        return
    site.build_before(body[0])
    for position, argument in enumerate(arguments):
        if argument in packed:
            pin = functools.partial(_pinned, attribute(function, "arg_attrs"), position)
            _unpack(site, argument, packed[argument], pin)


def _unpack(
    site: Site, value: ir.Value, dtype: str, pin: Callable[[Tensor], Tensor] = lambda x: x
) -> None:
    _set_dtype(value, dtype)
    site.pass_through(value, lambda x: pin(x.convert(_BYTES[dtype])))


def _pack_operands(
    site: Site,
    op: ir.Operation,
    dtypes: list[str | None],
    pin: Callable[[int, Tensor], Tensor] = lambda _, x: x,
) -> None:
    site.build_before(op)
    for position, dtype in enumerate(dtypes):
        if dtype:
            x = pin(position, Tensor(site, op.operands[position]))
            op.operands[position] = x.convert(dtype).value


def _pinned(attributes: Any, position: int, x: Tensor) -> Tensor:
    """With the sharding of its packed twin. Else XLA would move that, as it is the smaller."""
    own = {} if attributes is None else ir.DictAttr(ir.ArrayAttr(attributes)[position])
    if "sdy.sharding" in own:
        return constrained(x, own["sdy.sharding"])
    return constrained_for_gspmd(x, own["mhlo.sharding"]) if "mhlo.sharding" in own else x


def _pinned_as_result(main: Any, position: int, x: Tensor) -> Tensor:
    """XLA gathers a result whose shards are uneven, so such axes are gathered before packing."""
    pinned = _pinned(attribute(main, "res_attrs"), position, x)
    if pinned is not x or not x.site.graph.mesh:
        return pinned
    count = ir.IntegerAttr(main.parent.attributes["mhlo.num_partitions"]).value
    return whole_along(x, [length % count > 0 for length in x.shape])


def _is_whole_reducer(op: ir.Operation) -> bool:
    """It must stay one op to span devices. Its sums and products wrap as well at the end."""
    holder = op.parent.operation
    is_alone = name_of(holder) in ACCUMULATING and len(body_ops(holder.regions[0])) == 2
    return is_alone and name_of(op) in ("add", "multiply", "subtract")


def _wrap(site: Site, op: ir.Operation, result: Any, dtype: str) -> None:
    least, most = integer_range(dtype)
    site.build_after(op)
    if name_of(op) == "convert" and is_float(type_of(op.operands[0]).dtype):
        site.pass_through(result, lambda x: x.clamp(least, most))  # as XLA saturates
    elif least:
        spare = 8 - bits(dtype)
        site.pass_through(result, lambda x: (x << spare).apply("shift_right_arithmetic", spare))
    else:
        site.pass_through(result, lambda x: x & most)
