"""Which cells each level runs.

A context says how the op is used: `alone`, `folded` on constants, with several `constant` operands
or one `literal`, on a `broadcast`, as the body of a `scan`, or fed to a `max`, `sum`, `dot` or
`select`. `quick` draws contexts for the common dtypes, `full` has them all for those, and
`complete` for every dtype.

Left out are 1-bit integers, float6 and float8_e5m3fnu, which jaxlib cannot even add on a CPU; and
reductions of float8_e8m0fnu, which JAX itself starts from NaN.
"""

from __future__ import annotations

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace

from safecast.conformance.reference import aggregates, elementwise
from safecast.conformance.reference.formats import FORMATS, Format
from safecast.conformance.sweep.cells import SweepCase

LEVELS = ("quick", "full", "complete")
OPS = ("convert", *elementwise.OPS, *aggregates.ARITY, "chain")

Setting = tuple[str, tuple[int, ...]]

# XLA hands a reduction of 4,096 elements or more to a library, and splits far larger loops among
# threads. Odd lengths leave a scalar tail after the vector loop.
_ALONE: Setting = ("alone", (4099,))
_FOLDED: Setting = ("folded", (1027,))
_CONSTANT: Setting = ("constant", (259,))
_LITERAL: Setting = ("literal", (67,))
_LONG_MAX: Setting = ("max", (2051, 2))
_SCAN: Setting = ("scan", (35, 2))
_MAIN_SETTINGS = (_ALONE, _FOLDED, _CONSTANT, _LITERAL, _LONG_MAX)
_OTHER_SETTINGS: tuple[Setting, ...] = (
    ("alone", (3,)),
    ("alone", (6, 6)),
    ("alone", (515, 513)),
    ("max", (2047, 2)),
    ("sum", (2051, 2)),
    ("dot", (129, 32)),
    ("select", (259,)),
    ("broadcast", (67, 9)),
    _SCAN,
)
_VECTORIZED: Setting = ("vectorized", (4096,))  # by a TVM schedule
CONTEXTS = tuple(dict((*_MAIN_SETTINGS, *_OTHER_SETTINGS, _VECTORIZED)))
_AGGREGATE_SHAPES = ((3, 4099), (5, 7), (130, 64))
_CHAIN_DTYPES = ("int32", "float32", "uint8", "float32", "int64", "int8", "float64")
_CHAINS = {"quick": 60, "full": 600, "complete": 6000}
_COMMON_DTYPES = ("bool", "int8", "uint8", "int32", "bfloat16", "float16", "float32")

# The other frameworks' ops, each with the kinds of dtype for which they have it.
_PORTABLE_OPS = {
    "shift_left": ("int", "uint"),
    "shift_right_arithmetic": ("int",),
    "shift_right_logical": ("uint",),
    "isclose": ("int", "uint", "float"),
}
_PORTABLE_SETTINGS: tuple[Setting, ...] = (
    _ALONE,
    ("alone", (3,)),
    _CONSTANT,
    ("broadcast", (67, 9)),
)


@dataclass(frozen=True)
class Plan:
    framework: str = "jax"
    level: str = "quick"
    seed: int = 0
    ops: tuple[str, ...] = ()  # none means all
    dtypes: tuple[str, ...] = ()
    contexts: tuple[str, ...] = ()

    def cells(self) -> list[SweepCase]:
        """Filters only remove cells, so a filtered run repeats a part of the whole one."""
        every = self._jax_cells() if self.framework == "jax" else self._portable_cells()
        return [
            cell
            for cell in every
            if (not self.ops or cell.op in self.ops)
            and (not self.contexts or cell.context in self.contexts)
            and (not self.dtypes or cell.dtype in self.dtypes or cell.target in self.dtypes)
        ]

    def _jax_cells(self) -> Iterator[SweepCase]:
        formats = [format for format in FORMATS.values() if format.is_installed]
        for format in formats:
            bases = [
                SweepCase("convert", format.name, to.name) for to in formats if to is not format
            ]
            bases += [
                SweepCase(n, format.name) for n, op in elementwise.OPS.items() if op.takes(format)
            ]
            for base in bases:
                for context, shape in self._settings(base):
                    yield replace(base, context=context, shape=shape, seed=self.seed)
            yield from self._aggregate_cells(format)
        count = _CHAINS[self.level]
        first = self.seed * _CHAINS["complete"]
        for number in range(first, first + count):
            yield SweepCase("chain", _CHAIN_DTYPES[number % len(_CHAIN_DTYPES)], seed=number)

    def _settings(self, base: SweepCase) -> list[Setting]:
        """The whole cross is slow to compile, so the lower levels draw from it by the seed."""
        always = [s for s in _MAIN_SETTINGS if _fits(base, s)]
        others = [s for s in _OTHER_SETTINGS if _fits(base, s)]
        common = base.dtype in _COMMON_DTYPES and base.target in ("", *_COMMON_DTYPES)
        if self.level == "complete" or (self.level == "full" and common):
            return always + others
        rng = random.Random(f"{self.seed} {base}")
        if self.level == "full":
            # Small loops have a code generator of their own, with its own code for narrow floats.
            narrow = any(
                name.startswith(("float4", "float8")) for name in (base.dtype, base.target)
            )
            return [*always, _SCAN if narrow else rng.choice(others)]
        if common:
            # Most faults so far took a constant or a long reduction, so those weigh more.
            return [_ALONE, rng.choice(always[1:] * 4 + others)]
        return [_ALONE] if rng.random() < 1 / 3 else []

    def _aggregate_cells(self, format: Format) -> Iterator[SweepCase]:
        if self.level == "quick" and format.name not in _COMMON_DTYPES:
            return
        for name in aggregates.ARITY:
            # JAX itself starts a max or min of float8_e8m0fnu from NaN, before any compiler.
            if aggregates.takes(name, format) and (format.has_zero or name == "allclose"):
                for shape in _AGGREGATE_SHAPES[: 1 if self.level == "quick" else None]:
                    yield SweepCase(name, format.name, shape=shape, seed=self.seed)

    def _portable_cells(self) -> Iterator[SweepCase]:
        vectorized = [_VECTORIZED] if self.framework == "tvm" else []
        for op, kinds in _PORTABLE_OPS.items():
            for format in FORMATS.values():
                if format.kind in kinds and format.bits >= (16 if format.is_float else 8):
                    for context, shape in (*_PORTABLE_SETTINGS, *vectorized):
                        yield SweepCase(op, format.name, "", context, shape, self.seed)


def _fits(base: SweepCase, setting: Setting) -> bool:
    context = setting[0]
    if context in ("constant", "literal"):
        return base.op != "convert" and elementwise.OPS[base.op].arity == 2
    # `max` is left out for the same reason as the reductions of float8_e8m0fnu.
    needs_zero = context in ("max", "sum", "dot", "select")
    return not needs_zero or FORMATS[base.target or base.dtype].has_zero
