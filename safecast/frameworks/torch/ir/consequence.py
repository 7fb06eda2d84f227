"""Finds the values of an ATen graph whose last bits decide something later on."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node

from safecast.frameworks.torch.ir.fx_view import example, node_name, origin_of
from safecast.frameworks.torch.vocabulary import ELEMENTWISE, MOVING, SCATTERS, VIEWS

_STEP, _SIGN = 1, 2
"""Any bit matters; or only the sign, which no rounding changes unless a sum follows."""

_STEPS = frozenset(("ceil", "floor", "floor_divide", "fmod", "frac", "remainder", "round", "trunc"))
_TESTS = frozenset(("eq", "ge", "gt", "isinf", "le", "lt", "ne"))
# Within other ops, such as leaky_relu or a gradient, a test only picks a piece of a curve.
_TESTING_OPS = _TESTS | {"isclose", "isfinite", "isneginf", "isposinf", "nan_to_num", "heaviside"}
_EXACT = frozenset((
    *VIEWS, *MOVING, *SCATTERS, "abs", "amax", "amin", "clamp", "clamp_max", "clamp_min", "clone",
    "convert_element_type", "copy", "max", "maximum", "min", "minimum", "neg", "relu", "sort",
    "topk", "where",
))  # fmt: skip
_SUMS = frozenset(("add", "cumsum", "mean", "sub", "sum"))
_ARITHMETIC = _SUMS | {"div", "mul", "reciprocal"}
_NEIGHBOURHOOD = 48
_HALVES = (torch.float16, torch.bfloat16)


class AtenConsequences:
    def __init__(self, ops: Sequence[Any]) -> None:
        self._flags: dict[Any, int] = defaultdict(int)
        self._cancelled = {node for op in ops for node in _cancelled_by(op)}
        for op in reversed(ops):
            if owed := _owed(op, self._flags[op]):
                for operand in filter(_is_float, op.all_input_nodes):
                    self._flags[operand] |= owed

    def of(self, op: Node) -> list[str]:
        """The words of the attribute `consequence`."""
        is_cast = origin_of(op) == "to_copy"
        holds = {
            "decision": self._flags[op] & (_STEP | _SIGN if is_cast else _STEP),
            "cancellation": op in self._cancelled,
            "widening": is_cast and _is_widened(op),
        }
        return [word for word in holds if holds[word]]


def rounds(op: Node) -> bool:
    """True if the result may have more bits than its dtype holds."""
    if node_name(op) == "convert_element_type":
        return _dtype(op.args[0]) not in (_dtype(op), torch.bool, torch.int8, torch.uint8)
    return node_name(op) not in _EXACT and not _is_inner_step(op)


def _is_inner_step(op: Node) -> bool:
    """Only the rest of its own decomposition reads it. ATen's kernel has it in float32."""
    if origin_of(op) == node_name(op):
        return False
    calls = {(origin_of(node), str(node.meta.get("from_node"))) for node in (op, *op.users)}
    return len(calls) == 1


def _dtype(node: Node) -> Any:
    value = example(node)
    return getattr(value[0] if isinstance(value, (list, tuple)) and value else value, "dtype", None)


def _is_float(node: Node) -> bool:
    return bool(getattr(_dtype(node), "is_floating_point", False))


def _owed(op: Node, own: int) -> int:
    """The flags of the operands, given those of the result."""
    name = node_name(op)
    if name in _TESTS:
        if origin_of(op) not in _TESTING_OPS or (len(op.args) > 1 and op.args[0] is op.args[1]):
            return 0
        return _SIGN if op.args[1:] == (0,) else _STEP
    if name in _STEPS or op.kwargs.get("rounding_mode"):
        return _STEP
    if name == "convert_element_type" and not _is_float(op):
        return _SIGN if _dtype(op) == torch.bool else _STEP
    if name in ("atan2", "sign", "signbit"):
        return _SIGN if origin_of(op) == name else 0
    if name in _SUMS:
        return _STEP if own else 0
    return own if name in _EXACT or name in _ARITHMETIC else 0


def _is_widened(cast: Any) -> bool:
    """The user's own code goes on in a wider type, and so expects what was cast to be rounded."""
    users = list(cast.users)
    for user in users:
        name = node_name(user)
        if name in _EXACT and _dtype(user) in _HALVES:
            users += [x for x in user.users if x not in users][: _NEIGHBOURHOOD - len(users)]
            continue
        is_written = name in ELEMENTWISE and origin_of(user) in (name, "to_copy")
        if is_written and _is_float(user) and _dtype(user) != _dtype(cast):
            return True
    return False


def _upstream(start: Any, names: frozenset[str]) -> list[Any]:
    found = [start]
    for node in found:
        if len(found) < _NEIGHBOURHOOD and node_name(node) in names:
            found += [x for x in filter(_is_float, node.all_input_nodes) if x not in found]
    return found


def _cancelled_by(op: Node) -> Iterator[Any]:
    """The values on one side of a user's subtraction that are computed from the other side."""
    sides = [x for x in op.args[:2] if isinstance(x, torch.fx.Node)]
    if node_name(op) != "sub" or origin_of(op) != "sub" or len(sides) < 2:
        return
    pointwise = _EXACT | {"add", "div", "mul", "sub"}
    for side, other in (sides, sides[::-1]):
        sources = set(_upstream(other, _EXACT))
        chain = (x for x in _upstream(side, pointwise | _SUMS) if x not in sources)
        yield from (x for x in chain if sources.intersection(_upstream(x, pointwise)))
