"""Real wheels of other releases, natively and on emulated Arm CPUs."""

import json
import signal

import pytest

from tools.lab import CHECKOUT

pytestmark = pytest.mark.lab

EXAMPLE = CHECKOUT / "examples" / "jax_bfloat16_on_arm.py"
KINDS = CHECKOUT / "tests" / "jax" / "kinds.py"
# Neoverse N1 lacks bfloat16, as the M1 does. With Apple's implementer and part numbers in its ID
# register, LLVM takes it for an M3.
M1_TAKEN_FOR_M3 = {"QEMU_CPU": "neoverse-n1,midr=0x610f0490"}

EVERY_CONVERT = """
import jax, jax.numpy as jnp, numpy as np, safecast
safecast.install()
jax.config.update("jax_enable_x64", True)
bits = [np.arange(n * n).reshape(n, n) % 2 for n in (6, 100)]
dtypes = ["bool", "float16", "float64", *(f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64))]
sources = [x.astype(dtype) for x in bits for dtype in dtypes]
there = jax.jit(lambda xs: [x.astype(jnp.bfloat16) for x in xs])(sources)
back = jax.jit(lambda xs: [x.astype(s.dtype) for x, s in zip(xs, sources)])(there)
print(all(map(np.array_equal, sources, back)), jnp.allclose(there[0], there[0], 1e-5, 1e-5))
"""
SOLVE = """
import json, jax.numpy as jnp, numpy as np, safecast
safecast.install()
jnp.linalg.solve(np.eye(4) + 1, np.arange(4.0)).block_until_ready()
print(json.dumps(safecast.status().self_check.to_json()))
"""


@pytest.mark.parametrize(
    ("release", "version"),
    [("0.4.33", "3.10"), ("0.5.0", "3.12"), ("0.7.0", "3.12")],
)
def test_each_faults_whole_kind_is_cured_on(lab, release, version):
    done = lab("native", f"jax=={release}", python=version).run(KINDS)
    assert (done.stdout, done.stderr) == ("[]\n", "")


def test_a_program_that_solves_is_checked_on_the_oldest_release(lab, by_default):
    done = lab("native", "jax==0.4.30").run("-c", SOLVE)
    results = json.loads(done.stdout)
    assert (results["not_right"], results["coverage"]) == ([], 1), done.stderr
    assert [x["name"] for x in results["gaps"]] == ["LAPACK's sgetrf"]  # it has an older signature


def test_the_sve_abort_is_real(lab):
    done = lab("neoverse-n2", "jax==0.5.0").run(EXAMPLE, env={"SAFECAST_DISABLE": "1"})
    assert done.returncode == -signal.SIGABRT
    assert "Cannot select" in done.stderr


@pytest.mark.parametrize(
    "release",
    ["0.5.0", *(pytest.param(r, marks=pytest.mark.slow) for r in ("0.4.30", "0.4.38", "0.5.3"))],
)
def test_every_bfloat16_convert_is_cured_on_sve(lab, release):
    done = lab("neoverse-n2", f"jax=={release}").run("-c", EVERY_CONVERT)
    assert done.stdout == "True True\n", done.stderr


def test_the_sve_rule_is_inactive_without_sve(lab):
    done = lab("neoverse-n1", "jax==0.5.0").run("-m", "safecast", "doctor", "--json")
    rules = {rule["id"]: rule for rule in json.loads(done.stdout)["rules"]}
    assert rules["sve-bf16-convert"]["state"] == "inactive"
    assert rules["sve-bf16-convert"]["reason"] == "the target lacks svebf16"


@pytest.mark.parametrize(
    "release", ["0.5.0", *(pytest.param(r, marks=pytest.mark.slow) for r in ("0.4.30", "0.4.38"))]
)
def test_the_virtual_m1s_illegal_instruction_is_real_and_cured(lab, release):
    python = lab("neoverse-n1", f"jax=={release}")
    assert python.run("-c", EVERY_CONVERT, env=M1_TAKEN_FOR_M3).returncode == -signal.SIGILL
    forced = {**M1_TAKEN_FOR_M3, "SAFECAST_FORCE": "apple-vm-bf16-convert"}
    assert python.run("-c", EVERY_CONVERT, env=forced).stdout == "True True\n"
