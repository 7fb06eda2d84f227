"""The chance behind one program, and the operands that its steps share."""

from __future__ import annotations

import contextlib
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jax import lax

from safecast.frameworks.jax.hunt import values
from safecast.frameworks.jax.hunt.tracing import Feed, Tracer
from safecast.frameworks.jax.ir.dtypes import integer_range
from safecast.frameworks.jax.run.literals import Array, numpy_dtype
from safecast.table.vocabulary import DTYPES

T = TypeVar("T")
Move = Callable[["Draw", Tracer], Tracer]
"""Draws one step from an array. It may raise one of REFUSALS, as JAX does of an invalid one."""

REFUSALS = (TypeError, ValueError, IndexError, NotImplementedError, OverflowError)
MOST_ELEMENTS, MOST_AXES = 2**18, 8
_LARGEST_LITERAL = 5000
_TRIES, _DEEPEST = 30, 2
_FAMILIES = {
    ("float32",): 24,
    ("int32",): 12,
    ("int8", "uint8"): 14,
    ("bfloat16", "float16"): 12,
    ("float64",): 4,
    ("int16", "uint16", "uint32", "int64", "uint64"): 7,
    ("int4", "uint4"): 7,
    ("int2", "uint2"): 6,
    (*DTYPES["float8"], "float4_e2m1fn"): 7,
    ("complex64", "complex64", "complex128"): 4,
    ("bool",): 3,
}
_INDEX_DTYPES = {"int32": 10, "int64": 1, "uint8": 2, "int8": 2, "uint32": 1, "int16": 1}


class Draw(random.Random):
    """Keeps each program to a few dtypes and moves, so that rare neighbours meet."""

    def __init__(self, seed: str, feed: Feed, moves: Mapping[Move, int]) -> None:
        super().__init__(seed)
        self.feed = feed
        self.style = self.choice(values.STYLES)
        self.dtypes = [self.any_dtype(), self.any_dtype(), self.choice(("float32", "int32"))]
        self.earlier: list[Tracer] = []
        """The arrays that are in scope."""
        self.last_move: Move | None = None
        self._depth = 0
        self._moves = list(moves)
        self._weights = [weight * self.choice((1, 1, 1, 8)) for weight in moves.values()]

    def chance(self, share: float = 0.5) -> bool:
        return self.random() < share

    def weighted(self, options: Mapping[T, int]) -> T:
        return self.choices(list(options), list(options.values()))[0]

    def seldom(self, count: int, usual: T, *unusual: T) -> tuple[T, ...]:
        return tuple(self.choice(unusual) if self.chance(0.3) else usual for _ in range(count))

    def any_dtype(self) -> str:
        name = self.choice(self.weighted(_FAMILIES))
        return name if hasattr(jnp, name) else "float32"

    def axis(self, x: Tracer) -> int:
        return self.randrange(x.ndim)

    def axes(self, x: Tracer) -> list[int]:
        return sorted(self.sample(range(x.ndim), self.choice((1, 1, self.randint(1, x.ndim)))))

    def shape(self) -> list[int]:
        """Large ones are past the size at which XLA turns to libraries, with a vector's tail."""
        few = [self.choice((1, 2, 3, 4, 4, 5, 6, 8)) for _ in range(self.randint(1, 3))]
        shapes = {
            "small": few,
            "tail": [*few[1:], self.choice((15, 16, 17, 31, 33, 63, 65, 130, 200, 257, 300))],
            "large": [self.randint(64, 70), self.choice((64, 67, 128)), *few[2:]],
            "long": [*few[:1], self.choice((4096, 4099, 4099, 8200, 32769))],
            "deep": [self.choice((1, 2, 3, 4, 4, 5)) for _ in range(self.randint(4, 7))],
            "scalar": [],
        }
        kind = self.choices(list(shapes), (42, 17, 24, 8, 6, 3))[0]
        return self.sample(shapes[kind], len(shapes[kind]))

    def array(self, dtype: str, shape: Sequence[int], style: str = "") -> Array:
        if math.prod(shape) > MOST_ELEMENTS:
            raise ValueError(shape)
        return values.filled(dtype, shape, style or self.style, self.getrandbits(32))

    def fresh(self, dtype: str, shape: Sequence[int], known: float = 0.2) -> Tracer:
        """An input, or with the chance `known` a constant, which XLA may fold."""
        array = self.array(dtype, shape, self.choice((self.style, self.style, "small")))
        return self.given(array, known if array.size <= _LARGEST_LITERAL else 0)

    def given(self, array: Array, known: float) -> Tracer:
        # The copy makes it a tracer, so that NumPy does not fold it first.
        return lax.copy_p.bind(array) if self.chance(known) else self.feed(array)

    def number(self, dtype: str) -> Array:
        usual: Sequence[float] = (0, 0, 0, 1, 1, 2, 2, -1, 3, 4, -3, 7, 100, 0.5, 0.3)
        number = self.choice(values.edges(dtype) if self.chance(0.15) else usual)
        with np.errstate(all="ignore"):
            return np.array(number).astype(numpy_dtype(dtype))

    def operand(self, x: Tracer) -> Tracer:
        """Another array of the same type."""
        dtype, shape = x.dtype.name, x.shape
        alike = [y for y in self.earlier if (y.dtype, y.shape) == (x.dtype, shape)]
        kind = self.choices(range(7), (6, 6, 3, 3, 2, 1, 1) if x.ndim else (3, 3, 1, 1, 0, 0, 0))[0]
        if kind == 0:
            return lax.full(shape, self.number(dtype), x.dtype)
        if kind == 1:
            return self.fresh(dtype, shape)
        if kind in (2, 3):
            return x if kind == 2 else self.choice(alike or [x])
        if kind == 4:
            kept = self.axes(x)[self.randint(0, 1) :]
            return lax.broadcast_in_dim(self.fresh(dtype, [shape[n] for n in kept]), shape, kept)
        axis = self.axis(x)
        return lax.rev(x, [axis]) if kind == 5 else lax.broadcasted_iota(x.dtype, shape, axis)

    def index_dtype(self) -> str:
        return self.weighted(_INDEX_DTYPES)

    def indices(self, numbers: object, dtype: str) -> Tracer:
        least, most = integer_range(dtype)
        return self.given(np.clip(np.array(numbers), least, most).astype(dtype), 0.4)

    def step(self, x: Tracer, among: Sequence[Move] = (), keep_type: bool = False) -> Tracer:
        """Gives `x` itself if nothing fits."""
        for _ in range(_TRIES):
            move = self.choice(among) if among else self.choices(self._moves, self._weights)[0]
            with contextlib.suppress(*REFUSALS):
                y = move(self, x)
                if keep_type and y.shape == x.shape and y is not x:
                    y = lax.convert_element_type(y, x.dtype)
                elif keep_type:
                    continue
                if 0 < y.size <= MOST_ELEMENTS and y.ndim <= MOST_AXES:
                    self.last_move = move
                    self.earlier.append(y)
                    return y
        return x

    def steps(self, x: Tracer, keep_type: bool = False) -> Tracer:
        """One or two, as the body of a loop, a branch or a transformation."""
        with self.scope():
            for _ in range(self.randint(1, 2)):
                x = self.step(x, keep_type=keep_type)
        return x

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        if self._depth == _DEEPEST:
            raise ValueError("nested too deeply")
        count, self._depth = len(self.earlier), self._depth + 1
        try:
            yield
        finally:
            self._depth -= 1
            del self.earlier[count:]
