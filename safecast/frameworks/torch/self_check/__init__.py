"""The self-check for PyTorch has four layers, each held to a reference that does not share it.

| module | checks | against |
|---|---|---|
| `frames` | what Dynamo has traced | the user's own function |
| `graphs` | what Inductor has compiled | Dynamo's graph, op by op |
| `kernels`, `steps` | ATen's and its libraries' kernels | float64, a formula or a residual |
| `derivatives`, `higher_gradients` | autograd's formulas | finite differences |
"""

from __future__ import annotations

import contextlib
import functools
from types import CodeType

from safecast._events import fail_open
from safecast.adapter import Detach
from safecast.frameworks.torch import tap
from safecast.frameworks.torch.private import Function
from safecast.frameworks.torch.private_frames import Trace
from safecast.frameworks.torch.self_check.derivatives import watched_derivatives
from safecast.frameworks.torch.self_check.higher_gradients import WatchedHigherGradients
from safecast.frameworks.torch.self_check.kernels import watched_kernels
from safecast.frameworks.torch.self_check.sparse import watched_sparse_kernels
from safecast.frameworks.torch.self_check.steps import watched_steps
from safecast.frameworks.torch.self_check.watch import KernelWatch
from safecast.self_check.check import SelfCheck


def check_programs(self_check: SelfCheck) -> Detach:
    with contextlib.ExitStack() as undo:
        sources = watched_kernels, watched_sparse_kernels, watched_steps, watched_derivatives
        watch = KernelWatch(self_check)
        undo.callback(watch.attach(*sources, lambda x: [WatchedHigherGradients(x)]))
        compile = functools.partial(_compile, self_check)
        undo.callback(tap.attach(compile, self_check.count_unchecked, self_check.guard.devices))
        undo.callback(tap.attach_to_frames(functools.partial(_check_frame, self_check)))
        return undo.pop_all().close


def _compile(self_check: SelfCheck, request: tap.CompileRequest) -> Function:
    from safecast.frameworks.torch.self_check.graphs import CheckedGraph

    checked: CheckedGraph | None = None
    with fail_open("this graph of torch.compile with the self-check"):
        checked = CheckedGraph(self_check, request)
    return checked.compile(request.build) if checked is not None else request.build()


def _check_frame(self_check: SelfCheck, trace: Trace) -> CodeType | None:
    from safecast.frameworks.torch.self_check.frames import CheckedFrame

    return CheckedFrame(self_check, trace).code()
