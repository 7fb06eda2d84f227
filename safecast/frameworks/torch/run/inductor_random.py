"""Gives an uncompiled run the random numbers that Inductor's code draws.

That code takes one seed from torch's generator for each op, and makes each element from the seed
and its position. A compiled function that does nothing else therefore draws the same.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from safecast.frameworks.torch import private
from safecast.frameworks.torch.ir.calls import named_arguments, op_name
from safecast.frameworks.torch.private import Operator
from safecast.frameworks.torch.run.draws import Draws
from safecast.frameworks.torch.run.variants import compile_hidden

_LEAST_COUNT = 64
# A forked child inherits Inductor's pool of compile threads, but not the threads, and would hang.
_OPTIONS = {"fallback_random": False, "compile_threads": 1}


def as_inductor(
    op: Operator,
    arguments: Sequence[Any],
    options: Mapping[str, Any],
    mode: Any,
    draws: Draws,
    *,
    is_dropout: bool,
) -> Any:
    """NotImplemented if Inductor calls ATen's kernel too. `mode` computes what a draw is put to."""
    name, named = op_name(op), named_arguments(op, arguments, options)
    if named.get("generator") is not None:
        return NotImplemented
    if name in ("rand", "randn", "randint"):
        bounds = (named.get("low", 0), named["high"]) if name == "randint" else ()
        values = _drawn(draws, math.prod(named["size"]), name, *bounds).view(named["size"])
        usual = torch.int64 if bounds else torch.get_default_dtype()
        return values.to(options.get("dtype") or usual)
    if is_dropout and name == "bernoulli_":
        noise, share = named["self"], 1 - named["p"]
        if noise.itemsize == 2:  # where a half type is rounded is Inductor's choice
            mask = _drawn(draws, noise.numel(), "mask", noise.dtype, share)
        else:
            mask = _drawn(draws, noise.numel(), "rand") > share
        return noise.copy_(mask.as_strided(noise.shape, noise.stride()))
    with mode:
        decomposition = private.inductor_decomposition(op)
        return decomposition(*arguments, **options) if decomposition else NotImplemented


def _drawn(draws: Draws, count: int, name: str, *details: Any) -> Any:
    like = torch.empty(max(count, _LEAST_COUNT), dtype=torch.uint8, device="cpu")
    return draws.within(_drawing(name, *details), like)[0][:count]


@functools.lru_cache(maxsize=64)
def _drawing(name: str, *details: Any) -> Callable[[Any], Any]:
    """`details` are the bounds of whole numbers, or a mask's dtype and the share that it drops."""

    def draw(like: Any) -> tuple[Any]:
        if name == "mask":
            return (torch.rand(like.shape, dtype=details[0]) > details[1],)
        dtype = torch.int64 if details else torch.float32
        return (getattr(torch, name)(*details, like.shape, dtype=dtype),)

    def build() -> Callable[[Any], Any]:
        # AOTAutograd finds no cache key for such a trace, and would log a traceback.
        with torch.random.fork_rng(devices=[]), private.no_autograd_cache():
            module, inputs = private.trace_with_any_size(draw, torch.empty(4096, dtype=torch.uint8))
            return compile_hidden(module, inputs, config_patches=dict(_OPTIONS))

    with ThreadPoolExecutor(1) as pool:  # this thread is in the middle of an op
        return pool.submit(build).result()
