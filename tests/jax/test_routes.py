"""Every road to the compiler is guarded, and what matches no rule is not touched."""

import logging
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax
from jax._src import compiler
from jax.sharding import Mesh, PartitionSpec

import safecast
from safecast.frameworks.jax import hook

RULE = "nan-at-least-zero"
X = np.array([np.nan, -2], np.float32)


def is_number(x):
    return jnp.where(jnp.abs(x) >= 0, 1.0, 0.0)


def fired(rule=RULE):
    return next(status.fired for status in safecast.status() if status.id == rule)


def on_one_device(x):
    mesh, spec = Mesh(jax.devices()[:1], ["d"]), PartitionSpec("d")
    return jax.jit(jax.shard_map(is_number, mesh=mesh, in_specs=spec, out_specs=spec))(x)


def exported(x):
    (length,) = export.symbolic_shape("n")
    program = export.export(jax.jit(is_number))(jax.ShapeDtypeStruct((length,), x.dtype))
    return program.call(x)


ROUTES = {
    "jit": jax.jit(is_number),
    "across calls": jax.jit(lambda x: jax.jit(lambda y: y >= 0)(jax.jit(jnp.abs)(x))),
    "grad": lambda x: jax.jit(jax.grad(lambda w: (w * is_number(x_of(w, x))).sum()))(jnp.ones(2)),
    "vmap": jax.jit(jax.vmap(is_number)),
    "scan": lambda x: lax.scan(lambda _, row: (None, is_number(row)), None, jnp.stack([x, x]))[1][
        0
    ],
    "cond": lambda x: lax.cond(True, is_number, jnp.zeros_like, x),
    "shard_map": on_one_device,
    "ahead of time": lambda x: jax.jit(is_number).lower(x).compile()(x),
    "export": exported,
}


def x_of(weights, x):
    return lax.stop_gradient(weights) * x


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_a_late_install_cures_each_route_and_uninstall_undoes_it(route):
    np.testing.assert_array_equal(route(X), [1, 1])
    safecast.install()
    np.testing.assert_array_equal(route(X), [0, 1])
    assert fired() == 1
    safecast.uninstall()
    np.testing.assert_array_equal(route(X), [1, 1])


@pytest.mark.parametrize("disable_jit", [False, True])
def test_eager_ops_are_cured(disable_jit):
    safecast.install()
    with jax.disable_jit(disable_jit):
        assert jnp.array([6, -6], jnp.float4_e2m1fn).astype(int).tolist() == [6, -6]


def test_a_cache_filled_by_an_unguarded_run_does_not_serve_the_fault(python, tmp_path):
    code = "import jax; print(jax.jit(lambda x: abs(x) >= 0)(float('nan')))"
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    guard = "import safecast; safecast.install(); "
    outputs = [python("-c", start + code, **cache).stdout for start in ("", guard, guard)]
    assert outputs == ["True\n", "False\n", "False\n"]
    assert len(list((tmp_path / "cache").glob("jit__lambda*-cache"))) == 2


def test_what_users_lower_stays_their_own_program():
    safecast.install()
    lowered = jax.jit(is_number).lower(X)
    before = lowered.as_text()
    lowered.compile()
    assert fired() == 1
    assert lowered.as_text() == before


@pytest.fixture
def compiles(monkeypatch):
    """What reaches JAX's own function, which still runs for the CPU."""
    seen, original = [], compiler.compile_or_get_cached

    def spy(backend, computation, devices, compile_options, *rest, **keywords):
        seen.append((computation, compile_options))
        if backend.platform == "cpu":
            return original(backend, computation, devices, compile_options, *rest, **keywords)
        return None

    monkeypatch.setattr(compiler, "compile_or_get_cached", spy)
    yield seen
    safecast.uninstall()


def test_a_program_that_matches_no_rule_passes_as_the_same_object(compiles):
    safecast.install()
    lowered = jax.jit(lambda x: jnp.tanh(x) + 3).lower(X)
    lowered.compile()
    assert compiles[-1][0] is lowered.compiler_ir()


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_other_platforms_pass_as_the_same_objects(compiles, platform):
    safecast.install()
    module, options = jax.jit(is_number).lower(X).compiler_ir(), object()
    compiler.compile_or_get_cached(types.SimpleNamespace(platform=platform), module, None, options)
    assert compiles == [(module, options)]
    assert fired() == 0


@pytest.mark.parametrize(
    "change", ["del compiler.compile_or_get_cached", "compiler.compile_or_get_cached = lambda a: 0"]
)
def test_a_moved_hook_point_is_announced(python, change):
    done = python(
        "-c",
        f"import safecast; from jax._src import compiler; {change}; safecast.install()\n"
        f"print([s.state for s in safecast.status() if s.id == {RULE!r}])",
    )
    assert "SafecastWarning: safecast is NOT guarding jax" in done.stderr
    assert done.stdout == "['unguarded']\n"


def test_a_bug_in_the_guard_warns_and_lets_the_program_run(monkeypatch):
    monkeypatch.setattr(hook._Shield, "_cure", lambda *_: 1 / 0)
    safecast.install()
    with pytest.warns(safecast.SafecastWarning, match="NOT guarding a program"):
        assert jax.jit(lambda x: x + 1)(1) == 2


def test_an_option_that_this_jaxlib_lacks_warns_and_lets_the_program_run(write, shipped_text):
    text = shipped_text(RULE).replace(
        '"disguise-operands"', '{ name = "compile-options", options = { xla_nothing = true } }'
    )
    safecast.install(rules=write("mine.toml", text))
    with pytest.warns(safecast.SafecastWarning, match="xla_nothing"):
        assert jax.jit(is_number)(X)[1] == 1


def test_disabled_passes_add_to_the_users(write, shipped_text, compiles):
    text = shipped_text(RULE).replace(
        '"disguise-operands"', '{ name = "disable-passes", passes = "algsimp" }'
    )
    safecast.install(rules=write("mine.toml", text))
    program = jax.jit(is_number).lower(X).compile({"xla_disable_hlo_passes": "cse"})
    assert program(X).tolist() == [0, 1]
    assert dict(compiles[-1][1].env_option_overrides) == {"xla_disable_hlo_passes": "algsimp,cse"}


WHERE = rf"test_routes\.py:{is_number.__code__.co_firstlineno + 1}: .*{RULE}"


def test_the_default_mode_only_logs(caplog, capfd):
    safecast.install()
    with caplog.at_level(logging.INFO, "safecast"):
        jax.jit(lambda x: is_number(x))(X)
    assert RULE in caplog.text
    assert capfd.readouterr() == ("", "")


def test_the_warn_mode_names_the_line_and_cures_nothing():
    safecast.install(mode="warn")
    with pytest.warns(safecast.SafecastWarning, match=WHERE):
        assert jax.jit(is_number)(X).tolist() == [1, 1]


def test_the_raise_mode_names_the_line():
    safecast.install(mode="raise")
    with pytest.raises(safecast.KnownFaultError, match=WHERE):
        jax.jit(is_number)(X)


def test_a_fault_without_a_cure_raises_instead_of_aborting():
    safecast.install()
    with pytest.raises(safecast.KnownFaultError, match=r"test_routes\.py:\d+.*lax\.scan"):
        lax.reduce(jnp.array([12, 18]), 0, jnp.gcd, [0])
