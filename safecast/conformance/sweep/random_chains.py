"""Draws a program for `reference.chains` from a seed."""

from __future__ import annotations

import math
import random
from typing import Any

import numpy as np

from safecast.conformance.reference import chains
from safecast.conformance.reference.chains import Chain, Step
from safecast.conformance.reference.formats import Array, Format

CHAIN_DTYPES = ("int32", "float32", "uint8", "float32", "int64", "int8", "float64")

_MAX_SIZE, _MAX_RANK = 40_000, 4
# float32 holds any partial sum of _MAX_SIZE such values, even doubled by a weight.
_MAX_FLOAT = 200
_TESTS = ("lt", "le", "gt", "ge", "eq", "ne")


def random_chain(format: Format, seed: int) -> tuple[Array, Chain]:
    """The input and the steps."""
    draw = _Draw(seed)
    shape = [draw.randint(2, 6) for _ in range(draw.randint(1, 3))]
    if draw.random() < 0.25:  # past the size at which XLA turns to libraries
        shape = [draw.randint(64, 70), draw.randint(64, 70), *shape[2:]]
    values = np.random.default_rng(seed).integers(max(-4, int(format.min)), 10, shape)
    start = values.astype(format.dtype)
    return start, draw.chain(start, draw.randint(2, 5))


def _is_tame(x: Array) -> bool:
    small = x.dtype.kind != "f" or bool((np.abs(x) <= _MAX_FLOAT).all())
    return small and 0 < x.size <= _MAX_SIZE and 0 < x.ndim <= _MAX_RANK


