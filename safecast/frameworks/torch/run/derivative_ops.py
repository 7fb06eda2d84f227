"""The ops whose derivatives are checked, and how a call of one is being differentiated."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, Literal

import torch

from safecast.frameworks.torch import private, private_autograd
from safecast.frameworks.torch.ir.calls import flattened
from safecast.frameworks.torch.private import Operator
from safecast.frameworks.torch.run.kernels import kind_of
from safecast.frameworks.torch.run.snapshot import is_ordinary

Mode = Literal["gradient", "tangent", "second tangent"]

# Not the commonest ops, whose calls are many and whose formulas are plain. Nor those whose
# derivative is a convention where they seem smooth: a median of ties, `copysign` of zeros, an
# embedding's padding, the CTC loss, and factorisations that assume a symmetry or a phase.
_WATCHED = """
    acos acosh addcdiv addr asin asinh atan atan2 atanh celu cosh digamma elu erfc erfinv
    expm1 fmod glu hardswish hypot i0 igamma igammac ldexp lerp lgamma log1p log_sigmoid_forward
    logaddexp logaddexp2 logit mish mvlgamma polygamma remainder sinc sinh softplus tan xlogy
    special_entr special_erfcx special_i0e special_i1 special_i1e special_log_ndtr special_ndtri
    special_xlog1py special_zeta _prelu_kernel
    amax amin cummax cummin cumprod dist linalg_vector_norm logcumsumexp logsumexp nansum norm prod
    renorm std std_mean var var_mean _cdist_forward _euclidean_dist _pdist_forward
    index_add index_copy index_fill index_reduce masked_scatter scatter_reduce segment_reduce take
    _linalg_det _linalg_slogdet _linalg_solve_ex cholesky_inverse cholesky_solve linalg_cross
    linalg_inv_ex linalg_matrix_exp linalg_solve_triangular triangular_solve
    _trilinear _weight_norm_interface native_group_norm native_layer_norm
    _adaptive_avg_pool3d avg_pool3d col2im im2col
    reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
    replication_pad3d binary_cross_entropy binary_cross_entropy_with_logits huber_loss
    smooth_l1_loss soft_margin_loss
    """
_COPIES = 12
"""Of each tensor in float64, which a check holds at once."""


def watched_ops(*more: str) -> list[Operator]:
    forms = (op for name in (*_WATCHED.split(), *more) for op in private.overloads(name))
    pure = (op for op in forms if not private.schema(op).is_mutable)
    return [op for op in pure if private.has_own_kernel(op) and private.has_kernel(op, "Autograd")]


def mode_of(arguments: Sequence[Any]) -> tuple[Mode, tuple[int, ...]] | None:
    """How a call is differentiated, and by which arguments. None if not, or if it is traced."""
    is_dual = private.is_in_dual_level()
    if not (is_dual or torch.is_grad_enabled()):
        return None
    tensors = {n: x for n, x in enumerate(arguments) if isinstance(x, torch.Tensor)}
    places = tuple(n for n, x in tensors.items() if x.requires_grad and torch.is_grad_enabled())
    if not (is_dual or places):
        return None
    if not all(
        is_ordinary(x) and x.is_cpu for x in map(private_autograd.innermost, tensors.values())
    ):
        return None
    if moving := tuple(
        n for n, x in tensors.items() if is_dual and private_autograd.has_tangent(x)
    ):
        return "second tangent" if private_autograd.forward_depth() > 1 else "tangent", moving
    return ("gradient", places) if places else None


def kind_of_call(arguments: Any, options: Any, mode: str, places: Sequence[int]) -> Hashable:
    return mode, places, *map(kind_of, flattened([*arguments, *options.values()]))


def bytes_for(arguments: Sequence[Any]) -> int:
    return 8 * _COPIES * sum(x.numel() for x in arguments if torch.is_tensor(x))
