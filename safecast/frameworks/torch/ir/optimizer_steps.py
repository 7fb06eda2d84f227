"""The step of a fused optimizer. Its operands are lists, with one entry for each parameter."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any


def has_alike_layouts(lists: Iterable[Any]) -> bool:
    """True if each parameter has no gaps, and its gradient and state lie in the same order."""
    for first, *others in zip(*(x for x in lists if type(x) is list and x), strict=False):
        if not (first.is_contiguous() and all(x.is_contiguous() for x in others)):
            order = sorted(range(first.dim()), key=first.stride, reverse=True)
            tensors = (x for x in (first, *others) if x.dim() == first.dim())
            if not all(x.permute(order).is_contiguous() for x in tensors):
                return False
    return True
