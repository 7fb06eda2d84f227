"""The words that rule files may use."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

EVIDENCE = ("native", "emulated", "reported")
TIERS = ("default", "exact")
ARCHITECTURES = ("x86_64", "aarch64", "ppc64le", "riscv64", "s390x")
SYSTEMS = ("linux", "macos", "windows")

_SIGNED = tuple(f"int{bits}" for bits in (2, 4, 8, 16, 32, 64))
_UNSIGNED = tuple(f"u{name}" for name in _SIGNED)
_FLOAT8 = tuple(
    f"float8_{layout}"
    for layout in (
        "e3m4",
        "e4m3",
        "e4m3b11fnuz",
        "e4m3fn",
        "e4m3fnuz",
        "e5m2",
        "e5m2fnuz",
        "e8m0fnu",
    )
)
_FLOAT = (
    *("float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn"),
    *_FLOAT8,
    *("bfloat16", "float16", "float32", "float64"),
)
_COMPLEX = ("complex64", "complex128")

DTYPES: Mapping[str, tuple[str, ...]] = {
    **{name: (name,) for name in ("bool", *_SIGNED, *_UNSIGNED, *_FLOAT, *_COMPLEX)},
    "signed": _SIGNED,
    "unsigned": _UNSIGNED,
    "integer": _SIGNED + _UNSIGNED,
    "float8": _FLOAT8,
    "floating": _FLOAT,
    "complex": _COMPLEX,
}
"""Each word and the NumPy or ml_dtypes names that it stands for."""


@dataclass(frozen=True)
class RemedySpec:
    ops: frozenset[str] = frozenset()
    """The ops that the remedy can handle; empty for all."""
    required: Mapping[str, Any] = field(default_factory=dict)
    optional: Mapping[str, Any] = field(default_factory=dict)
    """Arguments and their kinds; see `Vocabulary`."""


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """One framework's words.

    The kind of an argument or probe key is `str`, `int`, `float`, `bool`, `list`, `dict`,
    `list[kind]`, or a frozenset of the words allowed.
    """

    ops: frozenset[str]
    remedies: Mapping[str, RemedySpec]
    probe_required: Mapping[str, Any]
    probe_optional: Mapping[str, Any] = field(default_factory=dict)
    attrs: frozenset[str] = frozenset()
    op_groups: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    pattern_keys: frozenset[str] = frozenset({"op", "dtype"})
    """The keys of a pattern that this framework's matcher tests."""

    def op_words(self) -> dict[str, tuple[str, ...]]:
        return {**{op: (op,) for op in self.ops}, **self.op_groups}
