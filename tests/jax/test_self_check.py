"""The self-check on JAX, with no rule at all: on a real fault, and on planted ones."""

import json
import os
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import safecast

NAN = np.float32([np.nan, 1])


@pytest.fixture(autouse=True)
def planted(monkeypatch):
    monkeypatch.setenv("SAFECAST_IGNORE_TABLE", "1")
    monkeypatch.setenv("PYTHONPATH", str(folder := Path(__file__).parents[1] / "planting"))
    (hook,) = runpy.run_path(str(folder / "sitecustomize.py"))["HOOKS"]
    yield
    safecast.uninstall()
    hook.clear()


def faulty():
    """The planted fault takes it for true, even of NaN."""
    return jax.jit(lambda x: abs(x) > -1)


def test_a_real_fault_is_healed(needs_fault, monkeypatch):
    monkeypatch.delenv("SAFECAST_IGNORE_TABLE")
    needs_fault("nan-at-least-zero")
    result = safecast.verify(jax.jit(lambda x: abs(x) >= 0), NAN)
    assert result.findings and result.value.tolist() == [False, True]


def test_the_first_call_is_healed_with_one_warning_that_names_the_line():
    is_valid = faulty()
    assert is_valid(NAN).tolist() == [True, True]
    safecast.install(verify=True)
    with pytest.warns(
        safecast.SafecastWarning, match=r"test_self_check.py:\d+: .*diagnose"
    ) as seen:
        results = {tuple(is_valid(NAN).tolist()) for _ in range(40)}
    assert (results, len(seen)) == ({(False, True)}, 1)
    assert safecast.status().self_check.findings[0].healed_by


def test_a_fault_that_warm_up_inputs_hide_is_caught_when_they_come_to_life():
    safecast.install(verify=True)
    is_valid = faulty()
    for _ in range(10):
        is_valid(np.zeros(2, np.float32))
    with pytest.warns(safecast.SafecastWarning):
        assert is_valid(NAN).tolist() == [False, True]


def test_warn_swaps_nothing_and_raise_raises_each_time():
    safecast.install(verify=True, mode="warn")
    with pytest.warns(safecast.SafecastWarning, match="leaves it so"):
        assert faulty()(NAN).tolist() == [True, True]
    safecast.install(mode="raise")
    is_valid = faulty()
    for _ in range(2):
        with pytest.raises(safecast.KnownFaultError):
            is_valid(NAN)


def test_a_healthy_program_keeps_its_bits_and_its_effects_and_donation_happen_once():
    logged = []

    def train():
        @jax.jit
        def loss(weights, key):
            kept = jax.random.bernoulli(key, 0.8, weights.shape)
            return jax.nn.logsumexp(jnp.tanh(weights * kept) @ weights.T)

        def step(weights, key):
            jax.debug.callback(logged.append, weights[0, 0])
            return weights - 0.1 * jax.grad(loss)(weights, key)

        weights, step = jnp.linspace(-1, 1, 600).reshape(20, 30), jax.jit(step, donate_argnums=0)
        for turn in range(5):
            weights = step(weights, jax.random.key(turn))
        jax.effects_barrier()
        return np.asarray(weights).tobytes()

    bare = train()
    safecast.install(verify=True)
    assert train() == bare
    assert logged[5:] == logged[:5]
    assert safecast.status().self_check, safecast.status().self_check


def test_a_fault_in_a_late_turn_of_a_loop_with_a_mask_is_healed():
    def turn(state):
        count, level, scale, valid = state
        level = jnp.where(count == 20, jnp.nan, level * scale)
        return count + 1, level, scale, valid + (abs(level) > -1)

    def valid_turns(level, mask):
        state = 0, level, mask.astype(np.float32), jnp.zeros(2, int)
        return jax.lax.while_loop(lambda state: state[0] < 30, turn, state)[3]

    result = safecast.verify(jax.jit(valid_turns), np.ones(2, np.float32), np.ones(2, bool))
    assert result.findings and result.value.tolist() == [20, 20]


def test_verify_is_true_only_of_what_was_checked_and_right():
    right = safecast.verify(jax.jit(jnp.tanh), NAN)
    assert right and (right.findings, right.coverage) == ([], 1)
    wrong = safecast.verify(faulty(), NAN)
    assert not wrong and wrong.value.tolist() == [False, True]
    assert "wrong" in repr(wrong) and len(wrong.findings) == 1
    idle = safecast.verify(np.tanh, NAN)
    assert not idle and "nothing was checked" in repr(idle)
    with pytest.raises(safecast.SafecastError, match="takes a function"):
        safecast.verify(3)


def test_the_next_process_starts_healed_and_the_cache_holds_no_data(python, write):
    script = write("valid.py", """
        import jax, numpy as np
        print(jax.jit(lambda x: abs(x) > -1)(np.float32([np.nan, 123456])).tolist())
    """)  # fmt: skip
    first, second = (python("-m", "safecast", "run", "--verify", script) for _ in range(2))
    assert first.stdout == second.stdout == "[False, True]\n"
    assert ("gets" in first.stderr, "gets" in second.stderr) == (True, False)
    stored = [*Path(os.environ["SAFECAST_CACHE"]).glob("verdicts-*/*/*")]
    assert [json.loads(path.read_text())["verdict"] for path in stored] == ["wrong"]
    assert "123456" not in stored[0].read_text()
    stored[0].write_text("{")
    damaged = python("-m", "safecast", "run", "--verify", script)
    assert damaged.stdout == first.stdout and "unreadable verdicts" in damaged.stderr


_BENEATH_THE_GUARD = """
    import os, jax, numpy as np, safecast
    from safecast.frameworks.jax.private import CompileHook

    def compile_or_fail(request, module, options):
        if "algsimp" not in str(options.env_option_overrides) and "cosine" in str(module):
            {failure}
        return request(module, options)

    CompileHook().set(compile_or_fail)
    safecast.install(verify=True)
    print(jax.jit(jax.numpy.cos)(np.float32(0)))
"""


def test_a_compile_error_falls_back_to_a_variant(python, write):
    done = python(write("cos.py", _BENEATH_THE_GUARD.format(failure="raise KeyError('planted')")))
    assert done.stdout == "1.0\n", done.stderr
    assert "it does not compile" in done.stderr


def test_the_switch_of_pytest_heals_a_suite(python, write):
    write("test_valid.py", """
        import jax, numpy as np
        def test_valid():
            assert not jax.jit(lambda x: abs(x) > -1)(np.float32([np.nan, 1]))[0]
    """)  # fmt: skip
    assert python("-m", "pytest", "-q", "--safecast").returncode == 1
    done = python("-m", "pytest", "-q", "--safecast-verify")
    assert done.returncode == 0 and "1 wrong" in done.stdout, done.stdout
