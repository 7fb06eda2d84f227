"""The eager kernels: each form of a faulty op is cured, and every other call is as it was."""

import concurrent.futures
import itertools
import math

import numpy as np
import pytest

import safecast

torch = pytest.importorskip("torch", reason="torch is not installed")
from safecast.frameworks.torch.guard.probe_language import integers  # noqa: E402

F = torch.nn.functional
FMOD = "aten-fmod-of-huge-quotient"
GRADIENT = "onednn-strided-1x1-weight-gradient"
WIDE_GRADIENT = "onednn-1x1-weight-gradient-on-avx512"
BAG = "aten-embedding-bag-scales-by-other-count"
SCALE = "aten-causal-attention-with-negative-scale"
FORMS = {
    "function": lambda name, x, y: getattr(torch, name)(x, y),
    "number": lambda name, x, y: getattr(torch, name)(x, y[0].item()),
    "in place": lambda name, x, y: getattr(x, f"{name}_")(y),
    "out": lambda name, x, y: getattr(torch, name)(x, y, out=x.new_empty(0)),
    "out is the operand": lambda name, x, y: getattr(torch, name)(x, y, out=x),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["fmod", "remainder"])
@pytest.mark.parametrize(("dtype", "huge"), [("float32", 3e38), ("float64", 1e308)])
def test_remainder_of_a_huge_quotient_is_right(form, name, dtype, huge):
    x = np.array([huge, -huge, 5.5, math.nan] * 16, dtype)
    y = np.full(64, 3 / 1024, dtype)
    safecast.install(force=FMOD)
    got = FORMS[form](name, torch.tensor(x), torch.tensor(y))
    np.testing.assert_array_equal(got.numpy(), getattr(np, name)(x, y))


def outcome(function, *operands):
    try:
        result = function(*(x.clone() if torch.is_tensor(x) else x for x in operands))
    except (RuntimeError, TypeError) as error:
        return str(error)
    return result.dtype, result.shape, result.stride(), str(result.tolist())


def test_healthy_calls_keep_their_values_types_strides_and_errors(fired):
    dtypes = (torch.bool, torch.uint8, torch.int64, torch.float16, torch.float32, torch.complex64)
    shapes = integers(3, 5).t(), torch.tensor(3.0), torch.ones(0)
    tensors = [x.abs().to(dtype) for x in shapes for dtype in dtypes]
    operands = [*tensors, 3, -1, 300, 0, 0.3, 1e5, True]
    binary = (
        torch.fmod,
        torch.remainder,
        lambda x, y: x.fmod_(y) if torch.is_tensor(x) else y * torch.ones(1),
    )
    unary = torch.sinh, torch.cosh, torch.i0, torch.special.i1, torch.histc, torch.Tensor.sinh_

    def outcomes():
        pairs = itertools.product(binary, operands, operands)
        return [outcome(*call) for call in (*pairs, *itertools.product(unary, tensors))]

    before = outcomes()
    safecast.install()
    assert outcomes() == before
    assert fired() == set()


@pytest.mark.parametrize(
    ("function", "input", "weight", "options"),
    [
        (F.conv2d, (16, 3, 32, 32), (8, 3, 1, 1), {"stride": 2}),
        (F.conv2d, (4, 7, 33, 31), (24, 7, 1, 1), {"stride": 3}),
        (F.conv2d, (2, 16, 8, 8), (16, 16, 1, 1), {"stride": (1, 2)}),
        (F.conv2d, (4, 6, 16, 16), (16, 3, 1, 1), {"stride": 2, "groups": 2}),
        (F.conv3d, (4, 3, 8, 16, 16), (8, 3, 1, 1, 1), {"stride": 2}),
        (F.conv_transpose2d, (4, 8, 16, 16), (8, 3, 1, 1), {"stride": 2, "output_padding": 1}),
        (F.conv_transpose2d, (4, 32, 16, 16), (32, 3, 1, 1), {"stride": 2}),
    ],
)
def test_gradients_of_a_strided_1x1_convolution_are_exact(function, input, weight, options, fired):
    layout = torch.channels_last if len(input) == 4 else torch.channels_last_3d

    def gradients(dtype):
        x = integers(*input).to(dtype).contiguous(memory_format=layout).requires_grad_()
        w = integers(*weight, seed=1).to(dtype).requires_grad_()
        y = function(x, w, **options)
        return torch.autograd.grad(y, (x, w), integers(*y.shape, seed=2).to(dtype))

    rule = WIDE_GRADIENT if options["stride"] == (1, 2) else GRADIENT
    safecast.install(force=rule)
    for got, want in zip(gradients(torch.float32), gradients(torch.float64), strict=True):
        assert torch.equal(got.double(), want)
    assert rule in fired()  # on some CPUs, so does its sibling


