import numpy as np
import pytest
from jax.interpreters import mlir
from jaxlib.mlir import ir

from safecast.frameworks.jax.run.literals import format_dense, numpy_dtype, parse_dense, period


@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3), (3, 67)])
@pytest.mark.parametrize(
    "dtype", ["bool", "int4", "uint8", "int64", "float8_e4m3fn", "bfloat16", "float32", "float64"]
)
def test_an_array_survives_being_printed_by_mlir(dtype, shape):
    numbers = [0, 1, 7, 0, 3] if "float" not in dtype else [-0.0, 0.1, np.nan, -1e-3, 300]
    array = np.resize(np.array(numbers).astype(numpy_dtype(dtype)), shape)
    with mlir.make_ir_context():
        back = parse_dense(str(ir.Attribute.parse(format_dense(array))))
    assert (back.dtype, back.shape, back.tobytes()) == (array.dtype, shape, array.tobytes())


def test_complex_literals_are_pairs():
    text = "dense<[(1.0,-2.0), (0x7F800000,5.0e-01)]> : tensor<2xcomplex<f32>>"
    assert parse_dense(text).tolist() == [1 - 2j, complex(np.inf, 0.5)]


def test_a_period_need_not_divide_the_size():
    assert period(np.resize([4, 5, 6], (4, 2))).tolist() == [4, 5, 6]
    assert period(np.array([1, 1, 1, 2])).tolist() == [1, 1, 1, 2]
