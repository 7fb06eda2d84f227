"""XLA's switches, and which of them a fault goes away with."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from safecast.diagnose.model import Inconclusive, Suspect
from safecast.frameworks.jax.diagnose.bench import Bench, compare
from safecast.frameworks.jax.diagnose.program import Block, BlockCase

Option = tuple[str, Any]

DISABLED_PASSES = "xla_disable_hlo_passes"
# Each turns off one of XLA:CPU's libraries, code generators or shortcuts. A release knows a few.
SWITCHES: Mapping[Option, str] = {
    ("xla_cpu_experimental_ynn_fusion_type", ""): "the YNNPACK library fusions",
    ("xla_cpu_experimental_xnn_fusion_type", ""): "the XNNPACK library fusions",
    ("xla_cpu_use_xnnpack", False): "the XNNPACK library",
    ("xla_cpu_use_onednn", False): "the oneDNN library",
    ("xla_cpu_enable_fast_min_max", False): "the fast minimum and maximum",
    ("xla_allow_excess_precision", False): "the use of excess precision",
    ("xla_cpu_copy_insertion_use_region_analysis", True): "copy insertion",
    ("xla_cpu_use_fusion_emitters", False): "the fusion emitters",
}
LAST_RESORTS: Mapping[Option, str] = {
    ("xla_cpu_use_thunk_runtime", False): "the thunk runtime",
    ("xla_cpu_multi_thread_eigen", False): "Eigen's threads",
    ("xla_llvm_disable_expensive_passes", True): "LLVM's optimiser",
    ("xla_backend_optimization_level", 1): "LLVM's optimiser",
    ("xla_backend_optimization_level", 0): "LLVM's optimiser",
}
_SIMPLIFIERS = "algsimp,constant_folding,simplify-while-loops"


def acting_passes(bench: Bench, program: Block) -> list[str]:
    """Last come those that only tidy: what they leave when off may hide a fault, by luck."""
    tidying = ("cse", "dce", "flatten", "inlin", "tuple")
    return sorted(bench.passes_that_act(program), key=lambda name: any(w in name for w in tidying))


def plain_compiles(bench: Bench) -> Iterator[dict[str, Any]]:
    """Options that leave out ever more of the optimiser."""
    libraries = {n: v for n, v in SWITCHES if n.endswith("fusion_type") and bench.accepts((n, v))}
    if bench.accepts((DISABLED_PASSES, _SIMPLIFIERS)):
        yield {**libraries, DISABLED_PASSES: _SIMPLIFIERS}
        yield (unfused := {**libraries, DISABLED_PASSES: f"{_SIMPLIFIERS},fusion"})
        yield {**unfused, "xla_backend_optimization_level": 0}


def suspects(bench: Bench, case: BlockCase) -> Iterator[Suspect]:
    def cures(options: Mapping[str, Any], variant: BlockCase = case) -> bool:
        try:
            return replace(bench, options=(*bench.options, *options.items())).test(variant) is None
        except Inconclusive:
            return False

    def with_flags(component: str, options: Mapping[str, Any]) -> Suspect:
        spelt = {n: str(v).lower() if isinstance(v, bool) else v for n, v in options.items()}
        flags = " ".join(f"--{name}={value}" for name, value in spelt.items())
        return Suspect(component, variables={"XLA_FLAGS": flags})

    def switches(table: Mapping[Option, str]) -> Iterator[Suspect]:
        for option, component in table.items():
            if bench.accepts(option) and cures(dict([option])):
                yield with_flags(component, dict([option]))

    if case.program.mesh and cures({}, replace(case, program=case.program.on_one_device())):
        yield Suspect("the SPMD partitioner", "the same program is right on one device")
        yield Suspect("the Shardy partitioner", variables={"JAX_USE_SHARDY_PARTITIONER": "0"})
    yield from switches(SWITCHES)
    # An option that the release does not accept for one compile may still work as a flag.
    is_blind = not bench.accepts((DISABLED_PASSES, "algsimp"))
    for name in _SIMPLIFIERS.split(",") if is_blind else acting_passes(bench, case.program):
        if is_blind or cures({DISABLED_PASSES: name}):
            yield with_flags(f"the HLO pass {name}", {DISABLED_PASSES: name})
    yield from switches(LAST_RESORTS)
    for options in filter(cures, plain_compiles(bench)):
        yield with_flags("the optimiser, but no single part of it", options)
    outputs = bench.op_by_op(case)
    if outputs is not None and not compare(bench.judge(case).expected, outputs):
        component = "these ops to be compiled together"
        yield Suspect(component, "each is right in a program of its own")
        yield Suspect(component, variables={"JAX_DISABLE_JIT": "1"})
    else:
        component = "only the expansion or code generation of one op"
        yield Suspect(component, "it fails too with each op compiled alone and unoptimised")
