"""Looks for NaN and inf in the results of calls that are not checked."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
import torch

from safecast.frameworks.torch import private
from safecast.frameworks.torch.run.snapshot import span

_MOST_RESULTS, _MOST_ELEMENTS = 4, 2**14
_EXPONENTS = {
    torch.float16: 0x7C00, torch.bfloat16: 0x7F80,
    torch.float32: 0xFF << 23, torch.float64: 0x7FF << 52,
}  # fmt: skip


class Lookout:
    def __init__(self) -> None:
        self._positions: list[int] | None = None
        """Of the results to look at: the smallest, as a loss is, and the largest."""

    def sees_in(self, returned: Any) -> bool:
        """True once for each result, so a mask of -inf costs one check."""
        results = returned if isinstance(returned, (tuple, list)) else [returned]
        if self._positions is None:
            floats = [n for n, x in enumerate(results) if _is_float(x)]
            floats.sort(key=lambda n: results[n].numel())
            self._positions = list({*floats[: _MOST_RESULTS - 1], *floats[-1:]})
        found = [n for n in self._positions if _is_float(results[n]) and not _is_finite(results[n])]
        if found:
            self._positions = [n for n in self._positions if n not in found]
        return bool(found)


def _is_float(x: Any) -> bool:
    is_dense = torch.is_tensor(x) and private.has_memory(x) and x.is_cpu and not x.is_nested
    return bool(is_dense and x.is_floating_point() and x.itemsize > 1)


def _is_finite(tensor: Any) -> bool:
    """By its bare memory, which no profiler, mode or watch of kernels sees being read."""
    if not (count := tensor.numel()) or not (tensor.is_contiguous() or _has_no_gaps(tensor)):
        return True
    memory = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    words = np.frombuffer(memory, f"i{tensor.itemsize}")[:: count // _MOST_ELEMENTS | 1]
    exponent = _EXPONENTS[tensor.dtype]
    return not ((words & exponent) == exponent).any()


def _has_no_gaps(tensor: Any) -> bool:
    start, end = span(tensor)
    return bool(end - start == tensor.nbytes)
