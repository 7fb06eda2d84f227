"""Autograd's formulas are held to finite differences under a plain `install()`, with no rule on."""

import contextlib
import functools
import json
from pathlib import Path

import pytest

import safecast
from safecast.self_check.budget import BUDGET

torch = pytest.importorskip("torch", reason="torch is not installed")
if not hasattr(torch.library, "get_kernel"):
    pytest.skip("derivatives are checked from torch 2.9 on", allow_module_level=True)
from safecast.frameworks.torch import private  # noqa: E402
from safecast.frameworks.torch.guard.dispatcher import DISPATCHER  # noqa: E402
from safecast.frameworks.torch.run import derivative_ops  # noqa: E402

pytestmark = [
    pytest.mark.usefixtures("by_default"),
    pytest.mark.filterwarnings("ignore", "error::safecast.SafecastWarning"),
]
aten, F, func = torch.ops.aten, torch.nn.functional, torch.func


@pytest.fixture(autouse=True)
def no_rules(monkeypatch):
    monkeypatch.setenv("SAFECAST_IGNORE_TABLE", "1")
    DISPATCHER.unregister_idle()


@contextlib.contextmanager
def doubled(op, **settings):
    """The op gives twice its values in every dtype, of which its formula knows nothing."""
    right = private.kernel_behind(op, "CPU")
    undo = private.register_kernel(op, "CPU", lambda *given, **more: right(*given, **more) * 2)
    safecast.install(**settings)
    BUDGET._start_anew()
    try:
        yield
    finally:
        safecast.uninstall()
        DISPATCHER.unregister_idle()
        undo()


def healing():
    return pytest.warns(safecast.SafecastWarning, match="autograd gets the .* wrong")


def normal(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


def gradient(function, x):
    return torch.autograd.grad(function(x := x.clone().requires_grad_()).sum(), x)[0]


def tangent(function, x):
    return func.jvp(function, (x,), (torch.ones_like(x),))[1]


def by_duals(function, x):
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, torch.ones_like(x))
        return torch.autograd.forward_ad.unpack_dual(function(dual)).tangent


WAYS = {
    "backward": gradient,
    "func.grad": lambda f, x: func.grad(lambda x: f(x).sum())(x),
    "per example": lambda f, x: func.vmap(func.grad(f))(x),
    "jacrev": lambda f, x: func.jacrev(f)(x).diagonal(),
    "checkpoint": lambda f, x: gradient(
        functools.partial(torch.utils.checkpoint.checkpoint, f, use_reentrant=False), x
    ),
    "jvp": tangent,
    "jacfwd": lambda f, x: func.jacfwd(f)(x).diagonal(),
    "duals": by_duals,
}


@pytest.mark.parametrize("way", WAYS)
def test_a_wrong_formula_is_healed_from_the_first_call(way):
    import torch.utils.checkpoint

    x = normal(5)
    with doubled(aten.atan.default, verify=True), healing() as seen:
        results = [WAYS[way](torch.atan, x) for _ in range(3)]
    assert sum("autograd gets" in str(each.message) for each in seen) == 1
    for got in results:
        torch.testing.assert_close(got, 2 / (1 + x**2))


def test_each_call_of_the_first_pass_is_healed_and_a_kink_keeps_its_convention():
    x = torch.tensor([[3.0, 4], [0, 0]])
    with doubled(aten.linalg_vector_norm.default), healing():
        got = gradient(lambda x: x.norm(dim=1) + x.norm(dim=1), x)
    torch.testing.assert_close(got, torch.tensor([[2.4, 3.2], [0, 0]]))


def test_a_gradient_that_is_never_taken_is_not_reported_and_warn_swaps_nothing():
    x = normal(5)
    with doubled(aten.atan.default):
        torch.atan(x.clone().requires_grad_())
        assert not safecast.status().self_check.findings
    with doubled(aten.atan.default, mode="warn"), healing():
        torch.testing.assert_close(gradient(torch.atan, x), 1 / (1 + x**2))


def test_a_compiled_gradient_is_healed_too(compiler):
    x = normal(5)
    with doubled(aten.atan2.default, verify=True), pytest.warns(safecast.SafecastWarning):
        got = gradient(torch.compile(lambda x: torch.atan2(x, torch.ones(5))), x)
    torch.testing.assert_close(got, 2 / (1 + x**2))


def test_a_direction_in_which_the_slopes_cancel_clears_nothing():
    x = torch.tensor([0.0974, 0.3284, 0.7868, 0.4406])
    with doubled(aten.atan.default), healing():
        torch.testing.assert_close(gradient(torch.atan, x), 2 / (1 + x**2))


