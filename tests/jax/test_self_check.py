"""The self-check on JAX, with no rule at all: on a real fault, and on planted ones."""

import gc
import gzip
import json
import os
import runpy
import sys
import time
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import safecast
from safecast.self_check.budget import BUDGET

NAN = np.float32([np.nan, 1])


@pytest.fixture(autouse=True)
def planted(monkeypatch):
    BUDGET._start_anew()
    monkeypatch.setenv("SAFECAST_IGNORE_TABLE", "1")
    monkeypatch.setenv("PYTHONPATH", str(folder := Path(__file__).parents[1] / "planting"))
    (hook,) = runpy.run_path(str(folder / "sitecustomize.py"))["HOOKS"]
    yield
    safecast.uninstall()
    hook.clear()


def faulty():
    """The planted fault takes it for true, even of NaN."""
    return jax.jit(lambda x: abs(x) > -1)


def test_a_chaotic_loop_from_round_numbers_is_undecided_without_a_child(by_default, monkeypatch):
    def step(v, _):
        x, y, z = v
        return v + 0.01 * jnp.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z]), None

    monkeypatch.delattr("safecast.sandbox.Sandbox._start")
    safecast.install()
    jax.jit(lambda v: jax.lax.scan(step, v, length=20000)[0])(np.ones(3, np.float32))
    checks = safecast.status().self_check
    assert checks or "undecided: rounding moves result 0 too far" in repr(checks)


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
    stored = [*Path(os.environ["SAFECAST_CACHE"]).glob("verdicts-*/*")]
    assert [json.loads(path.read_text())[1]["verdict"] for path in stored] == ["wrong"]
    assert "123456" not in stored[0].read_text()
    stored[0].write_text(stored[0].read_text().replace("no simplifier", "no libraries"))
    damaged = python("-m", "safecast", "run", "--verify", script)
    assert damaged.stdout == first.stdout and "gets" in damaged.stderr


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
    assert python("-m", "pytest", "-q", "--safecast", SAFECAST_VERIFY="0").returncode == 1
    for switch, variable in (("--safecast", ""), ("--safecast-verify", "0")):
        done = python("-m", "pytest", "-q", switch, SAFECAST_VERIFY=variable)
        assert done.returncode == 0 and "1 wrong" in done.stdout, done.stdout


def warmed_up(function):
    for n in range(200):
        function(np.float32([n + 1, -2]))
    return function


def python_calls(function, monkeypatch):
    """How many of 20 calls leave C++."""
    runner, seen = jax._src.interpreters.pxla.ExecuteReplicated, []
    with monkeypatch.context() as patch:
        original = runner.__call__
        patch.setattr(runner, "__call__", lambda *given: seen.append(1) or original(*given))
        [function(NAN[::-1]) for _ in range(20)]
    return len(seen)


@pytest.mark.parametrize("is_ahead_of_time", [False, True])
def test_a_fault_that_only_late_data_shows_is_healed_for_every_caller(is_ahead_of_time):
    safecast.install(verify=True, check_budget=0.5)
    is_valid = warmed_up(faulty().lower(NAN).compile() if is_ahead_of_time else faulty())
    on_device, end = jnp.asarray(NAN), time.monotonic() + 120
    with pytest.warns(
        safecast.SafecastWarning, match=r"calls since the check at .* went unchecked"
    ):
        while is_valid(on_device).tolist()[0] and time.monotonic() < end:
            pass
    assert {tuple(is_valid(x).tolist()) for x in [NAN, on_device] * 30} == {(False, True)}
    assert "of at least" in repr(safecast.status().self_check)


def test_calls_regain_the_fast_path_and_a_budget_of_0_ends_the_checks(monkeypatch):
    safecast.install(verify=True, check_budget=0)
    function = jax.jit(jnp.tanh)
    function(NAN)
    assert python_calls(function, monkeypatch) == 20
    time.sleep(0.3)  # C++ is made to ask again only so often
    assert python_calls(warmed_up(function), monkeypatch) == 0
    assert safecast.status().self_check.to_json()["checked_calls"] == 6


def test_the_next_process_checks_its_first_call_or_says_that_it_remembers():
    safecast.install(verify=True)
    warmed_up(faulty())
    safecast.uninstall()
    safecast.install(verify=True, check_budget=0)
    assert faulty()(NAN).tolist() == [True, True]
    result = safecast.status().self_check
    assert not result
    assert repr(result) == "programs: 1 remembered; coverage 0%; 0 of at least 1 calls checked"
    safecast.uninstall()
    BUDGET._start_anew()
    safecast.install(verify=True, check_budget=0.9)
    time.sleep(2)
    with pytest.warns(safecast.SafecastWarning):
        assert faulty()(NAN).tolist() == [False, True]


