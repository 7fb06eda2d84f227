"""The Arm Compute Library's NaN, on PyTorch's own wheels and an emulated Neoverse N2."""

import json
from pathlib import Path

import pytest

from safecast import table
from safecast.adapter import adapters, vocabularies
from safecast.frameworks.torch.facts import VARIABLES
from safecast.host import Host
from tools.lab import CHECKOUT

HERE = Path(__file__).parent
FAST_MATH = {"DNNL_DEFAULT_FPMATH_MODE": "BF16"}
TOO_LATE = "os.environ['DNNL_DEFAULT_FPMATH_MODE'] = 'BF16'"
GRAVITON = Host("aarch64", "linux", frozenset({"asimd", "sve", "bf16"}))
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def fast_math_off(monkeypatch):
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def run(lab):
    def run_on_arm(release, *arguments, **options):
        done = lab("neoverse-n2", f"torch=={release}", "pytest").run(*arguments, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run_on_arm


def last_json(output):
    return json.loads(output.splitlines()[-1])


@pytest.mark.lab
@pytest.mark.parametrize(
    ("release", "selection"),
    [("2.7.1", "not slow"), pytest.param("2.9.1", "", marks=slow, id="2.9.1-compiled too")],
)
def test_each_road_to_the_faulty_kernel_is_cured(run, release, selection):
    checks = ("-m", "pytest", "-q", "--tb=short", "-m", selection, HERE / "convolution_checks.py")
    assert " passed" in run(release, *checks, env=FAST_MATH, timeout=3600)


@slow
@pytest.mark.lab
@pytest.mark.parametrize("release", ["2.7.1", "2.9.1"])
def test_sweep_has_no_wrong_output_or_gradient(run, release):
    counts = last_json(run(release, HERE / "sweep.py", "360", env=FAST_MATH, timeout=3600))
    assert counts["wrong_unguarded"] > 50
    assert counts["wrong_guarded"] == counts["other_strides"] == []


@slow
@pytest.mark.lab
@pytest.mark.parametrize(
    ("release", "variables", "statement"),
    [
        ("2.7.0", FAST_MATH, ""),
        ("2.8.0", FAST_MATH, "del os.environ['DNNL_DEFAULT_FPMATH_MODE']"),
        ("2.9.0", {"ONEDNN_DEFAULT_FPMATH_MODE": "any"}, ""),
        ("2.9.1", {}, "torch.backends.mkldnn.conv.fp32_precision = 'bf16'"),
        ("2.9.1", {}, "torch.backends.mkldnn.fp32_precision = 'bf16'"),
    ],
)
def test_guard_follows_each_switch_for_fast_math(run, release, variables, statement):
    assert last_json(run(release, HERE / "switch_on.py", statement, env=variables)) == {
        "before": ["active", True] if variables else ["inactive", False],
        "after": ["active", True],
        "wrong_guarded": [False] * 3,
        "wrong_unguarded": [True] * 3,
    }


@slow
@pytest.mark.lab
@pytest.mark.parametrize(
    ("release", "variables", "statement"),
    [("2.6.0", FAST_MATH, ""), ("2.10.0", FAST_MATH, ""), ("2.9.1", {}, TOO_LATE)],
)
def test_healthy_setup_is_right_and_not_hooked(run, release, variables, statement):
    assert last_json(run(release, HERE / "switch_on.py", statement, env=variables)) == {
        "before": ["inactive", False],
        "after": ["inactive", False],
        "wrong_guarded": [False] * 3,
        "wrong_unguarded": [False] * 3,
    }


@slow
@pytest.mark.lab
@pytest.mark.parametrize("disable", ["0", "1"])
def test_example_gives_nan_only_unguarded(run, disable):
    example = CHECKOUT / "examples" / "torch_fast_math.py"
    output = run("2.7.1", example, env={**FAST_MATH, "SAFECAST_DISABLE": disable})
    assert ("NaN in 0 of 20 calls" in output) == (disable == "0")


@pytest.mark.parametrize(
    ("host", "release", "variables", "reason"),
    [
        (GRAVITON, "2.7.1+cpu", FAST_MATH, None),
        (GRAVITON, "2.9.1", {"ONEDNN_DEFAULT_FPMATH_MODE": "any"}, None),
        (GRAVITON, "2.6.0", FAST_MATH, "outside"),
        (GRAVITON, "2.10.0", FAST_MATH, "outside"),
        (GRAVITON, "2.7.1", {}, "lacks bf16_fast_math"),
        (GRAVITON, "2.7.1", {**FAST_MATH, "ONEDNN_DEFAULT_FPMATH_MODE": "strict"}, "fast_math"),
        (Host("aarch64", "linux", frozenset({"asimd"})), "2.7.1", FAST_MATH, "lacks bf16"),
        (Host("aarch64", "macos", GRAVITON.features), "2.7.1", FAST_MATH, "not linux"),
        (Host("x86_64", "linux", frozenset({"avx2"})), "2.7.1", FAST_MATH, "not aarch64"),
    ],
)
def test_rule_needs_the_wheel_the_cpu_and_fast_math(monkeypatch, host, release, variables, reason):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    rule = table.load(vocabularies()).rules["acl-conv-unzeroed-padding"]
    found = table.why_unaffected(rule, adapters()["torch"].describe(host, release))
    assert found is None if reason is None else reason in found
