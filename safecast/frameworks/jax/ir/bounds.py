"""How large and how small a value's finite elements can be, whatever the program's inputs."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import ml_dtypes
import numpy as np

from safecast.frameworks.jax.ir.dtypes import integer_range, is_float, is_integer
from safecast.frameworks.jax.ir.inlined import EITHER, Node
from safecast.frameworks.jax.ir.ops import body_ops, float_elements, name_of, splat_value
from safecast.frameworks.jax.vocabulary import MOVEMENT

_DEPTH = 16
_LONGEST_CONSTANT = 4096
_CHOOSING = frozenset((*MOVEMENT, EITHER, "clamp", "optimization_barrier", "select"))
_WITHIN_ONE = ("cosine", "erf", "sign", "sine", "tanh")
_AROUND_A_MAXIMUM = (*_CHOOSING, "convert", "maximum")


class Bounds(NamedTuple):
    low: float
    high: float
    least: float = 0.0
    """No element but 0 is smaller in size."""

    @property
    def greatest(self) -> float:
        return max(-self.low, self.high)


@functools.cache
def limits_of(dtype: str) -> Bounds:
    """Subnormal numbers are left out, since XLA flushes them."""
    if is_float(dtype):
        limits = ml_dtypes.finfo(dtype)
        return Bounds(-float(limits.max), float(limits.max), float(limits.smallest_normal))
    if is_integer(dtype):
        return Bounds(*integer_range(dtype), 1)
    return Bounds(0, 1, 1) if dtype == "bool" else Bounds(-math.inf, math.inf)


class Estimator:
    def __init__(self) -> None:
        self._known: dict[Node, Bounds] = {}

    def bounds(self, node: Node) -> Bounds:
        """Operands come first, by a loop: a program is deeper than Python's stack."""
        pending = [node]
        while node not in self._known:
            if unknown := [x for x in pending[-1].operands if x not in self._known]:
                pending += unknown
            elif (last := pending.pop()) not in self._known:
                self._known[last] = self._within_limits(last)
        return self._known[node]

    def _within_limits(self, node: Node) -> Bounds:
        limits = limits_of(node.type.dtype)
        found = self._estimate(node) or limits
        if not is_float(node.type.dtype) and (found.low < limits.low or found.high > limits.high):
            found = limits  # it wraps around
        low, high = max(found.low, limits.low), min(found.high, limits.high)
        return Bounds(low, high, max(found.least, limits.least, low, -high))

    def _estimate(self, node: Node) -> Bounds | None:
        name = node.name
        if name == "constant":
            return _of_constant(node)
        if name == "iota":
            return Bounds(0, max(node.type.shape), 1)
        if name in _WITHIN_ONE or name == "logistic":
            return Bounds(-1 if name in _WITHIN_ONE else 0, 1)
        if name in _CHOOSING:
            same = (x for x in node.operands if x.type.dtype == node.type.dtype)
            return _hull(self._known[x] for x in same)
        if name == "reduce" and len(node.operands) == 2:
            return _reduced(node, *(self._known[x] for x in node.operands))
        if len(node.operands) == 1:
            return _unary(name, self._known[node.operands[0]])
        if len(node.operands) != 2:
            return None
        left, right = (self._known[x] for x in node.operands)
        if name == "subtract" and _is_maximum(node.operands[1], _DEPTH):
            return Bounds(-math.inf, 0)  # as in a softmax
        if name == "multiply" and node.operands[0] is node.operands[1]:
            return _unary("square", left)
        if name == "power" and node.type.size == 1 and 0 < left.low == left.high < 1:
            return Bounds(0, 1)  # a decay, as in Adam, whose count of steps is not negative
        return _binary(name, left, right, node.type.dtype)