def test_switching_it_off_keeps_heals_and_findings(monkeypatch):
    monkeypatch.setenv("SAFECAST_CACHE", "/dev/null/none")
    safecast.install(verify=True)
    is_valid = faulty()
    with pytest.warns(safecast.SafecastWarning, match="the compiler gets") as seen:
        is_valid(NAN)
    safecast.install(verify=False)
    assert {tuple(is_valid(NAN).tolist()) for _ in range(50)} == {(False, True)}
    result = safecast.status().self_check
    assert (len(seen), len(result.findings), result.to_json()["checked_calls"]) == (1, 1, 1)
    assert os.environ["SAFECAST_VERIFY"] == "0"


def test_a_heal_keeps_a_false_mask_at_zero():
    def both(p, x):
        return (p * jnp.log(p) * (p > 0)).sum(), abs(x) > -1

    safecast.install(verify=True)
    function = jax.jit(both)
    with pytest.warns(safecast.SafecastWarning):
        function(np.float32([0.2, 0.8]), NAN)
    for _ in range(5):
        entropy, is_valid = function(np.float32([0, 1]), NAN)
        assert (entropy.item(), is_valid.tolist()) == (0, [False, True])


@pytest.mark.parametrize(
    ("function", "x", "words"),
    [
        (lambda y: 1 / (y + 0.0), [-0.0, 1], "sign of a zero"),
        (lambda y: jnp.arctan2(y + 0.0, -1), [-0.0, 1], "sign of a zero"),
        (lambda y: jnp.where(abs(y - y) > -1, 1, jnp.nan), [np.inf, 1], "NaN or inf for a number"),
    ],
)
def test_what_a_program_may_lean_on_is_reported_and_left(function, x, words):
    bare = np.asarray(jax.jit(function)(np.float32(x)))
    result = safecast.verify(jax.jit(function), np.float32(x))
    assert np.asarray(result.value).tobytes() == bare.tobytes()
    assert not result.findings and (result or words in repr(result)), result


def test_a_buffer_callback_runs_once_and_counts_as_unchecked():
    from jax.experimental.buffer_callback import buffer_callback

    def twice(context, out, x):
        calls.append(1)
        np.asarray(out)[...] = 2 * np.asarray(x)

    calls, shape = [], jax.ShapeDtypeStruct((2,), np.float32)
    result = safecast.verify(jax.jit(buffer_callback(twice, shape)), np.float32([1, 2]))
    assert (result.value.tolist(), calls) == ([2, 4], [1])
    assert "unchecked" in repr(result)


_NO_COMPILE_WORKS = """
    import jax, numpy as np, safecast
    from jax.experimental.serialize_executable import deserialize_and_load, serialize
    from safecast.frameworks.jax.run.variants import INTERPRETED
    from safecast.self_check.cache import CachedVerdict, VerdictCache
    from safecast.self_check.schedule import Progress

    VerdictCache.read = lambda _: (CachedVerdict("wrong", INTERPRETED.name, {fault!r}), Progress())
    safecast.install(verify=True)
    x = np.float32([1, 2])
    compiled = jax.jit(lambda x: x + 1).lower(x).compile()
    safecast.uninstall()
    print(compiled(x), compiled(x))
    print(deserialize_and_load(*serialize(compiled))(x))
"""


@pytest.mark.parametrize(("fault", "saved"), [("wrong result", "[2. 3.]\n"), ("crash", "")])
def test_no_stand_in_for_an_interpreted_program_escapes(python, write, fault, saved):
    done = python(write("save.py", _NO_COMPILE_WORKS.format(fault=fault)))
    assert done.stdout == "[2. 3.] [2. 3.]\n" + saved, done.stderr
    assert saved or "does not support serialization" in done.stderr


def test_a_plain_install_heals_the_first_call_and_children_check_too(by_default, python):
    safecast.install()
    with pytest.warns(safecast.SafecastWarning):
        assert faulty()(NAN).tolist() == [False, True]
    script = "import jax, numpy; print(jax.jit(lambda x: abs(x) > -1)(numpy.float32('nan')))"
    path = {"PYTHONPATH": os.pathsep.join([os.environ["PYTHONPATH"], *sys.path])}
    assert python("-c", script, **path).stdout == "False\n"
    safecast.install(verify=False)
    assert python("-c", script, **path).stdout == "True\n"


