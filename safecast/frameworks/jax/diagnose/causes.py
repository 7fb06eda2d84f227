"""Finds which of XLA's switches a fault goes away with."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from safecast.diagnose.backend import Cause
from safecast.frameworks.jax.run.program import Block, BlockCase
from safecast.frameworks.jax.run.switches import (
    CUDA_SWITCHES,
    DISABLED_PASSES,
    LAST_RESORTS,
    MAIN_PASSES,
    SWITCHES,
    Option,
)
from safecast.frameworks.jax.run.worker import Worker, compare

_SIMPLIFIERS = ",".join(MAIN_PASSES)


def acting_passes(worker: Worker, program: Block) -> list[str]:
    """Last come those that only tidy: what they leave when off may hide a fault, by luck."""
    tidying = ("cse", "dce", "flatten", "inlin", "tuple")
    return sorted(worker.passes_that_act(program), key=lambda name: any(w in name for w in tidying))


def plain_compiles(worker: Worker) -> Iterator[dict[str, Any]]:
    """Options that leave out ever more of the optimiser."""
    libraries = {n: v for n, v in SWITCHES if n.endswith("fusion_type") and worker.accepts((n, v))}
    if worker.accepts((DISABLED_PASSES, _SIMPLIFIERS)):
        yield {**libraries, DISABLED_PASSES: _SIMPLIFIERS}
        yield (unfused := {**libraries, DISABLED_PASSES: f"{_SIMPLIFIERS},fusion"})
        yield {**unfused, "xla_backend_optimization_level": 0}


def causes(worker: Worker, case: BlockCase) -> Iterator[Cause]:
    def cures(options: Mapping[str, Any], variant: BlockCase = case) -> bool:
        return replace(worker, options=(*worker.options, *options.items())).passes(variant)

    def with_flags(component: str, options: Mapping[str, Any]) -> Cause:
        spelt = {n: str(v).lower() if isinstance(v, bool) else v for n, v in options.items()}
        flags = " ".join(f"--{name}={value}" for name, value in spelt.items())
        return Cause(component, variables={"XLA_FLAGS": flags})

    def switches(table: Mapping[Option, str]) -> Iterator[Cause]:
        for option, component in table.items():
            if worker.accepts(option) and cures(dict([option])):
                yield with_flags(component, dict([option]))

    if case.program.mesh and cures({}, replace(case, program=case.program.on_one_device())):
        yield Cause("the SPMD partitioner", "the same program is right on one device")
        yield Cause("the Shardy partitioner", variables={"JAX_USE_SHARDY_PARTITIONER": "0"})
    yield from switches(CUDA_SWITCHES if worker.device == "cuda" else {})
    yield from switches(SWITCHES)
    # An option that the release does not accept for one compile may still work as a flag.
    is_blind = not worker.accepts((DISABLED_PASSES, "algsimp"))
    for name in MAIN_PASSES if is_blind else acting_passes(worker, case.program):
        if is_blind or cures({DISABLED_PASSES: name}):
            yield with_flags(f"the HLO pass {name}", {DISABLED_PASSES: name})
    yield from switches(LAST_RESORTS)
    for options in filter(cures, plain_compiles(worker)):
        yield with_flags("the optimiser, but no single part of it", options)
    outputs = worker.op_by_op(case)
    if outputs is not None and not compare(worker.judge(case).expected, outputs).is_wrong:
        component = "these ops to be compiled together"
        yield Cause(component, "each is right in a program of its own")
        yield Cause(component, variables={"JAX_DISABLE_JIT": "1"})
    else:
        component = "only the expansion or code generation of one op"
        yield Cause(component, "it fails too with each op compiled alone and unoptimised")
