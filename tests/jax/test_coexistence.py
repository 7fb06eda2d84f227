"""The guard beside threads, other libraries and real models."""

import inspect
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from jax._src import compiler
from jax.experimental import serialize_executable

import safecast


def is_number(x):
    return abs(x) >= 0


def is_cured():
    return not jax.jit(lambda x: is_number(x))(np.nan)


def test_the_hook_is_installed_once_and_removed_whole():
    original = compiler.compile_or_get_cached
    safecast.install()
    safecast.install(exact=True)
    assert compiler.compile_or_get_cached.__wrapped__ is original
    assert inspect.signature(compiler.compile_or_get_cached) == inspect.signature(original)
    safecast.uninstall()
    assert compiler.compile_or_get_cached is original


def test_executables_and_statuses_still_pickle():
    safecast.install()
    stored = pickle.dumps(serialize_executable.serialize(jax.jit(is_number).lower(1.0).compile()))
    assert not serialize_executable.deserialize_and_load(*pickle.loads(stored))(np.nan)
    assert pickle.loads(pickle.dumps(safecast.status())) == safecast.status()
    hooked = compiler.compile_or_get_cached
    assert pickle.loads(pickle.dumps(hooked)) is hooked


def test_a_debugger_can_stop_inside_the_hooked_function(python, write):
    script = write(
        "debugged.py",
        """
        import safecast; safecast.install()
        import jax
        print("result", jax.jit(lambda x: abs(x) >= 0)(float("nan")))
        """,
    )
    commands = ["until 4", "tbreak jax._src.compiler.compile_or_get_cached", "continue", "where"]
    done = python("-m", "pdb", *(f"-c{c}" for c in [*commands, "continue", "quit"]), script)
    assert "compile_or_get_cached()" in done.stdout
    assert "result False" in done.stdout


@pytest.mark.parametrize("theirs_first", [True, False])
def test_another_library_may_wrap_the_same_function(theirs_first):
    pristine, calls = compiler.compile_or_get_cached, []

    def wrap():
        inner = compiler.compile_or_get_cached
        compiler.compile_or_get_cached = lambda *a, **k: calls.append(1) or inner(*a, **k)
        return inner

    def is_cured_and_seen():
        calls.clear()
        return is_cured(), len(calls)

    if not theirs_first:
        safecast.install()
    inner = wrap()
    try:
        safecast.install()
        assert is_cured_and_seen() == (True, 1)
        safecast.uninstall()
        assert is_cured_and_seen() == (False, 1)
        safecast.install()
        assert is_cured_and_seen() == (True, 1)
        assert sum(status.fired for status in safecast.status()) == 1
    finally:
        safecast.uninstall()
        compiler.compile_or_get_cached = inner
    safecast.install()
    assert is_cured()
    safecast.uninstall()
    assert compiler.compile_or_get_cached is pristine


@pytest.mark.parametrize("cycles", [50, pytest.param(1000, marks=pytest.mark.slow)])
def test_threads_compile_while_another_installs_and_uninstalls(cycles):
    original, done = compiler.compile_or_get_cached, threading.Event()

    def keep_compiling(number):
        answers = []
        while not answers or not done.wait(0.2):
            answers.append(int(jax.jit(lambda x: is_number(x) + number)(-1.0)))
        return set(answers)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    with ThreadPoolExecutor(16) as pool:
        results = pool.map(keep_compiling, range(16))
        try:
            for _ in range(cycles):
                safecast.install()
                safecast.uninstall()
        finally:
            done.set()
            sys.setswitchinterval(interval)
        assert list(results) == [{number + 1} for number in range(16)]
    assert compiler.compile_or_get_cached is original


def test_threads_may_all_install_while_one_imports_jax(python):
    done = python(
        "-c",
        "import safecast, time; from concurrent.futures import ThreadPoolExecutor\n"
        "def work(n):\n"
        "    time.sleep(n / 20)\n"
        "    if n: safecast.install()\n"
        "    import jax\n"
        "    return n and bool(jax.jit(lambda x: abs(x) >= 0)(float('nan')))\n"
        "print(any(ThreadPoolExecutor(8).map(work, range(8))))",
    )
    assert (done.stdout, done.stderr) == ("False\n", "")


def flax_model(key, x):
    model = linen.Sequential([linen.Dense(16), linen.LayerNorm(), linen.gelu, linen.Dense(1)])
    return model.init(key, x), model.apply


def equinox_model(key, x):
    weights, rest = equinox.partition(equinox.nn.MLP(8, 1, 16, 2, key=key), equinox.is_array)
    return weights, lambda weights, x: jax.vmap(equinox.combine(weights, rest))(x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the libraries' own, against jax
@pytest.mark.parametrize("build", [flax_model, equinox_model])
def test_training_that_matches_no_rule_gives_the_same_bits(build):
    x = np.random.default_rng(0).normal(size=(32, 8)).astype(np.float32)
    start, apply = build(jax.random.key(0), x)
    optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-2))

    def train():
        @jax.jit
        def step(weights, state):
            gradients = jax.grad(lambda w: jnp.square(apply(w, x) - x[:, :1]).mean())(weights)
            updates, state = optimiser.update(gradients, state, weights)
            return optax.apply_updates(weights, updates), state

        weights, state = start, optimiser.init(start)
        for _ in range(20):
            weights, state = step(weights, state)
        return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(weights)]

    unguarded = train()
    safecast.install()
    assert train() == unguarded
    assert [status.id for status in safecast.status() if status.fired] == []
