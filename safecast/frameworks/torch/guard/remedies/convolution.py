"""The remedy for the convolutions that reach oneDNN."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

CHANNEL_BLOCK = 4
"""How many channels the Arm Compute Library's bf16 kernels multiply at once."""


def pad_channels(tensor: Tensor) -> Any:
    """Appends zeros to axis 1 up to whole blocks, so that the library has nothing left to pad.

    Done to both operands of a convolution, it adds only 0 * 0 to each sum, which is exact.
    The memory format stays, since it decides that of the result.
    """
    if tensor.is_mkldnn:
        return pad_channels(tensor.to_dense()).to_mkldnn()
    missing = -tensor.shape[1] % CHANNEL_BLOCK
    return torch.constant_pad_nd(tensor, [0, 0] * (tensor.dim() - 2) + [0, missing])
