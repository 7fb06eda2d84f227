"""The words that rule files may use."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

EVIDENCE = ("native", "emulated", "reported")
TIERS = ("default", "exact")
ARCHITECTURES = ("x86_64", "aarch64", "ppc64le", "riscv64", "s390x")
DEVICES = ("cpu", "cuda")
GPU_VERSIONS = ("capability", "driver", "cuda", "cudnn", "cublas", "triton")
SYSTEMS = ("linux", "macos", "windows")
PATTERN_KEYS = (
    "op", "dtype", "size", "rank", "attrs", "operands", "any_operand", "feeds", "through",
)  # fmt: skip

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
class OpSpec:
    operands: int | None = None
    """The most that it takes, if there is a limit."""
    gives: tuple[str, ...] = ()
    """The dtypes that its result can have; empty for all."""


@dataclass(frozen=True)
class AttributeSpec:
    numbers: bool = False
    """It can hold numbers."""
    words: Collection[str] | None = ()
    """The words that it can hold; None for any."""
    ops: Collection[str] = ()
    """The ops that have it; empty for all."""


NUMBERS = AttributeSpec(numbers=True)
TRUTH = AttributeSpec(words=("true", "false"))


@dataclass(frozen=True)
class RemedySpec:
    function: str
    """What applies it, within the adapter's `remedies`: "function" or "module.function"."""
    cost: str
    """What a program pays for it, in a few words."""
    scope: Literal["op", "program"] = "op"
    """Whether it changes the matched op, or how the whole program is compiled."""
    ops: Collection[str] = ()
    """The ops that it can handle; empty for all."""
    preconditions: Mapping[str, str] = field(default_factory=dict)
    """Attributes, and the word that each must hold for it to be exact. Patterns inherit them."""
    required: Mapping[str, Any] = field(default_factory=dict)
    optional: Mapping[str, Any] = field(default_factory=dict)
    """Arguments and their kinds; see `Vocabulary`."""
    known: Mapping[str, Collection[str]] = field(default_factory=dict)
    """For an argument that takes any word, those that lint does not warn of."""


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """One framework's words.

    The kind of an argument or probe key is `str`, `int`, `float`, `bool`, `list`, `dict`,
    `list[kind]`, or a frozenset of the words allowed.
    """

    ops: Mapping[str, OpSpec]
    remedies: Mapping[str, RemedySpec]
    probe_required: Mapping[str, Any]
    probe_optional: Mapping[str, Any] = field(default_factory=dict)
    attrs: Mapping[str, AttributeSpec] = field(default_factory=dict)
    op_groups: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    pattern_keys: Collection[str] = PATTERN_KEYS
    features: Collection[str] = ()
    """Those that the adapter adds to the CPU's own."""
    any_op_prefix: str = ""
    """Before a name, it stands for an op that `ops` lacks."""

    def op_words(self) -> dict[str, tuple[str, ...]]:
        return {**{op: (op,) for op in self.ops}, **self.op_groups}

    def remedy(self, package: str, name: str) -> Callable[..., Any]:
        """The function that applies it. `package` holds the adapter's remedies."""
        module, _, function = f"{package}.{self.remedies[name].function}".rpartition(".")
        found: Callable[..., Any] = getattr(importlib.import_module(module), function)
        return found
