"""The cure for shifts."""

from __future__ import annotations

from tvm import tirx

from safecast.frameworks.tvm import nodes
from safecast.frameworks.tvm.nodes import Node

WIDTHS = {f"{sign}int{bits}": bits for sign in ("", "u") for bits in (8, 16, 32, 64)}


def bound_shift_amount(shift: Node) -> Node:
    """Shifts only by amounts below the width, and gives NumPy's result for the others.

    That result is all bits shifted out: zero, or the sign of a signed right shift, which is
    also what a shift by width - 1 gives. NumPy reads a negative amount as a very large one.
    """
    value, amount = nodes.operands(shift)
    if not _calls_out(amount):
        return _bounded(shift, value, amount)
    once = tirx.Var("amount", nodes.dtype(amount))
    return tirx.Let(once, amount, _bounded(shift, value, once))


def _bounded(shift: Node, value: Node, amount: Node) -> Node:
    # No Select: TVM turns one that holds a load into a branch, which LLVM does not vectorise.
    largest = tirx.const(WIDTHS[nodes.element_type(shift)] - 1, nodes.element_type(amount))
    masked = amount & largest
    if nodes.kind(shift) == "shift_right" and nodes.element_type(shift).startswith("int"):
        return value >> (masked | tirx.Cast(nodes.dtype(amount), tirx.NE(masked, amount)) * largest)
    shifted = value << masked if nodes.kind(shift) == "shift_left" else value >> masked
    # Zeroed after the shift: before it, LLVM would branch around the load of a 64-bit value.
    return shifted * tirx.EQ(masked, amount).astype(nodes.dtype(amount))


def _calls_out(expression: Node) -> bool:
    """Whether evaluating it twice could differ from evaluating it once."""
    found: list[Node] = []
    nodes.visit(expression, found.append)
    return any(map(nodes.may_have_effects, found))
