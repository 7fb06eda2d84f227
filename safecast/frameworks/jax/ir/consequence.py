"""Finds the values whose last bit, or whose sign of zero, decides something later on.

What each value owes to its users flows backwards through the inlined program, as flags.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from safecast.frameworks.jax.ir.bounds import Estimator, limits_of
from safecast.frameworks.jax.ir.dtypes import bits, is_float, is_integer
from safecast.frameworks.jax.ir.inlined import EITHER, Inlined, Node
from safecast.frameworks.jax.ir.ops import body_ops, name_of, splat_value
from safecast.frameworks.jax.vocabulary import ELEMENTWISE, MOVEMENT
from safecast.table.graph import UNKNOWN

_STEP = 1
"""It reaches a floor or the like, through any elementwise ops."""
_TEST = 2
"""It reaches a comparison, through arithmetic whose other operands need not have been rounded."""
_SIGN = 4
"""Only its sign is tested, which no rounding changes unless a sum follows."""
_ANGLE = 8
"""Its sign bit is read, even if it is 0."""
_POLE = 16
"""It is divided by, so the sign of a zero becomes that of an infinity."""
_ZERO = _ANGLE | _POLE

_STEPS = frozenset({
    "ceil", "floor", "next_after", "remainder", "round_nearest_afz", "round_nearest_even",
})  # fmt: skip
_MOVING = frozenset((*MOVEMENT, EITHER, "all_gather", "all_to_all", "collective_permute"))
_CHOOSING = frozenset(("clamp", "maximum", "minimum", "select", "sort", "top_k"))
_EXACT = _MOVING | _CHOOSING | {"abs", "convert", "negate", "optimization_barrier"}
_REDUCING = frozenset(("all_reduce", "reduce", "reduce_scatter", "reduce_window", "scatter"))
_SUMS = frozenset(("add", "subtract"))
_ARITHMETIC = _SUMS | {"divide", "fma", "multiply", "square"}
_ELEMENTWISE = frozenset(ELEMENTWISE)
_NEIGHBOURHOOD = 48
"""How many values before a subtraction are searched for a common source."""


class Consequences:
    """`escapes`: what the program returns may be tested by whoever called it."""

    def __init__(self, program: Inlined, estimator: Estimator, *, escapes: bool) -> None:
        self._program, self._estimator = program, estimator
        self._rounded: set[Node] = set()
        for node in program.nodes:
            if is_float(node.type.dtype) and self._follows_rounding(node):
                self._rounded.add(node)
        self._flags = self._spread(program.results if escapes else ())
        self._cancelled = {node for user in program.nodes for node in _cancelled_by(user)}

    def of(self, node: Node) -> Iterator[str]:
        """The words of the attribute `consequence`."""
        if not is_float(node.type.dtype):
            return
        flags = self._flags.get(node, 0)
        holds = {
            "narrow": bits(node.type.dtype) < 32,
            "decision": flags & (_STEP | _TEST) or (flags & _SIGN and node.name in _SUMS),
            "cancellation": node in self._cancelled,
            "zero_sign": flags & _ANGLE,
            "pole": flags & _POLE and not (self._is_nonzero_constant(node) or _adds_to_a_sum(node)),
            "reciprocal_range": node.name == "divide" and self._has_extreme_divisor(node),
            "product_range": node.name == "divide" and self._merges_out_of_range(node),
        }
        yield from (word for word in holds if holds[word])

    def _follows_rounding(self, node: Node) -> bool:
        if node.is_foldable or not node.name:
            return False
        if node.name in _EXACT or node.name in _ARITHMETIC or _selects(node):
            return any(operand in self._rounded for operand in node.operands)
        return node.name not in _STEPS

    def _spread(self, escaping: Iterable[Node]) -> dict[Node, int]:
        flags: dict[Node, int] = defaultdict(int, dict.fromkeys(escaping, _TEST))
        pending = list(self._program.nodes)  # the last first, so only loops come round again
        visited: set[Node] = set()
        while pending:
            visited.add(node := pending.pop())
            owed = [(x, self._owed(node, n, flags[node])) for n, x in enumerate(node.operands)]
            owed += [(x, flags[node]) for x in self._program.carried.get(node, ())]
            for operand, new in owed:
                if new & ~flags[operand] and is_float(operand.type.dtype):
                    flags[operand] |= new
                    pending += [operand] if operand in visited else []
        return flags

    def _owed(self, node: Node, position: int, own: int) -> int:
        """The flags of an operand, given those of the result."""
        name, dtype = node.name, node.type.dtype
        others = [x for n, x in enumerate(node.operands) if n != position]
        if name == "compare":
            return _tested(node.operands[position], others[0])
        if name in _STEPS or (name == "convert" and is_integer(dtype)):
            return _STEP | own & _ZERO
        if name == "bitcast_convert":
            return _STEP | _ANGLE
        if name in ("atan2", "complex") or (name == "convert" and not is_float(dtype)):
            return _SIGN if dtype == "bool" else _SIGN | _ANGLE
        if name == "sign":
            return _SIGN | own & _ZERO
        if name in _EXACT or _selects(node) or name == UNKNOWN:
            return own & ~_ZERO if own & _ZERO and self._has_no_negative_zero(node) else own
        if name in _REDUCING:
            return _summed(own)
        has_pole = (name, position) in (("divide", 1), ("power", 0), ("rsqrt", 0))
        if name not in _ARITHMETIC:
            return (own & _STEP if name in _ELEMENTWISE else 0) | (_POLE if has_pole else 0)
        if name in _SUMS or name == "fma":
            own = _summed(own) | (own & _ZERO if _number(others[0]) == 0 else 0)
        if any(other in self._rounded for other in others):
            own &= ~_TEST
        return own | _POLE if has_pole else own

    def _is_nonzero_constant(self, node: Node) -> bool:
        bounds = self._estimator.bounds(node) if node.is_foldable else None
        return bounds is not None and (bounds.low > 0 or bounds.high < 0)

    def _has_no_negative_zero(self, node: Node) -> bool:
        if node.name in ("clamp", "maximum"):
            return self._estimator.bounds(node).low > 0
        return node.name == "abs"

    def _has_extreme_divisor(self, node: Node) -> bool:
        """Its reciprocal may be flushed to 0, or overflow."""
        limits, divisor = limits_of(node.type.dtype), self._estimator.bounds(node.operands[1])
        return divisor.greatest * limits.least > 1

    def _merges_out_of_range(self, node: Node) -> bool:
        """(a / b) / c is computed with b * c, and a / (b / c) with a * c."""
        limits, (dividend, divisor) = limits_of(node.type.dtype), node.operands
        pairs = [(inner.operands[1], divisor) for inner in _quotients(dividend)]
        pairs += [(inner.operands[1], dividend) for inner in _quotients(divisor)]
        for inner, other in pairs:
            # A division by a literal has become a product before quotients are merged.
            if _number(inner) is None and _number(divisor) is None:
                x, y = map(self._estimator.bounds, (inner, other))
                if x.greatest * y.greatest > limits.high or x.least * y.least < limits.least:
                    return True
        return False


def _summed(flags: int) -> int:
    return flags & (_STEP | _TEST) | (_TEST if flags & _SIGN else 0)


def _adds_to_a_sum(node: Node) -> bool:
    """Python's `sum` starts with 0, and what was summed from +0 is no -0."""
    terms = (_before(x, ("convert", "real", "reshape")) for x in node.operands)
    sums = (x for x in terms if x.name in ("dot_general", "reduce"))
    return node.name in _SUMS and any(not x.is_foldable for x in sums)


