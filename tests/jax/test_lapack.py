"""Calls of LAPACK are held to their residuals, and healed by the routines of double precision."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.lax import linalg

import safecast
from safecast.frameworks.jax.run.judge import lapack

pytestmark = [
    pytest.mark.usefixtures("by_default"),
    pytest.mark.skipif(jax.__version_info__ < (0, 6), reason="its routines have other signatures"),
]


def normal(*shape, dtype=np.float32):
    parts = np.random.default_rng(0).normal(size=(2, *shape))
    return (parts[0] + 1j * parts[1] if dtype is np.complex64 else parts[0]).astype(dtype)


def adjoint(x):
    return x.conj().swapaxes(-1, -2)


ROUTINES = {
    "lu": linalg.lu,
    "cholesky": lambda a: linalg.cholesky(a @ adjoint(a) + np.eye(5, dtype=a.dtype)),
    "qr": lambda a: linalg.qr(a[..., :3]),
    "pivoted qr": lambda a: linalg.qr(a, pivoting=True),
    "svd": lambda a: linalg.svd(a[..., :3, :]),
    "singular values": lambda a: linalg.svd(a, compute_uv=False),
    "eigh": lambda a: linalg.eigh(a, lower=False),
    "eig": linalg.eig,
    "schur": linalg.schur,
    "triangular": lambda a: linalg.triangular_solve(a, a, transpose_a=True, conjugate_a=True),
    "in a loop": lambda a: jax.lax.fori_loop(0, 3, lambda _, x: jnp.linalg.inv(x), a),
}


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
@pytest.mark.parametrize("name", ROUTINES)
def test_a_routine_is_right_and_a_spoilt_result_would_show(name, dtype, monkeypatch):
    examine, spoilt = lapack.examine, []

    def also_spoilt(op, given, results, run_alone):
        position = {"gesdd": 1, "geev": -2}.get(lapack.routine_of(op)[1:], 0)
        results_off = [x * 1.1 + 0.1 if x is results[position] else x for x in results]
        spoilt.append(examine(op, given, results_off, run_alone).verdict.is_wrong)
        return examine(op, given, results, run_alone)

    monkeypatch.setattr(lapack, "examine", also_spoilt)
    result = safecast.verify(jax.jit(ROUTINES[name]), normal(2, 5, 5, dtype=dtype))
    counts = result.to_json()
    assert result and counts["kernel_right"] and not counts["kernel_unchecked"], result
    assert spoilt and all(spoilt)


@pytest.fixture
def large_pivot():
    """Its reciprocal is flushed to zero."""
    a = np.float32([[2e38, 1e38], [1e38, 3e38]])
    if linalg.lu(a)[0][1, 0]:
        pytest.skip("this LAPACK divides by its pivots")
    return a


def test_a_real_fault_is_healed_from_the_first_call(large_pivot):
    safecast.install()
    with pytest.warns(safecast.SafecastWarning, match="sgetrf leaves a residual.*in float64"):
        results = [linalg.lu(large_pivot)[0][1] for _ in range(6)]
    np.testing.assert_allclose(results, [[0.5, 2.5e38]] * 6, 1e-6)


def test_what_cannot_be_checked_is_named_and_nothing_is_swapped():
    def run():
        linalg.hessenberg(normal(4, 4))
        jax.scipy.linalg.solve_triangular(np.zeros((3, 3), np.float32), np.ones(3, np.float32))
        return linalg.cholesky(-np.eye(3, dtype=np.float32))

    result = safecast.verify(run)
    assert not result.findings and np.isnan(result.value[0, 0])
    assert all(
        f"LAPACK's {name}: unchecked" in str(result) for name in ("sgehrd", "spotrf", "strsm")
    )


def test_verify_finds_it_too(python, write, large_pivot):
    program = f"import jax, numpy as np; jax.lax.linalg.lu(np.float32({large_pivot.tolist()}))"
    done = python("-m", "safecast", "verify", "--json", write("pivot.py", program))
    (finding,) = json.loads(done.stdout)["findings"]
    assert done.returncode == 1 and "sgetrf" in " ".join(finding["ops"])
