"""Draws a case from one of the hunt's sources. At times it is split over devices."""

from __future__ import annotations

import functools
import itertools
import random
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax

from safecast.frameworks.jax.hunt import graphs, models
from safecast.frameworks.jax.hunt.draw import MOST_ELEMENTS, Draw
from safecast.frameworks.jax.hunt.mutations import mutant
from safecast.frameworks.jax.hunt.tracing import Feed, Tracer, trace
from safecast.frameworks.jax.run.program import BlockCase, Value, constraint
from safecast.frameworks.jax.run.sharding import Split

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_platforms", "cpu")

_TRIES, _MOST_OPS = 12, 150
_SHARDED_SHARE, _CALLED_SHARE = 0.1, 0.2


def draw(source: str, seed: str, probe: Mapping[str, Any] | None = None) -> tuple[BlockCase, str]:
    """Gives the name of a model's fragment too."""
    chance, problem = random.Random(f"whole {seed}"), ""
    fragment = chance.choice(models.FRAGMENTS) if source == "models" else None

    def function(own_seed: str, feed: Feed) -> list[Tracer]:
        drawn = Draw(own_seed, feed, graphs.MOVES)
        return models.model(drawn, fragment) if fragment else graphs.graph(drawn)

    for own in (f"{seed} {attempt}" for attempt in range(_TRIES)):
        try:
            case = mutant(own, probe) if probe else trace(functools.partial(function, own))[0]
        except Exception as error:  # JAX refuses some programs only when it lowers them
            problem = f"{type(error).__name__}: {error}"
            continue
        largest = max((v.type.size for op in case.program.walk() for v in op.results), default=0)
        if 0 < case.program.op_count() <= _MOST_OPS and largest <= 4 * MOST_ELEMENTS:
            break
    else:
        raise ValueError(f"no valid program was drawn ({problem})")
    if chance.random() < (0.8 if probe and "devices" in probe else _SHARDED_SHARE):
        case = _sharded(chance, case)
    if chance.random() < _CALLED_SHARE:
        case = replace(case, program=case.program.with_calls())
    return case, fragment.__name__ if fragment else ""


def _sharded(chance: random.Random, case: BlockCase) -> BlockCase:
    """The inputs are split evenly. A result may be split unevenly."""
    mesh = chance.choice(((2,), (4,), (2, 2)))

    def split(value: Value) -> Split:
        rank = len(value.type.shape)
        homes = [chance.randrange(rank + 1 if chance.random() < 0.2 else rank or 1) for _ in mesh]
        axes = (itertools.compress(range(len(mesh)), (n == d for n in homes)) for d in range(rank))
        return Split(mesh, tuple(map(tuple, axes)))

    params = {p: Value(p.type, split(p).fitted(p.type.shape)) for p in case.program.params}
    program = case.program.mapped(lambda value: params.get(value, value))
    if params and chance.random() < 0.6:
        last = constraint(program.results[0], split(program.results[0]), None)
        results = (*last.results, *program.results[1:])
        program = replace(program, ops=(*program.ops, last), results=results)
    return replace(case, program=program)
