"""Each JAX remedy's run time, beside the unguarded program and what users do without safecast.

    python -m benchmarks.remedies [remedy ...]

A row's rule is forced on, so a release without the fault still shows the cost. An alternative
counts only if it gives the guarded program's result, on inputs that meet the fault.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import lax

from benchmarks.measuring import compiled, fired, guarded, interleaved, ratio

Function = Callable[..., Any]

NO_YNNPACK = {"xla_cpu_experimental_ynn_fusion_type": ""}
NO_SIMPLIFIER = {"xla_disable_hlo_passes": "algsimp"}


@dataclass(frozen=True)
class Case:
    remedy: str
    rule: str
    function: Function
    inputs: Callable[[int], list[Any]]
    flag: dict[str, str] | None = None
    by_hand: dict[str, Function] = field(default_factory=dict)
    unguarded_runs: bool = True


def tiled(values: list[float], dtype: Any, *shape: int) -> Any:
    return np.resize(np.array(values).astype(dtype), shape)


def rows(n: int, dtype: Any = np.float32, first: float = 1) -> Any:
    return tiled([first, *range(-3, 4), 2], dtype, n // 100, 100)


def window(x: Any, padding: Any = "VALID", **options: Any) -> Any:
    return lax.reduce_window(x, 0.0, lax.add, (2, 1), (2, 1), padding, **options)


def convolve(x: Any, kernel: Any, padding: Any) -> Any:
    return lax.conv_general_dilated(
        x, kernel, (1, 1), padding, None, None, ("NHWC", "HWIO", "NHWC")
    )


def nested_slice(x: Any, i: Any, j: Any) -> Any:
    return lax.dynamic_slice(lax.dynamic_slice(x, [i], [len(x) // 2]), [j], [len(x) // 4])


def dot_into_int32(x: Any, y: Any) -> Any:
    return lax.dot(x, y, preferred_element_type=np.int32)


def scatter_one(x: Any, i: Any) -> Any:
    return lax.scatter_add(x, i, jnp.ones(1), lax.ScatterDimensionNumbers((), (0,), (0,)))


def add_by_switch(a: Any, b: Any) -> Any:
    return lax.switch(b, [lambda: a + b, lambda: b + a, lambda: a - (-b)])


def after_dead_loop(x: Any) -> Any:
    def body(state: Any) -> Any:
        lax.while_loop(lambda i: i < 2, lambda i: i + 1, 0)
        return state[0] + 1, state[1] * 2

    return lax.while_loop(lambda state: state[0] < 3, body, (0, x))[1]


def halve_in_loop(x: Any, turns: Any) -> Any:
    def body(_: Any, state: Any) -> Any:
        return state[0] / 2, state[0].astype(ml_dtypes.float8_e4m3fnuz)

    return lax.fori_loop(0, turns, body, (x, jnp.zeros_like(x, ml_dtypes.float8_e4m3fnuz)))[1]


# fmt: off
CASES = [
    Case("widen", "ynn-8-bit-saturates", lambda x, y: (x + y).max(1),
         lambda n: [rows(n, np.int8, 120), rows(n, np.int8, 90)], NO_YNNPACK),
    Case("widen-to-bytes", "sub-byte-dot", dot_into_int32,
         lambda n: [rows(n, ml_dtypes.int4), tiled([1, 2, 3], ml_dtypes.int4, 100, 16)], None,
         {"f32": lambda x, y: (x.astype("f4") @ y.astype("f4")).astype(np.int32)}, False),
    Case("widen-indices", "scatter-narrow-index", scatter_one,
         lambda n: [np.zeros(n, np.float32), np.array([[200]], np.uint8)], None,
         {"int32": lambda x, i: scatter_one(x, i.astype(np.int32))}),
    Case("convert-through-float32", "integer-to-narrow-float-rounds-twice",
         lambda x: x.astype(jnp.bfloat16), lambda n: [rows(n, np.int32, 2**25 + 2**17 + 1)]),
    Case("bfloat16-by-bits", "sve-bf16-arithmetic", lambda x: x * x,
         lambda n: [rows(n, jnp.bfloat16)]),
    Case("next-after-by-bits", "e8m0-next-after-direction", lax.nextafter,
         lambda n: [tiled([0.25, 4], ml_dtypes.float8_e8m0fnu, n),
                    tiled([8], ml_dtypes.float8_e8m0fnu, n)]),
    Case("unsigned-underflow", "e4m3b11-underflows-to-nan",
         lambda x: x.astype(ml_dtypes.float8_e4m3b11fnuz), lambda n: [rows(n, first=-1e-5)]),
    Case("keep-nan", "ynn-reduction-drops-nan", lambda x: x.max(1),
         lambda n: [rows(n, first=np.nan)], NO_YNNPACK),
    Case("keep-nan, short rows", "ynn-reduction-drops-nan", lambda x: x.max(1),
         lambda n: [rows(n, first=np.nan).reshape(-1, 4)], NO_YNNPACK),
    Case("keep-nan, columns", "ynn-reduction-drops-nan", lambda x: x.max(0),
         lambda n: [rows(n, first=np.nan).reshape(25, -1)], NO_YNNPACK),
    Case("keep-nan, ReLU", "ynn-maximum-drops-nan", lambda x: jnp.maximum(x, 0).sum(1),
         lambda n: [rows(n, first=np.nan)], NO_YNNPACK),
    Case("isolate", "ynn-zero-sign", lambda x: (1 / -x).min(1), lambda n: [rows(n)], NO_YNNPACK),
    Case("disguise-operands", "nan-at-least-zero", lambda x: jnp.abs(x) >= 0,
         lambda n: [rows(n, first=np.nan)], NO_SIMPLIFIER),
    Case("operand-barrier", "crop-merged-into-window",
         lambda x: window(lax.pad(x, 0.0, [(-2, 0, 0), (0, 0, 1)]), [(1, 0), (0, 0)]),
         lambda n: [rows(n).reshape(-1, 1)], NO_SIMPLIFIER),
    Case("operand-fence", "padded-window-as-broadcast",
         lambda x: lax.reduce_window(lax.pad(x, 0.0, [(0, 0, 0), (1, 1, 0)]), 0.0, lax.add,
                                     (1, 2), (1, 1), [(0, 0), (1, 1)]),
         lambda n: [rows(n).reshape(-1, 1)], NO_SIMPLIFIER),
    Case("result-barrier", "overflow-taken-as-non-negative", lambda x: jnp.abs(x * x),
         lambda n: [rows(n, np.int32, 50000)], NO_SIMPLIFIER),
    Case("disguise-reducer", "ynn-dot-last-rows", lambda m, x: jnp.square(m @ x.T).sum(0),
         lambda n: [np.eye(3, dtype=np.float32), tiled([1, 2, 3, 4], np.float32, n // 3, 3)],
         NO_YNNPACK),
    Case("disguise-reducer, rank 7", "ynn-high-rank-product-sum", lambda x, y: (x * y).sum(3),
         lambda n: [rows(n).reshape(-1, 1, 2, 2, 5, 5, 5)] * 2, NO_YNNPACK, {}, False),
    Case("update-from-memory", "update-overwrites-its-source",
         lambda x: x.at[1:].set(x[:-1])[None], lambda n: [rows(n)], NO_SIMPLIFIER),
    Case("clamp-starts", "nested-slices-unclamped", nested_slice,
         lambda n: [rows(n).ravel(), 0, n], NO_SIMPLIFIER),
    Case("pad-before-window", "unit-window-crop",
         lambda x: lax.reduce_window(x, 0.0, lax.add, (1, 1), (1, 1), [(0, 0), (-1, 0)]),
         lambda n: [rows(n)], NO_SIMPLIFIER, {}, False),
    Case("compile-options", "ynn-window-base-dilation",
         lambda x: window(x, base_dilation=(1, 2)), lambda n: [rows(n)], NO_YNNPACK),
    Case("disable-passes", "tiny-floats-in-small-loop", halve_in_loop,  # n elements in all
         lambda n: [tiled([-1e-30, 1], np.float32, 10), n // 10],
         {"xla_disable_hlo_passes": "small-while-loop-hoisting"}),
    Case("crop-before-convolving", "convolution-negative-padding",
         lambda x, k: convolve(x, k, [(0, 0), (-1, 1)]),
         lambda n: [tiled([1, 2, 3], np.float32, 1, n // 80, 10, 8), np.ones((1, 1, 8, 8), "f4")],
         None, {"slice": lambda x, k: convolve(x[:, :, 1:], k, [(0, 0), (0, 1)])}),
    Case("branches-to-select", "branch-in-reducer", lambda x: lax.reduce(x, 0, add_by_switch, (1,)),
         lambda n: [rows(n, np.int32)], None, {"sum": lambda x: x.sum(1)}, False),
    Case("remove-dead-loop", "dead-inner-loop", after_dead_loop, lambda n: [rows(n)]),
    Case("(no rule matches)", "nan-at-least-zero", lambda x: jnp.tanh(x) * 2, lambda n: [rows(n)]),
]
# fmt: on


def measure(case: Case, size: int) -> str:
    arguments = jax.device_put(case.inputs(size))
    with guarded(force=case.rule):
        programs = {"guarded": compiled(case.function, arguments)}
        has_fired = case.rule in fired()
    if case.unguarded_runs:
        programs["unguarded"] = compiled(case.function, arguments)
    if case.flag:
        programs["flag"] = compiled(case.function, arguments, case.flag)
    programs.update({name: compiled(f, arguments) for name, f in case.by_hand.items()})
    results = {name: np.asarray(p(*arguments)).astype(np.float64) for name, p in programs.items()}
    times = interleaved({n: functools.partial(p, *arguments) for n, p in programs.items()}, 0.7)
    columns = [
        f"{ratio(times['guarded'], times[name]):.2f}x {name}"
        + ("" if np.array_equal(results[name], results["guarded"], equal_nan=True) else " (wrong)")
        for name in list(programs)[1:]
    ]
    return ", ".join(columns) + ("" if has_fired else "; did not fire")


def main(chosen: list[str]) -> None:
    print(f"jax {jax.__version__}: guarded time over that of each other program")
    for case in CASES:
        if not chosen or case.remedy.partition(",")[0] in chosen:
            for size in (10**3, 10**6, 10**7):
                print(f"{case.remedy:24} {size:.0e}  {measure(case, size)}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