def test_the_first_call_that_is_not_finite_is_healed_in_that_call(by_default):
    safecast.install(check_budget=0.5)
    function = warmed_up(jax.jit(lambda x: jnp.where(abs(x) > -1, x, 0)))
    with pytest.warns(safecast.SafecastWarning):
        assert function(NAN).tolist() == [0, 1]


def test_a_half_type_loosens_only_the_outputs_that_it_feeds():
    def both(x, w):
        return (abs(x) > -1).astype(np.float32).mean(), jnp.sin(w.astype(jnp.bfloat16))

    result = safecast.verify(jax.jit(both), np.float32([np.nan, *range(127)]), NAN[1:])
    assert result.findings and result.value[0] == 127 / 128


def test_an_output_of_pure_noise_is_named_and_the_others_are_judged():
    def gradients(x, bias):
        def loss(x, bias):
            return jnp.sin(jax.nn.standardize(x * x + bias, 0)).sum()

        by_x, by_bias = jax.grad(loss, (0, 1))(x, bias)
        return by_x, jnp.sign(by_bias), x + 1

    x = np.random.default_rng(0).normal(size=(999, 300)).astype(np.float32)
    result = safecast.verify(jax.jit(gradients), x, x[0])
    assert "result 1" in repr(result) and "2 of its 3 outputs are right" in repr(result)
    assert result.coverage == pytest.approx(2 / 3)


def test_an_exact_quotient_has_no_excuse_at_a_threshold():
    x = np.arange(64, dtype=np.float32) * 7
    assert safecast.verify(jax.jit(lambda x: jnp.ceil(x / 7)), x).value.tolist() == list(range(64))


def test_a_large_program_is_held_to_numpy_without_a_second_compile(by_default, monkeypatch):
    from benchmarks.measuring import cnn, transformer

    monkeypatch.setattr("safecast.frameworks.jax.run.call_judge._LEAST_NUMPY_SECONDS", 600)
    programs = transformer(jnp.float32, 1), cnn(jnp.float32)
    safecast.install()
    monkeypatch.setattr("safecast.frameworks.jax.run.variants.Variant.compile", None)
    for function, arguments in programs:
        jax.jit(function)(*arguments)
    assert safecast.status().self_check.headline() == "programs: 2 right; coverage 100%"


def test_a_call_that_is_not_checked_does_not_wait_for_its_results(by_default):
    safecast.install(check_budget=1e-6)
    function = jax.jit(lambda x: jax.lax.fori_loop(0, 30, lambda _, x: jnp.tanh(x @ x), x))
    x = jnp.eye(600)
    results = [function(x).is_ready() for _ in range(4) if function(x).block_until_ready().size]
    assert not all(results)


_LOOP_IN_REDUCER = """
    import jax, numpy as np, safecast

    def larger(a, b):
        return jax.lax.while_loop(lambda c: c[0] < c[1], lambda c: (c[1], c[1]), (a, b))[0]

    safecast.install()
    x = np.arange(6, dtype=np.uint8).reshape(6, 1)
    print(jax.jit(lambda x: jax.lax.reduce(x, np.uint8(0), larger, (1,)))(x).tolist())
"""


def test_a_program_whose_plain_variant_aborts_the_compiler_runs_as_ever(by_default, python, write):
    done = python(write("reducer.py", _LOOP_IN_REDUCER))
    assert done.stdout == "[0, 1, 2, 3, 4, 5]\n", done.stderr


@pytest.mark.parametrize("size", [3, 2**19])
def test_a_check_keeps_no_buffer_from_being_donated(by_default, size):
    safecast.install()
    gc.disable()
    try:
        x = jnp.sin(jnp.ones(size))
        jnp.cos(x)
        jax.jit(lambda x: x + 1, donate_argnums=0)(x).block_until_ready()
    finally:
        gc.enable()
    assert x.is_deleted()


BF16, E3M4 = jnp.bfloat16, getattr(jnp, "float8_e3m4", jnp.float16)
SHARED_BY_ALL_COMPILES = {
    "a conversion that rounds twice": (lambda x: x.astype(BF16), np.int32([33685505]), [33816576]),
    "a root that rounds twice": (jnp.sqrt, np.array([0.96875], E3M4), [0.96875]),
    "an op that no other judge knows": (jnp.abs, np.complex64([complex("inf+nanj")]), [np.inf]),
    "a function between its poles": (
        lambda x: jax.lax.polygamma(1.0, x).round(1),
        np.float32([-16.5]),
        [9.8],
    ),
    "a rounding that is left out": (
        lambda x: (x - x.astype(BF16).astype(x.dtype)).sum(keepdims=True),
        np.full(4096, 1 + 2**-12, np.float32),
        [1],
    ),
}


