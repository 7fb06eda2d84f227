import contextlib

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax
from jax.interpreters import mlir
from jaxlib.mlir import ir

import safecast
from safecast import table
from safecast.frameworks.jax.guard import probe
from safecast.frameworks.jax.guard.remedies.rewrite import REWRITES, rewrite
from safecast.frameworks.jax.ir.graph import Graph, uncured_matches
from safecast.sandbox import CallFailed, Sandbox
from safecast.table.match import Matcher
from tests.jax import kinds
from tools import matrix

RULES = {rule.id: rule for rule in matrix.TABLE.of("jax")}
ALL_RULES = Matcher(RULES.values())
REWRITING = [name for name, rule in RULES.items() if rule.remedy.name in REWRITES]


def cure(module):
    return rewrite(module, ALL_RULES, uncured_matches(Graph(module), ALL_RULES))[0]


def test_each_faults_whole_kind_is_cured():
    assert not all(kinds.is_right(name) for name in kinds.KINDS if name.startswith("abs "))
    safecast.install()
    assert [name for name in kinds.KINDS if not kinds.is_right(name)] == []


@pytest.mark.skipif(jax.__version__ != "0.10.2", reason="the count is of jax 0.10.2")
def test_most_members_of_the_kinds_are_wrong_unguarded():
    """135 of 203 with AVX2."""
    right = 0
    with Sandbox({"SAFECAST_DISABLE": "1"}, kinds.__name__) as sandbox:
        for name in kinds.KINDS:
            with contextlib.suppress(CallFailed):
                right += sandbox.call(kinds.is_right, name, timeout=120)
    assert 0 < right < len(kinds.KINDS) * 0.4


def test_all_rewrites_at_once_keep_the_answers():
    safecast.install(force=REWRITING)
    assert [name for name in kinds.KINDS if not kinds.is_right(name)] == []


def test_guarding_twice_equals_guarding_once():
    modules = [
        jax.jit(f).lower(*arguments).compiler_ir() for f, arguments, _ in kinds.KINDS.values()
    ]
    with mlir.make_ir_context():
        modules += [ir.Module.parse(p["program"]) for rule in RULES.values() for p in rule.probes]
    for module in modules:
        once = cure(module)
        assert str(cure(once)) == str(once)


def nearest_bfloat16(n):
    """Of an integer, with ties to even, in integer arithmetic."""
    unit = 2 ** max(abs(n).bit_length() - 8, 0)
    quotient, rest = divmod(n, unit)
    return (quotient + (2 * rest > unit or (2 * rest == unit and quotient % 2))) * unit


@pytest.mark.parametrize("rule", ["sve-bf16-convert", "apple-vm-bf16-convert"])
@pytest.mark.parametrize("dtype", [np.int16, np.int32, np.uint32, np.int64, np.uint64])
def test_integers_round_once_on_the_way_to_bfloat16(x64, rule, dtype):
    limits = np.iinfo(dtype)
    ties = [
        sign * odd << shift for sign in (1, -1) for odd in (257, 259, 511) for shift in range(56)
    ]
    numbers = [n + nudge for n in ties for nudge in (-1, 0, 1)] + [limits.min, limits.max, 0]
    numbers = [n for n in numbers if limits.min <= n <= limits.max]
    safecast.install(force=rule)
    got = jnp.asarray(np.array(numbers, dtype)).astype(jnp.bfloat16)
    assert [int(x) for x in np.asarray(got).astype(float)] == list(map(nearest_bfloat16, numbers))


def test_bfloat16_by_bits_rounds_every_tie_and_special_value():
    upper = np.arange(2**16, dtype=np.uint32)[:, None] << 16
    x = (upper | np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])).view(np.float32)
    safecast.install(force="sve-bf16-arithmetic")
    got = np.asarray(jnp.asarray(x).astype(jnp.bfloat16))
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(got.astype("f4"), x.astype(ml_dtypes.bfloat16).astype("f4"))


def test_bfloat16_by_bits_handles_ops_with_regions():
    def program(x):
        pooled = lax.reduce_window(x, -jnp.inf, lax.max, (2,), (2,), "VALID")
        return jnp.sort(x).at[jnp.argmax(x)].add(pooled[1]) + jnp.cumsum(x) * jnp.arange(
            4, dtype=x.dtype
        )

    safecast.install(force="sve-bf16-arithmetic")
    assert jax.jit(program)(jnp.array([3, 1, 4, 2], jnp.bfloat16)).tolist() == [1, 6, 23, 34]