def product_by_rows(x):
    return x.new_ones(2).scatter_reduce(0, torch.tensor([0, 0, 1]), x, "prod")


REAL = {
    "a tangent that is left out": (
        lambda: tangent(product_by_rows, torch.tensor([2.0, 3, 4])),
        [5, 1],
    ),
    "a singular matrix": (
        lambda: gradient(torch.det, torch.tensor([[1.0, 2], [2, 4]])),
        [[4, -2], [-2, 1]],
    ),
    "a second tangent": (
        lambda: tangent(lambda x: tangent(lambda y: y.cumprod(0), x), torch.tensor([2.0, 0, 3])),
        [0, 2, 10],
    ),
    "a large argument": (
        lambda: tangent(lambda x: x.logcumsumexp(0), torch.tensor([-500.0, 450, 449])),
        [1, 1, 1],
    ),
}


@pytest.mark.parametrize("name", REAL)
def test_a_real_fault_gives_the_right_value(name):
    run, right = REAL[name]
    if torch.allclose(run(), right := torch.tensor(right).float(), atol=1e-4):
        pytest.skip("this torch has the right formula")
    safecast.install(verify=True)
    with healing():
        torch.testing.assert_close(run(), right, atol=1e-4, rtol=1e-4)


def test_a_heal_by_differences_keeps_the_elements_that_were_right():
    x = torch.tensor([[1.0, 2], [2, 4]], dtype=torch.float64)
    others = torch.stack([x * 0 + torch.tensor([[1e-14, 3], [1, 7]]), normal(2, 2).double()])
    bare = gradient(torch.det, torch.cat([x[None], others]))
    if bare[0].any():
        pytest.skip("this torch has the right formula")
    safecast.install(verify=True)
    with healing():
        got = gradient(torch.det, torch.cat([x[None], others]))
    assert torch.equal(got[1:], bare[1:]) and got[0].round().tolist() == [[4, -2], [-2, 1]]


HEALTHY = {
    "ties": lambda x: x.round().detach().add(x - x.detach()).amax(0),
    "a norm of zeros": lambda x: torch.linalg.vector_norm(x - x.detach(), dim=0),
    "a jump": lambda x: torch.remainder(x - x.detach() + 2, 1),
    "masked": lambda x: x.masked_fill(x < 0, -torch.inf).logsumexp(0),
    "saturated": lambda x: F.softplus(x * 1e4) + torch.erfc(x * 30),
    "half": lambda x: F.layer_norm(x.bfloat16(), (6,)).std(0),
    "a triangle": lambda x: torch.cholesky_solve(x, torch.linalg.cholesky(x @ x.T + torch.eye(4))),
    "a number": lambda x: torch.xlogy(2, x.abs()) + torch.fmod(x, 0.3) + torch.lerp(x, x * 2, 0.1),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_derivative_keeps_its_bits(name):
    def bits():
        torch.manual_seed(0)
        found = [way(HEALTHY[name], normal(4, 6)) for way in (gradient, tangent)]
        return [x.float().numpy().tobytes() for x in (*found, torch.rand(1))]

    bare = bits()
    safecast.install(verify=True)
    assert bits() == bare
    assert "kinds of derivatives" in repr(safecast.status().self_check)


def test_a_derivative_that_the_program_registers_is_left_to_it():
    class Through(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x + 0)
        backward = staticmethod(lambda context, cotangent: 7 * cotangent)

    safecast.install(verify=True)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("asinh", Through.apply, "Autograd")
        assert gradient(torch.asinh, normal(2)).tolist() == [7, 7]


def test_no_watched_op_hides_what_the_compiler_traces_in_its_place():
    import torch._inductor.decomposition  # noqa: F401

    keys = {op: list(map(str, op.py_kernels)) for op in derivative_ops.watched_ops()}
    assert len(keys) > 100
    assert not [op for op, names in keys.items() if any("Autograd" in name for name in names)]


def test_verify_finds_it_and_names_the_line(python, write):
    script = write(
        "doubled.py",
        """
        import torch
        from safecast.frameworks.torch import private
        right = private.kernel_behind(op := torch.ops.aten.atan.default, "CPU")
        undo = private.register_kernel(op, "CPU", lambda *given: right(*given) * 2)
        torch.rand(4, requires_grad=True).atan().sum().backward()
        """,
    )
    done = python("-m", "safecast", "verify", "--json", script)
    (finding,) = json.loads(done.stdout)["findings"]
    assert (done.returncode, finding["ops"], finding["seen_in"]) == (1, ["atan"], "derivative")
    assert (
        ".atan()"
        in Path(script).read_text().splitlines()[int(finding["lines"][0].split(":")[-1]) - 1]
    )
