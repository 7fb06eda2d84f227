"""Fills the holes of a template, and adds its lines to a builder.

| hole | filled with |
|---|---|
| `{x}` | the operand |
| `{y}` | anew each time, a tensor that broadcasts with it |
| `{a}`, `{b}` | two of its axes |
| `{n}`, `{k}` | the length of axis a, and a number from 1 to that |
| `{S}`, `{S[-1]}` | its sizes; any expression of S, n and k may follow an `=`, as in `{=n - k}` |
| `{K}` | its sizes, with k in place of n |
| `{:}` | the slices before axis a |
| `{i}`, `{I}` | k places on axis a: as a vector, and as a tensor of the sizes K |
| `{new 3, 4}` | a new input of those sizes, in its dtype |
| `{c}`, `{t}`, `{m}` | a number, a dtype, and a size |
| `{p|q}` | one of them |

Lines are parted by `;`. The last gives the result, and `u`, `v` and `w` are the template's own.
"""

from __future__ import annotations

import re
from typing import Any

import torch

from safecast.frameworks.torch.hunt import values
from safecast.frameworks.torch.hunt.builder import ProgramBuilder

_HOLE = re.compile(r"\{([^{}]*)\}")
_OWN_NAME = re.compile(r"\b[uvw]\b")
_ASSIGNMENT = re.compile(r"\w+(\[.*\])? = ")
_WHOLE = ("0", "1", "1", "-1", "2", "2", "3", "7", "100", "True", "False")
_FRACTIONS = ("0.0", "-0.0", "1.0", "0.5", "0.1", "-2.5", "7.0", "1e-3", "1e4")


class Holes:
    def __init__(self, builder: ProgramBuilder, operand: str) -> None:
        self._builder, self._chance, self._x = builder, builder.chance, builder.live[operand]
        shape = list(self._x.shape) or [1]
        a, b = self._chance.sample(range(len(shape)), 2) if len(shape) > 1 else (0, 0)
        n, k = shape[a], self._chance.randint(1, shape[a])
        self._numbers: dict[str, Any] = {"S": shape, "n": n, "k": k, "a": a, "b": b}
        self._numbers |= {"K": [*shape[:a], k, *shape[a + 1 :]]}
        self._numbers |= {"m": self._chance.choice(values.SIZES[:-6])}
        self._words = {"x": operand, ":": ":, " * a}

    def filled(self, template: str) -> str:
        while _HOLE.search(template):
            template = _HOLE.sub(lambda hole: self._fill(hole[1]), template)
        return template

    def _fill(self, hole: str) -> str:
        chance = self._chance
        if "|" in hole:
            return chance.choice(hole.split("|"))
        if hole.startswith("new"):
            return self._builder.new([int(n) for n in re.findall(r"\d+", hole)], self._x.dtype)
        if hole in ("i", "I"):
            return self._places(is_vector=hole == "i")
        if hole == "y":
            return self._partner()
        if hole == "c":
            is_whole = chance.random() < (0.3 if self._x.is_floating_point() else 0.9)
            return chance.choice(_WHOLE if is_whole else _FRACTIONS)
        if hole == "t":
            return chance.choice(values.DTYPES)
        if hole in self._words:
            return self._words[hole]
        value = eval(hole.removeprefix("="), dict(self._numbers))  # only this package's own text
        return ", ".join(map(str, value)) if isinstance(value, list) else str(value)

    def _places(self, is_vector: bool) -> str:
        numbers = self._numbers
        generator = torch.Generator().manual_seed(self._chance.getrandbits(32))
        shape, axis = ([numbers["n"]], 0) if is_vector else (numbers["S"], numbers["a"])
        order = torch.rand(shape, generator=generator).argsort(axis)
        return self._builder.take(order.narrow(axis, 0, numbers["k"]).contiguous())

    def _partner(self) -> str:
        builder, chance, x = self._builder, self._chance, self._x
        alike = [name for name in builder.tensors if builder.live[name].shape == x.shape]
        if chance.random() < 0.5:
            return chance.choice(alike)
        shape = [size if chance.random() < 0.85 else 1 for size in x.shape]
        dtype = x.dtype if chance.random() < 0.85 else getattr(torch, chance.choice(values.DTYPES))
        return builder.new(shape[chance.choice((0, 0, 0, 1)) :], dtype)


def apply(builder: ProgramBuilder, template: str, operand: str) -> str | None:
    """The name of its result, or None if it does not suit the operand."""
    with builder.trying():
        result = f"t{len(builder.lines)}"
        text = _OWN_NAME.sub(lambda name: result + name[0], template)
        *lines, last = Holes(builder, operand).filled(text).split("; ")
        for line in lines:
            builder.write(line)
        if _ASSIGNMENT.match(last):
            builder.write(last)
            return operand
        builder.write(f"{result} = {last}")
        if not torch.is_tensor(builder.live[result]):
            raise TypeError("it gives no tensor")
        return result
    return None
