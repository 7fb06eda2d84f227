"""Judges eager kernels by an independent route: on operands without gaps, in float64, which oneDNN
lacks, and by a formula where the kernel is fused."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from safecast._errors import Inconclusive
from safecast.frameworks.torch import private
from safecast.frameworks.torch.ir.calls import flattened, named_arguments, op_name
from safecast.frameworks.torch.private import Operator
from safecast.frameworks.torch.run.arithmetic import is_inexact
from safecast.frameworks.torch.run.coarse_ops import coarsening
from safecast.frameworks.torch.run.snapshot import copies, wide
from safecast.frameworks.torch.run.worker import RaisesUncompiled
from safecast.frameworks.torch.run.written_out import FORMULAS
from safecast.judge import RIGHT, Mismatch, OutputKey, Verdict
from safecast.judge.tolerance import TOLERANCES

# These only allocate or copy, or their result is meant to depend on the layout or the dtype.
_IDLE = re.compile(
    r"empty|resize|as_strided|_like$|^new_|^_?(local_scalar|unsafe_view|assert|is_)|^(set|copy|"
    r"clone|fill|zero|lift_fresh_copy|_to_copy|nextafter|nan_to_num|frexp|equal|allclose)_?$"
)
_NO_UNIQUE_ANSWER = re.compile(r"eig|svd|(?<![a-z])qr|_lu|ldl|lstsq|_ctc_loss|mkldnn")
_LINEAR = re.compile(r"mm$|^convolution|^sum|_add$|embedding|attention")
"""Their errors shrink with their results."""
_STEP = 8
_JITTERED_RUNS, _TOLERANCE = 3, TOLERANCES["cpu"]["float64 kernel"]


@functools.cache
def computes(op: Operator) -> bool:
    """False for what moves no number, or draws random ones."""
    if not private.is_operator(op) or op.namespace != "aten" or op.is_view:
        return False
    is_random = torch.Tag.nondeterministic_seeded in op.tags and "attention" not in op.name()
    return not (is_random or torch.Tag.inplace_view in op.tags or _IDLE.search(op_name(op)))


def has_several_answers(name: str) -> bool:
    return bool(_NO_UNIQUE_ANSWER.search(name))


class _Plainly(private.DispatchMode):  # type: ignore[misc]
    def __torch_dispatch__(
        self, op: Operator, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = op(*args, **(kwargs or {}))
        if op_name(op) in FORMULAS and not private.schema(op).is_mutable:
            given = named_arguments(op, args, kwargs or {})
            with contextlib.suppress(NotImplementedError):
                overwrite(result, FORMULAS[op_name(op)]({k: widened(x) for k, x in given.items()}))
        return result


def overwrite(result: Any, exact: Sequence[Any], keeps_nan: bool = False) -> None:
    """With the exact values, but no number gives way to inf, nor to NaN unless that is asked."""
    for ours, right in comparable(flattened([result]), exact):
        right = right.to(ours.dtype)
        if is_inexact(ours):
            right = torch.where(right.isfinite() | (right.isnan() & keeps_nan), right, ours)
        ours.detach().copy_(right)


def comparable(got: Sequence[Any], exact: Sequence[Any]) -> list[tuple[Any, Any]]:
    """Beside floats, integers are the places of ties or a workspace, and so may be the shapes."""
    has_floats = any(map(is_inexact, got))
    pairs = [pair for pair in zip(got, exact, strict=True) if all(map(torch.is_tensor, pair))]
    return [(x, y) for x, y in pairs if x.shape == y.shape and is_inexact(x) == has_floats]


def widened(x: Any, generator: Any = None, ops: Sequence[str] = ()) -> Any:
    """With a generator, each float is moved by a few units of its last place in those ops."""
    if not torch.is_tensor(x):
        return wide(x) if isinstance(x, torch.dtype) else x
    exact = x.detach().to(wide(x.dtype), memory_format=torch.contiguous_format, copy=True)
    if generator and is_inexact(x):
        steps = torch.randint(-1, 2, x.shape, generator=generator, dtype=torch.int8, device="cpu")
        step = max(_eps(x, ops), torch.finfo(x.dtype).eps * (_STEP if x.itemsize > 2 else 1))
        exact *= 1 + steps.to(x.device).double() * step
    return exact


def _eps(x: Any, ops: Sequence[str]) -> float:
    return float(torch.finfo(x.dtype).eps * max((coarsening(op, x) for op in ops), default=1))


def results_of(function: Callable[..., Any], inputs: Sequence[Any]) -> list[Any]:
    """A foreach op in place returns nothing, and then its operands count."""
    found = [x for x in flattened(function(*inputs)) if torch.is_tensor(x)]
    return found or [x for x in inputs if torch.is_tensor(x)]


def reference(
    function: Callable[..., Any], inputs: Sequence[Any], ops: Sequence[str] = (), seed: int = 0
) -> list[Any]:
    generator = torch.Generator().manual_seed(seed) if seed else None
    with torch.backends.mkldnn.flags(enabled=False), _Plainly():
        return results_of(function, [widened(x, generator, ops) for x in inputs])


def judge(function: Callable[..., Any], inputs: Sequence[Any], ops: Sequence[str]) -> Verdict:
    tensors = [x for x in inputs if torch.is_tensor(x)]
    try:
        got = results_of(function, copies(inputs)[0])
    except (RuntimeError, IndexError, ValueError, TypeError) as error:
        raise RaisesUncompiled(f"its replay raises uncompiled: {error}") from None
    if any(map(has_several_answers, ops)):
        raise Inconclusive("an eager kernel with more than one right answer")
    is_plain = all(x.dtype == wide(x.dtype) and x.is_contiguous() for x in tensors)
    if is_plain and FORMULAS.keys().isdisjoint(ops):
        raise Inconclusive("an eager kernel on integers or float64, which has no wider form")
    try:
        return compare(got, functools.partial(reference, function, inputs, ops), tensors, ops)
    except (RuntimeError, IndexError, ValueError, TypeError):
        raise Inconclusive("an eager kernel that does not run in float64") from None


def compare(
    got: list[Any], run: Callable[[int], Sequence[Any]], inputs: list[Any], ops: Sequence[str]
) -> Verdict:
    """`run` gives the reference's results, on operands that a seed other than 0 moves."""
    jittered = functools.cache(lambda: [run(seed + 1) for seed in range(_JITTERED_RUNS)])
    for ours, right in comparable(got, run(0)):
        n = next(n for n, x in enumerate(got) if x is ours)
        if not ours.numel() or not (wrong := _far(ours, right, inputs, ops)).any():
            continue
        for other in jittered():
            if other[n].shape != right.shape:
                return Verdict("undecided", "rounding changes the shape of its result")
            if is_inexact(ours):
                moved = _TOLERANCE.margin * (other[n] - right).abs().nan_to_num(torch.inf)
                moved = moved if all(map(_is_pointwise, ops)) else moved[right.isfinite()].max()
                is_finite_alike = other[n].to(ours.dtype).isfinite() == right.isfinite()
                is_far = ~((ours - right).abs() <= moved)
                wrong &= torch.where(ours.isfinite(), is_far, is_finite_alike)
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
    floor = limits.tiny if all(map(_LINEAR.search, ops)) else limits.eps
    share = _TOLERANCE.share(max(_eps(x, ops) for x in floats))
    is_pointwise = all(map(_is_pointwise, ops))
    if not is_pointwise and _is_plainly_near(ours, right, share):
        return torch.tensor(False, device="cpu")
    is_number = right.to(ours.dtype).isfinite()
    sizes = right.abs().masked_fill_(~is_number, 0)
    allowed = share * (sizes if is_pointwise else sizes.max()) + 4 * floor
    far = ~((ours - right).abs() <= allowed) & is_number
    if not is_pointwise and far.any():  # a sum of squares may overflow on its way
        largest = (x.abs().max() for x in floats[:-1] if x.numel())
        if not all(size < torch.finfo(ours.dtype).max ** 0.4 for size in largest):
            far &= ours.isfinite()
    return far


def _is_plainly_near(ours: Any, right: Any, share: float) -> bool:
    """With one copy in the kernel's dtype, since fresh memory is most of what a check costs."""
    if ours.dtype != torch.float32:
        return False
    least, most = (rounded := right.to(ours.dtype, copy=True)).aminmax()
    error = rounded.sub_(ours).abs_().max()
    return bool(error <= share / 2 * max(-least, most) < torch.inf)


@functools.cache
def _is_pointwise(name: str) -> bool:
    return any(torch.Tag.pointwise in op.tags for op in private.overloads(name))


def kind_of(value: Any) -> Any:
    """Of an argument: what may send a kernel down another path."""
    if torch.is_tensor(value):
        order = sorted(range(value.dim()), key=value.stride().__getitem__)
        layout = value.is_contiguous(), value.is_conj(), value.is_neg(), *order
        return value.dtype, value.numel().bit_length(), *layout
    if type(value) is float:
        return value > 0, value < 0
    return min(value, 4) if type(value) is int else str(value)
