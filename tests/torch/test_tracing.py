"""What Dynamo traces is held to the user's own function, whose effects happen once."""

import collections
import random
import re
import signal
import threading
import warnings

import numpy as np
import pytest

import safecast
from safecast.self_check.budget import BUDGET

torch = pytest.importorskip("torch", reason="torch is not installed")
if torch.__version__ < "2.8":
    pytest.skip("traces are checked from torch 2.8 on", allow_module_level=True)
pytestmark = [
    pytest.mark.usefixtures("by_default"),
    pytest.mark.filterwarnings("ignore", "error::safecast.SafecastWarning"),
]
nn = torch.nn
STEPS = 0


class State:
    pass


@pytest.fixture(autouse=True)
def guarded(monkeypatch):
    monkeypatch.setenv("SAFECAST_IGNORE_TABLE", "1")
    # Threads that earlier tests have left would rule out each frame with effects.
    strays = set(threading.enumerate()) - {threading.current_thread()}
    alive = threading.enumerate
    monkeypatch.setattr(threading, "enumerate", lambda: [x for x in alive() if x not in strays])
    torch.compiler.reset()
    safecast.install(verify=True)


def traced(function, **options):
    return torch.compile(function, backend="eager", **options)


def summary():
    return repr(safecast.status().self_check)


def ramp():
    return torch.arange(1.0, 7.0)


@pytest.fixture
def mistraced(monkeypatch):
    """Dynamo takes `abs` for a negation, as no release does."""
    from torch._dynamo.output_graph import OutputGraph

    create = OutputGraph.create_proxy

    def create_wrongly(self, kind, target, *rest, **options):
        return create(self, kind, "neg" if target == "abs" else target, *rest, **options)

    monkeypatch.setattr(OutputGraph, "create_proxy", create_wrongly)


def test_a_wrong_trace_is_healed_in_its_first_call(mistraced):
    def sizes(x, *more, scale=2, **named):
        return {"sizes": [x.abs() * scale + offset + len(more) + len(named)]}

    offset, compiled = 1, traced(sizes)
    with pytest.warns(
        safecast.SafecastWarning, match=r"tracing gets sizes wrong.*\['sizes'\]\[0\]"
    ):
        results = [compiled(ramp(), 0, scale=3, other=0)["sizes"][0].tolist() for _ in range(40)]
    assert results == [(ramp() * 3 + 3).tolist()] * 40
    assert [found.healed_by for found in safecast.status().self_check.findings] == ["uncompiled"]


@pytest.mark.parametrize("where", ["tensor", "attribute", "gradient"])
def test_a_wrong_effect_or_gradient_is_healed(mistraced, where):
    def step(x):
        if where == "tensor":
            state.total.add_(x.abs())
        elif where == "attribute":
            state.total = state.total + x.abs()
        else:
            return x.abs() - x.abs().detach()
        return x * 2

    state, x = State(), ramp().requires_grad_(where == "gradient")
    state.total = torch.zeros(6)
    with pytest.warns(safecast.SafecastWarning, match="tracing gets step wrong"):
        result = traced(step)(x)
    if where == "gradient":
        assert torch.autograd.grad(result.sum(), x)[0].tolist() == [1] * 6
    else:
        assert state.total.tolist() == ramp().tolist()


def test_a_guard_that_misses_a_change_is_caught_in_a_later_call():
    def scaled(x):
        return x * settings["scale"]

    settings = {"scale": 2}
    compiled = traced(scaled, options={"guard_filter_fn": lambda guards: [False] * len(guards)})
    assert compiled(ramp())[0] == 2
    settings["scale"] = 5
    with pytest.warns(safecast.SafecastWarning, match="has 12 where 30 is right"):
        assert compiled(ramp())[0] == 5


def test_the_modes_warn_and_raise_swap_nothing(mistraced):
    safecast.install(mode="warn")
    with pytest.warns(safecast.SafecastWarning, match="leaves it so"):
        assert traced(lambda x: x.abs())(ramp())[0] == -1
    safecast.install(mode="raise")
    compiled = traced(lambda x: x.abs() + 1)
    for _ in range(2):
        with pytest.raises(safecast.KnownFaultError, match="tracing"):
            compiled(ramp())


def everything_after(wrap):
    global STEPS
    STEPS, count, log, seen = 0, 0, [], collections.OrderedDict()
    torch.manual_seed(0)
    random.seed(0)
    model = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 1))
    model.calls, total, array = 0, torch.zeros(6), np.zeros(3)

    def step(x, array):
        global STEPS
        nonlocal count
        STEPS, count = STEPS + 1, count + 2
        model.calls += 1
        log.append(x.sum())
        seen["last"] = x.mean()
        total.add_(x[0])
        array += 1
        return model(x).sum() * random.uniform(1, 2)

    step = wrap(step)
    for _ in range(3):
        step(torch.randn(4, 6), array).backward()
    tensors = [*log, *seen.values(), total, *model.buffers(), *(x.grad for x in model.parameters())]
    states = torch.rand(1).item(), random.random(), array.tolist()
    return STEPS, count, model.calls, [(x.tolist(), x._version) for x in tensors], states


def test_each_effect_of_a_healthy_frame_happens_once():
    checked = everything_after(traced)
    assert re.search(r"traced functions: \d right\n", summary()), summary()
    safecast.uninstall()
    assert everything_after(traced) == checked


def test_a_frame_with_a_graph_break_runs_once_and_says_so(capsys):
    def talking(x):
        y = x + 1
        print("once")
        return y * 2

    traced(talking)(ramp())
    assert capsys.readouterr().out == "once\n"
    assert "the tracing of talking: unchecked: it has a graph break" in summary()