def _selects(node: Node) -> bool:
    """A reduction or scatter that only picks among elements."""
    if node.name not in _REDUCING:
        return False
    names = {name_of(op) for op in body_ops(node.op.regions[0])}
    return names <= {"and", "compare", "maximum", "minimum", "or", "return", "select"}


def _before(node: Node, names: Iterable[str]) -> Node:
    while node.name in names:
        node = node.operands[0]
    return node


def _number(node: Node) -> float | None:
    node = _before(node, ("broadcast_in_dim", "convert", "reshape"))
    return splat_value(node.op) if node.name == "constant" else None


def _tested(x: Node, other: Node) -> int:
    if x is other or (number := _number(other)) in (math.inf, -math.inf):
        return 0
    for one, peak in ((x, other), (other, x)):
        # Rounding keeps the order, so the same elements equal their own maximum.
        reduction = _before(peak, ("broadcast_in_dim", "reshape"))
        if reduction.name == "reduce" and reduction.operands[0] is one and _selects(reduction):
            return 0
    return _SIGN if number == 0 else _TEST


def _quotients(node: Node) -> list[Node]:
    def is_removable(x: Node) -> bool:
        is_view = x.name in _MOVING and x.operands[0].type.size == x.type.size
        return is_view or x.name in (EITHER, "convert", "negate")

    return [x for x in upstream(node, is_removable) if x.name == "divide"]


def upstream(start: Node, passes: Callable[[Node], bool]) -> list[Node]:
    """The nearest computed floats, each before those that it is made from."""
    found = [start]
    for node in found:
        if len(found) < _NEIGHBOURHOOD and passes(node):
            sources = (x for x in node.operands if is_float(x.type.dtype) and not x.is_constant)
            found += [x for x in dict.fromkeys(sources) if x not in found]
    return found


def _cancelled_by(user: Node) -> Iterator[Node]:
    """The values on one side of a subtraction that are computed from the other side."""
    is_negated = user.name == "add" and any(x.name == "negate" for x in user.operands)
    if not (user.name == "subtract" or is_negated) or not is_float(user.type.dtype):
        return

    def is_scaled(x: Node) -> bool:
        is_by_constant = x.name in _ARITHMETIC and any(y.is_foldable for y in x.operands)
        return is_by_constant or x.name in _EXACT or x.name in _REDUCING

    def is_pointwise(x: Node) -> bool:
        return x.name in _EXACT or x.name in _ARITHMETIC or _selects(x)

    def between(side: Node, other: Node) -> Iterator[Node]:
        sources = set(upstream(other, is_scaled))
        chain = upstream(
            side, lambda x: x not in sources and (is_pointwise(x) or x.name in _REDUCING)
        )
        # A sum has rounded already, so x - x.mean() is no such case.
        for x in chain:
            if x not in sources and sources.intersection(upstream(x, is_pointwise)):
                yield x

    yield from between(*user.operands)
    yield from between(*user.operands[::-1])
