"""The other ways to run a program, and how each is built."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax

from safecast.frameworks.jax import private
from safecast.frameworks.jax.guard.hook import IS_RECOMPILE
from safecast.frameworks.jax.guard.remedies.program import Options, disable_passes
from safecast.frameworks.jax.private import CompileOptions
from safecast.frameworks.jax.run import module_edits
from safecast.frameworks.jax.run.lowered import Lowered
from safecast.frameworks.jax.run.switches import (
    LOOP_PASSES,
    NO_LIBRARIES,
    OPTIMISATION_LEVEL,
    PLAIN_PASSES,
    SIMPLIFIER,
)

_ACROSS_DEVICES = {"manual_computation", "all_reduce", "partition_id", "replica_id"}
_MOST_LOOP_STEPS, _MOST_UNFUSED_BYTES = 2 * 10**6, 2**26
_unknown_options: set[str] = set()


@dataclass(frozen=True)
class Variant:
    name: str
    passes_off: tuple[str, ...] = ()
    uses_libraries: bool = True
    is_alone: bool = False
    """On one device, whatever the program's shardings."""
    is_optimised: bool = True
    """By LLVM, which takes half of a compile's time."""
    widens_lapack: bool = False

    def options(self, users: CompileOptions, device: str) -> Options:
        options = Options(users)
        if self.passes_off:
            disable_passes(options, self.passes_off)
        if not self.uses_libraries:
            options.added.update(
                {k: v for k, v in NO_LIBRARIES[device].items() if k not in _unknown_options}
            )
        if not self.is_optimised:
            options.added[OPTIMISATION_LEVEL] = 0
        return options

    def module(self, lowered: Lowered, *edits: module_edits.Edit) -> Any:
        edits = (module_edits.unshard, *edits) if self.is_alone else edits
        edits = (module_edits.widen_lapack, *edits) if self.widens_lapack else edits
        return module_edits.edited(lowered.module, *edits)

    def compile(
        self, request: private.CompileRequest, lowered: Lowered, *edits: module_edits.Edit
    ) -> Any:
        if self.passes_off and jax.__version_info__ < (0, 6):  # it would print a fatal error
            raise NotImplementedError("this jaxlib cannot turn off a pass for one program")
        module, users = self.module(lowered, *edits), lowered.options
        if self.is_alone:
            request, users = request.on_first_device(users)
        token = IS_RECOMPILE.set(True)
        try:
            while True:
                options = self.options(users, lowered.device)
                try:
                    return request(module, options.merged())
                except Exception as error:  # a release that lacks a library lacks its option
                    named = re.findall(r"No such compile option: '(\w+)'", str(error))
                    if not set(named) & NO_LIBRARIES[lowered.device].keys() & options.added.keys():
                        raise
                    _unknown_options.update(named)
        finally:
            IS_RECOMPILE.reset(token)


USUAL = Variant("")
INTERPRETED = Variant("interpreted")
"""By the judge, in NumPy. The last resort."""
WIDE_LAPACK = Variant("LAPACK in float64", widens_lapack=True)
_COMPILED = (
    Variant("no libraries", uses_libraries=False),
    Variant("no loop passes", LOOP_PASSES),
    Variant("no constant folding", ("constant_folding",)),
    Variant("no simplifier", SIMPLIFIER),
    Variant("plain", PLAIN_PASSES, uses_libraries=False),
    Variant("no fusion", ("fusion",)),
    Variant("plain, no fusion", (*PLAIN_PASSES, "fusion"), uses_libraries=False),
    Variant("one device", is_alone=True),
    Variant("one device, plain", PLAIN_PASSES, uses_libraries=False, is_alone=True),
    Variant("one device, plain, no fusion", (*PLAIN_PASSES, "fusion"), False, is_alone=True),
)
# Left to the runtime op by op, a loop of scalars takes a thousand times as long.
_WITH_QUICK_LOOPS = Variant("plain", tuple(set(PLAIN_PASSES) - {LOOP_PASSES[1]}), False)
BY_NAME: Mapping[str, Variant] = {v.name: v for v in (*_COMPILED, WIDE_LAPACK, INTERPRETED)}


def cures(request: private.CompileRequest, lowered: Lowered) -> list[Variant]:
    """The compiled ones that the program allows, cheapest first."""
    can_be_alone = (
        len(request.devices) > 1
        and not request.callbacks
        and lowered.names.isdisjoint(_ACROSS_DEVICES)
        and not any("SPMD" in target for target, _ in lowered.custom_calls)
    )
    return [variant for variant in _COMPILED if can_be_alone or not variant.is_alone]


def references(
    request: private.CompileRequest, lowered: Lowered, is_thorough: bool, is_brief: bool
) -> list[Variant]:
    """Those to check a program against, the most independent first. A brief program's calls
    take far less time than its compile."""
    if lowered.device != "cpu":  # unfused or unoptimised, a GPU's run would take far too long
        return [BY_NAME["plain"], BY_NAME["no libraries"]]
    plain = [v for v in cures(request, lowered) if set(PLAIN_PASSES) <= set(v.passes_off)][::-1]
    steps = module_edits.loop_steps(lowered.module) if "while" in lowered.names else 0
    if (steps is None and not is_thorough) or (steps or 0) > _MOST_LOOP_STEPS:
        return [replace(_WITH_QUICK_LOOPS, is_optimised=not is_brief), BY_NAME["no libraries"]]
    if not is_thorough and lowered.sizes[0] > _MOST_UNFUSED_BYTES:
        plain = [variant for variant in plain if "fusion" not in variant.passes_off]
    return [replace(v, is_optimised=False) for v in (*plain, BY_NAME["no libraries"])]
