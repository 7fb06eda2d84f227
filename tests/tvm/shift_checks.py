"""Checks that need TVM. test_tvm.py runs them with each release, in one process."""

import logging
import shutil

import numpy as np
import pytest
import tvm
from tvm import relax, te, tirx, topi
from tvm.script import tirx as T
from tvm.tirx import build as build_imported_early

import safecast
from safecast import host
from safecast.adapter import adapters, vocabularies
from safecast.table import load

RULE = "tvm-shift-out-of-range"
OPS = ("left_shift", "right_shift")
DTYPES = [f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")]


@pytest.fixture(autouse=True)
def guarded():
    safecast.install()
    yield
    safecast.uninstall()


def fired():
    return next(status.fired for status in safecast.status() if status.id == RULE)


def pairs(dtype):
    """Every value and amount for 8 bits; else edge values by each amount near any width."""
    limits = np.iinfo(dtype)
    if limits.bits == 8:
        values = amounts = np.arange(256).astype(dtype)
    else:
        edges = np.array([limits.min, limits.min + 1, limits.max - 1, limits.max], dtype)
        values = np.append(edges, np.array([0, 1, -1, 0x5A5A]).astype(dtype))
        powers = [(1 << bit) + 1 for bit in range(3, 63)]
        amounts = np.append(edges, np.array([*range(-96, 96), *powers]).astype(dtype))
    return [grid.ravel() for grid in np.meshgrid(values, amounts)]


def elementwise(compute, *arrays):
    inputs = [te.placeholder(a.shape, str(a.dtype), f"input{n}") for n, a in enumerate(arrays)]
    output = te.compute(arrays[0].shape, lambda i: compute(i, *(x[i] for x in inputs)), name="out")
    return te.create_prim_func([*inputs, output])


def with_topi(op, values):
    a, b = (te.placeholder(values.shape, str(values.dtype), name) for name in "ab")
    return te.create_prim_func([a, b, getattr(topi, op)(a, b)])


def run(kernel, *arrays):
    """The output comes last, and is like the first input."""
    tensors = [tvm.runtime.tensor(a) for a in (*arrays, np.full_like(arrays[0], 99))]
    kernel(*tensors)
    return tensors[-1].numpy()


def code(function):
    return tirx.build(function, "llvm").inspect_source("ll")


def relax_module(op, values, amounts, constant):
    builder = relax.BlockBuilder()
    describe = getattr(relax, "TensorStructInfo", None) or relax.TensorType
    variables = [relax.Var(name, describe(values.shape, str(values.dtype))) for name in "ab"]
    operands = [relax.const(values), relax.const(amounts)] if constant else variables
    with builder.function("main", variables):
        with builder.dataflow():
            result = builder.emit_output(getattr(relax.op, op)(*operands))
        builder.emit_func_output(result)
    return builder.get()


def test_probes_fail_unguarded_and_pass_guarded():
    probes = load(vocabularies()).rules[RULE].probes
    run_probe = adapters()["tvm"].probes().run_probe
    assert [run_probe(probe) for probe in probes] == [None] * 3
    safecast.uninstall()
    assert all(run_probe(probe).startswith("got ") for probe in probes)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_te_shift_agrees_with_numpy(op, dtype):
    values, amounts = pairs(dtype)
    got = run(tvm.compile(with_topi(op, values), "llvm"), values, amounts)
    np.testing.assert_array_equal(got, getattr(np, op)(values, amounts))


@pytest.mark.parametrize("dtype", DTYPES)
def test_tvmscript_scalar_vectorised_and_vector_shifts_agree_with_numpy(dtype):
    values, amounts = pairs(dtype)
    n = len(values)

    @T.prim_func(s_tir=True)
    def shifts(a: T.Buffer((n,), dtype), b: T.Buffer((n,), dtype), out: T.Buffer((6, n), dtype)):
        for i in range(n):
            out[0, i] = a[i] << b[i]
            out[1, i] = a[i] >> b[i]
        for i in range(n // 8):
            for j in T.vectorized(8):
                out[2, i * 8 + j] = a[i * 8 + j] << b[i * 8 + j]
                out[3, i * 8 + j] = a[i * 8 + j] >> b[i * 8 + j]
            out[4, T.ramp(i * 8, 1, 8)] = a[T.ramp(i * 8, 1, 8)] << b[T.ramp(i * 8, 1, 8)]
            out[5, T.ramp(i * 8, 1, 8)] = a[T.ramp(i * 8, 1, 8)] >> b[T.ramp(i * 8, 1, 8)]

    tensors = [tvm.runtime.tensor(a) for a in (values, amounts, np.ones((6, n), dtype))]
    tvm.compile(shifts, "llvm")(*tensors)
    np.testing.assert_array_equal(tensors[-1].numpy(), [values << amounts, values >> amounts] * 3)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("constant", [False, True], ids=["run", "folded"])
def test_relax_shift_agrees_with_numpy(op, constant):
    values, amounts = pairs("int8")
    module = relax_module(op, values, amounts, constant)
    if constant:
        module = relax.transform.FoldConstant()(relax.transform.LegalizeOps()(module))
        assert "call_tir" not in module["main"].script()
    machine = relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())
    got = machine["main"](tvm.runtime.tensor(values), tvm.runtime.tensor(amounts)).numpy()
    np.testing.assert_array_equal(got, getattr(np, op)(values, amounts))


@pytest.mark.parametrize("dtype", ["int8", "uint16", "uint32", "uint64"])
@pytest.mark.parametrize("amount", [64, 127])
def test_constant_amount_past_the_width_shifts_all_out(dtype, amount):
    values = pairs(dtype)[0][:256]
    by = tirx.const(amount, dtype)
    kernel = tvm.compile(elementwise(lambda _, x: (x << by) + (x >> by), values), "llvm")
    np.testing.assert_array_equal(run(kernel, values), np.where(values < 0, -1, 0))


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_tvm_itself_refuses_such_a_constant_for_its_index_types(dtype):
    with pytest.raises(tvm.error.InternalError, match="Shift amount must be"):
        tirx.Var("x", dtype) << tirx.const(64, dtype)


def test_shift_of_two_constants_shifts_all_out():
    values = np.zeros(4, "int8")
    function = elementwise(
        lambda _, x: x + (T.int8(1) << T.int8(9)) + (T.int8(-8) >> T.int8(-1)), values
    )
    assert run(tvm.compile(function, "llvm"), values).tolist() == [-1] * 4


def test_unrolled_loop_is_folded_to_numpys_values():
    @T.prim_func(s_tir=True)
    def unrolled(a: T.Buffer((80,), "int32"), out: T.Buffer((80,), "int32")):
        for i in T.unroll(80):
            out[i] = (a[i] << i) ^ (T.int32(-1000) >> i)

    values, amounts = np.full(80, 3, "int32"), np.arange(80, dtype="int32")
    want = (values << amounts) ^ (np.int32(-1000) >> amounts)
    np.testing.assert_array_equal(run(tvm.compile(unrolled, "llvm"), values), want)


def test_int64_shift_by_the_loop_index_keeps_its_width():
    values = np.full(100, -3, "int64")
    kernel = tvm.compile(elementwise(lambda i, x: x << i, values), "llvm")
    np.testing.assert_array_equal(run(kernel, values), values << np.arange(100))


def test_shift_inside_an_amount_is_guarded_too():
    values, amounts = pairs("uint8")
    kernel = tvm.compile(elementwise(lambda _, x, n: x << (x >> n), values, amounts), "llvm")
    np.testing.assert_array_equal(run(kernel, values, amounts), values << (values >> amounts))


def test_amount_that_is_in_range_only_if_it_does_not_wrap_is_guarded():
    values, amounts = pairs("int8")

    def compute(_, x, n):
        return x << tirx.Min((n & T.int8(127)) + T.int8(1), T.int8(7))

    got = run(tvm.compile(elementwise(compute, values, amounts), "llvm"), values, amounts)
    assert fired() == 1
    np.testing.assert_array_equal(got, values << np.minimum((amounts & 127) + np.int8(1), 7))


def test_amount_with_an_effect_is_evaluated_once():
    calls = []
    tvm.register_global_func("next_amount", lambda: calls.append(1) or 40, override=True)

    @T.prim_func(s_tir=True)
    def shift(a: T.Buffer((1,), "int32"), out: T.Buffer((1,), "int32")):
        out[0] = a[0] << T.call_packed("next_amount")

    assert run(tvm.compile(shift, "llvm"), np.ones(1, "int32")).tolist() == [0]
    assert calls == [1]


def test_buffer_whose_size_is_a_shift_still_builds():
    @T.prim_func(s_tir=True)
    def fill(n: T.int32, handle: T.handle):
        out = T.match_buffer(handle, (1 << n,), "int32")
        for i in range(1 << n):
            out[i] = i >> n - 1

    out = tvm.runtime.tensor(np.full(4, 9, "int32"))
    tvm.compile(fill, "llvm")(2, out)
    assert out.numpy().tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize(
    "compute",
    [
        pytest.param(lambda i, x, n: (x << 31) + (x >> 3), id="constant"),
        pytest.param(lambda i, x, n: x >> i, id="loop index"),
        pytest.param(lambda i, x, n: x >> (i // 4 * 4), id="index arithmetic"),
        pytest.param(lambda i, x, n: x >> (n % 8 * 4), id="unpacking"),
        pytest.param(lambda i, x, n: x << (n & 31), id="mask"),
        pytest.param(lambda i, x, n: x << tirx.Max(tirx.Min(n, 31), 0), id="clamp"),
        pytest.param(lambda i, x, n: x << tirx.Select(n > 0, 1, 2), id="choice"),
        pytest.param(
            lambda i, x, n: x << (n.astype("uint8") >> T.uint8(3)).astype("int32"), id="narrow"
        ),
    ],
)
def test_amount_provably_in_range_leaves_the_code_identical(compute):
    function = elementwise(compute, np.zeros(32, "int32"), np.zeros(32, "int32"))
    guarded = code(function)
    assert fired() == 0
    safecast.uninstall()
    assert guarded == code(function)


@pytest.mark.parametrize(
    "amount",
    [lambda i, n: i + 1, lambda i, n: i - 1, lambda i, n: n % 33, lambda i, n: tirx.truncmod(n, 8)],
)
def test_amount_just_out_of_range_is_guarded(amount):
    zeros = np.zeros(32, "int32")
    code(elementwise(lambda i, x, n: x << amount(i, n), zeros, zeros))
    assert fired() == 1


@pytest.mark.parametrize(
    "build",
    [
        build_imported_early,
        lambda function, target: tirx.build(function, target, pipeline=None),
        lambda function, target: tvm.get_global_func("tirx.build")(function, target),
    ],
    ids=["imported early", "target's pipeline", "from C++"],
)
def test_each_road_to_the_compiler_is_guarded(build):
    values, amounts = pairs("int8")
    with tvm.transform.PassContext(opt_level=0):
        kernel = build(with_topi("left_shift", values), "llvm")
    np.testing.assert_array_equal(run(kernel, values, amounts), values << amounts)


@pytest.mark.skipif(not shutil.which("g++"), reason="the C target needs g++")
def test_c_target_is_wrong_unguarded_and_right_guarded():
    values, amounts = pairs("int32")
    function = with_topi("left_shift", values)
    got = run(tvm.compile(function, "c").jit(), values, amounts)
    np.testing.assert_array_equal(got, values << amounts)
    safecast.uninstall()
    assert (run(tvm.compile(function, "c").jit(), values, amounts) != got).any()


def test_users_module_is_not_changed():
    module = tvm.IRModule({"main": with_topi("left_shift", np.zeros(4, "int8"))})
    before = module.script()
    tvm.compile(module, "llvm")
    assert (fired(), module.script()) == (1, before)


def test_modes_name_the_rule_and_the_users_line(caplog):
    function = with_topi("left_shift", np.zeros(4, "int8"))
    said = rf"shift_checks.py:\d+: known compiler fault {RULE}"
    with caplog.at_level(logging.INFO, "safecast"):
        cured = code(function)
    assert RULE in caplog.text
    safecast.install(mode="raise")
    with pytest.raises(safecast.KnownFaultError, match=said):
        code(function)
    safecast.install(mode="warn")
    with pytest.warns(safecast.SafecastWarning, match=said):
        warned = code(function)
    safecast.uninstall()
    assert warned == code(function) != cured


def test_disabled_rule_leaves_tvm_unwrapped():
    safecast.install(disable=RULE)
    assert tirx.get_tir_pipeline is tirx.compilation_pipeline.get_tir_pipeline


def test_facts_hold_the_llvm_version():
    facts = adapters()["tvm"].describe(host.detect(), tvm.__version__)
    assert facts.details["LLVM"] == "22"
