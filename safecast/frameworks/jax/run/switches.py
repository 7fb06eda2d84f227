"""XLA's switches. The self-check's variants, a fault's causes and a rule's options use them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

Option = tuple[str, Any]

DISABLED_PASSES, OPTIMISATION_LEVEL = "xla_disable_hlo_passes", "xla_backend_optimization_level"
# Each turns off one of XLA's libraries, code generators or shortcuts. A release knows a few.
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
    (OPTIMISATION_LEVEL, 1): "LLVM's optimiser",
    (OPTIMISATION_LEVEL, 0): "LLVM's optimiser",
}
CUDA_SWITCHES: Mapping[Option, str] = {
    ("xla_gpu_enable_triton_gemm", False): "Triton's products",
    ("xla_gpu_enable_cublaslt", False): "cuBLASLt",
    ("xla_gpu_autotune_level", 0): "a kernel that the autotuner picks",
    ("xla_gpu_enable_command_buffer", ""): "CUDA graphs",
}
NO_LIBRARIES: Mapping[str, Mapping[str, Any]] = {
    "cpu": {name: value for name, value in SWITCHES if "ynn" in name or "onednn" in name},
    "cuda": dict(CUDA_SWITCHES.keys()),
}
LOOP_PASSES = ("simplify-while-loops", "small-while-loop-hoisting")
# Unless algsimp tidies up after it, reshape-mover piles up transposes by the thousand.
SIMPLIFIER = ("algsimp", "reshape-mover")
PLAIN_PASSES = (*SIMPLIFIER, "constant_folding", *LOOP_PASSES)
"""What a plain compile leaves out."""
MAIN_PASSES = ("algsimp", "constant_folding", "simplify-while-loops")
"""Those of them that every release has."""
ONE_OP_UNOPTIMISED: tuple[Option, ...] = (
    (OPTIMISATION_LEVEL, 0),
    ("xla_cpu_experimental_ynn_fusion_type", ""),
    (DISABLED_PASSES, "algsimp,fusion"),
)
