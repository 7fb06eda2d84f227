"""What a program does with a compiled function gives what it gives with the uncompiled one."""

import weakref

import pytest

import safecast

torch = pytest.importorskip("torch", reason="torch is not installed")
from safecast.frameworks.torch.guard.probe import run_probe  # noqa: E402
from safecast.frameworks.torch.guard.probe_language import integers  # noqa: E402

F = torch.nn.functional
pytestmark = [
    pytest.mark.usefixtures("compiler"),
    pytest.mark.filterwarnings("ignore", "error::safecast.SafecastWarning"),
]
PAIR = "x = integers(3, 4) / 4; w = integers(4, 4, seed=1) / 4"


@pytest.mark.parametrize(
    ("usage", "program"),
    [
        ("tangent", "tanh(x @ w)"),
        ("late-tangent", "tanh(x @ w)"),
        ("second-gradient", "tanh(linear(x, w)) @ w"),
        ("second-gradient", "(x @ w).exp()[1:]"),
        ("refill", "linear(x[1:], w)"),
        ("refill", "x.exp() @ w + 1"),
    ],
)
def test_a_usage_ends_as_it_does_uncompiled(usage, program):
    safecast.install()
    assert run_probe({"inputs": [PAIR], "program": program, "usage": usage}) is None


def test_a_penalty_on_a_compiled_critic_trains_it_as_uncompiled():
    def gradients(wrap):
        torch.manual_seed(0)
        critic = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
        score, real = wrap(critic), integers(3, 4).requires_grad_()
        for _ in range(2):
            mixed = real / 2
            (slope,) = torch.autograd.grad(score(mixed).sum(), mixed, create_graph=True)
            (score(real).mean() + (slope.norm(dim=1) - 1).square().mean()).backward()
        return [real.grad, *(weight.grad for weight in critic.parameters())]

    safecast.install()
    torch.testing.assert_close(gradients(torch.compile), gradients(lambda model: model))


def test_a_second_gradient_through_dropout_is_refused_with_the_line():
    safecast.install()
    x = torch.ones(64, requires_grad=True)
    total = torch.compile(lambda x: F.dropout(x * x, 0.5))(x).sum()
    with pytest.raises(safecast.KnownFaultError, match=r"test_compiled_calls.py:\d+: .* random"):
        torch.autograd.grad(total, x, create_graph=True)


def test_training_fires_no_rule_and_keeps_no_input_alive(fired):
    safecast.install()
    layer = torch.nn.Linear(4, 4)
    compiled = torch.compile(lambda x, skip: layer(x) + skip)
    for _ in range(3):
        batch, skip = integers(3, 4), integers(3, 4)
        loss, gone = compiled(batch, skip).sum(), weakref.ref(skip)
        skip.zero_()  # the gradient does not need it
        del skip
        assert gone() is None
        loss.backward()
        with torch.no_grad():
            layer.weight -= layer.weight.grad
    assert fired() == set()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_float32_island_keeps_its_precision_in_the_backward_pass(dtype):
    def route(w, x):
        with torch.autocast("cpu", enabled=False):
            return F.linear(x, w)

    safecast.install()
    w, x = integers(3, 2).requires_grad_(), torch.tensor([[70001.0, 515.0], [-70000.0, -512.0]])
    with torch.autocast("cpu", dtype):
        y = torch.compile(route)(w, x)
    assert torch.autograd.grad(y.sum(), w)[0].tolist() == [[1, 3]] * 3
