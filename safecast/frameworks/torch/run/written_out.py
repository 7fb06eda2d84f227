"""Fused kernels in terms of their parts, for the faults that a kernel has in every dtype.

Each gets the call's arguments by name, in float64. None stands for a result that it leaves open.

A run on nudged operands also gets `last_place`, by which it moves the sums that a kernel must round
and then subtracts. No nudge of an operand shows those in a row of two, or in a saturated softmax.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from safecast.frameworks.torch import devices
from safecast.frameworks.torch.guard.remedies.kernels import Arguments, add_mask
from safecast.frameworks.torch.run.recurrent import lstm, lstm_backward

Results = tuple[Any, ...]
Formula = Callable[[Arguments], Results]
_SUM, _MEAN = 0, 1


def _attention_parts(given: Arguments) -> tuple[Any, Any, Any, float]:
    """The scores, the key and the value for each head of the query, and the scale."""
    query, scale = given["query"], given["scale"]
    group = query.shape[1] // given["key"].shape[1]
    key, value = (given[name].repeat_interleave(group, 1) for name in ("key", "value"))
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = query @ key.mT * scale
    if (mask := given.get("attn_mask", given.get("attn_bias"))) is not None:
        scores += mask
    if given["is_causal"]:
        scores.masked_fill_(scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
    return scores, key, value, scale


def _shares(scores: Any) -> Any:
    return scores.softmax(-1).masked_fill_((scores == -math.inf).all(-1, keepdim=True), 0)


def attention(given: Arguments) -> Results:
    scores, _, value, _ = _attention_parts(given)
    return _shares(scores) @ value, scores.logsumexp(-1)


def attention_backward(given: Arguments) -> Results:
    scores, key, value, scale = _attention_parts(given)
    shares, cotangent = _shares(scores), given.get("grad_out", given.get("grad_out_"))
    by_shares = cotangent @ value.mT
    by_shares -= (by_shares * shares).sum(-1, keepdim=True)
    if last_place := given.get("last_place"):
        by_shares += last_place * (cotangent.abs() * (shares @ value.abs())).sum(-1, keepdim=True)
        logsumexp = scores.logsumexp(-1, keepdim=True).nan_to_num(0, 0, 0)
        shares *= (min(last_place, torch.finfo(torch.float32).eps) * logsumexp.abs()).exp()
    by_scores = shares * by_shares * scale
    grouped = by_scores.mT @ given["query"], shares.mT @ cotangent
    return by_scores @ key, *(x.unflatten(1, (given["key"].shape[1], -1)).sum(2) for x in grouped)


def _on_cuda(formula: Formula, count: int, total: int) -> Formula:
    """The first `count` of `total` results. The others are workspace, in the kernel's own form."""
    return lambda given: (*formula(given)[:count], *[None] * (total - count))


def _on_host(formula: Formula) -> Formula:
    """For one that NumPy computes."""

    def run(given: Arguments) -> Results:
        device = devices.device_of(given.values())
        moved = {name: x.cpu() if torch.is_tensor(x) else x for name, x in given.items()}
        return tuple(x.to(device) for x in formula(moved))

    return run


def multi_head_attention(given: Arguments) -> Results:
    query, mask = given["query"], given["mask"]
    if mask is not None and mask.dtype == torch.bool:
        mask = query.new_zeros(mask.shape).masked_fill(mask, -math.inf)
    changes = {"mask": query.new_zeros(()), "mask_type": 0} if mask is None else {"mask": mask}
    return tuple(add_mask(lambda _: None, {**given, **changes}))


def _rows_summed(count: int, rows: Any, values: Any) -> Any:
    total = np.zeros((count, values.shape[-1]))
    np.add.at(total, rows.numpy(), values.numpy())
    return torch.from_numpy(total)


def embedding_backward(given: Arguments) -> Results:
    rows, cotangent = given["indices"].flatten(), given["grad_output"]
    values = cotangent.reshape(len(rows), cotangent.shape[-1])
    return (_by_rows(given, rows, values),)


def embedding_bag_backward(given: Arguments) -> Results:
    if given["mode"] not in (_SUM, _MEAN):
        raise NotImplementedError("it has no independent route")
    bags, weights = given["offset2bag"], given["per_sample_weights"]
    values = given["grad"][bags] * (1 if weights is None else weights[:, None])
    if given["mode"] == _MEAN:
        values = values / given["bag_size"][bags].clamp(min=1)[:, None]
    return (_by_rows(given, given["indices"].flatten(), values),)


def bags_backward(given: Arguments) -> Results:
    """The op that autograd calls, which may leave it to the kernel to find each index's bag."""
    if given["sparse"]:
        raise NotImplementedError("it has no independent route")
    places = torch.arange(given["indices"].numel())
    bags = torch.searchsorted(given["offsets"].long(), places, right=True) - 1
    return embedding_bag_backward({**given, "offset2bag": bags})


def _by_rows(given: Arguments, rows: Any, values: Any) -> Any:
    if given["scale_grad_by_freq"]:
        values = values / torch.from_numpy(np.bincount(rows.numpy()))[rows][:, None]
    kept = rows != given["padding_idx"]
    return _rows_summed(given["num_weights"], rows[kept], values[kept])


