"""JAX on the device "cuda". Without a GPU, the CPU's client goes by that name."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import safecast
from safecast.frameworks.jax import private
from safecast.frameworks.jax.guard.remedies.rewrite import rewrite
from safecast.frameworks.jax.ir.graph import Graph, uncured_matches
from safecast.frameworks.jax.run import executors
from safecast.frameworks.jax.run.comparison import agree
from safecast.frameworks.jax.run.lowered import Lowered, bytecode_of
from safecast.frameworks.jax.run.numpy_runner import NumpyRunner
from safecast.frameworks.jax.run.switches import NO_LIBRARIES
from safecast.guard.activation import load_table
from safecast.guard.settings import Settings
from safecast.host import nvidia
from safecast.self_check import limits
from safecast.table.match import Matcher

pytestmark = pytest.mark.filterwarnings("ignore:safecast has not measured")
needs_gpu = pytest.mark.skipif(not nvidia.gpus(), reason="there is no NVIDIA GPU")
NAN = np.float32([np.nan, 1])
RULE = """
    format = 1
    framework = "jax"

    [[rule]]
    id = "nan-on-cuda"
    symptom = "abs(x) >= 0 is true for NaN."
    evidence = "reported"
    when = { versions = ">=0", device = "cuda" }
    match = { op = "compare", operands = [{ op = "abs" }] }
    remedy = "disguise-operands"
    probe = { program = "", expect = [] }
"""


@pytest.fixture
def memory(monkeypatch):
    """A list whose one item is the bytes that the device has free."""
    free = [2**30]
    monkeypatch.setattr(private, "device_of", lambda client: "cuda")
    monkeypatch.setattr(executors, "_usage", lambda device: limits.Usage(0, 0, free[0]))
    monkeypatch.setattr(limits, "_memories", {"host": limits.HOST})
    return free


def fired():
    return [status.id for status in safecast.status() if status.fired]


def for_cuda(function, *arguments):
    lowered = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",))
    return lowered.compiler_ir()


@pytest.mark.parametrize(
    ("platform", "version", "device"),
    [("gpu", "PJRT C API\ncuda 13000", "cuda"), ("gpu", "rocm 60200", "gpu"), ("tpu", "", "tpu")],
)
def test_a_client_tells_its_device(platform, version, device):
    client = type("Client", (), {"platform": platform, "platform_version": version})
    assert private.device_of(client) == device


def test_without_the_switch_a_program_is_left_alone_and_counts_as_unchecked(
    memory, write, by_default
):
    safecast.install(rules=write("rule.toml", RULE))
    jax.jit(lambda x: abs(x) >= 0)(NAN)
    assert not fired()
    assert "unchecked: it runs on cuda, which needs SAFECAST_CUDA=1" in repr(
        safecast.status().self_check
    )


def test_only_the_rules_of_that_device_fire(memory, write, by_default):
    events = []
    safecast.install(cuda=True, rules=write("rule.toml", RULE), on_event=events.append)
    assert jax.jit(lambda x: abs(x) >= 0)(NAN).tolist() == [False, True]
    assert fired() == ["nan-on-cuda"] and safecast.status().self_check
    assert {event.device for event in events if event.kind != "attached"} == {"cuda"}


def test_a_check_that_would_not_fit_is_left_out(memory, by_default):
    memory[0] = 2**10
    safecast.install(cuda=True)
    jax.jit(lambda x: x + 1)(np.ones(2**10, np.float32))
    assert "too much memory" in repr(safecast.status().self_check)


def test_cures_apply_to_a_program_that_is_lowered_for_cuda():
    def function(x):
        return abs(jnp.linalg.cholesky(x @ x.T)) >= 0, jnp.ceil(x / 7), jnp.fft.rfft(x)

    module = for_cuda(function, np.eye(4, dtype=np.float32))
    matcher = Matcher(load_table(Settings()).of("jax"))
    cured, rules = rewrite(module, matcher, uncured_matches(Graph(module), matcher))
    assert "nan-at-least-zero" in [rule.id for rule in rules]
    assert cured.operation.verify() and not uncured_matches(Graph(cured), matcher)


@pytest.mark.parametrize(
    ("device", "precision", "is_allowed"),
    [("cuda", None, True), ("cuda", "highest", False), ("cpu", None, False)],
)
def test_tf32_is_rounding_only_where_it_may_be_used(device, precision, is_allowed):
    x = np.random.default_rng(0).uniform(1, 2, (8, 8)).astype(np.float32)
    short = (x.view(np.int32) & -(2**13)).view(np.float32)
    lowered = Lowered(for_cuda(lambda x: jnp.dot(x, x, precision=precision), x), None, device)
    runner = NumpyRunner(lowered, bytecode_of(lowered.module))
    assert agree([short @ short], [x @ x], lowered.roundings) == is_allowed
    assert (runner.accepts([x], [short @ short]) is not False) == is_allowed
    assert (runner.flips([x], [short @ short]) is None) == is_allowed
    assert runner.accepts([x], [1.02 * x @ x]) is False


def test_xla_knows_the_options_of_the_plain_variant():
    assert jax.jit(jnp.negative).lower(1.0).compile(dict(NO_LIBRARIES["cuda"]))(1.0) == -1


@needs_gpu
def test_on_a_gpu_a_healthy_step_is_right_and_a_fault_is_diagnosed(python, write):
    script = write("model.py", """
        import jax, jax.numpy as jnp
        x = jax.random.normal(jax.random.key(0), (256, 256))
        jax.jit(jax.grad(lambda x: jnp.tanh(x @ x / 16).mean()))(x).block_until_ready()
    """)  # fmt: skip
    done = python("-m", "safecast", "run", "--verify", script, SAFECAST_CUDA="1")
    assert "coverage 100%" in done.stderr and "wrong" not in done.stderr
    write("model.py", "import jax; jax.jit(lambda x: abs(x) >= 0)(float('nan'))")
    command = "diagnose", "--json", "--ignore-table", "--out", "found", script
    report = json.loads(python("-m", "safecast", *command, SAFECAST_CUDA="1").stdout)
    if report["verdict"] == "healthy":
        pytest.skip("XLA has no such fault on this GPU")
    assert 'device = "cuda"' in (script.parent / "found" / "rule.toml").read_text()