@pytest.mark.parametrize(("mode", "want"), [("sum", [1, 0, 1, 0]), ("mean", [0.25, 0, 0.25, 0])])
def test_embedding_bag_divides_by_each_rows_own_count(mode, want):
    safecast.install(force=BAG)
    table, rows = torch.ones(4, 1, requires_grad=True), torch.tensor([[0, 0, 0, 2, 3]])
    F.embedding_bag(rows, table, mode=mode, scale_grad_by_freq=True, padding_idx=3).backward()
    assert table.grad.flatten().tolist() == want


def test_causal_attention_with_a_scale_of_zero_is_a_running_mean():
    safecast.install(force=SCALE)
    v = integers(1, 1, 4, 8)
    got = F.scaled_dot_product_attention(v, v, v, scale=0.0, is_causal=True)
    torch.testing.assert_close(got, v.cumsum(2) / torch.arange(1, 5)[:, None])


def test_other_thread_in_inference_mode_is_guarded():
    def remainders():
        with torch.inference_mode():
            return (torch.full((64,), 2.0**126) % 0.125).tolist()

    safecast.install(force=FMOD)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert pool.submit(remainders).result() == [0] * 64


def test_modes_name_the_rule_and_the_users_line():
    x, said = torch.full((64,), 2.0**126), rf"test_eager.py:\d+: known compiler fault {FMOD}"
    safecast.install(force=FMOD, mode="raise")
    assert torch.fmod(x, 4.0**20).tolist() == [0] * 64
    with pytest.raises(safecast.KnownFaultError, match=said):
        x.fmod_(0.125)
    assert x.tolist() == [2.0**126] * 64
    safecast.install(mode="warn")
    with pytest.warns(safecast.SafecastWarning, match=said):
        torch.fmod(x, 0.125)


def test_only_the_named_kernels_are_replaced_and_uninstall_restores_them(python):
    code = f"""if True:
        import safecast, torch
        names = torch._C._dispatch_get_all_op_names()
        def kernels(): return {{name: torch._C._dispatch_dump(name) for name in names}}
        before = kernels()
        others = [status.id for status in safecast.status() if status.id != "{FMOD}"]
        safecast.install(force="{FMOD}", disable=others)
        changed = [name for name, dump in kernels().items() if dump != before[name]]
        safecast.uninstall()
        print(sorted({{name.split(".")[0] for name in changed}}), kernels() == before)
    """
    done = python("-c", code)
    ops = ["aten::fmod", "aten::fmod_", "aten::remainder", "aten::remainder_"]
    assert done.stdout.strip() == f"{ops} True", done.stderr


@pytest.mark.parametrize("order", [1, 2, 3, -1])
@pytest.mark.parametrize(
    ("shape", "dim"), [((2_000_003,), None), ((1000, 2001), None), ((1_000_001, 2), 0)]
)
def test_a_long_norm_is_right(shape, dim, order):
    x = torch.full(shape, 0.3)
    safecast.install()
    for norm in (torch.linalg.vector_norm, torch.ops.aten.norm):
        got = norm(x, order, [] if dim is None else [dim], True)
        length = x.numel() // got.numel()
        assert got.dim() == x.dim()
        torch.testing.assert_close(
            got, torch.full_like(got, 0.3 * length ** (1 / order)), rtol=1e-4, atol=0
        )


def test_a_batch_of_large_systems_is_solved_on_several_threads(python):
    code = """
import numpy as np, safecast, torch
safecast.install()
torch.set_num_threads(2)
a = torch.randn(2, 2, 200, 200, dtype=torch.float64) / 40 + torch.eye(200)
for name, more in (("solve", [a]), ("inv", []), ("det", [])):
    got, right = (getattr(home.linalg, name)(a, *more) for home in (torch, np))
    print(np.allclose(got, right))
"""
    assert python("-c", code).stdout == "True\n" * 3


@pytest.mark.parametrize("kind", ["src_mask", "src_key_padding_mask"])
@pytest.mark.parametrize("norm_first", [False, True])
def test_the_encoders_fast_path_adds_a_float_mask(kind, norm_first, fired):
    layer = torch.nn.TransformerEncoderLayer(
        12, 4, 20, 0.0, batch_first=True, norm_first=norm_first
    )
    x, bias = integers(7, 7, 12) / 4, integers(7, 7, seed=1) / 4
    safecast.install()
    with torch.no_grad():
        layer.eval()(x, **{kind: torch.where(bias > 0.8, -math.inf, 0.0)})
        assert fired() == set()
        torch.testing.assert_close(layer(x, **{kind: bias}), layer.train()(x, **{kind: bias}))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_halves_are_sampled_as_in_float32(mode, dtype):
    def sampled(*operands):
        result = F.grid_sample(*operands, mode, "border", align_corners=False)
        return [x.to(dtype) for x in (result, *torch.autograd.grad(result.sum(), operands))]

    operands = integers(1, 2, 200, 300), integers(1, 5, 5, 2) / 4
    right = sampled(*(x.float().requires_grad_() for x in operands))
    safecast.install(force="aten-grid-sample-computes-in-half")
    got = sampled(*(x.to(dtype).requires_grad_() for x in operands))
    torch.testing.assert_close(got, right, atol=0, rtol=0)
