"""Every road to the compiler is guarded, and what matches no rule is not touched."""

import inspect
import logging
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax
from jax._src import compiler
from jax.sharding import Mesh, PartitionSpec
from jaxlib.mlir import ir

import safecast
from safecast.frameworks.jax.guard import hook
from tools.lab import CHECKOUT

RULE = "nan-at-least-zero"
LIBRARY = "xla_cpu_experimental_ynn_fusion_type"
DOT, CONVOLUTION, REDUCE = (
    f"LIBRARY_FUSION_TYPE_{use}" for use in ("INDIVIDUAL_DOT", "INDIVIDUAL_CONVOLUTION", "REDUCE")
)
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

    def spy(backend, *rest, **keywords):
        given = inspect.signature(original).bind_partial(backend, *rest, **keywords).arguments
        seen.append((given["computation"], given["compile_options"]))
        return original(backend, *rest, **keywords) if backend.platform == "cpu" else None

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
    client = types.SimpleNamespace(platform=platform)
    compiler.compile_or_get_cached(client, module, compile_options=options)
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
    monkeypatch.setattr(hook.RuleRewriter, "_cure", lambda *_: 1 / 0)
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


def test_a_site_may_be_allowed_and_the_next_one_still_raises():
    def twice(x):
        first = abs(x) >= 0  # safecast: allow nan-at-least-zero
        return first, jnp.exp(x) >= 0  # safecast: allow another-rule

    safecast.install(mode="raise")
    assert jax.jit(lambda x: twice(x)[0])(X).tolist() == [False, True]
    with pytest.raises(safecast.KnownFaultError, match=f":{twice.__code__.co_firstlineno + 2}: "):
        jax.jit(twice)(X)


def test_a_fault_inside_a_library_is_reported_at_the_users_line(python, write):
    library = write("site-packages/library.py", "check = lambda x: abs(x) >= 0").parent
    script = write("mine.py", "import jax, library\njax.jit(library.check)(1.0)")
    path = f"{CHECKOUT}:{library}"
    done = python("-m", "safecast", "run", script, PYTHONPATH=path, SAFECAST_MODE="warn")
    assert f"mine.py:2: known compiler fault {RULE}" in done.stderr


def test_a_rule_may_refuse_a_program(write, shipped_text):
    refusal = '{ name = "refuse", advice = "Use isnan." }'
    text = shipped_text(RULE).replace('"disguise-operands"', refusal)
    safecast.install(rules=write("mine.toml", text))
    with pytest.raises(safecast.KnownFaultError, match=WHERE + ".*Use isnan"):
        jax.jit(is_number)(X)


def test_a_cure_that_does_not_compile_warns_and_lets_the_program_run(monkeypatch):
    def call_nothing(site):
        name = ir.StringAttr.get("nothing")
        site.map_results(lambda _, x: site.create("custom_call", x.type, x, call_target_name=name))

    monkeypatch.setattr(
        "safecast.frameworks.jax.guard.remedies.barriers.disguise_operands", call_nothing
    )
    safecast.install()
    with pytest.warns(safecast.SafecastWarning, match=f"NOT guarding a program against {RULE}"):
        assert jax.jit(is_number)(X)[1] == 1


@pytest.mark.parametrize(
    ("mine", "users", "merged"),
    [
        (f"{DOT},{REDUCE}", None, DOT),
        (f"{DOT},{REDUCE}", CONVOLUTION, ""),
        (f"{DOT},{CONVOLUTION}", f"{DOT},{REDUCE}", DOT),
    ],
)
def test_library_uses_are_those_that_all_allow(write, shipped_text, compiles, mine, users, merged):
    def rule(name, uses):
        remedy = f'{{ name = "compile-options", options = {{ {LIBRARY} = "{uses}" }} }}'
        text = shipped_text(RULE).replace('"disguise-operands"', remedy).replace(RULE, name)
        return write(f"{name}.toml", text)

    safecast.install(rules=[rule("rule-one", mine), rule("rule-two", f"{DOT},{CONVOLUTION}")])
    jax.jit(is_number).lower(X).compile({LIBRARY: users} if users else None)
    assert dict(compiles[-1][1].env_option_overrides) == {LIBRARY: merged}


def test_an_option_of_the_users_is_never_overwritten(write, shipped_text, compiles):
    option = "xla_cpu_enable_fast_min_max"
    remedy = f'{{ name = "compile-options", options = {{ {option} = false }} }}'
    safecast.install(
        rules=write("mine.toml", shipped_text(RULE).replace('"disguise-operands"', remedy))
    )
    with pytest.warns(safecast.SafecastWarning, match=f"against {RULE}: it needs {option}=False"):
        jax.jit(is_number).lower(X).compile({option: True})
    assert dict(compiles[-1][1].env_option_overrides) == {option: True}


def test_the_hook_finds_its_arguments_in_any_order_and_under_any_name(monkeypatch):
    seen = []
    monkeypatch.setattr(compiler, "compile_or_get_cached", lambda a, b, c, d: seen.append(d))
    safecast.install()
    module = jax.jit(is_number).lower(X).compiler_ir()
    options = compiler.get_compile_options(1, 1)
    compiler.compile_or_get_cached(options, [], d=module, c=jax.devices()[0].client)
    safecast.uninstall()
    assert "safecast.cured_by" in str(seen[0])


def test_flags_are_read_from_a_file_and_as_the_backend_found_them(python, write):
    code = """
import os, safecast; safecast.install()
import jax; jax.devices(); os.environ["XLA_FLAGS"] = ""
from safecast.frameworks.jax.facts import xla_flag
print(xla_flag("xla_cpu_max_isa"))
"""
    flags = write("flags.txt", "--xla_cpu_enable_fast_min_max=false\n--xla_cpu_max_isa=AVX\n")
    assert python("-c", code, XLA_FLAGS=str(flags)).stdout == "AVX\n"


def test_every_rule_holds_within_every_construct(python):
    done = python(Path(__file__).with_name("every_route.py"))
    assert (done.returncode, done.stdout) == (0, "True []\n"), done.stderr[-2000:]


def test_a_folder_outside_ascii_keeps_its_name_and_its_allowed_lines(python, write):
    text = """
        import jax, safecast
        safecast.install(mode="raise")
        print(jax.jit(lambda x: abs(x) >= 0)(float("nan")))  # safecast: allow
        jax.jit(lambda x: x * x >= 0)(1.0)
        """
    script = write('josé 100%41 "a"\\b/model.py', text)
    done = python(script)
    assert done.stdout == "False\n"
    assert f"{script}:5: known compiler fault" in done.stderr
