"""Shifts past the width of int8. With SAFECAST_DISABLE=1, TVM and NumPy disagree."""

import numpy as np
import tvm
from tvm import te, topi

import safecast

safecast.install()

values = np.ones(6, np.int8)
amounts = np.array([6, 7, 8, 33, 64, -128], np.int8)

a, b = (te.placeholder(values.shape, "int8", name) for name in "ab")
kernel = tvm.compile(te.create_prim_func([a, b, topi.left_shift(a, b)]), "llvm")
result = tvm.runtime.empty(values.shape, "int8")
kernel(tvm.runtime.tensor(values), tvm.runtime.tensor(amounts), result)

print("NumPy:", (values << amounts).tolist())
print("TVM:  ", result.numpy().tolist())
