"""Remedies for CUDA's eager kernels. Each keeps the kernel, and gives it shapes that it can do."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch

from safecast.frameworks.torch import private
from safecast.frameworks.torch.guard.remedies.kernels import Arguments, Kernel
from safecast.frameworks.torch.vocabulary import KEY_TILE

_LOGSUMEXP_ROWS = 32
"""The memory-efficient kernel pads that result to a multiple."""


def pad_keys(kernel: Kernel, arguments: Arguments) -> Any:
    """Fills the last tile with keys that the mask rules out, so that cuDNN makes up none."""
    length, bias = arguments["key"].shape[2], arguments["attn_bias"]
    spare, pad = -length % KEY_TILE, torch.nn.functional.pad
    compact = bias[tuple(slice(None if step else 1) for step in bias.stride()[:-1])]
    compact = pad(compact.expand(*compact.shape[:-1], length), (0, spare), value=-math.inf)
    changes = {name: pad(arguments[name], (0, 0, 0, spare)) for name in ("key", "value")}
    changes["attn_bias"] = compact.expand(*bias.shape[:-1], length + spare)
    if "grad_out" not in arguments:
        results = kernel({**arguments, **changes})
        return *results[:5], length, *results[6:]
    by_query, *others = kernel({**arguments, **changes, "max_k": length + spare})
    # Compiled code asserts that a gradient has its operand's strides.
    pairs = zip((arguments["key"], arguments["value"]), others, strict=True)
    return by_query, *(torch.empty_like(x).copy_(padded[:, :, :length]) for x, padded in pairs)


def slice_batch(kernel: Kernel, arguments: Arguments, most: int) -> Any:
    """A call for each part of the batch whose result has `most` elements."""
    x = arguments["self"]
    if "dim" in arguments:
        others = [axis for axis in range(x.dim()) if axis != arguments["dim"] % x.dim()]
        count = x.numel()
    else:
        others, count = [0, 1], math.prod((*x.shape[:2], *arguments["output_size"]))
    if not others:
        return kernel(arguments)
    fitting = (axis for axis in others if count // x.shape[axis] <= most)
    axis = next(fitting, max(others, key=x.size))
    parts = x.split(max(most * x.shape[axis] // count, 1), axis)
    results = (kernel({**arguments, "self": part}) for part in parts)
    layout = torch.contiguous_format if "dim" in arguments else private.usual_memory_format(x)
    return _joined(results, axis, x.shape[axis], layout)


def slice_columns(kernel: Kernel, arguments: Arguments, most: int) -> Any:
    """Solves for `most` right-hand sides at a time."""
    whole, axis = kernel(arguments), -1 if arguments["left"] else -2  # for its strides
    pairs = zip(whole.split(most, axis), arguments["B"].split(most, axis), strict=True)
    for result, sides in pairs:
        result.copy_(kernel({**arguments, "B": sides}))
    return whole


def slice_queries(kernel: Kernel, arguments: Arguments, most: int) -> Any:
    """A call for each part of the queries whose mask has `most` entries a head."""
    query, bias = arguments["query"], arguments["attn_bias"]
    rows = max(most // bias.shape[-1] // _LOGSUMEXP_ROWS, 1) * _LOGSUMEXP_ROWS
    pairs = zip(query.split(rows, 2), bias.split(rows, -2), strict=True)
    results, sums, seeds, offsets = zip(
        *(kernel({**arguments, "query": part, "attn_bias": own}) for part, own in pairs),
        strict=True,
    )
    result = torch.cat([x.transpose(1, 2) for x in results], 1).transpose(1, 2)
    return result, torch.cat(sums, 2), seeds[0], offsets[0]


def _joined(parts: Iterable[Any], axis: int, length: int, layout: torch.memory_format) -> Any:
    """As `torch.cat`, which would hold the result twice."""
    whole, start = None, 0
    for part in parts:
        if whole is None:
            shape = (*part.shape[:axis], length, *part.shape[axis + 1 :])
            whole = torch.empty(shape, dtype=part.dtype, device=part.device, memory_format=layout)
        whole.narrow(axis, start, part.shape[axis]).copy_(part)
        start += part.shape[axis]
    return whole
