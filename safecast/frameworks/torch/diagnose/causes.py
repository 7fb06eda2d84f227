"""Finds the part of torch.compile that a fault needs, and the switch that turns that off."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from safecast._errors import Inconclusive
from safecast.diagnose.backend import Cause
from safecast.frameworks.torch.run.program import TorchCase, with_program
from safecast.frameworks.torch.run.switches import SWITCHES
from safecast.frameworks.torch.run.worker import Worker

_BACKENDS = {
    "aot_eager_decomp_partition": "Inductor's passes or code",
    "aot_eager": "Inductor's decompositions",
    "eager": "AOTAutograd",
}


def causes(worker: Worker, case: TorchCase) -> Iterator[Cause]:
    if not case.program.is_compiled:
        kernel = f"the {worker.device.upper()} kernel of {case.program.steps[-1].op}"
        if worker.device == "cuda":
            yield Cause("cuDNN", code="import torch; torch.backends.cudnn.enabled = False")
        else:
            yield Cause("oneDNN", code="import torch; torch.backends.mkldnn.enabled = False")
            yield Cause(
                f"the vector code in {kernel}", variables={"ATEN_CPU_CAPABILITY": "default"}
            )
        yield Cause(kernel, "nothing is compiled, and float64 gives another result")
        return
    cures = {name: worker.passes(case, name) for name in _BACKENDS}
    if cures["aot_eager_decomp_partition"]:
        with contextlib.suppress(Inconclusive):
            if (blamed := worker.call("bisected", case)) and blamed[1]:
                _, subsystem, detail = blamed
                part = f"Inductor's {subsystem.replace('_', ' ')}" + f" ({detail})" * bool(detail)
                yield Cause(part, "PyTorch's CompilerBisector blames that")
        for key, value, part, _ in SWITCHES:
            options = tuple({**dict(case.program.options), key: value}.items())
            if worker.passes(with_program(case, options=options)):
                code = f"import torch._inductor.config as config; config.{key} = {value}"
                yield Cause(f"Inductor's {part}", code=code)
    for name, part in _BACKENDS.items():
        if cures[name]:
            yield Cause(
                part, code=f"import torch; torch.compiler.set_stance(force_backend={name!r})"
            )
    yield Cause("Dynamo", code="import torch; torch.compiler.set_stance('force_eager')")
