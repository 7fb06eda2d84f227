"""Other ways to compute an ATen op: in float64, or with its roundings falling another way."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from safecast.frameworks.torch import private
from safecast.frameworks.torch.ir.calls import flattened, op_name
from safecast.frameworks.torch.private import Operator
from safecast.frameworks.torch.run.coarse_ops import coarsening
from safecast.frameworks.torch.run.snapshot import address, wide
from safecast.frameworks.torch.vocabulary import MOVING, VIEWS

# These move or choose values, so every way to compile them gives the same bits.
_EXACT = {*VIEWS, *MOVING} | {
    "abs", "adaptive_max_pool2d", "amax", "amin", "aminmax", "as_strided_scatter", "bernoulli",
    "ceil", "clamp", "clamp_max", "clamp_min", "clone", "copysign", "cummax", "cummin",
    "diagonal_backward", "diagonal_scatter", "eye", "fill", "floor", "fmax", "fmin", "full",
    "full_like", "hardtanh", "hardtanh_backward", "im2col", "index_copy", "index_fill",
    "index_select", "kthvalue", "lift_fresh", "lift_fresh_copy", "masked_fill", "masked_scatter",
    "masked_select", "max", "max_pool2d_with_indices", "max_pool3d_with_indices", "maximum",
    "median", "min", "minimum", "nan_to_num", "neg", "new_full", "new_ones", "new_zeros",
    "nextafter", "ones", "ones_like", "reflection_pad1d", "reflection_pad2d", "relu",
    "replication_pad1d", "replication_pad2d", "resize", "round", "scalar_tensor", "scatter",
    "select_backward", "select_scatter", "set", "sgn", "sign", "slice_backward", "slice_scatter",
    "sort", "stack", "take", "threshold", "threshold_backward", "topk", "tril", "triu", "trunc",
    "unsafe_split", "where", "zero", "zeros", "zeros_like",
}  # fmt: skip
CASTS = {"_to_copy", "copy"}
# These are exact on numbers of few digits, in any order.
_RING = {
    "add", "addmm", "arange", "baddbmm", "bmm", "convolution", "cumsum", "dot", "index_add",
    "index_put", "mm", "mul", "mv", "rsub", "scatter_add", "sub", "sum",
}  # fmt: skip
# These may subtract within, so their error goes with the operand and not with the result.
COMPOUND = re.compile(
    r"backward|log_softmax|loss|entropy|elu$|^(softplus|mish|log_sigmoid|logit|lerp|addc|hards)"
    r"|logsumexp|logaddexp|logcumsumexp|_norm$|_norm_legit|^upsample|^grid_sampler|^linspace"
)
_TABLE_LENGTH = 2**18 + 3
_SAMPLE = 4096


@functools.cache
def is_exact(op: Operator) -> bool:
    if "decimals" in op.name():  # it scales by a power of ten, and back
        return False
    return (
        op_name(op).removesuffix("_") in _EXACT or op.is_view or torch.Tag.inplace_view in op.tags
    )


def plainly(op: Operator, arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
    return op(*arguments, **options)


def in_float64(op: Operator, arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """For a run whose inputs are widened."""
    if op_name(op) == "bitcast":
        raise NotImplementedError("bits have no wider form")

    def widened(value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return wide(value)
        return value.to(wide(value.dtype)) if torch.is_tensor(value) else value

    arguments, options = private.tree_map(widened, (arguments, options))
    result = op(*arguments, **options)
    return result if op.is_view else private.tree_map(widened, result)


def is_inexact(value: Any) -> bool:
    return bool(torch.is_tensor(value) and (value.is_floating_point() or value.is_complex()))


def typical(values: Any) -> float:
    """The median size of the finite values that are not zero."""
    flat = values.reshape(-1)
    sizes = flat[:: len(flat) // _SAMPLE | 1].to(wide(flat.dtype)).abs()
    sizes = sizes[sizes.isfinite() & (sizes > 0)]
    return float(sizes.median()) if len(sizes) else 0.0


@functools.cache
def _table(device: torch.device) -> Any:
    """Two periods, between 1 and 2 in size, so each moves a value by at least its last place."""
    with torch.inference_mode(False):
        generator = torch.Generator().manual_seed(0)
        draws = torch.rand(_TABLE_LENGTH, generator=generator, dtype=torch.float32, device="cpu")
        return ((2 * draws - 1) + (2 * draws - 1).sign()).repeat(2).to(device)


class Jitter:
    """Moves each rounded value by a few last places. Two of opposite `strength` mirror each other,
    so a value that lies at a threshold crosses it in one of them."""

    def __init__(self, seed: int, strength: float) -> None:
        self._strength = strength
        self._generator = torch.Generator().manual_seed(seed)

    def __call__(self, op: Operator, arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
        name = op_name(op).removesuffix("_")
        if "empty" in name:
            return self._garbage(op(*arguments, **options))
        is_whole_quotient = name == "floor_divide" or options.get("rounding_mode") == "floor"
        if is_exact(op) or is_whole_quotient:
            return op(*arguments, **options)
        floats = [x for x in flattened(arguments) if _can_move(x)]
        if name in CASTS:
            result = op(*arguments, **options)
            source = arguments[name == "copy"]
            if _can_move(result) and _can_move(source) and result.itemsize < source.itemsize:
                self._move(result, unless=result == source)
            return result
        is_mutable, is_ring = private.schema(op).is_mutable, name in _RING
        is_pointwise = torch.Tag.pointwise in op.tags or name.startswith("_foreach")
        if floats and not (is_pointwise or is_mutable or name.startswith("arg")):
            # Stands for the roundings within a sum, which count where its terms cancel.
            operand = min(floats, key=lambda x: (-x.dim(), x.numel()))
            unless = _is_short(operand) if is_ring else None
            moved = self._move(operand.clone(), max(coarsening(name, floats[0]) / 4, 1), unless)
            arguments = [moved if x is operand else x for x in arguments]
        result = op(*arguments, **options)
        given = set() if is_mutable else set(map(address, floats))
        for value in flattened([arguments[0] if result is None and is_mutable else result]):
            if _can_move(value) and address(value) not in given:
                terms = floats[0].numel() / value.numel() if floats and not is_pointwise else 1
                growth = max(math.sqrt(terms) / 8, 1) if value.itemsize > 2 else 1
                growth = max(growth, *(coarsening(name, x) / 4 for x in (value, *floats[:1])))
                self._move(value, growth, unless=_is_short(value) if is_ring else None)
                if floats and COMPOUND.search(name) and floats[0].shape == value.shape:
                    sizes = floats[0].abs().nan_to_num(0, 0, 0)
                    value.add_(self._steps(value).mul_(sizes).to(value.dtype))
        return result

    def _move(self, value: Any, growth: float = 1, unless: Any = None) -> Any:
        """In place, and a period at a time, since fresh memory costs more than the product."""
        factors, flat = self._period(value).mul_(growth).add_(1), value.reshape(-1)
        spared = None if unless is None else unless.reshape(-1)
        for start in range(0, len(flat), _TABLE_LENGTH):
            part, own = slice(start, start + _TABLE_LENGTH), factors[: len(flat) - start]
            flat[part].mul_(own if spared is None else torch.where(spared[part], 1, own))
        return value if value.is_contiguous() else value.copy_(flat.view(value.shape))

    def _steps(self, value: Any) -> Any:
        period, count = self._period(value), value.numel()
        return period.repeat(math.ceil(count / len(period)))[:count].view(value.shape)

    def _period(self, value: Any) -> Any:
        """Relative errors, which repeat along a large value. Half types have so few digits that
        theirs must stay small."""
        size = abs(self._strength)
        size = 2 * size if value.itemsize > 2 else size ** (1 / 3) / 2
        unit = math.copysign(size, self._strength) * torch.finfo(value.dtype).eps
        start = int(torch.randint(_TABLE_LENGTH, (), generator=self._generator, device="cpu"))
        end = start + min(value.numel(), _TABLE_LENGTH)
        dtype = torch.promote_types(value.dtype.to_real(), torch.float32)
        return _table(value.device)[start:end].to(dtype) * unit

    def _garbage(self, tensor: Tensor) -> Any:
        """Memory that was never written may hold anything."""
        return tensor.fill_(math.nan if is_inexact(tensor) else self._strength > 0)


def _can_move(value: Any) -> bool:
    is_dense = is_inexact(value) and value.layout == torch.strided
    return bool(is_dense and value.numel() and value.itemsize > 1)


def _is_short(value: Any) -> Any:
    """Where the last digits are unused, so that nothing was rounded away."""
    if value.is_complex():
        return None
    last_byte = value.view(getattr(torch, f"int{8 * value.itemsize}")).to(torch.uint8)
    return (last_byte if value.itemsize > 2 else last_byte & 0x7).logical_not()