def _of_constant(node: Node) -> Bounds | None:
    if (value := splat_value(node.op)) is not None:
        elements = np.array([value], float)
    elif is_float(node.type.dtype) and node.type.size <= _LONGEST_CONSTANT:
        elements = float_elements(node.op)
    else:
        return None
    finite = elements[np.isfinite(elements)]
    if not finite.size:
        return None
    least = np.abs(finite[finite != 0]).min(initial=math.inf)
    return Bounds(float(finite.min()), float(finite.max()), float(least))


def _hull(parts: Iterable[Bounds]) -> Bounds:
    lows, highs, leasts = zip(*parts, strict=True)
    return Bounds(min(lows), max(highs), min(leasts))


def _is_maximum(node: Node, depth: int) -> bool:
    if node.name == "reduce":
        return _reducer(node) == "maximum"
    sources = node.operands if depth and node.name in _AROUND_A_MAXIMUM else ()
    return any(_is_maximum(x, depth - 1) for x in sources if x.type.dtype != "bool")


def _reducer(node: Node) -> str:
    *computing, _ = body_ops(node.op.regions[0])
    return name_of(computing[0]) if len(computing) == 1 else ""


def _reduced(node: Node, x: Bounds, start: Bounds) -> Bounds | None:
    if (reducer := _reducer(node)) in ("maximum", "minimum"):
        is_idle = node.operands[1].name == "constant" and _of_constant(node.operands[1]) is None
        return x if is_idle else _hull([x, start])
    if reducer != "add":
        return None
    count = max(node.operands[0].type.size // max(node.type.size, 1), 1)
    least = min(x.least, start.least) if min(x.low, start.low) >= 0 else 0
    return Bounds(x.low * count + start.low, x.high * count + start.high, least)


def _unary(name: str, x: Bounds) -> Bounds | None:
    nearest = max(x.low, -x.high, 0)
    match name:
        case "convert":
            return x
        case "negate":
            return Bounds(-x.high, -x.low, x.least)
        case "abs":
            return Bounds(nearest, x.greatest, x.least)
        case "square":
            return Bounds(nearest * nearest, x.greatest * x.greatest, x.least * x.least)
        case "sqrt":
            return Bounds(math.sqrt(max(x.low, 0)), math.sqrt(x.greatest), math.sqrt(x.least))
        case "rsqrt" if x.least and x.greatest:
            return Bounds(0, x.least**-0.5, x.greatest**-0.5)
        case "exponential":
            return Bounds(_exp(x.low), _exp(x.high))
        case "log" if x.least and x.high > 0:
            return Bounds(math.log(x.least), math.log(x.high))
    return None


def _binary(name: str, x: Bounds, y: Bounds, dtype: str) -> Bounds | None:
    match name:
        case "maximum":
            return Bounds(max(x.low, y.low), max(x.high, y.high), min(x.least, y.least))
        case "minimum":
            return Bounds(min(x.low, y.low), min(x.high, y.high), min(x.least, y.least))
        case "subtract":
            return _binary("add", x, Bounds(-y.high, -y.low, y.least), dtype)
        case "add":
            # What is left of a sum is a multiple of the last place of either term.
            place = float(ml_dtypes.finfo(dtype).eps) / 4 if is_float(dtype) else 0
            apart = [term.least * place for term in (x, y) if term.low > 0 or term.high < 0]
            return Bounds(x.low + y.low, x.high + y.high, max(apart, default=0))
        case "multiply":
            ends = [a * b if a and b else 0 for a in x[:2] for b in y[:2]]
            return Bounds(min(ends), max(ends), x.least * y.least if x.least and y.least else 0)
        case "divide" if y.least and y.greatest:
            inverse = Bounds(0 if y.low >= 0 else -1 / y.least, 1 / y.least, 1 / y.greatest)
            return _binary("multiply", x, inverse, dtype)
        case "power" if x.low > 0:
            powers = [math.log(a) * b if a != 1 else 0 for a in x[:2] for b in y[:2]]
            return Bounds(_exp(min(powers)), _exp(max(powers)))
    return None


def _exp(x: float) -> float:
    return math.exp(x) if x < 709 else math.inf
