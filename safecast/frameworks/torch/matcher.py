"""A convolution, as the matcher sees it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from safecast.table import TensorType
from safecast.table.graph import SingleOp


def convolution_graph(
    op: str, weight: Any, stride: Sequence[int], dilation: Sequence[int]
) -> SingleOp:
    """Its type is the weight's, and an attribute is its largest value over the spatial axes."""
    sizes = {"kernel": weight.shape[2:], "stride": stride, "dilation": dilation}
    tensor = TensorType(str(weight.dtype).removeprefix("torch."), tuple(weight.shape))
    return SingleOp(op, tensor, (), {name: [max(v, default=1)] for name, v in sizes.items()})
