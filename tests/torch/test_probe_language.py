"""A probe's text can compute with tensors, and do nothing else."""

import pytest

import safecast

torch = pytest.importorskip("torch", reason="torch is not installed")
from safecast.frameworks.torch.guard import probe_language  # noqa: E402
from safecast.frameworks.torch.guard.probe import run_probe  # noqa: E402


@pytest.mark.parametrize(
    "text",
    [
        "load('file')",
        "from_file('file')",
        "torch.save(x, 'file')",
        "x.numpy()",
        "x.apply_(x)",
        "x.__class__",
        "x.storage().share_memory_()",
        "__import__('os')",
        "import os",
        "[y for y in x]",
        "(lambda: x)()",
        "ones(**x)",
        "f'{x}'",
        "x +",
    ],
)
@pytest.mark.parametrize("read", [probe_language.run, probe_language.trace], ids=["run", "traced"])
def test_text_cannot_reach_beyond_tensors(read, text):
    with pytest.raises(safecast.SafecastError, match="probe"):
        read(text, {"x": torch.ones(2)})


def test_text_means_what_it_does_in_python():
    text = """
        x[1:] = x[:-1].clone() * -2
        where(x < 0, x, inf).to(dtype=float64), x[None, ::2].sum()
    """
    for values in (
        probe_language.run(text, {"x": torch.tensor([1.0, 2.0, 3.0])}),
        probe_language.trace(text, ["x"])(torch.tensor([1.0, 2.0, 3.0])),
    ):
        assert [value.tolist() for value in values] == [[float("inf"), -2, -4], -3]


def test_probe_says_what_is_wrong():
    probe = {"inputs": ["x = tensor([1.0, 2.0])"], "program": "x * x", "compiled": False}
    assert run_probe({**probe, "expect": "tensor([1, 4])"}) is None
    assert run_probe({**probe, "expect": "tensor([1, 5])"}) == "got 4.0 where 5.0 is right"
    assert "does not hold" in run_probe({**probe, "holds": "result == x"})


@pytest.mark.parametrize("probe", [{}, {"op": "convolution"}, {"program": "1", "compiled": False}])
def test_incomplete_probe_is_refused(probe):
    with pytest.raises(safecast.SafecastError, match="a probe"):
        run_probe(probe)
