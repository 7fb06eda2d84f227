"""Other members of each compiled fault's kind are cured, and their healthy neighbours untouched.

The right value is that of the same program uncompiled. The rules' own probes are run elsewhere.
"""

import contextlib

import pytest

import safecast
from safecast.sandbox import CallFailed, Sandbox

torch = pytest.importorskip("torch", reason="torch is not installed")
from safecast.frameworks.torch.guard.probe import run_probe  # noqa: E402

pytestmark = [
    pytest.mark.usefixtures("compiler"),
    pytest.mark.filterwarnings("ignore", "error::safecast.SafecastWarning"),
]

ROWS = "x = distinct(6, 20); rows = tensor([0, 4]); new = integers(2, 20)"
HEADS = "; ".join(f"{name} = integers(4, 4, 4, 8, seed={n})" for n, name in enumerate("qkv"))
ATTEND = "({} @ {} / 4.0).softmax(-1) @ v.transpose(1, 2)"
HALVES = "x = distinct(8, 8) * 1.01 + 1000"
KINDS = {
    "shift of columns": ("x = distinct(6, 40).long()", "x[:, 1:] = x[:, :-1].clone(); x"),
    "shift of a temporary": (ROWS, "y = x * 2; y[1:] = y[:-1].clone(); y"),
    "shift through casts": (ROWS, "x[1:] = x[:-1].double().float(); x"),
    "swap": ("a = distinct(40); b = integers(40)", "t = a.clone(); a.copy_(b); b.copy_(t); a, b"),
    "roll after a scatter": (ROWS, "x.index_copy_(0, rows, new); x.copy_(x.roll(1, 0) + 1); x"),
    "division by ones": ("x = distinct(5).double()", "(x / ones_like(x))[1:]"),
    "clone of a row of a clone": ("x = distinct(3, 5).long()", "x.clone()[0].clone()"),
    "clone of a viewed clone of a result": (ROWS, "y = x.sin(); y, y.clone().mT.clone()"),
    "clone of a viewed product by one": (ROWS, "(x * 1).flatten().clone()"),
    "clone of a viewed idle pad": (ROWS, "pad(x, [0, 0]).flatten().clone()"),
    "idle pad of a viewed clone": (ROWS, "pad(x.clone().flatten(), [0, 0])"),
    "idle repeat of a viewed clone": (ROWS, "x.clone().flatten().repeat(1)"),
    "copy of a viewed clone": (ROWS, "zeros(120).copy_(x.clone().flatten())"),
    "scatter of a viewed clone": (ROWS, "zeros(120).slice_scatter(x.clone().flatten())"),
    "cat beside a view of its operand": (ROWS, "y = x.sin(); cat([x, y.clone()], 1), y.t()"),
    "stack beside a slice of its operand": (ROWS, "y = x.sin(); stack([y, x]), y[1:]"),
    "split of a cat beside its operand": (
        "x = distinct(1, 24, 6)", "y = x.sin(); cat([y, x]).split([1, 1])[0], y.diagonal(1)"
    ),
    "cat of a viewed clone": (ROWS, "cat([x.clone().flatten()])"),
    "neutral numbers": ("x = distinct(5).long()", "x + 0, x * 1"),
    "stored index_put": (ROWS, "y = x.index_put((rows,), new); x.copy_(y); y"),
    "clone between writes": (ROWS, "x.index_fill_(0, rows, 9); y = x.clone(); x.clamp_(0, 3); y"),
    "write after dropout": (ROWS, "y = dropout(x, 0.5, training=False); x.add_(1); y * 2"),
    "unfold of a temporary": (ROWS, "y = x * 2; y.unfold(1, 3, 4)[:, :, 0].zero_(); y"),
    "add through broadcast_to": ("x = repeated(inf, 1.0)", "x.broadcast_to([2, 32])[1].add_(1); x"),
    "shuffle of single channels": ("x = distinct(2, 3, 4, 4).half()", "channel_shuffle(x, 3)"),
    "shuffle of channels last": (
        "x = distinct(3, 2, 5, 8).contiguous(memory_format=channels_last)",
        "channel_shuffle(x + 1, 2)",
    ),
    "byte linspace": ("x = distinct(9).byte()", "x + linspace(0.9, 4.9, 9, dtype=uint8)"),
    "ignored vector product": ("x = integers(4, 4)", "addmv(x[0], x * nan, x[1], alpha=0)"),
    "ignored bias of one row": ("x = integers(4, 4)", "addmm(x[0] * nan, x[:1], x, beta=0)"),
    "scatter into a temporary's bits": (
        "x = distinct(9); at = tensor([2]); new = ones(1).int()",
        "y = x.flip(0); y.view(int32).index_put_((at,), new); y",
    ),
    "argmax of two layouts": (
        "x = distinct(7, 4, 3, 5); y = integers(7, 3, 5, 4).permute(0, 3, 1, 2)",
        "(x + y / 16).argmax(), (y / 16 + x).double().argmin(keepdim=True)",
    ),
    "argmin of halves": ("x = distinct(3, 7).half()", "(x.t() + 1).argmin(keepdim=True)"),
    "bytes by row": ("x = (distinct(3, 40) + 7).byte()", "x.amin(1), (-x.char()).amax(1)"),
    "sinh near overflow": ("x = repeated(89.0, -89.0)", "sinh(x), i0(x)"),
    "remainder in place": ("x = distinct(32).double() * 1e21", "x.remainder_(7.0)"),
    "remainder of integers by a float": ("x = distinct(32).long() * 1073741824", "x % 7.0"),
    "cropped repeat": ("x = distinct(8, 1)", "x.expand(8, 16).flatten()[:100] + 0.5"),
    "keys moved otherwise": (
        HEADS,
        ATTEND.format("q.transpose(1, 2)", "k.permute(2, 1, 0, 3).transpose(2, 3)"),
    ),
    "bools of one axis in attention": (
        HEADS, "(q @ k.transpose(2, 3) / 4.0 + (arange(4) > 1)).softmax(-1) @ v"
    ),
    "floor division across layouts": (
        "x = distinct(3, 6, 4).permute(2, 0, 1); y = distinct(1, 6) + 1",
        "div(x, y, rounding_mode='floor')",
    ),
    "padded mask": (ROWS, "pad(logical_or(x < 9, x > 50).logical_not(), (1, 1, 1, 1))"),
    "reflected roll": ("x = distinct(8, 3, 17)", "pad(x.roll(1, 2) * 2, [1, 1, 1, 0], 'reflect')"),
    "powers of three": ("x = distinct(4, 6, 5).int().transpose(0, 1) % 5", "(3 ** x).flatten()"),
    "error of a rounding": (HALVES, "(x - x.half().float().t().t()).sum(0)"),
    "overflow of a half": ("x = repeated(1e5, 1.0)", "x.half().isinf(), x.half().abs() + x"),
    "underflow of a half": ("x = repeated(1e-9, 1.0)", "x.half() == 0"),
    "floor of halves": (HALVES, "(x.bfloat16() / 7).clip(0, 999).floor(), (x.half() * 0.3).long()"),
    "sum of halves tested": (HALVES, "y = x.bfloat16(); (y * 0.3 - y.flip(0) * 0.3).sign()"),
    "small erf": ("x = repeated(1e-8, -1e-8)", "erf(x).sign(), erf(x.t() * 2).amax() > 0"),
    "weeks": ("x = arange(64.0) * 7", "(x / 7).ceil(), (x / 7).long(), x - x / 7 * 7"),
    "floor division of specials": (
        "x = repeated(-1.0, 1.0, inf, 0.0, 21.0); y = repeated(inf, 0.1, 2.0, -3.0, 7.0)",
        "x // y, x.double() // 0.1, x // 0.0",
    ),
    "cumsum of a scalar fill": (ROWS, "x + full((), 3).cumsum(-1) + zeros(()).cumsum(0)"),
    "windows of a transpose": (ROWS, "w = x.t().unfold(0, 2, 5); w.mul_(3); w[0] = 1; w * 2"),
    "expanded row, read again": (ROWS, "e = x[:1].expand(3, 20); e[1, 2:].add_(1e9); e * 1, x"),
    "overlapping windows": (ROWS, "x.unfold(1, 3, 2)[:, :, 0].zero_(); x"),
    "overlap that moves": (
        ["x = distinct(8); y = x[:4]", "y = x[4:]", "y = distinct(4)"],
        "y.mul_(2); x + 1",
    ),
    "changing delta": (
        ["x = integers(8); s = 1.5", "s = 2.5", "s = 3.5"],
        "huber_loss(x * s, x.flip(0), delta=s + 0.1)",
    ),
    "dynamic interpolation": (
        ["x = distinct(1, 2, 30, 3)", "x = distinct(1, 2, 20, 3)", "x = distinct(1, 2, 4, 3)"],
        "interpolate(x, scale_factor=(1.2, 2.0))",
    ),
}  # fmt: skip
CACHE = "cache = integers(2, 8, 4); key = integers(2, 1, 4); at = tensor([3])"
HEALTHY = {
    "cache that is read": (CACHE, "cache.index_copy_(1, at, key); (cache * key).sum(1), cache"),
    "view of a cache": (CACHE, "cache[:, 3:4] = key; cache[:, :4]"),
    "cache that grows": (CACHE, "k = cat([cache, key.sin()], 1); (k * key).sum(1), k"),
    "optimiser step": (
        "p = integers(9); g = distinct(9); m = ones(9)",
        "_foreach_mul_([m], 0.5); _foreach_add_([m], [g]); _foreach_add_([p], [m], alpha=-0.5); p",
    ),
    "usual attention": (
        HEADS,
        ATTEND.format("q.transpose(1, 2)", "k.transpose(1, 2).transpose(2, 3)"),
    ),
    "scale of one inside": (ROWS, "(x.sin() * 1.0).cos()"),
    "residual after dropout": (ROWS, "y = dropout(x.sin(), 0.5, False); y.add_(x); y"),
    "update through detach": (ROWS, "x.detach().add_(1); x * 2"),
    "expanded mask": (ROWS, "(x[:1].expand(6, 20) + x).add_(1)"),
    "shuffle": ("x = distinct(2, 6, 4)", "channel_shuffle(x, 2)"),
    "whole scale": ("x = distinct(1, 2, 3, 3)", "interpolate(x, scale_factor=2.0)"),
    "argmax of a plain tensor": (ROWS, "(x * 2).argmax()"),
    "rounding to decimals": ("x = (distinct(16, 33) / 528).half()", "x.round(decimals=1)"),
    "GELU by erf": (ROWS, "x * (1 + erf(x / 40))"),
    "layer in bfloat16": (ROWS, "relu(linear(x.bfloat16() / 64, new.bfloat16()) + 1)"),
    "index arithmetic": (ROWS, "x.argmax(1) % 3 // 2"),
}


