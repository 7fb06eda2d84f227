"""Finds the part of torch.compile that a fault needs, and the switch that turns that off."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from safecast.diagnose.model import Inconclusive, Suspect
from safecast.frameworks.torch.diagnose.bench import Workshop
from safecast.frameworks.torch.diagnose.program import TorchCase, with_program

# Narrowest first.
_OPTIONS = (
    ("joint_graph_constant_folding", False, "constant folding"),
    ("pattern_matcher", False, "pattern matcher"),
    ("use_joint_graph_passes", False, "joint-graph passes"),
    ("use_post_grad_passes", False, "post-grad passes"),
    ("inplace_buffers", False, "reuse of buffers in place"),
    ("layout_optimization", False, "choice of layouts"),
    ("emulate_precision_casts", True, "removal of casts"),
    ("cpp.enable_tiling_heuristics", False, "tiling heuristics"),
    ("cpp.simdlen", 1, "vectorised C++"),
    ("max_fusion_size", 1, "fusion of loops"),
    ("fallback_by_default", True, "lowerings"),
)
_BACKENDS = {
    "aot_eager_decomp_partition": "Inductor's passes or code",
    "aot_eager": "Inductor's decompositions",
    "eager": "AOTAutograd",
}


def suspects(workshop: Workshop, case: TorchCase) -> Iterator[Suspect]:
    if not case.program.is_compiled:
        kernel = f"the CPU kernel of {case.program.steps[-1].op}"
        yield Suspect("oneDNN", code="import torch; torch.backends.mkldnn.enabled = False")
        yield Suspect(f"the vector code in {kernel}", variables={"ATEN_CPU_CAPABILITY": "default"})
        yield Suspect(kernel, "nothing is compiled, and float64 gives another result")
        return
    cures = {name: _is_right(workshop, case, name) for name in _BACKENDS}
    if cures["aot_eager_decomp_partition"]:
        with contextlib.suppress(Inconclusive):
            if (blamed := workshop.ask("runner:bisected", case)) and blamed[1]:
                _, subsystem, detail = blamed
                part = f"Inductor's {subsystem.replace('_', ' ')}" + f" ({detail})" * bool(detail)
                yield Suspect(part, "PyTorch's CompilerBisector blames that")
        for key, value, part in _OPTIONS:
            options = tuple({**dict(case.program.options), key: value}.items())
            if _is_right(workshop, with_program(case, options=options)):
                code = f"import torch._inductor.config as config; config.{key} = {value}"
                yield Suspect(f"Inductor's {part}", code=code)
    for name, part in _BACKENDS.items():
        if cures[name]:
            yield Suspect(
                part, code=f"import torch; torch.compiler.set_stance(force_backend={name!r})"
            )
    yield Suspect("Dynamo", code="import torch; torch.compiler.set_stance('force_eager')")


def _is_right(workshop: Workshop, case: TorchCase, backend: str = "inductor") -> bool:
    with contextlib.suppress(Inconclusive):
        return workshop.test(case, backend) is None
    return False
