"""Varies a probe: its dtypes, sizes and layouts, and the ops that feed it."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping
from random import Random
from typing import Any

import torch

from safecast.frameworks.torch.guard import probe_language
from safecast.frameworks.torch.hunt import templates, values
from safecast.frameworks.torch.hunt.builder import ProgramBuilder

# None changes the shape or the dtype.
_FEEDS = (
    "{x}.{clone|contiguous|detach|abs}()",
    "{x} {* 1|+ 0|+ 1|* 2}",
    "{x}.flip({a})",
    "{x}.transpose({a}, {b}).clone().transpose({a}, {b})",
    "{x}.unsqueeze({a}).squeeze({a})",
    "{x}[{:}:]",
    "torch.cat([{x}, {x}], {a})[{:}{n}:]",
)


def write_varied(builder: ProgramBuilder, probe: Mapping[str, Any], *, may_feed: bool) -> list[str]:
    """Gives its results. Raises if the variation is not valid."""
    chance, inputs = builder.chance, dict[str, Any]()
    probe_language.run(next(iter(probe.get("inputs") or [""])), inputs)
    text = "\n".join(line.strip() for line in probe["program"].splitlines())
    if chance.random() < 0.4:
        inputs = _retyped(chance, inputs)
    if chance.random() < 0.6:
        inputs, text = _resized(chance, inputs, text)
    if chance.random() < 0.15:
        inputs, text = _without_axis(chance, inputs, text)
    for name, value in inputs.items():
        if torch.is_tensor(value):
            given = builder.take(values.laid_out(chance, value.detach()))
            if may_feed and chance.random() < 0.25:
                given = templates.apply(builder, chance.choice(_FEEDS), given) or given
        else:
            given = builder.take(value)
        text = re.sub(rf"(?<![\w.]){name}\b(?!=[^=])", given, text)
    *lines, last = map(ast.unparse, ast.parse(text).body)
    for line in (*lines, f"returned = {last}"):
        builder.write(line)
    if torch.is_tensor(returned := builder.live["returned"]):
        return ["returned"]
    parts = [n for n, part in enumerate(returned) if torch.is_tensor(part)]
    for n in parts:
        builder.write(f"returned{n} = returned[{n}]")
    return [f"returned{n}" for n in parts]


def _retyped(chance: Random, inputs: dict[str, Any]) -> dict[str, Any]:
    """All that have the first one's dtype."""
    old = next((x.dtype for x in inputs.values() if torch.is_tensor(x)), None)
    new = getattr(torch, chance.choice(values.DTYPES))
    return {n: x.to(new) if getattr(x, "dtype", 0) == old else x for n, x in inputs.items()}


def _resized(chance: Random, inputs: dict[str, Any], text: str) -> tuple[dict[str, Any], str]:
    """All axes of one length, and at times that number in the text."""
    lengths = sorted({size for x in inputs.values() if torch.is_tensor(x) for size in x.shape})
    old, new = chance.choice(lengths or [0]), chance.choice(values.SIZES)

    def resized(x: Any) -> Any:
        for axis in range(x.dim() if torch.is_tensor(x) else 0):
            if x.shape[axis] == old:
                x = x.index_select(axis, torch.arange(new) % old)
        return x

    if chance.random() < 0.5:
        text = re.sub(rf"(?<![\w.]){old}(?![\w.])", str(new), text)
    return {name: resized(x) for name, x in inputs.items()}, text


def _without_axis(chance: Random, inputs: dict[str, Any], text: str) -> tuple[dict[str, Any], str]:
    """One rank lower, down to scalars: the inputs of one rank, and the shapes in the text."""
    rank = chance.choice([x.dim() for x in inputs.values() if torch.is_tensor(x)] or [0])
    lowered = {n: x[0] for n, x in inputs.items() if torch.is_tensor(x) and x.dim() == rank > 0}
    return inputs | lowered, re.sub(r"\b(full|ones|zeros)\(([(\[])\d+,? ?", r"\1(\2", text)
