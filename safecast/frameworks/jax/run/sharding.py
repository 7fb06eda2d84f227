"""How a tensor is split over devices. Axes have numbers, so no name of the user's gets in."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

AXIS_NAMES = "xyzuvwabcdefgh"
MESH_SYMBOL = "recorded_mesh"


@dataclass(frozen=True)
class Split:
    mesh: tuple[int, ...]
    """The number of devices along each of the mesh's axes."""
    axes: tuple[tuple[int, ...], ...] = ()
    """For each dimension of the tensor, the mesh's axes that split it, outermost first."""

    def parts(self, axes: Sequence[int]) -> int:
        return math.prod(self.mesh[axis] for axis in axes)

    def fitted(self, shape: Sequence[int]) -> Split:
        """JAX takes no argument whose parts are uneven."""
        padded = zip([*self.axes, *[()] * len(shape)], shape, strict=False)
        return Split(self.mesh, tuple(() if n % self.parts(own) else own for own, n in padded))

    def inherited(self, own_shape: Sequence[int], shape: Sequence[int]) -> Split:
        """A guess at how the compiler splits a tensor of `shape` that is made from this one."""
        if len(shape) == len(own_shape) and (
            shape == own_shape or sorted(shape) != sorted(own_shape)
        ):
            return self.fitted(shape)
        by_size = {n: own for n, own in zip(own_shape, self.axes, strict=False) if own}
        return Split(self.mesh, tuple(by_size.pop(n, ()) for n in shape))

    @property
    def names(self) -> list[tuple[str, ...]]:
        return [tuple(AXIS_NAMES[axis] for axis in own) for own in self.axes]

    def attribute(self) -> str:
        dimensions = (", ".join(f'"{name}"' for name in own) for own in self.names)
        return f"#sdy.sharding<@{MESH_SYMBOL}, [{', '.join(f'{{{d}}}' for d in dimensions)}]>"


def mesh_text(mesh: Sequence[int]) -> str:
    axes = ", ".join(f'"{name}"={size}' for name, size in zip(AXIS_NAMES, mesh, strict=False))
    return f"sdy.mesh @{MESH_SYMBOL} = <[{axes}]>"


def parse_mesh(text: str) -> dict[str, int]:
    return {name: int(size) for name, size in re.findall(r'"([^"]*)"=(\d+)', text)}


def parse_splits(text: str, meshes: Mapping[str, Mapping[str, int]]) -> list[Split | None]:
    """Of each Shardy sharding in the text. None for one that is left open, or is on one device."""
    splits: list[Split | None] = []
    for symbol, dimensions in re.findall(r"<@([\w.]+), \[(.*?)\]", text):
        mesh = meshes.get(symbol, {})
        if math.prod(mesh.values()) < 2 or "?" in dimensions or ":(" in dimensions:
            splits.append(None)
        else:
            named = (re.findall(r'"([^"]*)"', own) for own in re.findall(r"{(.*?)}", dimensions))
            axes = tuple(tuple(map(list(mesh).index, own)) for own in named)
            splits.append(Split(tuple(mesh.values()), axes))
    return splits
