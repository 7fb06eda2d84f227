"""Puts a failing program on fewer devices, and splits fewer of its tensors."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from safecast.diagnose.shrink import Shrinker
from safecast.frameworks.jax.run.program import BlockCase, Value
from safecast.frameworks.jax.run.sharding import Split


def leave_the_mesh(shrinker: Shrinker) -> None:
    if shrinker.case.program.mesh:
        shrinker.attempt(replace(shrinker.case, program=shrinker.case.program.on_one_device()))


def shrink_mesh(shrinker: Shrinker) -> None:
    leave_the_mesh(shrinker)
    shrinker.repeat(_smaller_meshes)
    shrinker.repeat(_fewer_splits)


def _smaller_meshes(case: BlockCase) -> Iterator[BlockCase]:
    mesh = case.program.mesh
    changes: list[Callable[[Split], Split]] = []
    if len(mesh) > 1:
        changes += (functools.partial(_without_axis, axis) for axis in range(len(mesh)))
        changes.append(_merged)
    for axis, size in enumerate(mesh):
        smaller = ((*mesh[:axis], n, *mesh[axis + 1 :]) for n in (2, 3, 4) if n < size)
        changes += (functools.partial(replace, mesh=own) for own in smaller)
    return (replace(case, program=case.program.with_splits(change)) for change in changes)


def _without_axis(gone: int, split: Split) -> Split:
    axes = tuple(tuple(a - (a > gone) for a in own if a != gone) for own in split.axes)
    return Split(split.mesh[:gone] + split.mesh[gone + 1 :], axes)


def _merged(split: Split) -> Split:
    first = next((dimension for dimension, own in enumerate(split.axes) if own), None)
    axes = tuple((0,) * (dimension == first) for dimension in range(len(split.axes)))
    return Split((math.prod(split.mesh),), axes)


def _fewer_splits(case: BlockCase) -> Iterator[BlockCase]:
    def unsplit(param: Value, split: Split) -> BlockCase:
        whole = Value(param.type, Split(split.mesh))
        return replace(case, program=case.program.mapped(lambda v: whole if v is param else v))

    return (unsplit(p, p.split) for p in case.program.params if p.split and any(p.split.axes))
