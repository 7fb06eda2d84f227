"""What the guard costs a kernel that does nothing but shift: guarded (floor) over unguarded time.

python tools/lab.py native apache-tvm==0.27.0.post1 -- benchmarks/tvm_shifts.py
"""

import itertools

import numpy as np
import tvm
from tvm import te, tirx

import safecast

# Within the cache, where memory does not hide the arithmetic, and beyond it.
SIZES = (4096, 2**23)
DTYPES = [f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")]
OPS = (tirx.shift_left, tirx.shift_right)


def build_both(op, dtype, target, size, constant=None):
    a, b = (te.placeholder((size,), dtype, name) for name in "ab")
    out = te.compute((size,), lambda i: op(a[i], tirx.const(constant, dtype) if constant else b[i]))
    function = te.create_prim_func([a, b, out])
    unguarded = tirx.build(function, target)
    safecast.install()
    guarded = tirx.build(function, target)
    safecast.uninstall()
    return unguarded, guarded


def build_floor(op, dtype, target, size):
    """The least that any cure adds: one comparison and one choice, of values already loaded."""
    unsigned = f"u{dtype.lstrip('u')}"
    value, amount = tirx.Var("value", dtype), tirx.Var("amount", dtype)
    is_within = amount.astype(unsigned) < tirx.const(8 * np.dtype(dtype).itemsize, unsigned)
    choice = tirx.Select(is_within, op(value, amount), tirx.const(0, dtype))
    a, b = (te.placeholder((size,), dtype, name) for name in "ab")
    out = te.compute((size,), lambda i: tirx.Let(value, a[i], tirx.Let(amount, b[i], choice)))
    return tirx.build(te.create_prim_func([a, b, out]), target)


def ratios(op, dtype, target, size):
    """Half of the amounts are out of range, at random, so that a branch would cost dearly."""
    data = np.random.default_rng(0).integers(0, 16 * np.dtype(dtype).itemsize, size).astype(dtype)
    tensors = [tvm.runtime.tensor(data) for _ in range(3)]
    rounds, calls = (300, 20) if size == SIZES[0] else (10, 1)
    kernels = (*build_both(op, dtype, target, size), build_floor(op, dtype, target, size))
    timers = [kernel.time_evaluator("main", tvm.cpu(), number=calls) for kernel in kernels]
    times = np.min([[t(*tensors).min for t in timers] for _ in range(rounds)], axis=0)
    return f"{times[1] / times[0]:.2f} ({times[2] / times[0]:.2f})"


def main():
    this_cpu = tvm.target.codegen.llvm_get_system_cpu()
    targets = {"llvm": "llvm", this_cpu: {"kind": "llvm", "mcpu": this_cpu}}
    print(f"{'':32}", *(f"{dtype:>11}" for dtype in DTYPES))
    for (name, target), size, op in itertools.product(targets.items(), SIZES, OPS):
        row = (ratios(op, dtype, target, size) for dtype in DTYPES)
        print(f"{f'{name}, {size}, {op.__name__}':32}", *row, flush=True)
    kernels = [
        build_both(op, dtype, "llvm", SIZES[0], constant=3) for op in OPS for dtype in DTYPES
    ]
    same = sum(a.inspect_source("ll") == b.inspect_source("ll") for a, b in kernels)
    print(f"constant amounts: {same} of {len(kernels)} kernels have identical LLVM code")


if __name__ == "__main__":
    main()
