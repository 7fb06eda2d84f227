"""The ops whose eager kernels are checked. One that a program never calls costs it nothing."""

from __future__ import annotations

from safecast.frameworks.torch.run.residuals import EQUATIONS
from safecast.frameworks.torch.run.written_out import FORMULAS

# Not the commonest elementwise ops, whose calls would use up the budget, nor the four basic
# operations: a number that is given to them would lose digits on its way. Nor upsampling to the
# nearest pixel, which float64 picks differently at a tie.
_BY_FLOAT64 = """
    mm addmm bmm baddbmm addbmm addmv addr dot vdot _addmm_activation linalg_cross
    convolution convolution_backward im2col col2im unfold_backward
    native_group_norm_backward native_batch_norm_backward linalg_vector_norm norm renorm
    _weight_norm_interface _weight_norm_interface_backward
    _cdist_forward _cdist_backward _pdist_forward _pdist_backward
    sum nansum mean prod var std var_mean std_mean trace cumsum cumprod _logcumsumexp
    amax amin max min argmax argmin median sort topk histc histogram bincount
    _softmax _log_softmax _softmax_backward_data _log_softmax_backward_data
    nll_loss_forward nll_loss2d_forward mse_loss huber_loss smooth_l1_loss binary_cross_entropy
    multi_margin_loss
    scatter_reduce index_reduce segment_reduce _embedding_bag _embedding_bag_forward_only
    _fft_r2c _fft_c2c _fft_c2r
    linalg_matrix_exp linalg_lu_solve _cholesky_solve_helper cholesky_inverse
    linalg_householder_product ormqr
    fmod remainder sinh cosh asinh acosh atanh expm1 log1p erf erfc erfinv
    lgamma digamma i0 special_i1 softplus
    upsample_nearest1d_backward upsample_nearest2d_backward upsample_nearest3d_backward
    pixel_shuffle pixel_unshuffle channel_shuffle
    """
_WITH_GRADIENTS = """
    avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d
    max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d
    upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d
    _upsample_bilinear2d_aa _upsample_bicubic2d_aa grid_sampler_2d grid_sampler_3d
    reflection_pad1d reflection_pad2d reflection_pad3d
    replication_pad1d replication_pad2d replication_pad3d
    """
WATCHED = (
    *sorted(FORMULAS.keys() - {"_embedding_bag_backward"}),
    *EQUATIONS,
    *_BY_FLOAT64.split(),
    *(name + way for name in _WITH_GRADIENTS.split() for way in ("", "_backward")),
)
IN_PLACE = ("_index_put_impl", "put")
"""Only their forms in place have a kernel."""
ON_CUDA = ("upsample_nearest2d",)
"""For their indices of 32 bits."""
_PRODUCTS = "mm", "addmm", "mv", "bmm", "hspmm", "sparse_sampled_addmm", "_sparse_mm_reduce_impl"
SPARSE = (
    *_PRODUCTS,
    "sum",
    "add",
    "_coalesce",
    "_to_dense",
    "_sparse_softmax",
    "_sparse_log_softmax",
)
"""On the CPU. Most of them add up the entries of a row, or those of one index."""
