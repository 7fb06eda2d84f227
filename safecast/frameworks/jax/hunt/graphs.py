"""Random graphs that reach what an optimiser rewrites."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from jax import lax

from safecast.frameworks.jax.hunt import arithmetic, control, folds, indexing
from safecast.frameworks.jax.hunt.draw import Draw, Move
from safecast.frameworks.jax.hunt.tracing import Feed, Tracer
from safecast.frameworks.jax.run.literals import numpy_dtype

MOVES: Mapping[Move, int] = {
    arithmetic.unary: 9,
    arithmetic.binary: 16,
    arithmetic.compare: 6,
    arithmetic.clamp: 2,
    arithmetic.convert: 8,
    arithmetic.disguise: 2,
    arithmetic.idle_fold: 1,
    arithmetic.late_constant: 1,
    indexing.part: 6,
    indexing.update: 5,
    indexing.pad: 4,
    indexing.reshape: 4,
    indexing.rearrange: 4,
    indexing.broadcast: 2,
    indexing.join: 3,
    indexing.gather: 3,
    indexing.scatter: 4,
    folds.reduce: 9,
    folds.running: 1,
    folds.window: 5,
    folds.unpool: 1,
    folds.convolve: 3,
    folds.dot: 5,
    folds.sort: 2,
    folds.fourier: 1,
    control.loop: 3,
    control.scan: 2,
    control.branch: 1,
    control.gradient: 4,
    control.batch: 2,
}
# A simplifier merges these neighbours, so they come more often than by chance.
_SEQUELS: Mapping[Move | None, Sequence[Move]] = {
    arithmetic.unary: (arithmetic.compare, arithmetic.unary, folds.reduce),
    arithmetic.binary: (arithmetic.compare, arithmetic.unary, arithmetic.convert, folds.reduce),
    arithmetic.convert: (arithmetic.convert, arithmetic.compare, folds.reduce, folds.dot),
    arithmetic.late_constant: (arithmetic.binary, arithmetic.unary),
    indexing.part: (indexing.part, indexing.pad),
    indexing.update: (indexing.reshape, indexing.part),
    indexing.pad: (folds.window, folds.window, folds.convolve, indexing.part, indexing.pad),
    indexing.reshape: (indexing.rearrange, folds.reduce),
    indexing.rearrange: (indexing.reshape, indexing.part, folds.dot),
    indexing.broadcast: (folds.reduce, indexing.part, folds.dot),
    indexing.join: (indexing.part, folds.reduce, folds.dot),
    indexing.scatter: (indexing.rearrange, arithmetic.binary),
    folds.dot: (folds.reduce, arithmetic.binary, arithmetic.unary, indexing.part),
    folds.reduce: (folds.reduce, arithmetic.binary),
}


def graph(draw: Draw) -> list[Tracer]:
    dtype, shape = draw.dtypes[0], draw.shape()
    if shape and draw.chance(0.06):
        x = lax.broadcasted_iota(numpy_dtype(dtype), shape, draw.randrange(len(shape)))
    else:
        x = draw.fresh(dtype, shape, known=0.15)
    return grown(draw, x, draw.randint(2, 6))


def chain(seed: str, dtype: str, feed: Feed) -> list[Tracer]:
    """For `conform`: moves that round little, on small numbers of one dtype."""
    modules = (control.__name__, folds.__name__, indexing.__name__)
    moves = {m: n for m, n in MOVES.items() if m.__module__ in modules or m is arithmetic.binary}
    draw = Draw(seed, feed, moves)
    draw.style, draw.dtypes = "small", [dtype]
    return graph(draw)[:1]


def grown(draw: Draw, x: Tracer, count: int) -> list[Tracer]:
    """The results after that many moves. A second one keeps a value alive, which changes fusion."""
    draw.earlier.append(x)
    for _ in range(count):
        sequels = _SEQUELS.get(draw.last_move, ()) if draw.chance(0.45) else ()
        x = draw.step(x, sequels)
    return [x, draw.choice(draw.earlier)] if draw.chance(0.2) else [x]
