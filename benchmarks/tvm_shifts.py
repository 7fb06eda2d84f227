"""What the guard costs a kernel that does nothing but shift: guarded time over unguarded.

python tools/lab.py native apache-tvm==0.27.0.post1 -- benchmarks/tvm_shifts.py
"""

import numpy as np
import tvm
from tvm import te, tirx

import safecast

SIZE = 4096  # within the cache, so that memory does not hide the arithmetic
DTYPES = [f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")]
OPS = (tirx.shift_left, tirx.shift_right)
ROUNDS = 300


def build_both(op, dtype, target, constant=None):
    a, b = (te.placeholder((SIZE,), dtype, name) for name in "ab")
    out = te.compute((SIZE,), lambda i: op(a[i], tirx.const(constant, dtype) if constant else b[i]))
    function = te.create_prim_func([a, b, out])
    unguarded = tirx.build(function, target)
    safecast.install()
    guarded = tirx.build(function, target)
    safecast.uninstall()
    return unguarded, guarded


def ratio(op, dtype, target):
    data = np.random.default_rng(0).integers(0, 8, SIZE).astype(dtype)
    tensors = [tvm.runtime.tensor(data) for _ in range(3)]
    timers = [
        kernel.time_evaluator("main", tvm.cpu(), number=20)
        for kernel in build_both(op, dtype, target)
    ]
    unguarded, guarded = np.min([[t(*tensors).min for t in timers] for _ in range(ROUNDS)], axis=0)
    return guarded / unguarded


def main():
    this_cpu = tvm.target.codegen.llvm_get_system_cpu()
    print(f"{'':24}", *(f"{dtype:>6}" for dtype in DTYPES))
    for name, target in (("llvm", "llvm"), (this_cpu, {"kind": "llvm", "mcpu": this_cpu})):
        for op in OPS:
            ratios = (f"{ratio(op, dtype, target):6.2f}" for dtype in DTYPES)
            print(f"{name + ', ' + op.__name__:24}", *ratios, flush=True)
    kernels = [build_both(op, dtype, "llvm", constant=3) for op in OPS for dtype in DTYPES]
    same = sum(a.inspect_source("ll") == b.inspect_source("ll") for a, b in kernels)
    print(f"constant amounts: {same} of {len(kernels)} kernels have identical LLVM code")


if __name__ == "__main__":
    main()
