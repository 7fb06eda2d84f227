"""One live call of a kernel: what a check of it costs, its verdict, and the routes that heal it."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from safecast.frameworks.torch import devices
from safecast.frameworks.torch.guard.dispatcher import as_scalar
from safecast.frameworks.torch.guard.eager import call_by_name
from safecast.frameworks.torch.guard.remedies.kernels import Arguments
from safecast.frameworks.torch.ir.calls import flattened, op_name
from safecast.frameworks.torch.private import Operator
from safecast.frameworks.torch.run import kernels, residuals
from safecast.frameworks.torch.run.arithmetic import is_inexact
from safecast.frameworks.torch.run.comparison import Difference
from safecast.frameworks.torch.run.memory import limits_on
from safecast.frameworks.torch.run.snapshot import can_copy, is_ordinary, wide
from safecast.frameworks.torch.run.written_out import FORMULAS, LAST_RESORTS
from safecast.judge import RIGHT, Mismatch, OutputKey, Verdict

CONTIGUOUS, EXACT = "contiguous", "float64"
_FEW_BYTES, _ROWS, _COLUMNS = 2**24, 32, 256
_MOST_MATRICES = 1024
_COPIES = 3
"""Of each value in float64, which a comparison holds at once."""
_KEEPING_NAN = (
    "_scaled_dot_product_flash_attention_for_cpu", "_softmax", "_log_softmax", "native_layer_norm",
    "max_pool2d_with_indices", "mm", "bmm", "sum", "linalg_vector_norm",
)  # fmt: skip
_ATTENTION = "_scaled_dot_product_"
_BY_HEAD = ("grad_out", "grad_out_", "query", "key", "value", "attn_mask", "attn_bias")
_WORKSPACE = ("cum_seq_q", "cum_seq_k", "philox_seed", "philox_offset", "workspace")
_BY_BATCH = {
    "bmm": ("self", "mat2"),
    "convolution": ("input",),
    "upsample_nearest2d": ("self",),
    **{name: _BY_HEAD for name in FORMULAS if name.startswith(_ATTENTION)},
}
"""The operands whose first axis is that of the results too."""
IN_RESULT_TYPE = ("sum", "nansum", "mean", "prod", "cumsum", "cumprod")
"""These cast their operand to `dtype`, or to that of `out`, before they compute."""


def bytes_for(name: str, given: Arguments) -> int:
    """Of its operands in float64, and of what the reference unfolds them to."""
    unread = ("out", "logsumexp") if name.startswith(_ATTENTION) else ()
    count = sum(x.numel() for key, x in given.items() if torch.is_tensor(x) and key not in unread)
    if name.startswith("convolution"):
        count += (
            given["input"].numel()
            * math.prod(given["weight"].shape[2:])
            // math.prod(given["stride"])
        )
    elif "attention" in name:
        count += (
            2
            * given["query"].shape[:-1].numel()
            * given["key"].shape[-2]
            * given.get("num_head", 1)
        )
    return 8 * int(count)


def has_route(name: str, given: Arguments) -> bool:
    tensors = [x for key, x in given.items() if torch.is_tensor(x) and key not in _WORKSPACE]
    if name.startswith(_ATTENTION) and not given["query"].is_cpu:
        # CUDA's kernels differ in the corner from which a causal mask starts.
        is_square = given["query"].shape[2] == given["key"].shape[2]
        if given["dropout_p"] or (given["is_causal"] and not is_square):
            return False
    if given.get("accumulate") is False or given.get("sorted") is False:
        return False  # the order of its writes, or of its results, is open
    if not all(can_copy(x) and x.numel() for x in tensors):
        return False
    if any(is_inexact(x) and x.itemsize < 2 for x in tensors):
        return False
    has_own = any(name in table for table in (FORMULAS, LAST_RESORTS, residuals.EQUATIONS))
    return has_own or not _is_plain(given)


def _is_plain(given: Arguments) -> bool:
    tensors = filter(torch.is_tensor, given.values())
    return all(x.dtype == wide(x.dtype) and _is_laid_out(x) for x in tensors)


def _is_laid_out(x: Any) -> bool:
    """Without gaps, and without a lazy sign or conjugate."""
    return bool(x.is_contiguous()) and is_ordinary(x)


def _as_cast(name: str, given: Arguments) -> Arguments:
    """What torch rounds before the kernel computes is no error of the kernel."""
    x = given.get("self")
    if name in ("fmod", "remainder"):
        dtype = torch.result_type(x, given["other"])
        return {key: _rounded(value, dtype) for key, value in given.items()}
    if name in IN_RESULT_TYPE and given.get("dtype"):
        return {**given, "self": _rounded(x, given["dtype"])}
    if name == "softplus":
        dtype = torch.promote_types(given["self"].dtype, torch.float32)
        return {**given, "threshold": _rounded(given["threshold"], dtype)}
    return given


def _rounded(x: Any, dtype: torch.dtype) -> Any:
    if not torch.is_tensor(x):
        return as_scalar(x, dtype).item()
    return x if is_inexact(x) and torch.promote_types(x.dtype, dtype) == dtype else x.to(dtype)


def _may_leave_range(given: Arguments, dtype: torch.dtype) -> bool:
    """True if the large factors alone overflow, or the small ones underflow."""
    if not (dtype.is_floating_point or dtype.is_complex):
        return False
    limits, axis = torch.finfo(dtype), given.get("dim")
    factors = [given[name] for name in ("self", "src", "source") if name in given]
    logs = [kernels.widened(x).abs().log().nan_to_num(0, 0, 0) for x in factors]
    up, down = (sum(x.mul(sign).relu().sum(axis).max() for x in logs) for sign in (1, -1))
    return bool(up > math.log(limits.max) or down > -math.log(limits.tiny))


class KernelCall:
    """`op` returns new tensors, and the arguments are as they were before the call. It will write
    into `strided_outs`, which are not contiguous."""

    def __init__(self, op: Operator, given: Arguments, strided_outs: Iterable[Any] = ()) -> None:
        self._op, self._given, self._name = op, given, op_name(op)
        self.device = devices.device_of(given.values())
        self._fronts = [(y := x.as_strided([x.numel()], [1]), y.clone()) for x in strided_outs]
        """What a kernel overwrites if it ignores their strides, and what that holds now."""

    def judge(self, results: Sequence[Any], is_thorough: bool) -> Verdict:
        given, got = self._given, list(results)
        if self._bytes(given, got) > _FEW_BYTES:
            limits = limits_on(self.device, is_thorough)
            if not is_thorough or _COPIES * self._bytes(given, got) > limits.spare_bytes:
                given, got = self._part(got)
            if (
                self._name.startswith(_ATTENTION)
                and _COPIES * self._bytes(given, got) > limits.spare_bytes
            ):
                given, got = _last_heads(given, got)
            limits.need_bytes(_COPIES * self._bytes(given, got))
        if self._name in residuals.EQUATIONS:
            return self._judge_by_residual(got)
        operands = [
            x
            for name, x in given.items()
            if torch.is_tensor(x) and "mask" not in name and name != "attn_bias"
        ]
        run = functools.cache(functools.partial(self._exact, given))
        if self._must_keep_nan() and (dropped := run(0)[0].isnan() & got[0].isfinite()).any():
            mismatch = Mismatch(OutputKey("result", 0), "value", int(dropped.sum()), 0, math.nan)
            return Verdict("wrong result", "it drops a NaN", (mismatch,))
        verdict = kernels.compare(got, run, operands, [self._name])
        is_product = self._name in ("prod", "cumprod") or given.get("reduce") == "prod"
        if verdict != RIGHT and is_product and _may_leave_range(given, got[0].dtype):
            return Verdict("undecided", "its product may leave the range on its way")
        return verdict

    def _bytes(self, given: Arguments, got: Sequence[Any]) -> int:
        return bytes_for(self._name, given) + 8 * sum(x.numel() for x in got if torch.is_tensor(x))

    def _must_keep_nan(self) -> bool:
        """In any other operand, a NaN may lie where a mask or a factor of 0 rules it out."""
        first, *others = (x for x in self._given.values() if torch.is_tensor(x))
        is_kept = (
            self._name in _KEEPING_NAN
            and not devices.is_capturing(self.device)
            and bool(first.isnan().any())
        )
        return is_kept and not any(x.isnan().any() for x in others)

    def results_by(self, route: str) -> Sequence[Any]:
        """Without a route, as the kernel was called."""
        if route == EXACT:
            return self._exact(self._given)
        given = dict(self._given)
        for name, x in given.items():
            if torch.is_tensor(x) and (route or name.startswith("running_")):
                given[name] = x.clone(memory_format=torch.contiguous_format)
        return flattened([call_by_name(self._op, self._op, given)])

    def repeats(self, results: Sequence[Any]) -> bool:
        runs = (kernels.comparable(results, self.results_by("")) for _ in range(2))
        return not any(Difference(*pair) for run in runs for pair in run)

    def heal(self, result: Any, route: str) -> None:
        """In the kernel's own results, whose dtypes and strides compiled code relies on."""
        right = self.results_by(route)
        if self._fronts and route == CONTIGUOUS:
            for front, before in self._fronts:
                front.copy_(before)
        elif self._name not in residuals.EQUATIONS:
            return kernels.overwrite(result, right, self._must_keep_nan())
        for ours, values in zip(flattened([result]), right, strict=True):
            if values is not None and ours.shape == values.shape:
                ours.copy_(values)
        return None

    @property
    def routes(self) -> list[str]:
        has_gaps = not all(_is_laid_out(x) for x in self._given.values() if torch.is_tensor(x))
        return [CONTIGUOUS] * (has_gaps or bool(self._fronts)) + [EXACT]

    def _exact(self, given: Arguments, seed: int = 0) -> Sequence[Any]:
        generator = torch.Generator().manual_seed(seed) if seed else None
        if self._name.startswith(_ATTENTION):
            given = {
                name: x for name, x in given.items() if name in _BY_HEAD or not torch.is_tensor(x)
            }
        cast = _as_cast(self._name, given)
        wide_given = {name: kernels.widened(x, generator, [self._name]) for name, x in cast.items()}
        if self._name in residuals.EQUATIONS:
            is_pivoted = self._name == "linalg_lstsq"
            return self._one_by_one(wide_given | {"driver": "gelsd"} if is_pivoted else wide_given)
        if seed and (operand := given.get("query", given.get("input"))) is not None:
            wide_given["last_place"] = torch.finfo(operand.dtype).eps if is_inexact(operand) else 0
        if seed and "grid" in given:  # across any edge of a pixel that it all but meets
            step = 4 * torch.finfo(torch.promote_types(given["grid"].dtype, torch.float32)).eps
            grid = kernels.widened(given["grid"])
            wide_given["grid"] = grid + (-1) ** seed * step * (1 + grid.abs())
        formula = FORMULAS.get(self._name) or (_is_plain(given) and LAST_RESORTS.get(self._name))
        return (
            formula(wide_given)
            if formula
            else flattened([call_by_name(self._op, self._op, wide_given)])
        )

    def _one_by_one(self, given: Arguments) -> Sequence[Any]:
        """So that no matrix of a batch can bear on the next."""
        tensors = {name: x for name, x in given.items() if torch.is_tensor(x)}
        counts = {len(x) if x.dim() > 2 else 0 for x in tensors.values()}
        if (
            len(counts) > 1
            or len({x.dim() for x in tensors.values()}) > 1
            or not 1 < (count := counts.pop()) <= _MOST_MATRICES
        ):
            return flattened([call_by_name(self._op, self._op, given)])
        rows = [
            self._one_by_one({**given, **{name: x[n] for name, x in tensors.items()}})
            for n in range(count)
        ]
        return [
            torch.stack(parts) if len({x.shape for x in parts}) == 1 else None
            for parts in zip(*rows, strict=True)
        ]

    def _judge_by_residual(self, got: list[Any]) -> Verdict:
        given = {name: kernels.widened(x) for name, x in self._given.items()}
        eps = torch.finfo(next(x for x in got if is_inexact(x)).dtype).eps
        if not (miss := residuals.misses(self._name, given, list(map(kernels.widened, got)), eps)):
            return RIGHT
        is_flagged = self._name.endswith("_ex") and got[-1].any()  # as singular, or the like
        largest = max(x.abs().max() for x in given.values() if is_inexact(x))
        if is_flagged or not largest < torch.finfo(got[0].dtype).max ** 0.4:
            return Verdict("undecided", "its matrix is singular or out of range")
        exact = self._exact(self._given)
        if (
            residuals.misses(self._name, given, exact, eps)
            or not exact[0].to(got[0].dtype).isfinite().all()
        ):
            return Verdict("undecided", "float64 leaves a residual too")
        detail = f"its residual is {miss:.2g} of its terms"
        return Verdict(
            "wrong result", detail, (Mismatch(OutputKey("result", 0), "value", 1, 1 - miss, 1),)
        )

    def _part(self, got: list[Any]) -> tuple[Arguments, list[Any]]:
        """A few rows of a large call, with the first and the last, where blocks end."""
        given = dict(self._given)
        if self._name in ("mm", "addmm"):
            left = "self" if self._name == "mm" else "mat1"
            rows, columns = _spread(len(got[0]), _ROWS), _spread(got[0].shape[1], _COLUMNS)
            if self._name == "addmm":
                given["self"] = given["self"].expand(got[0].shape)[rows][:, columns]
            given |= {left: given[left][rows], "mat2": given["mat2"][:, columns]}
            return given, [got[0][rows][:, columns]]
        if self._name in _BY_BATCH:
            rows, count = _spread(len(got[0]), 2), len(got[0])
            for name in _BY_BATCH[self._name]:
                if (
                    (x := given.get(name)) is not None
                    and x.dim() == got[0].dim()
                    and len(x) == count
                ):
                    given[name] = x[rows]
            return given, [x[rows] if getattr(x, "ndim", 0) > 2 else None for x in got]
        return given, got


def _last_heads(given: Arguments, got: list[Any]) -> tuple[Arguments, list[Any]]:
    """Of an attention: its last head of keys, and those of the queries that share it."""
    share = given["key"].shape[1]

    def last(x: Any) -> Any:
        return x[:, -max(x.shape[1] // share, 1) :] if getattr(x, "ndim", 0) > 2 else x

    parts = {
        name: last(x)
        for name, x in given.items()
        if name in _BY_HEAD and getattr(x, "ndim", 0) == 4
    }
    return {**given, **parts}, list(map(last, got))


def _spread(length: int, count: int) -> Any:
    places = torch.linspace(0, length - 1, min(count, length), dtype=torch.float64, device="cpu")
    return places.round().long()