def _normalised(x: Any, axes: list[int], given: Arguments) -> Any:
    centred = x - (mean := x.mean(axes, keepdim=True))
    spread = (centred.square().mean(axes, keepdim=True) + given["eps"]).sqrt()
    return centred.sub_(given.get("last_place", 0) * mean).div_(spread)


def _affine(x: Any, given: Arguments, shape: Any) -> Any:
    """In place."""
    weight, bias = given["weight"], given["bias"]
    x = x if weight is None else x.mul_(weight.view(shape))
    return x if bias is None else x.add_(bias.view(shape))


def layer_norm(given: Arguments) -> Results:
    shape = given["normalized_shape"]
    x = _normalised(given["input"], list(range(-len(shape), 0)), given)
    return _affine(x, given, shape), None, None


def group_norm(given: Arguments) -> Results:
    x, count = given["input"], given["N"]
    groups = _normalised(x.view(count, given["group"], -1), [2], given)
    return _affine(groups.view(count, given["C"], -1), given, (-1, 1)).view(x.shape), None, None


def batch_norm(given: Arguments) -> Results:
    x = given["input"].view(*given["input"].shape[:2], -1)
    if given["training"]:
        x = _normalised(x, [0, 2], given)
    else:
        mean, variance = (given[name][:, None] for name in ("running_mean", "running_var"))
        x = (x - mean) / (variance + given["eps"]).sqrt()
    return _affine(x, given, (-1, 1)).view(given["input"].shape), None, None


def layer_norm_backward(given: Arguments) -> Results:
    size = math.prod(given["normalized_shape"])
    mean, scale = (given[name].view(-1, 1) for name in ("mean", "rstd"))
    x, cotangent = (given["input"].view(-1, size) - mean) * scale, given["grad_out"].view(-1, size)
    inner = cotangent if given["weight"] is None else cotangent * given["weight"].view(-1)
    centre = inner.mean(1, keepdim=True) * (1 + given.get("last_place", 0))
    by_input = scale * (inner - centre - x * (inner * x).mean(1, keepdim=True))
    sums = (each.sum(0).view(given["normalized_shape"]) for each in (cotangent * x, cotangent))
    return by_input.view(given["input"].shape), *sums


def scatter_add(given: Arguments) -> Results:
    total, index, source = (np.atleast_1d(given[x].numpy()) for x in ("self", "index", "src"))
    places = list(np.indices(index.shape, sparse=True))
    values = source[tuple(places)]
    places[given["dim"]] = index
    np.add.at(total, tuple(places), values)
    return (torch.from_numpy(total).view(given["self"].shape),)


def index_add(given: Arguments) -> Results:
    total, index, source = (np.atleast_1d(given[x].numpy()) for x in ("self", "index", "source"))
    values = np.moveaxis((source * given["alpha"]).astype(total.dtype), given["dim"], 0)
    np.add.at(np.moveaxis(total, given["dim"], 0), index, values)
    return (torch.from_numpy(total).view(given["self"].shape),)


def product(given: Arguments) -> Results:
    """By NumPy, whose BLAS is another."""
    with np.errstate(all="ignore"):
        return (torch.from_numpy(given["self"].numpy() @ given["mat2"].numpy()),)


def integer_product(given: Arguments) -> Results:
    return product({name: given[name].int() for name in ("self", "mat2")})


FORMULAS: Mapping[str, Formula] = {
    "_scaled_dot_product_flash_attention_for_cpu": attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward": attention_backward,
    "_scaled_dot_product_cudnn_attention": _on_cuda(attention, 1, 9),
    "_scaled_dot_product_cudnn_attention_backward": attention_backward,
    "_scaled_dot_product_efficient_attention": _on_cuda(attention, 1, 4),
    "_scaled_dot_product_efficient_attention_backward": _on_cuda(attention_backward, 3, 4),
    "_scaled_dot_product_flash_attention": _on_cuda(attention, 1, 9),
    "_scaled_dot_product_flash_attention_backward": attention_backward,
    "cudnn_batch_norm": _on_cuda(
        lambda given: batch_norm({**given, "eps": given["epsilon"]}), 1, 4
    ),
    "_native_multi_head_attention": multi_head_attention,
    "embedding_dense_backward": _on_host(embedding_backward),
    "_embedding_bag_dense_backward": _on_host(embedding_bag_backward),
    "_embedding_bag_backward": _on_host(bags_backward),
    "native_layer_norm": layer_norm,
    "native_layer_norm_backward": layer_norm_backward,
    "native_group_norm": group_norm,
    "native_batch_norm": batch_norm,
    "scatter_add": _on_host(scatter_add),
    "index_add": _on_host(index_add),
    "_int_mm": _on_host(integer_product),
    "_weight_int8pack_mm": lambda x: (x["self"] @ x["mat2"].T.double() * x["scales"],),
    "mkldnn_rnn_layer": lstm,
    "mkldnn_rnn_layer_backward": lstm_backward,
}
LAST_RESORTS: Mapping[str, Formula] = dict.fromkeys(("mm", "bmm"), _on_host(product))
"""For operands that float64 would not change."""
