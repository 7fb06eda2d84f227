"""Random graphs, fragments of models and variations of probes."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Mapping
from random import Random
from typing import Any

import torch

from safecast._errors import Inconclusive
from safecast.frameworks.torch.hunt import moves, mutations, templates, values
from safecast.frameworks.torch.hunt.builder import ProgramBuilder
from safecast.frameworks.torch.run.program import TorchCase

_TRIES = 50
_KERNEL_SHARE = 0.3


def draw(source: str, seed: str, probe: Mapping[str, Any] | None) -> tuple[TorchCase, str]:
    """With the name of the fragment, if it is one."""
    chance = Random(f"{source} {seed}")
    is_kernel = chance.random() < _KERNEL_SHARE
    torch.set_num_threads(1)
    for _ in range(_TRIES):
        with contextlib.suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if probe:
                return _variation(chance, probe), ""
            if source == "models":
                return _fragment(chance)
            return (_kernel if is_kernel else _graph)(chance), ""
    raise Inconclusive("no valid program was drawn")


def _settings(chance: Random) -> dict[str, Any]:
    return {"is_dynamic": chance.random() < 0.15, "threads": chance.choice((1, 1, 2))}


def _grow(builder: ProgramBuilder, count: int, *, may_branch: bool = True) -> None:
    """Mostly from the last result, so that chains form which a compiler can fuse."""
    chance, last = builder.chance, builder.tensors[-1]
    for _ in range(count):
        if may_branch and (chance.random() < 0.3 or builder.live[last].numel() == 1):
            last = chance.choice(builder.tensors)
        (group,) = chance.choices(moves.GROUPS, moves.SHARES)
        tries = (templates.apply(builder, chance.choice(group), last) for _ in range(4))
        last = next(filter(None, tries), last)


def _graph(chance: Random) -> TorchCase:
    builder = ProgramBuilder(
        chance, is_wild=chance.random() < 0.3, has_gradients=chance.random() < 0.25
    )
    for _ in range(chance.choice((1, 2, 2))):
        dtype = chance.choice(values.FLOATS if builder.has_gradients else values.DTYPES)
        builder.new(values.shape(chance), getattr(torch, dtype))
    # A compile takes about as long for a dozen ops as for one.
    _grow(builder, chance.randint(6, 14))
    return builder.case(chance.choices(builder.tensors, k=1), **_settings(chance))


def _kernel(chance: Random) -> TorchCase:
    """One op, uncompiled."""
    builder = ProgramBuilder(chance, is_wild=chance.random() < 0.7, has_gradients=False)
    dtype = getattr(torch, chance.choice(("float32", "float32", "bfloat16", "float16")))
    template = chance.choice([*moves.POINTWISE, *moves.REDUCING, *moves.LAYERS])
    templates.apply(builder, template, builder.new(values.shape(chance), dtype))
    # In float64 a number in the code, a default eps, or a mix of dtypes would be another number.
    has_number = "{c}" in template or "rms_norm" in builder.lines[-1]
    if has_number or any(x.dtype != dtype for x in builder.inputs.values()):
        raise ValueError("it has no one reference")
    return builder.case(is_compiled=False)


def _fragment(chance: Random) -> tuple[TorchCase, str]:
    builder = ProgramBuilder(chance, is_wild=False, has_gradients=chance.random() < 0.6)
    last: str | None = builder.new(
        chance.choices(values.SIZES[:-4], k=3), getattr(torch, chance.choice(values.FLOATS))
    )
    names = chance.sample(sorted(moves.FRAGMENTS), chance.choice((1, 1, 2)))
    for name in names:
        last = templates.apply(builder, " ".join(moves.FRAGMENTS[name].split()), str(last))
        if last is None:
            raise ValueError("it does not suit those sizes")
    _grow(builder, chance.randint(0, 2), may_branch=False)
    autocast = "bfloat16" if chance.random() < 0.1 else None
    return builder.case(autocast=autocast, **_settings(chance)), ", ".join(names)


def _variation(chance: Random, probe: Mapping[str, Any]) -> TorchCase:
    is_compiled = probe.get("compiled", True)
    has_gradients = is_compiled and (probe.get("gradient", False) or chance.random() < 0.1)
    builder = ProgramBuilder(chance, is_wild=False, has_gradients=has_gradients)
    results = mutations.write_varied(builder, probe, may_feed=is_compiled)
    if not is_compiled:
        return builder.case(results, is_compiled=False)
    _grow(builder, chance.choice((0, 0, 1, 2)), may_branch=False)
    settings = _settings(chance)
    return builder.case(
        results if chance.random() < 0.7 else (),
        is_dynamic=probe.get("dynamic") or settings["is_dynamic"],
        threads=probe.get("threads", settings["threads"]),
        autocast=probe.get("autocast"),
        options=tuple(probe.get("options", {}).items()),
    )
