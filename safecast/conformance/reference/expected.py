"""The answers that count as right, and the judging of a compiler's answer against them."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from safecast.conformance.reference.formats import Array, Format

# What `Expected.judge` says of each element, from best to worst.
RIGHT, ZERO_SIGN, LAST_BIT, WRONG = range(4)


@dataclass(frozen=True)
class Expected:
    """Wide values of one shape, and masks of that shape."""

    format: Format
    want: Array
    open: Array  # any answer is allowed
    also: tuple[Array, ...]  # as good as `want`: a subnormal was flushed, or a tie has no even side
    signless: Array  # a zero may have either sign
    rounded: Array  # the op rounds, so a neighbour of `want` is only a fault of the last bit

    @staticmethod
    def exactly(format: Format, want: Array, open: Array | bool = False) -> Expected:
        nowhere = np.zeros(want.shape, bool)
        return Expected(format, want.astype(format.wide), nowhere | open, (), nowhere, nowhere)

    def take(self, index: Array) -> Expected:
        return Expected(
            self.format,
            self.want[index],
            self.open[index],
            tuple(other[index] for other in self.also),
            self.signless[index],
            self.rounded[index],
        )

    def with_either_zero(self) -> Expected:
        return replace(self, signless=np.ones_like(self.signless))

    @property
    def has_one_answer(self) -> Array:
        settled = ~self.open
        for other in self.also:
            settled &= _same(other, self.want)
        return settled

    def judge(self, got: Array) -> Array:
        """RIGHT, ZERO_SIGN, LAST_BIT or WRONG for each of the wide values `got`."""
        equal = _same(got, self.want)
        grades = np.where(equal, RIGHT, WRONG)
        if self.format.is_float:
            flipped = equal & (got == 0) & (np.signbit(got) != np.signbit(self.want))
            grades[flipped & ~self.signless] = ZERO_SIGN
            near = self.rounded & ~equal
            near[near] = self._are_neighbours(got[near], self.want[near])
            grades[near] = LAST_BIT
        for other in self.also:
            grades[~equal & _same(got, other)] = RIGHT
        grades[self.open] = RIGHT
        return grades

    def _are_neighbours(self, a: Array, b: Array) -> Array:
        if self.format.has_nan and not self.format.has_infinity:
            a = np.where(np.isnan(a), np.copysign(np.inf, b), a)  # these formats overflow to NaN
        inner, outer = np.where(np.abs(a) < np.abs(b), (a, b), (b, a))
        next_to: Array = self.format.step(inner, outer > inner) == outer
        return next_to


def _same(a: Array, b: Array) -> Array:
    same: Array = (a == b) | ((a != a) & (b != b))
    return same