@pytest.mark.parametrize("name", SHARED_BY_ALL_COMPILES)
def test_an_op_with_one_right_answer_gets_it(name):
    function, x, right = SHARED_BY_ALL_COMPILES[name]
    if np.allclose(np.float64(jax.jit(function)(x)), right, 1e-3):
        pytest.skip("this release is right")
    result = safecast.verify(jax.jit(function), x)
    assert result.findings and np.allclose(np.float64(result.value), right, 1e-3)


@pytest.mark.parametrize(
    "step",
    [
        "guard.hook.RuleRewriter._cure",
        "run.executors.Executors.usual",
        "run.call_judge.CallJudge._by_bounds",
    ],
)
def test_a_timeout_reaches_the_program_and_blames_nobody(
    step, by_default, timeout_signal, monkeypatch
):
    safecast.install()
    with monkeypatch.context() as patch, pytest.raises(TimeoutError):
        patch.setattr(f"safecast.frameworks.jax.{step}", timeout_signal)
        jax.jit(lambda x: x + 1)(NAN)
    assert not safecast.status().self_check.findings


@pytest.mark.skipif(not hasattr(jax, "no_tracing"), reason="this release lacks it")
def test_no_tracing_refuses_only_a_trace_or_a_compile(by_default):
    safecast.install()
    double, x = jax.jit(lambda x: x * 2), jnp.arange(3)
    committed = jax.device_put(x, jax.devices()[0])
    double(x)
    with jax.no_tracing():
        assert all(double(x).tolist() == [0, 2, 4] for _ in range(50))
        for other in (NAN, committed):
            with pytest.raises(RuntimeError, match="no_tracing"):
                double(other)


def test_a_profile_holds_no_op_of_a_check_and_a_fault_is_still_healed(
    by_default, tmp_path, monkeypatch
):
    monkeypatch.setattr("safecast.frameworks.jax.run.call_judge._LEAST_NUMPY_SECONDS", -600)
    x = np.float32([np.nan, *range(2**19)])

    def sorts_in_profile(name):
        ordered = jax.jit(lambda x: jnp.sort(x))
        with jax.profiler.trace(str(tmp_path / name)):
            for _ in range(5):
                ordered(x).block_until_ready()
        (path,) = (tmp_path / name).rglob("*.trace.json.gz")
        events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
        return sum(event.get("name", "").startswith("sort") for event in events)

    bare = sorts_in_profile("bare")
    safecast.install(verify=True)
    assert sorts_in_profile("checked") == bare > 0
    assert safecast.status().self_check
    with jax.profiler.trace(str(tmp_path)), pytest.warns(safecast.SafecastWarning):
        assert not np.asarray(faulty()(x))[0]


def test_a_loop_that_grows_long_gets_an_optimised_reference(by_default, monkeypatch):
    from safecast.frameworks.jax.run.executors import Executors

    def noting(executors, variant, compile=Executors.for_comparing):
        optimised.append(variant.is_optimised)
        return compile(executors, variant)

    optimised = []
    monkeypatch.setattr(Executors, "for_comparing", noting)
    monkeypatch.setattr(Executors, "can_interpret", False)
    monkeypatch.setattr("safecast.frameworks.jax.run.executors._UNOPTIMISED", 0)
    safecast.install(check_budget=0.9)
    halved = jax.jit(lambda x: jax.lax.while_loop(lambda x: x > 1, lambda x: x / 2, x))
    assert halved(np.float32(0)) == 0
    monkeypatch.setattr("safecast.frameworks.jax.run.executors._UNOPTIMISED", 1e9)
    assert halved(np.float32(2**90)) == 1
    assert optimised[0] < optimised[-1] and safecast.status().self_check


def test_a_scripted_clock_is_left_to_the_program(by_default):
    safecast.install()
    with mock.patch("time.perf_counter", side_effect=[0, 5]):
        start, _ = time.perf_counter(), jax.jit(lambda x: x + 1)(NAN)
        assert time.perf_counter() - start == 5


@pytest.mark.parametrize(("plain", "is_convicted"), [([1, 2], True), ([1, np.inf], False)])
def test_a_lost_number_convicts_only_if_the_plain_run_loses_none(plain, is_convicted):
    from safecast.frameworks.jax.run.plain_run import PlainRun

    run = PlainRun(lambda _: [np.float32(plain)], [np.float32([3e38])], list, False)
    run.open = [0]
    assert (run.lost_number([np.float32([np.nan, plain[1]])]) is not None) == is_convicted
