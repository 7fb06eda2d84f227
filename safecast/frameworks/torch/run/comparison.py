"""The elements in which two tensors differ by more than rounding has so far explained."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from safecast.frameworks.torch.run.arithmetic import is_inexact, typical
from safecast.frameworks.torch.run.roundings import Rounding
from safecast.frameworks.torch.run.snapshot import wide
from safecast.judge import Mismatch, OutputKey
from safecast.judge.tolerance import TOLERANCES

_CHUNK = 2**18
_MOST_ELEMENTS = 2**21
_SMALL_SHARE = 0.01
"""The most that an element may be off by for the sake of larger ones, where no sum joins them."""
_MOST_FLOAT32_NOISE, _LEAST_FLOAT32_SQUARE = 1e38, 1e-20


def _chunks(*tensors: Any) -> Iterator[list[Any]]:
    """Flat, a little at a time, since a tensor may fill much of the memory."""
    flat = [x.reshape(-1) for x in tensors]
    for start in range(0, len(flat[0]), _CHUNK):
        yield [x[start : start + _CHUNK] for x in flat]


def _widened(tensor: Tensor) -> Any:
    return tensor.to(wide(tensor.dtype))


def _is_narrow(tensor: Tensor) -> bool:
    """float32 holds it, and is far quicker than float64."""
    return bool(tensor.is_floating_point() and tensor.itemsize <= 4)


def _distance(one: Any, other: Any) -> Any:
    """Infinite if only one is finite, or between whole numbers that differ."""
    if not is_inexact(one):
        return torch.where(one == other, 0.0, math.inf).double()
    distance = (one - other).abs().nan_to_num_(math.inf, math.inf)
    return distance.masked_fill_((one == other) | (one.isnan() & other.isnan()), 0)


def _squared_sizes(got: Any, plain: Any) -> tuple[float, float]:
    if not is_inexact(plain):
        return int((got != plain).count_nonzero()), len(plain)
    if _is_narrow(plain):
        got, plain = got.float(), plain.float()
        error, size = float((got - plain).square_().sum()), float(plain.square().sum())
        if math.isfinite(error + size) and size > _LEAST_FLOAT32_SQUARE:
            return error, size
    got, plain = _widened(got), _widened(plain)
    distance, sizes = _distance(got, plain), plain.abs().nan_to_num_(0, 0)
    errors = torch.where(distance.isinf(), sizes, distance)
    return float(errors.square().sum()), float(sizes.square().sum())


class Difference:
    """Of one tensor. It starts with all elements, and each jittered run clears some."""

    def __init__(self, got: Tensor, plain: Tensor, rounding: Rounding = Rounding.SUMS) -> None:
        self._got, self._plain, self._rounding = got, plain, rounding
        self._unit = self._floor = self._tiny = 0.0
        self.tolerance = tolerance = TOLERANCES[plain.device.type]["jittered roundings"]
        self._margin = tolerance.margin if plain.itemsize > 2 else tolerance.narrow_margin
        if is_inexact(plain):
            limits = torch.finfo(plain.dtype)
            self._unit = tolerance.share(limits.eps, itemsize=plain.itemsize) if rounding else 0
            self._floor, self._tiny = self._unit * typical(plain), limits.tiny
        self._places: Any = None
        self._slack: Any = None
        self.is_partial = False
        """More elements differ than are followed."""

    def __bool__(self) -> bool:
        if self._places is not None:
            return len(self._places) > 0
        if not self._tiny:
            return not torch.equal(self._got, self._plain)
        pairs = (parts for _, *parts in self._suspects())
        return any((_distance(got, plain) > self._least_slack(plain)).any() for got, plain in pairs)

    def allow_for(self, jittered: Tensor) -> None:
        """An element is explained if this run moved it about as far as the compiler did."""
        noise = 0.0
        if is_inexact(jittered):
            step = jittered.numel() // 4096 | 1
            one, other = (_widened(x.reshape(-1)[::step]) for x in (jittered, self._plain))
            noise = self._margin * typical(one - other)

        def slack(plain: Tensor, moved: Any) -> Any:
            return self._least_slack(plain, noise) + self._margin * _distance(moved, plain)

        if self._places is not None:
            plain = self._at(self._plain)
            self._slack = self._slack.maximum(slack(plain, self._at(jittered)))
            self._keep(_distance(self._at(self._got), plain) > self._slack)
            return
        places: list[Any] = []
        slacks = []
        for suspects, got, plain, moved in self._suspects(jittered, noise=noise):
            if sum(len(part) for part in places) > _MOST_ELEMENTS:
                self.is_partial = True
                break
            allowed = slack(plain, moved)
            beyond = (_distance(got, plain) > allowed).nonzero()[:, 0]
            places.append(suspects[beyond])
            slacks.append(allowed[beyond])
        self._places, self._slack = torch.cat(places), torch.cat(slacks)

    def allow_for_exact(self, exact: Any) -> None:
        """Clears the elements in which the compiled result is the more exact one."""
        self._keep(_distance(self._at(self._got), self._at(exact)) > self._slack)

    def is_within(self, share: float) -> bool:
        got, plain = self._at(self._got), self._at(self._plain)
        return is_inexact(plain) and bool((_distance(got, plain) <= share * plain.abs()).all())

    def mismatch(self, key: OutputKey, exact: Any | None) -> Mismatch | None:
        """With the worst element of those in which the exact result bears out the plain one."""
        got, plain = self._at(self._got), self._at(self._plain)
        errors = _distance(got, plain)
        if exact is not None:
            errors[_distance(plain, self._at(exact)) > self._slack] = 0
        if not errors.any():
            return None
        worst = errors.argmax()
        count = int(errors.count_nonzero())
        return Mismatch(key, "value", count, got[worst].item(), plain[worst].item())

    def sizes(self) -> tuple[float, float]:
        """The norms of the difference and of the plain result; of whole numbers, their counts."""
        squares = [_squared_sizes(*pair) for pair in _chunks(self._got, self._plain)]
        return math.sqrt(sum(x for x, _ in squares)), math.sqrt(sum(x for _, x in squares))

    def _suspects(self, *others: Tensor, noise: float = 0) -> Iterator[list[Any]]:
        """For each chunk, the places that may differ, and each tensor's widened values there.

        A pass in float32 leaves out those that are clearly within the least slack."""
        for n, parts in enumerate(_chunks(self._got, self._plain, *others)):
            if _is_narrow(self._plain):
                got, plain = parts[0].float(), parts[1].float()
                # After a sum even a zero has slack, and that one number clears most elements.
                smallest = plain if self._rounding < Rounding.SUMS else plain.new_zeros(())
                slack = self._least_slack(smallest, min(noise, _MOST_FLOAT32_NOISE))
                places = (~((got - plain).abs_().mul_(1.01) < slack)).nonzero()[:, 0]
                parts = [x[places] for x in parts]
            else:
                places = torch.arange(len(parts[0]), device=self._plain.device)
            yield [places + n * _CHUNK, *map(_widened, parts)]

    def _least_slack(self, plain: Tensor, noise: float = 0) -> Any:
        if not self._tiny:
            return 0.0
        sizes, floor = plain.abs().nan_to_num_(0, 0), self._floor + noise
        if self._rounding < Rounding.SUMS:
            floor = (sizes * max(_SMALL_SHARE, 8 * self._unit)).clamp_(max=floor)
        return sizes.mul_(self._unit).add_(floor + self._tiny)

    def _at(self, tensor: Tensor) -> Any:
        return _widened(tensor.reshape(-1)[self._places])

    def _keep(self, chosen: Any) -> None:
        self._places, self._slack = self._places[chosen], self._slack[chosen]
