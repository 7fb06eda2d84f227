"""Looks for NaN and inf in the results of calls that are not checked, and waits for none."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from safecast import _clock

_MOST_RESULTS, _MOST_ELEMENTS = 4, 2**14
_SHORT_SECONDS = 1e-3
"""Nobody gains by running ahead of so short a call."""


class Lookout:
    def __init__(self, is_on_host: bool) -> None:
        """Of a GPU's results, only those are fetched that are small and already there."""
        self._is_on_host = is_on_host
        self.call_seconds = float("inf")
        self._positions: list[int] | None = None
        """Of the results to look at: the smallest, as a loss is, and the largest."""
        self._pending: dict[int, Callable[[], Any]] = {}

    def sees_in(self, results: list[Any]) -> bool:
        """True once for each result, so a mask of -inf costs one check."""
        if self._positions is None:
            floats = [n for n, x in enumerate(results) if _is_float(x)]
            floats = [n for n in floats if self._is_on_host or results[n].size <= _MOST_ELEMENTS]
            floats.sort(key=lambda n: results[n].size)
            self._positions = list({*floats[: _MOST_RESULTS - 1], *floats[-1:]})
        self._pending = {n: _reference_to(results[n]) for n in self._positions}
        if self._positions and self._is_on_host and self.call_seconds < _SHORT_SECONDS:
            end = _clock.now() + _SHORT_SECONDS
            while not results[self._positions[0]].is_ready() and _clock.now() < end:
                _clock.sleep(0)
        return self.sees_in_last()

    def sees_in_last(self) -> bool:
        """In those that were not ready then."""
        found = False
        for position, reference in list(self._pending.items()):
            with contextlib.suppress(RuntimeError):  # it was donated, or its call failed
                if (result := reference()) is not None and result.is_ready():
                    del self._pending[position]
                    if not _is_finite(result) and self._positions:
                        self._positions, found = [n for n in self._positions if n != position], True
        return found


def _is_float(result: Any) -> bool:
    is_array = isinstance(result, jax.Array)
    return bool(
        is_array and jax.dtypes.issubdtype(result.dtype, jax.numpy.floating) and result.size
    )


def _reference_to(result: Any) -> Callable[[], Any]:
    return (lambda: result) if result.size <= _MOST_ELEMENTS else weakref.ref(result)


def _is_finite(result: Any) -> bool:
    with jax.transfer_guard("allow"), np.errstate(all="ignore"):
        flat = np.asarray(result.addressable_data(0)).reshape(-1)
        return bool(np.isfinite(flat[:: flat.size // _MOST_ELEMENTS | 1]).all())
