"""One view of TVM's tensor IR, whose nodes and walkers differ from release to release."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tvm_ffi
from tvm import ir, tirx

Node = Any

# 0.27 made nodes of the bitwise operators; before it they are calls. Both get the call's name.
_HAS_SHIFT_NODES = hasattr(tirx, "LShift")
_CALL_NAMES = {"LShift": "shift_left", "RShift": "shift_right", "BitwiseAnd": "bitwise_and"}
_CALL_TYPES = ["ir.Call" if hasattr(ir, "Call") else "tirx.Call"]  # it moved in 0.26
_PURE = 1  # CallEffectKind::kPure
SHIFTS = ("shift_left", "shift_right")


def kind(node: Node) -> str:
    """The node's class, or for a call of a built-in, that operator: "Add", "shift_left"."""
    name = type(node).__name__
    if name == "Call" and type(node.op).__name__ == "Op":
        return str(node.op.name).rpartition(".")[2]
    return _CALL_NAMES.get(name, name)


def operands(node: Node) -> tuple[Node, Node]:
    left, right = node.args if type(node).__name__ == "Call" else (node.a, node.b)
    return left, right


def dtype(node: Node) -> str:
    """The type with its lanes: "int8", "int8x16" or "int8xvscalex4"."""
    return str(node.ty.dtype if hasattr(node, "ty") else node.dtype)


def element_type(node: Node) -> str:
    return dtype(node).partition("x")[0]


def may_have_effects(node: Node) -> bool:
    if type(node).__name__ != "Call":
        return False
    effect = node.op.get_attr("TCallEffectKind") if type(node.op).__name__ == "Op" else None
    return effect is None or int(effect) > _PURE


def visit(root: Node, callback: Callable[[Node], None]) -> None:
    """Calls back with each statement and expression under root."""
    if _HAS_SHIFT_NODES:
        tvm_ffi.structural_walk(root, (tvm_ffi.Object, callback))
    else:
        tirx.stmt_functor.post_order_visit(root, callback)


def find_shifts(function: Node) -> list[Node]:
    """The shifts of a PrimFunc. Most have none, so TVM does the walking and the filtering."""
    found: list[Node] = []
    if _HAS_SHIFT_NODES:
        tvm_ffi.structural_walk(function.body, ((tirx.LShift, tirx.RShift), found.append))
    else:
        tirx.stmt_functor.ir_transform(function.body, None, found.append, _CALL_TYPES)
    return [node for node in found if kind(node) in SHIFTS]


def map_shifts(function: Node, replace: Callable[[Node], Node]) -> Node:
    """A copy of the PrimFunc with each shift replaced, the innermost first."""
    if _HAS_SHIFT_NODES:
        return tvm_ffi.structural_map(function, ((tirx.LShift, tirx.RShift), replace))

    def replace_call(call: Node) -> Node:
        return replace(call) if kind(call) in SHIFTS else None

    body = tirx.stmt_functor.ir_transform(function.body, None, replace_call, _CALL_TYPES)
    return function.with_body(body, function.span)