def probe_of(inputs, program):
    return {"inputs": [inputs] if isinstance(inputs, str) else inputs, "program": program}


@pytest.mark.parametrize("kind", KINDS)
def test_member_of_a_kind_is_right(kind):
    safecast.install()
    assert run_probe(probe_of(*KINDS[kind])) is None


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="the count is of torch 2.13")
def test_most_members_of_the_kinds_are_wrong_unguarded():
    """41 of 54 with AVX2."""
    right = 0
    with Sandbox({"SAFECAST_DISABLE": "1"}) as sandbox:
        for parts in KINDS.values():
            with contextlib.suppress(CallFailed):
                right += sandbox.call(run_probe, probe_of(*parts), timeout=600) is None
    assert 0 < right < len(KINDS) * 0.4


def test_bools_that_are_added_with_a_factor_survive_their_cure(fired):
    safecast.install(force="inductor-adding-bools-by-index-fails")
    assert run_probe(probe_of(ROWS, "(x > 50).index_add(0, rows, new > 0, alpha=2)")) is None
    assert "inductor-adding-bools-by-index-fails" in fired()


@pytest.mark.parametrize("name", HEALTHY)
def test_no_rule_fires_on_a_healthy_program(name, fired):
    safecast.install()
    assert run_probe(probe_of(*HEALTHY[name])) is None
    assert fired() == set()


