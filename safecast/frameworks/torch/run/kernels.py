"""Judges eager kernels by the same ops in float64, on operands without gaps and without oneDNN."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from safecast._errors import Inconclusive
from safecast.frameworks.torch import private
from safecast.frameworks.torch.ir.calls import flattened, op_name
from safecast.frameworks.torch.private import Operator
from safecast.frameworks.torch.run.arithmetic import is_inexact
from safecast.frameworks.torch.run.program import ATTENTION
from safecast.frameworks.torch.run.snapshot import copies, wide
from safecast.frameworks.torch.run.worker import RaisesUncompiled
from safecast.judge import RIGHT, Mismatch, OutputKey, Verdict
from safecast.judge.tolerance import TOLERANCES

# These only allocate or copy, or their result is meant to depend on the layout or the dtype.
_IDLE = re.compile(
    r"empty|resize|as_strided|_like$|^new_|^_?(local_scalar|unsafe_view|assert|is_)|^(set|copy|"
    r"clone|fill|zero|lift_fresh_copy|_to_copy|nextafter|nan_to_num|frexp|equal|allclose)_?$"
)
_NO_UNIQUE_ANSWER = re.compile(r"eig|svd|(?<![a-z])qr|_lu|ldl|lstsq|_ctc_loss|mkldnn")
_JITTERED_RUNS, _TOLERANCE = 3, TOLERANCES["cpu"]["float64 kernel"]


@functools.cache
def computes(op: Operator) -> bool:
    """False for what moves no number, or draws random ones."""
    if not private.is_operator(op) or op.namespace != "aten" or op.is_view:
        return False
    is_random = torch.Tag.nondeterministic_seeded in op.tags and "attention" not in op.name()
    return not (is_random or torch.Tag.inplace_view in op.tags or _IDLE.search(op_name(op)))


class _Plainly(private.DispatchMode):  # type: ignore[misc]
    """Attention has one kernel for all dtypes, so it is written out."""

    def __torch_dispatch__(
        self, op: Operator, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        written_out = op_name(op) == ATTENTION and private.reference_decomposition(op)
        return (written_out or op)(*args, **(kwargs or {}))


def results_of(function: Callable[..., Any], inputs: Sequence[Any]) -> list[Any]:
    """A foreach op in place returns nothing, and then its operands count."""
    found = [x for x in flattened(function(*inputs)) if torch.is_tensor(x)]
    return found or [x for x in inputs if torch.is_tensor(x)]


def reference(function: Callable[..., Any], inputs: Sequence[Any], seed: int = 0) -> list[Any]:
    """With a seed, each float is first moved by up to a unit of its last place."""
    generator = torch.Generator().manual_seed(seed)

    def widened(x: Any) -> Any:
        if not torch.is_tensor(x):
            return x
        exact = x.detach().to(wide(x.dtype), memory_format=torch.contiguous_format, copy=True)
        if seed and is_inexact(x):
            steps = torch.randint(-1, 2, x.shape, generator=generator, dtype=torch.int8)
            exact *= 1 + steps.double() * torch.finfo(x.dtype).eps
        return exact

    with torch.backends.mkldnn.flags(enabled=False), _Plainly():
        return results_of(function, [widened(x) for x in inputs])


def judge(function: Callable[..., Any], inputs: Sequence[Any], ops: Sequence[str]) -> Verdict:
    tensors = [x for x in inputs if torch.is_tensor(x)]
    try:
        got = results_of(function, copies(inputs)[0])
    except (RuntimeError, IndexError, ValueError, TypeError) as error:
        raise RaisesUncompiled(f"its replay raises uncompiled: {error}") from None
    if any(map(_NO_UNIQUE_ANSWER.search, ops)):
        raise Inconclusive("an eager kernel with more than one right answer")
    is_plain = all(x.dtype == wide(x.dtype) and x.is_contiguous() for x in tensors)
    if is_plain and ATTENTION not in ops:
        raise Inconclusive("an eager kernel on integers or float64, which has no wider form")
    try:
        return _compare(got, functools.partial(reference, function, inputs), tensors, ops)
    except (RuntimeError, IndexError, ValueError, TypeError):
        raise Inconclusive("an eager kernel that does not run in float64") from None


def _compare(
    got: list[Any], run: Callable[[int], list[Any]], inputs: list[Any], ops: Sequence[str]
) -> Verdict:
    exact = run(0)
    jittered = functools.cache(lambda: [run(seed + 1) for seed in range(_JITTERED_RUNS)])
    has_floats = any(map(is_inexact, got))
    for n, (ours, right) in enumerate(zip(got, exact, strict=True)):
        # Beside floats, integers are the places of ties or a workspace, and so may be the shapes.
        if ours.shape != right.shape or not ours.numel() or (has_floats and not is_inexact(ours)):
            continue
        wrong = _far(ours, right, inputs, ops)
        for other in jittered() if wrong.any() else ():
            if other[n].shape != right.shape:
                return RIGHT
            if is_inexact(ours):
                moved = _TOLERANCE.margin * (other[n] - right).abs().nan_to_num(torch.inf).max()
                is_finite_alike = other[n].to(ours.dtype).isfinite() == right.isfinite()
                wrong &= ~((ours - right).abs() <= moved) | ~ours.isfinite() & is_finite_alike
            else:
                wrong &= other[n] == right
        if wrong.any():
            key, numbers = OutputKey("result", n), (ours[wrong][0].item(), right[wrong][0].item())
            detail = f"{key} has {numbers[0]} where float64 gives {numbers[1]}"
            return Verdict(
                "wrong result", detail, (Mismatch(key, "value", int(wrong.sum()), *numbers),)
            )
    return RIGHT


def _far(ours: Any, right: Any, inputs: list[Any], ops: Sequence[str]) -> Any:
    """Only gross errors count, as a kernel is free to sum in its own dtype."""
    if not is_inexact(ours):
        return ours != right
    floats = [x for x in (*inputs, ours) if is_inexact(x)]
    limits = min((torch.finfo(x.dtype) for x in floats), key=lambda each: -each.eps)
    is_number = right.to(ours.dtype).isfinite()
    scale = float(right.abs().where(is_number, 0).max())
    allowed = _TOLERANCE.share(limits.eps) * scale + 4 * limits.eps
    if not all(map(_is_pointwise, ops)):  # a sum of squares may overflow on its way
        largest = max((float(x.abs().max()) for x in floats[:-1] if x.numel()), default=0)
        if not largest < torch.finfo(ours.dtype).max ** 0.4:
            is_number &= ours.isfinite()
    return is_number & ~((ours - right).abs() <= allowed)


def _is_pointwise(name: str) -> bool:
    return any(torch.Tag.pointwise in op.tags for op in private.overloads(name))
