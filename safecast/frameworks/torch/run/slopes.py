"""Holds a derivative to finite differences of the values that it is the derivative of."""

from __future__ import annotations

import math
from typing import Any

import torch

from safecast.frameworks.torch.run import derivative_routes as routes
from safecast.frameworks.torch.run.derivative_routes import STEP, TOLERANCE, Function, Tensors
from safecast.judge import RIGHT, Mismatch, OutputKey, Verdict

NOT_SMOOTH = Verdict("undecided", "it is not smooth and finite there")
_LEAST_ERROR = 1e-10
_DRAWS, _LEAST_SUM = 8, 0.2


def _products(*sides: Tensors) -> Any:
    return torch.cat([(a * b).flatten() for a, b in zip(*sides, strict=True)])


class Slopes:
    """Of each result along one direction, by finite differences."""

    def __init__(self, function: Function, operands: Tensors, directions: Tensors) -> None:
        found = routes.changes(function, operands, [STEP * v for v in directions])
        self._directions, self.is_smooth = directions, [~x.size.isnan() for x in found]
        self._slopes = [x.size.nan_to_num(0) / STEP for x in found]
        doubts = (TOLERANCE.margin * x.doubt / STEP + _LEAST_ERROR for x in found)
        self._doubts = [x.nan_to_num(0, 0) for x in doubts]

    def judge_tangents(self, tangents: Tensors, what: str) -> Verdict:
        rows = zip(tangents, self._slopes, self._doubts, self.is_smooth, strict=True)
        for got, want, doubt, is_smooth in rows:
            allowed = doubt + TOLERANCE.least_share * (want.abs() + routes.largest(want))
            if (wrong := is_smooth & ~((got - want).abs() <= allowed)).any():
                return self._wrong(what, got[wrong][0].item(), want[wrong][0].item())
        return RIGHT if any(x.any() for x in self.is_smooth) else NOT_SMOOTH

    def cotangents(self, generator: Any) -> Tensors:
        """Random ones, under which the slopes do not cancel: any multiple of zero would pass."""
        for _ in range(_DRAWS):
            found = [routes.normal(y, generator) * y for y in self.is_smooth]
            terms = _products(found, self._slopes)
            if terms.sum().abs() >= _LEAST_SUM * terms.norm():
                break
        return found

    def judge_gradients(self, gradients: Tensors, cotangents: Tensors, what: str) -> Verdict:
        got, terms = _products(gradients, self._directions), _products(cotangents, self._slopes)
        allowed = _products(cotangents, self._doubts).norm() + TOLERANCE.least_share * terms.norm()
        if not (any(x.any() for x in self.is_smooth) and allowed.isfinite()):
            return NOT_SMOOTH
        if (got.sum() - terms.sum()).abs() <= allowed + routes.NOISE / STEP * routes.largest(got):
            return RIGHT
        return self._wrong(what, got.sum().item(), terms.sum().item())

    def _wrong(self, what: str, got: float, want: float) -> Verdict:
        """NaN may have spread from an element that is rightly not finite."""
        if not (math.isfinite(got) or all(x.all() for x in self.is_smooth)):
            return NOT_SMOOTH
        detail = f"in a random direction, its {what} is {got:.4g} where its values give {want:.4g}"
        mismatch = Mismatch(OutputKey("result", 0), "value", 1, got, want)
        return Verdict("wrong result", detail, (mismatch,))