class _Draw(random.Random):
    """Each method that takes `x` draws something that is valid for that array."""

    def chain(self, x: Array, length: int) -> Chain:
        steps: list[Step] = []
        while len(steps) < length:
            step = self.step(x, after=steps[-1].name if steps else "")
            result = chains.run((step,), x)
            if _is_tame(result):
                steps.append(step)
                x = result
        return tuple(steps)

    def step(self, x: Array, after: str) -> Step:
        # A simplifier merges these neighbours, so they come more often than by chance.
        sequels = {
            "dynamic_slice": self.part,
            "slice": self.part,
            "pad": self.window,
            "update": self.rearranged,
            "assign": self.choice((self.rearranged, self.same_shape)),
            "dot": self.contracted,
        }
        if after in sequels and self.flip():
            return sequels[after](x)
        kinds = [self.part, self.pad, self.window, self.rearranged, self.same_shape] * 2
        return self.choice([*kinds, self.contracted, self.control_flow, self.update, self.update])(
            x
        )

    def flip(self) -> bool:
        return self.random() < 0.5

    def axis(self, x: Array) -> int:
        return self.randrange(x.ndim)

    def seldom(self, count: int, usual: int, *unusual: int) -> tuple[int, ...]:
        return tuple(self.choice(unusual) if self.random() < 0.3 else usual for _ in range(count))

    def starts(self, x: Array, sizes: tuple[int, ...], overshoot: int) -> tuple[int, ...]:
        spans = (n - size + overshoot for n, size in zip(x.shape, sizes, strict=True))
        return tuple(self.randint(0, span) for span in spans)

    def part(self, x: Array) -> Step:
        sizes = tuple(max(1, n - self.choice((0, 0, 1, 1, 2, n - 1))) for n in x.shape)
        if self.random() < 0.6:
            return Step("dynamic_slice", (self.starts(x, sizes, 2), sizes, self.flip()))
        starts = self.starts(x, sizes, 0)
        limits = tuple(start + size for start, size in zip(starts, sizes, strict=True))
        return Step("slice", (starts, limits, self.seldom(x.ndim, 1, 1, 2, 3)))

    def update(self, x: Array) -> Step:
        source: Chain = (self.part(x),)
        patch = chains.run(source, x)
        source += self.choice(((), (), (Step("full", (7,)),), (self.elementwise(patch),)))
        name, overshoot = self.choice((("update", 1), ("assign", 0)))
        return Step(name, (source, self.starts(x, patch.shape, overshoot), self.flip()))

    def pad(self, x: Array) -> Step:
        # At most one end is cropped, and by one element, so no length goes below zero.
        ends = ((0, 0), (0, 0), (1, 0), (0, 2), (1, 1), (-1, 0), (0, -1), (-1, 2), (1, -1))
        config = tuple((*self.choice(ends), gap) for gap in self.seldom(x.ndim, 0, 1, 2))
        return Step("pad", (self.choice((0, 0, 5)), config))

    def window(self, x: Array) -> Step:
        if x.ndim > 1 and self.random() < 0.4:
            return Step("convolve", (self.choice((1, 3, 8)), *self.geometry(x.ndim - 1, True)))
        return Step("window", (self.choice(("sum", "max")), *self.geometry(x.ndim, False)))

    def geometry(self, rank: int, may_crop: bool) -> tuple[Any, ...]:
        ends = [(0, 0), (1, 0), (0, 1), (1, 1), (2, 1), *[(-1, 1), (0, -1)] * may_crop]
        if self.random() < 0.3:
            ends = [(0, 0)]
        return (
            tuple(self.choice((1, 1, 2, 2, 3)) for _ in range(rank)),
            self.seldom(rank, 1, 2),
            tuple(self.choice(ends) for _ in range(rank)),
            self.seldom(rank, 1, 2),
            self.seldom(rank, 1, 1, 2),
        )

    def rearranged(self, x: Array) -> Step:
        axis, cut = self.axis(x), self.randint(0, x.ndim)
        before, after = x.shape[:cut], x.shape[cut:]
        shapes = ((*before, 1, *after), (math.prod(after), math.prod(before)), (x.size,))
        picks = tuple(self.randint(0, x.shape[axis]) for _ in range(self.randint(1, 4)))
        return self.choice(
            (
                Step("reshape", (self.choice(shapes),)),
                Step("reshape", (shapes[0],)),
                Step("transpose", (tuple(self.sample(range(x.ndim), x.ndim)),)),
                Step("broadcast", (cut, self.randint(2, 3))),
                Step("concatenate", (axis, *self.sample([(), (self.same_shape(x),)], 2))),
                Step("take", (axis, picks, self.flip())),
            )
        )

    def contracted(self, x: Array) -> Step:
        if x.shape[-1] < 1000 and self.random() < 0.3:
            return Step("dot", (self.choice((1, 3, 8)),))
        if x.dtype.kind != "f" and self.random() < 0.2:
            return Step("convert", (self.choice(("int8", "uint8", "int16", "uint32", "int64")),))
        return Step("reduce", (self.choice(("sum", "max", "min")), self.axis(x)))

    def same_shape(self, x: Array) -> Step:
        axis = self.axis(x)
        rows = tuple(self.randrange(x.shape[axis]) for _ in range(min(3, x.shape[axis])))
        others = (
            Step("reverse", (axis,)),
            Step("reverse", (axis,)),
            Step(self.choice(("cumsum", "sort")), (axis,)),
            Step("scatter_add", (axis, rows, self.flip())),
        )
        return self.choice((self.elementwise(x), self.update(x), self.choice(others)))

    def elementwise(self, x: Array) -> Step:
        if self.random() < 0.25:
            return Step("where", (self.choice(_TESTS), self.operand(x), self.operand(x)))
        names = ("add", "subtract", "multiply", "maximum", "minimum")
        return Step("combine", (self.choice(names), self.operand(x)))

    def operand(self, x: Array) -> Chain:
        options = (
            Step("full", (self.choice((0, 1, 2, 3, 100)),)),
            Step("weights"),
            Step("iota", (self.axis(x),)),
            Step("reverse", (self.axis(x),)),
        )
        return (self.choice(options),)

    def control_flow(self, x: Array) -> Step:
        def body(of: Array) -> Chain:
            return tuple(self.same_shape(of) for _ in range(self.randint(1, 2)))

        kind = self.choice(("loop", "loop", "loop", "scan", "cond"))
        if kind == "cond":
            return Step("cond", (2, body(x), body(x)))
        if kind == "scan" and x.ndim > 1 and len(x) < 100:
            return Step("scan", (self.flip(), body(x[0])))
        start, stride = self.randint(-1, 2), self.choice((1, 1, 2, 3, -1, -2))
        test = self.choice(("lt", "le") if stride > 0 else ("gt", "ge"))
        bound = start + self.randint(0, 4) * (1 if stride > 0 else -1)
        return Step("loop", (start, test, bound, stride, self.flip(), body(x)))