def test_effects_are_not_rehearsed_beside_another_thread():
    log, done = [], threading.Event()
    (other := threading.Thread(target=done.wait)).start()
    try:
        traced(lambda x: log.append(x + 1))(ramp())
        traced(lambda x: x + 1)(ramp())
    finally:
        done.set()
        other.join()
    assert len(log) == 1
    assert "traced functions: 1 right, 1 unchecked" in summary() and "other threads" in summary()


def test_effects_are_rehearsed_beside_the_threads_that_build_inductors_code(mistraced, request):
    from torch._inductor.async_compile import AsyncCompile

    log = []
    with torch._inductor.config.patch(compile_threads=2):
        AsyncCompile.submit(int).result()  # as on a cold cache, with more than one core
    request.addfinalizer(AsyncCompile.pool.cache_clear)
    request.addfinalizer(AsyncCompile.pool().shutdown)
    with pytest.warns(safecast.SafecastWarning, match="tracing gets"):
        traced(lambda x: log.append(x.abs()))(ramp())
    assert [x.tolist() for x in log] == [ramp().tolist()]


class Doubling(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.round())
    backward = staticmethod(lambda context, cotangent: 2 * cotangent)


def asks(x):
    return x + 1 if torch.compiler.is_compiling() else print("never")


INNER, LAYER = traced(lambda x: x.sin()), nn.MultiheadAttention(2, 1)
HEALTHY = {
    "asks if compiled": asks,
    "nested compile": lambda x: INNER(x) + 1,
    "own backward": lambda x: Doubling.apply(x * 1.3),
    "func.grad": torch.func.grad(lambda x: x.sin().sum()),
    "vmap": torch.vmap(lambda x: x.exp()),
    "numpy": lambda x: (np.tanh(x.detach().numpy()) / 3).cumsum().mean(),
    "unset memory": lambda x: (x + 1, torch.empty_like(x)),
    "attention": lambda x: LAYER(*[x.view(3, 2)] * 3)[0],
    "checkpoint": lambda x: torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=False),
    "autocast": torch.autocast("cpu")(lambda x: x[None] @ x[:, None]),
    "no_grad": torch.no_grad()(lambda x: x * 2),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_frame_is_right(name, capsys):
    x = ramp().requires_grad_()
    traced(HEALTHY[name])(x * 1)
    assert "traced functions: 1 right\n" in summary() + "\n", summary()
    assert (x.grad, capsys.readouterr().out) == (None, "")


def test_a_gradient_hook_of_a_parameter_is_not_called_by_a_check():
    weight, calls = ramp().requires_grad_(), []
    weight.register_hook(calls.append)
    traced(lambda x: (x * weight).sum())(ramp()).backward()
    assert len(calls) == 1


class Through(torch.autograd.Function):
    forward = staticmethod(lambda x: x.floor())
    setup_context = staticmethod(lambda context, inputs, output: None)
    backward = staticmethod(lambda context, cotangent: cotangent)


def shuffled(x):
    order = [0, 1, 2, 3, 4, 5]
    random.shuffle(order)
    return x[order] + 1


@pytest.mark.parametrize(
    "function",
    [
        shuffled,
        torch.func.grad(lambda x: Through.apply(x * 5).sum()),
        lambda x: torch.from_numpy(np.cbrt(-(x.numpy() ** 3)).round()),
    ],
    ids=["shuffle", "own backward", "cube root"],
)
def test_faults_that_some_releases_have_give_the_functions_own_results(function):
    def epochs(step):
        random.seed(3)
        return [step(ramp()).tolist() for _ in range(5)]

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert epochs(traced(function)) == epochs(function)


@pytest.mark.parametrize("kind", ["list", "order", "generator"])
def test_a_change_that_dynamo_does_not_replay_happens_once(monkeypatch, kind):
    from torch._dynamo.side_effects import SideEffects

    def step(x, log, recent):
        if kind == "list":
            log.append(len(x))
        elif kind == "order":
            recent["a"] = recent.pop("a")
        return x + (source.randint(0, 9) if kind == "generator" else 1)

    def after(wrap):
        source.seed(0)
        log, recent = [], collections.OrderedDict(a=1, b=2)
        results = [wrap(ramp(), log, recent).tolist() for _ in range(3)]
        return results, log, list(recent), source.random()

    source = random.Random()
    monkeypatch.setattr(SideEffects, "_get_modified_vars", lambda self: [])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert after(traced(step)) == after(step)


def test_a_check_undoes_nothing_that_a_signal_handler_does(timeout_signal, monkeypatch):
    def count(x):
        state.calls += 1
        return x * state.calls

    state = State()
    state.calls, state.must_stop = 0, False
    signal.signal(signal.SIGUSR1, lambda *_: setattr(state, "must_stop", True))
    monkeypatch.setattr("safecast.frameworks.torch.run.roundings.Roundings.note", timeout_signal)
    traced(count)(ramp())
    assert vars(state) == {"calls": 1, "must_stop": True}
    assert "traced functions: 1 right" in summary()


def test_the_second_call_is_checked_though_the_budget_is_spent():
    safecast.uninstall()
    checked = []
    safecast.install(on_event=checked.append)
    (step := traced(lambda x: x + 1))(ramp())
    BUDGET._start_anew()
    BUDGET.spend(0.5)
    checked.clear()
    try:
        step(ramp())
    finally:
        BUDGET._start_anew()
    assert [event.verdict for event in checked if event.kind == "checked"] == ["right"]
