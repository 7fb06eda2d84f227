"""What the guard costs a kernel that does nothing but shift: guarded time over unguarded.

python tools/lab.py native apache-tvm==0.27.0.post1 -- benchmarks/tvm_shifts.py
"""

import numpy as np
import tvm
from tvm import te, tirx

import safecast

SIZES = (4096, 2**22)  # within the cache, where the arithmetic shows, and beyond it
DTYPES = [f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")]
OPS = (tirx.shift_left, tirx.shift_right)
ROUNDS = 15


def build_both(op, dtype, size, target, constant=None):
    a, b = (te.placeholder((size,), dtype, name) for name in "ab")
    out = te.compute((size,), lambda i: op(a[i], tirx.const(constant, dtype) if constant else b[i]))
    function = te.create_prim_func([a, b, out])
    unguarded = tirx.build(function, target)
    safecast.install()
    guarded = tirx.build(function, target)
    safecast.uninstall()
    return unguarded, guarded


def ratio(op, dtype, size, target):
    data = np.random.default_rng(0).integers(0, 8, size).astype(dtype)
    tensors = [tvm.runtime.tensor(data) for _ in range(3)]
    calls = 2**18 // size + 1
    timers = [
        kernel.time_evaluator("main", tvm.cpu(), number=calls)
        for kernel in build_both(op, dtype, size, target)
    ]
    unguarded, guarded = np.min([[t(*tensors).min for t in timers] for _ in range(ROUNDS)], axis=0)
    return guarded / unguarded


def main():
    this_cpu = tvm.target.codegen.llvm_get_system_cpu()
    print(f"{'':40}", *(f"{dtype:>6}" for dtype in DTYPES))
    for name, target in (("llvm", "llvm"), (this_cpu, {"kind": "llvm", "mcpu": this_cpu})):
        for size in SIZES:
            for op in OPS:
                ratios = (f"{ratio(op, dtype, size, target):6.2f}" for dtype in DTYPES)
                print(f"{f'{name}, {size} elements, {op.__name__}':40}", *ratios, flush=True)
    kernels = [build_both(op, dtype, 4096, "llvm", constant=3) for op in OPS for dtype in DTYPES]
    same = sum(a.inspect_source("ll") == b.inspect_source("ll") for a, b in kernels)
    print(f"constant amounts: {same} of {len(kernels)} kernels have identical LLVM code")


if __name__ == "__main__":
    main()
