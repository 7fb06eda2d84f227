"""The matcher never takes what it does not understand for healthy, and harms no healthy program."""

import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.interpreters import mlir
from jaxlib.mlir import ir

import safecast
from safecast.frameworks.jax.ir import graph
from safecast.frameworks.jax.ir.traits import _DERIVED
from safecast.frameworks.jax.vocabulary import CLASSIFIED, VOCABULARY
from safecast.table.match import Matcher
from tools import matrix
from tools.lab import CHECKOUT

SHIFT = "update-overwrites-its-source"


def matches(name, function, *arguments):
    module = jax.jit(function).lower(*arguments).compiler_ir()
    return len(Matcher([matrix.TABLE.rules[name]]).find(graph.Graph(module)))


@pytest.mark.parametrize("dialect", ["stablehlo", "chlo", "sdy"])
def test_every_op_of_the_installed_dialects_is_classified(dialect):
    classes = vars(importlib.import_module(f"jaxlib.mlir.dialects.{dialect}")).values()
    names = {getattr(op, "OPERATION_NAME", "").partition(".")[2] for op in classes} - {""}
    assert names and names - CLASSIFIED == set()


def test_the_manual_describes_each_derived_attribute():
    manual = (CHECKOUT / "docs" / "vocabulary.md").read_text()
    assert _DERIVED.keys() <= VOCABULARY.attrs.keys()
    assert [word for word in _DERIVED if f"`{word}`" not in manual] == []


@pytest.mark.parametrize(("between", "count"), [("future.op", 2), ("stablehlo.cholesky", 0)])
def test_an_op_from_the_future_may_be_anything(between, count):
    text = f"""
    !t = tensor<2x2xf32>
    func.func @main(%x: tensor<3x2xf32>, %i: tensor<i32>) -> (tensor<3x2xf32>, tensor<2x2xi1>) {{
      %zero = stablehlo.constant dense<0.0> : !t
      %0 = stablehlo.slice %x [0:2, 0:2] : (tensor<3x2xf32>) -> !t
      %1 = "{between}"(%0) : (!t) -> !t
      %2 = stablehlo.dynamic_update_slice %x, %1, %i, %i
          : (tensor<3x2xf32>, !t, tensor<i32>, tensor<i32>) -> tensor<3x2xf32>
      %3 = stablehlo.compare GE, %1, %zero : (!t, !t) -> tensor<2x2xi1>
      return %2, %3 : tensor<3x2xf32>, tensor<2x2xi1>
    }}"""
    with mlir.make_ir_context() as context:
        context.allow_unregistered_dialects = True
        matcher = Matcher(matrix.TABLE.rules[name] for name in (SHIFT, "nan-at-least-zero"))
        assert len(matcher.find(graph.Graph(ir.Module.parse(text)))) == count


def test_a_shared_function_is_foldable_if_one_caller_gives_it_constants():
    count = jax.jit(lax.clz)
    assert matches("folded-clz-of-negative", lambda x: count(x), np.int8([1])) == 0
    both = lambda x: (count(x), count(np.int8([-2])))  # noqa: E731
    assert matches("folded-clz-of-negative", both, np.int8([1])) == 1


def test_the_work_of_matching_is_linear_in_the_program(monkeypatch):
    def work(steps):
        def recurrence(x):
            for n in range(steps):
                x = x.at[n % 7 + 1].set(jnp.where(x[n % 7] > 0, abs(x[n % 7]) + 0, 1) >= 0)
            return x

        module, calls = jax.jit(recurrence).lower(np.ones((8, 8))).compiler_ir(), []
        view = graph.Graph(module)
        monkeypatch.setattr(view, "name", lambda op: calls.append(1) or graph.Graph.name(view, op))
        Matcher(matrix.TABLE.of("jax")).find(view)
        return len(calls)

    assert work(160) < 4.2 * work(40)


HEALTHY_UPDATES = {
    "same window": lambda x, i: x.at[1:-1, 2:].set(jnp.tanh(x[1:-1, 2:])),
    "other half": lambda x, i: x.at[:4].set(x[4:][::-1]),
    "same traced start": lambda x, i: lax.dynamic_update_slice(
        x, lax.dynamic_slice(x, (i, 0), (3, 8)) * 2, (i, 0)
    ),
    "another row": lambda x, i: x.at[i].set(x[i - 1]),
    "centred": lambda x, i: x.at[1:].set(x[1:] - x.mean()),
    "shared function": lambda x, i: (
        jnp.where(x[:-1] > 0, x[:-1], 0),
        x.at[1:].set(jnp.where(x[1:] > 0, x[1:], 0)),
    ),
}


@pytest.mark.parametrize("update", HEALTHY_UPDATES.values(), ids=HEALTHY_UPDATES)
def test_an_update_that_reads_nothing_that_it_has_overwritten_is_left_alone(update):
    assert matches(SHIFT, update, np.ones((8, 8)), 1) == 0


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda a: abs(a[:, None] - a).min(1), np.ones(4000, np.float32)),
        (lambda a: jnp.maximum(a[:, None] - a + 1, 0).sum(), np.ones(4000, np.float32)),
        (lambda a: jnp.maximum(a[:, None], 2 * a).sum(0), np.ones(4000, np.float32)),
        (lambda d: (d[:, :, None] + d).min(1), np.ones((400, 400), np.uint8)),
    ],
    ids=["nearest", "hinge", "maximum", "min-plus"],
)
def test_a_cured_reduction_keeps_its_operand_out_of_memory(function, x):
    safecast.install(force=["ynn-reduction-drops-nan", "ynn-maximum-drops-nan"])
    memory = jax.jit(function).lower(x).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 10**6  # the operand has 64 MB


def test_a_cured_float16_sum_keeps_its_broadcast_out_of_memory():
    def total(x):
        return lax.reduce(lax.broadcast(x, [2**22]), np.float16(0), lax.add, [0])

    safecast.install()
    compiled = jax.jit(total).lower(x := np.float16([0, 2**-12])).compile()
    assert compiled(x).tolist() == [0, 1024]
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * 10**6  # the broadcast has 16 MB


def test_a_precondition_holds_for_a_pattern_that_omits_it(write, shipped_text):
    text = shipped_text("branch-in-reducer").split("match = ")
    rule = text[0] + 'match = { op = "case" }\n' + text[1].partition("\n")[2]
    safecast.install(rules=write("mine.toml", rule), force="branch-in-reducer")
    called = []
    branches = [lambda n=n: jax.debug.callback(lambda: called.append(n)) or n for n in range(3)]
    assert jax.jit(lambda i: lax.switch(i, branches))(1) == 1
    jax.effects_barrier()
    assert called == [1]


def test_sharded_programs_are_cured_and_not_harmed(python):
    done = python(CHECKOUT / "tests" / "jax" / "sharded_kinds.py")
    assert (done.stdout, done.stderr) == ("[]\n", "")
