"""Fused optimizers step as their plain forms do, by the rules alone and by the self-check alone."""

import contextlib

import pytest

import safecast

torch = pytest.importorskip("torch", reason="torch is not installed")
from safecast.frameworks.torch import private  # noqa: E402
from safecast.frameworks.torch.guard.dispatcher import DISPATCHER  # noqa: E402

pytestmark = [pytest.mark.usefixtures("by_default"), pytest.mark.filterwarnings("ignore")]
OPTIMIZERS = {
    "SGD": {"momentum": 0.9, "nesterov": True, "weight_decay": 0.01},
    "Adam": {"amsgrad": True, "weight_decay": 0.01},
    "AdamW": {"maximize": True},
    "Adagrad": {"lr_decay": 0.1},
}
needs_kernel_checks = pytest.mark.skipif(
    not hasattr(torch.library, "get_kernel"), reason="kernels are checked from torch 2.9 on"
)


@pytest.fixture(params=["rules", pytest.param("self-check", marks=needs_kernel_checks)])
def install(request, monkeypatch):
    if request.param == "self-check":
        monkeypatch.setenv("SAFECAST_IGNORE_TABLE", "1")
    return lambda: safecast.install(verify=request.param == "self-check")


def normal(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def train(name, parameters, fused, gradient=normal):
    optimizer = getattr(torch.optim, name)(parameters, lr=0.25, fused=fused, **OPTIMIZERS[name])
    for step in range(3):
        for x in parameters:
            x.grad = gradient(step + 9, *x.shape).to(x.dtype)
        optimizer.step()
    return parameters


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_parameter_may_have_gaps_or_another_layout_than_its_gradient(name, install):
    def outcome(fused):
        whole = normal(0, 6, 8)
        train(name, [normal(1, 5), whole[:, ::2], turned := normal(2, 4, 6).t()], fused)
        return whole, turned

    right = outcome(fused=False)
    install()
    torch.testing.assert_close(outcome(fused=True), right)


def test_a_models_layout_may_change_after_its_state_was_made(install):
    def weight(fused):
        torch.manual_seed(0)
        model = torch.nn.Conv2d(3, 4, 3)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, fused=fused)
        for step in range(3):
            model(normal(step, 2, 3, 8, 8)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            model.to(memory_format=torch.channels_last)
        return model.weight

    right = weight(fused=False)
    install()
    torch.testing.assert_close(weight(fused=True), right)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
def test_halves_step_as_float32_does(name, dtype, install):
    def with_zeros(seed, count):
        return normal(seed, count).mul(4).round() / 4

    right = train(name, [normal(0, 200).to(dtype).float()], False, with_zeros)[0]
    install()
    got = train(name, [normal(0, 200).to(dtype)], True, with_zeros)[0]
    torch.testing.assert_close(got.float(), right, atol=0.05, rtol=0.02)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_healthy_steps_keep_their_bits(name, dtype, install):
    def outcome():
        parameters = [normal(0, *shape).to(dtype) for shape in ((7,), (300, 400), (1, 3))]
        return [(x.tolist(), x._version) for x in train(name, parameters, True)]

    unguarded = outcome()
    install()
    assert outcome() == unguarded


@needs_kernel_checks
def test_a_step_that_is_a_tenth_too_long_is_healed():
    op = torch.ops.aten._fused_adamw_.default
    kernel = private.kernel_behind(op, "CPU")

    def too_long(keys, *arguments, lr, **options):
        return kernel(keys, *arguments, lr=1.1 * lr, **options)

    right = train("AdamW", [normal(0, 40)], True)
    with contextlib.ExitStack() as undo:
        undo.callback(private.register_kernel(op, "CPU", too_long))
        undo.callback(DISPATCHER.unregister_idle)
        undo.callback(safecast.uninstall)
        assert not torch.allclose(train("AdamW", [normal(0, 40)], True)[0], right[0], atol=0.01)
        safecast.install(verify=True)
        with pytest.warns(safecast.SafecastWarning, match="where its formula gives"):
            torch.testing.assert_close(train("AdamW", [normal(0, 40)], True), right)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_compiled_step_is_cured_too(name, compiler):
    def outcome(fused, wrap):
        x = normal(0, 6, 8)[:, ::2].requires_grad_()
        x.grad = normal(1, 6, 4)
        wrap(getattr(torch.optim, name)([x], lr=0.25, fused=fused).step)()
        return x

    right = outcome(False, lambda step: step)
    safecast.install(verify=False)
    torch.testing.assert_close(outcome(True, torch.compile), right)
