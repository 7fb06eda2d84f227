"""Gradients of gradients under a plain `install()`, with no rule on."""

import functools

import pytest

import safecast
from safecast.self_check.budget import BUDGET

torch = pytest.importorskip("torch", reason="torch is not installed")
if torch.__version__ < "2.10":
    pytest.skip("higher gradients are checked from torch 2.10 on", allow_module_level=True)
import torch.utils.checkpoint  # noqa: E402

from safecast.frameworks.torch import private  # noqa: E402

pytestmark = [
    pytest.mark.usefixtures("by_default"),
    pytest.mark.filterwarnings("ignore", "error::safecast.SafecastWarning"),
]
F = torch.nn.functional
X, WEIGHTS = torch.randn(2, 6, 4, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def no_rules(monkeypatch):
    monkeypatch.setenv("SAFECAST_IGNORE_TABLE", "1")
    BUDGET._start_anew()


def gradient(function, x, order):
    y = function(x := x.clone().requires_grad_())
    for n in range(order, 0, -1):
        weights = WEIGHTS.to(x.dtype) if x.dim() == 2 else 1
        (y,) = torch.autograd.grad((y * weights).sum(), x, create_graph=n > 1)
    return y


def normalised(axis):
    return lambda x: (x - x.mean(axis, True)) / (x.var(axis, False, True) + 0.1).sqrt()


def layer_norm(x):
    return F.layer_norm(x, (4,), eps=0.1)


def healing(order):
    return pytest.warns(safecast.SafecastWarning, match=f"autograd gets the {order} gradient of")


LARGE = torch.tensor([-100.0, 0, 100])
REAL = {
    "logaddexp": (lambda x: torch.logaddexp(x, x.new_zeros(3)), LARGE, 2, [0, 0.25, 0]),
    "mish": (F.mish, LARGE, 2, [0, 0.64, 0]),
    "layer norm with weights": (
        lambda x: F.layer_norm(x, (4,), x[0], x[1], 0.1) ** 2,
        X,
        3,
        lambda x: (normalised(1)(x) * x[0] + x[1]) ** 2,
    ),
    "batch norm with weights": (
        lambda x: F.batch_norm(x, None, None, x[0], x[1], True, eps=0.1) ** 2,
        X,
        3,
        lambda x: (normalised(0)(x) * x[0] + x[1]) ** 2,
    ),
    "layer norm": (layer_norm, X, 3, normalised(1)),
    "batch norm": (
        lambda x: F.batch_norm(x, None, None, training=True, eps=0.1),
        X,
        3,
        normalised(0),
    ),
}


@pytest.mark.parametrize("name", REAL)
def test_a_real_fault_gives_the_right_value_at_each_call(name):
    function, x, order, right = REAL[name]
    right = gradient(right, x, order) if callable(right) else torch.tensor(right)
    try:
        if torch.allclose(gradient(function, x, order), right, atol=1e-3):
            pytest.skip("this torch has the right formula")
    except RuntimeError:
        pytest.skip("this torch refuses that derivative")
    safecast.install(verify=True)
    with healing("second" if order == 2 else "third"):
        for _ in range(3):
            torch.testing.assert_close(gradient(function, x, order), right, atol=1e-3, rtol=1e-3)


@pytest.fixture
def flat_slope():
    """The gradient of softplus is right, and autograd takes it for a constant."""

    def backward(cotangent, x, beta, threshold):
        return cotangent * torch.sigmoid(beta * x).detach()

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("softplus_backward", backward, "Autograd")
        yield lambda x: F.softplus(x) + F.softplus(x) + x**3


def test_a_planted_fault_is_healed_in_each_node_and_only_warned_of_if_asked(flat_slope):
    x = X[0]
    bare, right = gradient(flat_slope, x, 2), 2 * x.sigmoid() * (-x).sigmoid() + 6 * x
    safecast.install(verify=True)
    with healing("second"):
        torch.testing.assert_close(
            torch.autograd.functional.hessian(
                lambda x: flat_slope(x).sum(), x, vectorize=True
            ).diagonal(),
            right,
        )
    torch.testing.assert_close(gradient(flat_slope, x, 2), right)
    safecast.uninstall()
    safecast.install(verify=True, mode="warn")
    with healing("second"):
        assert torch.equal(gradient(flat_slope, x, 2), bare)
    assert not torch.allclose(bare, right)


def test_a_second_gradient_keeps_its_bits_though_the_third_may_be_wrong():
    statistics = torch.zeros(4), torch.ones(4)

    def network(x):
        return layer_norm(F.gelu(F.batch_norm(x, *statistics, training=True))) * x

    def bits():
        statistics[0].zero_()
        return gradient(network, X, 2).numpy().tobytes(), statistics[0].tolist()

    bare = bits()
    safecast.install(verify=True)
    assert bits() == bare and not safecast.status().self_check.findings
    assert safecast.status().self_check.to_json()["derivative_right"]


def test_a_checkpoint_runs_no_more_often():
    def runs():
        calls = []
        saved = functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=False)
        gradient(functools.partial(saved, lambda x: calls.append(1) or F.silu(x)), X, 2)
        return len(calls)

    bare = runs()
    safecast.install(verify=True)
    assert runs() == bare


def test_an_overwritten_operand_raises_autograds_own_error():
    safecast.install(verify=True)
    x = X.clone().requires_grad_()
    y = F.silu(hidden := x * 1)
    hidden += 1
    with pytest.raises(RuntimeError, match="modified by an inplace") as raised:
        torch.autograd.grad(y.sum(), x, create_graph=True)
    assert not any(str(private.__file__)[:-10] in str(x.path) for x in raised.traceback)


def test_a_third_pass_by_a_cotangent_is_no_finding():
    def product():
        return torch.autograd.functional.hvp(lambda x: layer_norm(x).pow(3).sum(), X, WEIGHTS)[1]

    bare = product()
    safecast.install(verify=True)
    assert torch.equal(product(), bare) and not safecast.status().self_check.findings


def test_a_heal_within_a_compiled_function_is_not_traced(flat_slope):
    x = X[0]
    safecast.install(verify=True)
    with healing("second"):
        got = torch.compile(gradient, backend="eager")(flat_slope, x, 2)
    torch.testing.assert_close(got, 2 * x.sigmoid() * (-x).sigmoid() + 6 * x)


def test_verify_finds_it(python, write):
    script = """
        import torch
        x = torch.tensor([-100.0, 1], requires_grad=True)
        (first,) = torch.autograd.grad(torch.logaddexp(x, -x).sum(), x, create_graph=True)
        print(torch.autograd.grad(first.sum(), x)[0].isnan().any().item())
        """
    if python(script := write("curvature.py", script)).stdout != "True\n":
        pytest.skip("this torch has the right formula")
    done = python("-m", "safecast", "verify", script)
    assert done.returncode == 1 and "second gradient is nan" in done.stdout + done.stderr


def test_a_first_check_spends_no_budget_on_imports(python, write):
    script = """
        import sys, torch, safecast
        safecast.install()
        x = torch.ones(3, requires_grad=True)
        torch.autograd.grad(torch.nn.functional.silu(x).sum(), x, create_graph=True)
        print(safecast.status().self_check.to_json()["derivative_right"], "sympy" in sys.modules)
        """
    assert python(write("second.py", script)).stdout == "1 False\n"