@pytest.mark.parametrize(
    "program",
    [
        "y = x * 2; y.unfold(1, 2, 3).mul_(y[:, :7, None].clone()); y",
        "y = x[:1] * 2; y.expand(3, 20)[1] = x[2]; y * y",
        "y = x * 2; _foreach_addcmul_([y[:2], y[2:4]], [new, new], [new, x[4:]], [2, 3]); y",
        "y = x * 2; _foreach_maximum_([y[:2]], [new]); _foreach_neg_([y[3]]); y",
    ],
)
def test_a_write_through_a_view_is_right_and_compiled(program):
    safecast.install()
    counters = torch._dynamo.utils.counters
    counters.clear()
    assert run_probe({**probe_of(ROWS, program), "gradient": True}) is None
    assert counters["aot_autograd"]["total"] == 1


@pytest.mark.parametrize("budget", [0.0, 0.3])
@pytest.mark.parametrize("draw", ["dropout(x, 0.5)", "x * randn_like(x)", "x * bernoulli(x / 2)"])
def test_backward_pass_sees_what_was_drawn(draw, budget):
    safecast.install()
    probe = {**probe_of("x = ones(64)", draw), "gradient": True, "memory_budget": budget}
    assert run_probe({**probe, "holds": "gradient == result * cotangent"}) is None


WINDOWS = {
    "unfold": lambda x: (x * 2).unfold(1, 3, 1),
    "turned": lambda x: (x * 2).unfold(1, 4, 2).transpose(0, 2)[1:],
    "patches": lambda x: (x * 2).unfold(0, 2, 1).unfold(1, 2, 1),
    "by strides": lambda x: torch.as_strided(x * 2, (5, 5), (2, 3)),
    "in half": lambda x: x.half().unfold(0, 3, 1),
    "one of a split": lambda x: (x * 2).unfold(1, 3, 1).split(2)[1],
}


@pytest.mark.parametrize("name", WINDOWS)
def test_the_gradient_through_returned_windows_that_overlap_is_right(name):
    def run(function):
        x = torch.arange(48.0).view(6, 8).requires_grad_()
        y = function(x)
        y.backward(torch.arange(y.numel()).view(y.shape).to(y.dtype))
        return x.grad.tolist()

    safecast.install()
    assert run(torch.compile(WINDOWS[name])) == run(WINDOWS[name])