@pytest.mark.parametrize("name", ["e4m3fnuz", "e4m3b11fnuz", "e5m2fnuz", "e8m0fnu"])
def test_next_after_is_the_neighbour_for_every_pair(name):
    values = np.arange(256, dtype=np.uint8).view(getattr(ml_dtypes, f"float8_{name}"))
    numbers = values.astype(np.float64)
    ladder = np.sort(numbers[~np.isnan(numbers)])
    start, goal = np.meshgrid(numbers, numbers)
    rung = np.searchsorted(ladder, start) + np.nan_to_num(np.sign(goal - start)).astype(int)
    right = np.where(np.isnan(start + goal), np.nan, ladder[rung.clip(0, 254)])
    safecast.install()
    got = lax.nextafter(*np.meshgrid(values, values))
    np.testing.assert_array_equal(np.asarray(got).astype(np.float64), right)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_widening_keeps_every_8_bit_result(write, shipped_text, dtype):
    def program(x, y):
        shifts = lax.shift_left, lax.shift_right_arithmetic, lax.shift_right_logical
        binary = (lax.add, lax.mul, lax.div, lax.rem, lax.max, lax.lt, *shifts)
        unary = lax.neg, lax.sign, lax.clz, lax.population_count, lax.bitwise_not
        return [op(x, y) for op in binary] + [op(x) for op in unary]

    pairs = np.meshgrid(*[np.arange(256).astype(dtype)] * 2)
    plain = jax.jit(program)(*pairs)
    text = shipped_text("e3m4-sqrt-rounds-twice").replace(
        '"sqrt", dtype = "float8_e3m4"', '"elementwise"'
    )
    safecast.install(exact=True, rules=write("all.toml", text))
    np.testing.assert_array_equal(jax.jit(program)(*pairs), plain)
    assert "e3m4-sqrt-rounds-twice" in [status.id for status in safecast.status() if status.fired]


def test_bfloat16_by_bits_leaves_next_after_its_own_neighbours():
    safecast.install(force="sve-bf16-arithmetic")
    assert lax.nextafter(jnp.bfloat16(1), jnp.bfloat16(2)) == 1 + 2**-7


def test_cures_hold_when_the_program_is_split_over_devices(python):
    code = """
import jax, numpy as np, safecast
from jax.sharding import Mesh, NamedSharding, PartitionSpec
safecast.install()
rows = NamedSharding(Mesh(jax.devices(), ["d"]), PartitionSpec("d"))
x = jax.device_put(np.float32([np.nan, 1, 2, 3]), rows)
print(*jax.jit(lambda x: (abs(x) >= 0, x.at[2:].set(x[1:-1])[None]))(x))
"""
    done = python("-c", code, JAX_NUM_CPU_DEVICES="2")
    assert (done.stdout, done.stderr) == ("[False  True  True  True] [[nan  1.  1.  2.]]\n", "")


def row_by_row(x):
    return lax.fori_loop(1, len(x), lambda i, x: x.at[i].set(x[i - 1] * 2), x)[None]


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (row_by_row, np.ones((8, 8))),
        (lambda x: x.at[1:].set(jnp.ones(7))[None], np.ones(8)),
        (lambda x: (x + x).max(), np.ones(4095, np.int8)),
        (lambda x: x + x, np.ones(4096, np.int8)),
        (lambda x: x >= 0, np.ones(8)),
        (lambda x: x / 3, np.ones(8)),
    ],
    ids=["whole rows", "foreign update", "short", "no reduction", "plain compare", "plain divide"],
)
def test_a_near_miss_fires_no_rule(function, x):
    safecast.install()
    jax.jit(function)(x)
    assert [status.id for status in safecast.status() if status.fired] == []


def test_a_malformed_probe_is_the_rules_mistake_and_no_fault():
    with pytest.raises(safecast.SafecastError, match="not a StableHLO program"):
        probe.signature("func.func @other() { return }")


def test_a_newer_jaxlib_keeps_the_open_rules():
    facts = table.Facts("99.0.0", "x86_64", "linux", frozenset())
    assert table.why_unaffected(RULES["nan-at-least-zero"], facts) is None
    assert table.why_unaffected(RULES["nested-slices-unclamped"], facts)
