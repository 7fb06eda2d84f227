"""One wrong element is found among many that differ by rounding, wherever it lies."""

import math

import pytest

from safecast.judge import OutputKey

torch = pytest.importorskip("torch", reason="torch is not installed")
from safecast.frameworks.torch.run.comparison import Difference  # noqa: E402
from safecast.frameworks.torch.run.roundings import Rounding  # noqa: E402

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64]


@pytest.mark.parametrize("rounding", [Rounding.ELEMENTWISE, Rounding.SUMS])
@pytest.mark.parametrize("wrong", [0, 5, math.inf, math.nan])
@pytest.mark.parametrize("dtype", DTYPES)
def test_wrong_element_stands_out_from_rounding(dtype, wrong, rounding):
    plain = torch.linspace(1, 2, 300_000).to(dtype)
    plain[:4] = torch.tensor([0, math.inf, -math.inf, math.nan])
    got = plain.clone()
    got[4:] *= 1 + torch.finfo(dtype).eps
    assert not Difference(got, plain, rounding)
    got[-1] = wrong
    difference = Difference(got, plain, rounding)
    assert difference
    difference.allow_for(plain)
    *_, count, _, right = difference.mismatch(OutputKey("result", 0), None)
    assert (count, right) == (1, 2)


def test_small_elements_are_judged_where_float32_cannot_hold_the_noise():
    plain = torch.tensor([3e38, 3e38, 3e38, 1])
    difference = Difference(torch.tensor([3e38, 3e38, 3e38, 2]), plain, Rounding.ELEMENTWISE)
    difference.allow_for(torch.tensor([-3e38, -3e38, -3e38, 1]))
    assert difference


@pytest.mark.parametrize("dtype", DTYPES)
def test_sizes_count_a_lost_number_as_wholly_wrong(dtype):
    def sizes(got, plain):
        return Difference(torch.tensor(got).to(dtype), torch.tensor(plain).to(dtype)).sizes()

    assert sizes([3, 5], [3, 4]) == (1, 5)
    assert sizes([3, math.nan, math.inf], [3, 4, math.inf]) == (4, 5)
