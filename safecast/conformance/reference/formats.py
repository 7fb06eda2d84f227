"""The number formats, and rounding to them.

Values travel *wide*: floats as float64, which holds every format exactly, and integers as int64 or
uint64. ml_dtypes only stores values that are already exact.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class Format:
    name: str
    kind: Literal["bool", "int", "uint", "float"]
    bits: int
    min: float
    max: float
    mantissa_bits: int = 0
    min_exponent: int = 0
    has_infinity: bool = False
    has_nan: bool = False
    has_negative_zero: bool = False

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def has_zero(self) -> bool:
        return self.min <= 0

    @property
    def is_installed(self) -> bool:
        """Old releases of ml_dtypes lack the newer formats."""
        return hasattr(ml_dtypes, self.name) or self.name in np.sctypeDict

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(getattr(ml_dtypes, self.name, self.name))

    @property
    def wide(self) -> type[np.generic]:
        return np.float64 if self.is_float else np.int64 if self.kind == "int" else np.uint64

    def widen(self, stored: Array) -> Array:
        with np.errstate(invalid="ignore"):  # signalling NaNs
            return stored.astype(self.wide)

    def store(self, values: Array) -> Array:
        """The format's own array, of values that it holds exactly."""
        with np.errstate(invalid="ignore"):
            return values.astype(self.dtype)

    def from_bits(self, patterns: Array) -> Array:
        """The wide values of the low bits of uint64 `patterns`."""
        if not self.is_float:
            return self.wrap(patterns)
        return self.widen(self.to_bits(patterns).astype(f"u{self.dtype.itemsize}").view(self.dtype))

    def to_bits(self, integers: Array) -> Array:
        """The two's complement patterns of `integers`, as uint64."""
        patterns: Array = integers.astype(np.uint64) & np.uint64(2**self.bits - 1)
        return patterns

    def wrap(self, integers: Array) -> Array:
        """`integers` modulo 2**bits, in the format's range."""
        spare = 64 - self.bits
        shifted: Array = (integers.astype(np.uint64) << np.uint64(spare)).astype(self.wide)
        wrapped: Array = shifted >> shifted.dtype.type(spare)
        return wrapped

    def spacing(self, values: Array) -> Array:
        """The gap between the format's numbers at the magnitude of each value."""
        exponent = np.where(values == 0, self.min_exponent, np.frexp(values)[1] - 1)
        gap: Array = np.ldexp(1.0, np.maximum(exponent, self.min_exponent) - self.mantissa_bits)
        return gap

    def round(self, values: Array) -> Array:
        """Rounds to nearest, ties to even. What overflows becomes infinite, held or not."""
        with np.errstate(all="ignore"):
            gap = self.spacing(values)
            rounded: Array = np.rint(values / gap) * gap
            rounded = np.where(np.abs(rounded) > self.max, rounded * np.inf, rounded)
            return rounded if self.has_negative_zero else rounded + 0.0

    def step(self, values: Array, up: Array | bool) -> Array:
        """The next number above or below each finite value."""
        with np.errstate(all="ignore"):
            direction = np.where(up, 1.0, -1.0)
            # The gap below a power of two is half the gap above it.
            gap = self.spacing(np.nextafter(values, direction * np.inf))
            gap = np.where(values * direction < 0, gap, self.spacing(values))
            moved = values + direction * gap
            return self.round(np.where(moved == 0, np.copysign(0.0, values), moved))

    def holds(self, values: Array) -> Array:
        """Which of the rounded floats `values` lie within the format."""
        within: Array = (values >= self.min) & (values <= self.max)
        within |= np.isinf(values) & self.has_infinity
        within |= np.isnan(values) & self.has_nan
        return within

    def is_subnormal(self, values: Array) -> Array:
        # float8_e8m0fnu has no subnormals, but its smallest number is one in float32.
        exponent = self.min_exponent if self.has_zero else -126
        tiny: Array = (values != 0) & (np.abs(values) < 2.0**exponent)
        return tiny


def _ieee(name: str, bits: int, mantissa_bits: int) -> Format:
    bias = 2 ** (bits - mantissa_bits - 2) - 1
    largest = (2 - 2.0**-mantissa_bits) * 2.0**bias
    return Format(name, "float", bits, -largest, largest, mantissa_bits, 1 - bias, True, True, True)


def _fnuz(name: str, mantissa_bits: int, min_exponent: int, largest: float) -> Format:
    return Format(name, "float", 8, -largest, largest, mantissa_bits, min_exponent, has_nan=True)


_WIDTHS = (2, 4, 8, 16, 32, 64)
FORMATS = {
    format.name: format
    for format in (
        Format("bool", "bool", 1, 0, 1),
        *(Format(f"int{n}", "int", n, -(2 ** (n - 1)), 2 ** (n - 1) - 1) for n in _WIDTHS),
        *(Format(f"uint{n}", "uint", n, 0, 2**n - 1) for n in _WIDTHS),
        Format("float4_e2m1fn", "float", 4, -6, 6, 1, 0, has_negative_zero=True),
        _ieee("float8_e3m4", 8, 4),
        _ieee("float8_e4m3", 8, 3),
        Format("float8_e4m3fn", "float", 8, -448, 448, 3, -6, has_nan=True, has_negative_zero=True),
        _fnuz("float8_e4m3fnuz", 3, -7, 240),
        _fnuz("float8_e4m3b11fnuz", 3, -10, 30),
        _ieee("float8_e5m2", 8, 2),
        _fnuz("float8_e5m2fnuz", 2, -15, 57344),
        Format("float8_e8m0fnu", "float", 8, 2.0**-127, 2.0**127, 0, -127, has_nan=True),
        _ieee("bfloat16", 16, 7),
        _ieee("float16", 16, 10),
        _ieee("float32", 32, 23),
        _ieee("float64", 64, 52),
    )
}
BOOL, INT32, FLOAT32, FLOAT64 = (FORMATS[name] for name in ("bool", "int32", "float32", "float64"))
