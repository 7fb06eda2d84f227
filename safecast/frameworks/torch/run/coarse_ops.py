"""Ops that may round more coarsely than their dtype does, by their nature or the user's leave."""

from __future__ import annotations

import functools
import re
from typing import Any

import torch

from safecast import host
from safecast.frameworks.torch import devices, facts

_PRODUCTS = re.compile(
    r"mm$|mm_activation|conv|attention|rnn|matrix_exp|^(addmv|mv|v?dot|linear|matmul|einsum)$"
)
_INTERPOLATIONS = re.compile(r"upsample_.*(linear|cubic)|^grid_sampler|^interpolate$")
_TF32_LOSS, _BFLOAT16_LOSS = 2**13, 2**16
"""They keep 10 and 7 of float32's 23 bits."""
_HALF_PARTIAL_SUMS, _HALF_SUMS = 2, 16


def coarsening(op: str, operand: Any) -> float:
    """How many times coarser. `operand` may be a result too."""
    if _is_among(_INTERPOLATIONS, op):  # its weights are the last digits of a coordinate
        inner = torch.finfo(torch.promote_types(operand.dtype, torch.float32)).eps
        return max(max(operand.shape[2:], default=1) * inner / torch.finfo(operand.dtype).eps, 1)
    if not _is_among(_PRODUCTS, op):
        return 1
    return _of_onednn(op, operand.dtype) if operand.is_cpu else _of_cuda(op, operand.dtype)


def _of_onednn(op: str, dtype: torch.dtype) -> float:
    if dtype != torch.float32:
        return 1
    allowed = {
        devices.onednn_precision(x) for x in ("matmul", "conv", "rnn") if x in f"matmul {op}"
    }
    if "bf16" in allowed or facts.variable_that_was_on():
        return _BFLOAT16_LOSS
    # Many scripts allow TF32 for a GPU's sake. Among CPUs, only some with AMX take it.
    return _TF32_LOSS if "tf32" in allowed and "amx_tile" in host.detect().features else 1


def _of_cuda(op: str, dtype: torch.dtype) -> float:
    if dtype in (torch.float32, torch.complex64):
        uses_tf32 = devices.uses_tf32("matmul") or ("conv" in op and devices.uses_tf32("conv"))
        return _TF32_LOSS if uses_tf32 else 1
    sums_in_half = getattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False)
    if dtype == torch.float16 and sums_in_half:
        return _HALF_SUMS
    return _HALF_PARTIAL_SUMS if dtype.itemsize == 2 else 1


@functools.cache
def _is_among(names: re.Pattern[str], op: str) -> bool:
    return bool(names.search(op))
