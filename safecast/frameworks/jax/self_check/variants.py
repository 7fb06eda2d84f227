"""The other ways to run a program, and how each is built."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from safecast.frameworks.jax import private
from safecast.frameworks.jax.hook import IS_REPEAT
from safecast.frameworks.jax.remedies.program import Options, disable_passes
from safecast.frameworks.jax.self_check import forms
from safecast.frameworks.jax.self_check.source import Source

_NO_LIBRARIES = {"xla_cpu_experimental_ynn_fusion_type": "", "xla_cpu_use_onednn": False}
_LOOP_PASSES = ("simplify-while-loops", "small-while-loop-hoisting")
# Unless algsimp tidies up after it, reshape-mover piles up transposes by the thousand.
_SIMPLIFIER = ("algsimp", "reshape-mover")
_PLAIN = (*_SIMPLIFIER, "constant_folding", *_LOOP_PASSES)
_ACROSS_DEVICES = {"manual_computation", "all_reduce", "partition_id", "replica_id"}
_unknown_options: set[str] = set()


@dataclass(frozen=True)
class Variant:
    name: str
    passes_off: tuple[str, ...] = ()
    uses_libraries: bool = True
    is_alone: bool = False
    """On one device, whatever the program's shardings."""

    def options(self, users: Any) -> Options:
        options = Options(users)
        if self.passes_off:
            disable_passes(options, self.passes_off)
        if not self.uses_libraries:
            options.added.update(
                {k: v for k, v in _NO_LIBRARIES.items() if k not in _unknown_options}
            )
        return options

    def module(self, source: Source, *edits: forms.Edit) -> Any:
        return forms.edited(source.module, *[forms.unshard] * self.is_alone, *edits)

    def compile(self, request: private.Compile, source: Source, *edits: forms.Edit) -> Any:
        module, users = self.module(source, *edits), source.options
        if self.is_alone:
            request, users = request.on_first_device(users)
        token = IS_REPEAT.set(True)
        try:
            while True:
                try:
                    return request(module, self.options(users).merged())
                except Exception as error:  # a release that lacks a library lacks its option
                    named = re.findall(r"No such compile option: '(\w+)'", str(error))
                    if not set(named) & _NO_LIBRARIES.keys() - _unknown_options:
                        raise
                    _unknown_options.update(named)
        finally:
            IS_REPEAT.reset(token)


USUAL = Variant("")
INTERPRETED = Variant("interpreted")
"""By the judge, in NumPy. The last resort."""
_COMPILED = (
    Variant("no libraries", uses_libraries=False),
    Variant("no loop passes", _LOOP_PASSES),
    Variant("no constant folding", ("constant_folding",)),
    Variant("no simplifier", _SIMPLIFIER),
    Variant("plain", _PLAIN, uses_libraries=False),
    Variant("no fusion", ("fusion",)),
    Variant("plain, no fusion", (*_PLAIN, "fusion"), uses_libraries=False),
    Variant("one device", is_alone=True),
    Variant("one device, plain", _PLAIN, uses_libraries=False, is_alone=True),
    Variant("one device, plain, no fusion", (*_PLAIN, "fusion"), False, is_alone=True),
)
BY_NAME: Mapping[str, Variant] = {v.name: v for v in (USUAL, *_COMPILED, INTERPRETED)}


def cures(request: private.Compile, source: Source) -> list[Variant]:
    """The compiled ones that the program allows, cheapest first."""
    can_be_alone = (
        len(request.devices) > 1
        and not request.callbacks
        and source.names.isdisjoint(_ACROSS_DEVICES)
        and not any("SPMD" in target for target, _ in source.custom_calls)
    )
    return [variant for variant in _COMPILED if can_be_alone or not variant.is_alone]


def references(request: private.Compile, source: Source) -> list[Variant]:
    """Those to check a program against, the most independent first."""
    plain = (v for v in cures(request, source) if set(_PLAIN) <= set(v.passes_off))
    return list(plain)[::-1]
