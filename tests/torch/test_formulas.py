"""The formulas that stand in for kernels give what the kernels, or exact arithmetic, give."""

import itertools
import math

import numpy as np
import pytest

torch = pytest.importorskip("torch", reason="torch is not installed")
from safecast.frameworks.torch.guard.remedies.formulas import formula_for, rounded  # noqa: E402

SPECIAL = [0.0, 1e-30, 0.1, 0.3, 1.0, 6.0, 7.0, 21.0, 1e6, math.inf, math.nan]


class Unrounded:
    """A half as Inductor holds it."""

    def __init__(self, wide, dtype):
        self.float, self.dtype = lambda: wide, dtype


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_rounding_is_that_of_a_cast_at_every_tie(dtype, monkeypatch):
    upper = np.arange(2**20, dtype=np.uint32)[:, None] << 12
    x = torch.from_numpy((upper | np.uint32([0, 1, 0xFFF])).view(np.float32))
    right = x.to(dtype).float()
    monkeypatch.setattr(torch.Tensor, "to", lambda x, _: x)  # Inductor drops the last cast too
    got = rounded(Unrounded(x, dtype))
    assert torch.equal(got.isnan(), right.isnan())
    assert torch.equal(got.view(torch.int32)[~x.isnan()], right.view(torch.int32)[~x.isnan()])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["floor_divide", "remainder", "fmod"])
def test_division_is_numpys(name, dtype):
    values = [*SPECIAL, *(-x for x in SPECIAL)]
    pairs = [(a, b) for a, b in itertools.product(values, values) if not abs(a) > 1e6 * abs(b) > 0]
    pairs += [(n * 0.1, 0.1) for n in range(-999, 999)]
    if name != "floor_divide":
        pairs += [(float(np.finfo(dtype).max), b) for b in (0.125, 3e-30, -7.0)]
    a, b = np.array(pairs, dtype).T
    op = getattr(torch.ops.aten, name)
    formula = formula_for(op.default if name == "floor_divide" else op.Tensor, torch.tensor(a))
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(
            formula(torch.tensor(a), torch.tensor(b)), getattr(np, name)(a, b)
        )


@pytest.mark.parametrize("name", ["sinh", "cosh"])
def test_a_hyperbolic_function_is_finite_to_its_end(name):
    x = torch.tensor([0.0, 1e-9, -3.0, 710.0, -710.0] * 8, dtype=torch.float64)
    got = formula_for(getattr(torch.ops.aten, name).default, x)(x)
    np.testing.assert_allclose(got, [getattr(math, name)(n) for n in x.tolist()], 1e-14)
