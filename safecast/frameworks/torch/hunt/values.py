"""Draws tensors: their sizes, dtypes, layouts and numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from random import Random
from typing import Any

import torch
from torch import Tensor

FLOATS = ("float32",) * 8 + ("float64", "bfloat16", "float16")
INTEGERS = ("int64", "int64", "int32", "int16", "int8", "uint8", "uint8", "bool")
DTYPES = (*FLOATS, *FLOATS[4:], *INTEGERS, "complex64")
# Around the lengths of vectors, and past those up to which a reduction is unrolled.
SIZES = (1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 9, 12, 16, 17, 24, 32, 33, 40, 64, 67, 100, 130)
_LONG = (1000, 4097, 70001)
_MOST_ELEMENTS = 20_000
_SPECIAL = (math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 0.5)
_EXTREME = (1e-8, -1e-6, 1e-3, 20.0, 89.0, -89.0, 1e4, 2.0**30, 1e30, 3e38)


def shape(chance: Random, rank: int | None = None) -> list[int]:
    if rank is None and chance.random() < 0.04:
        return [chance.choice(_LONG)]
    rank = chance.choice((1, 2, 2, 2, 3, 3, 4, 4)) if rank is None else rank
    while math.prod(sizes := chance.choices(SIZES, k=rank)) > _MOST_ELEMENTS:
        pass
    return sizes


def numbers(chance: Random, sizes: Sequence[int], dtype: torch.dtype, is_wild: bool) -> Any:
    """Wild ones hold NaN, infinities or the ends of their dtype."""
    generator, count = torch.Generator().manual_seed(chance.getrandbits(32)), math.prod(sizes)

    def among(values: Sequence[float], kind: Any) -> Any:
        places = torch.randint(len(values), (count,), generator=generator)
        return torch.tensor(values, dtype=kind)[places]

    style = chance.random()
    if dtype.is_complex:
        flat = torch.randn(count, generator=generator, dtype=dtype)
    elif dtype == torch.bool:
        flat = torch.rand(count, generator=generator) < chance.choice((0.1, 0.5, 0.9))
    elif is_wild and not dtype.is_floating_point and dtype.itemsize < 4:
        limits = torch.iinfo(dtype)
        flat = torch.randint(limits.min, limits.max + 1, (count,), generator=generator)
    elif style < 0.3:
        flat = torch.randperm(count, generator=generator) + 1
        flat = flat / 2 ** (count.bit_length() - 2) if dtype.is_floating_point else flat % 113 + 7
    elif style < 0.6 or not dtype.is_floating_point:
        flat = among(range(-4 * dtype.is_signed, 5), torch.int64)
    else:
        flat = torch.randn(count, generator=generator, dtype=torch.float64)
    if is_wild and dtype.is_floating_point:
        odd = among(chance.sample(chance.choice((_SPECIAL, _EXTREME)), 2), torch.float64)
        flat = odd.where(torch.rand(count, generator=generator) < chance.choice((0.05, 1)), flat)
    return flat.to(dtype).reshape(sizes)


def laid_out(chance: Random, tensor: Tensor) -> Any:
    """The same values, at times with the axes in another order in memory, or with gaps."""
    style, rank = chance.random(), tensor.dim()
    if style < 0.65 or not rank:
        return tensor
    if style < 0.9:
        order = [0, 2, 3, 1] if rank == 4 and style < 0.8 else chance.sample(range(rank), rank)
        return tensor.permute(order).contiguous().permute([order.index(n) for n in range(rank)])
    axis = chance.randrange(rank)
    doubled = tensor.repeat_interleave(2, axis)
    return doubled[(slice(None),) * axis + (slice(1, None, 2),)]
