"""Programs on the device "cuda": a real GPU, or else tests/stand_in, which is none."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

torch = pytest.importorskip("torch", reason="torch is not installed")
STAND_IN = Path(__file__).parents[1] / "stand_in"


@pytest.fixture
def cuda(python, tmp_path_factory, monkeypatch):
    """As `python`, where torch has that device."""
    if torch.cuda.is_available():
        return python
    if torch.backends.cuda.is_built() or not torch.__version__.startswith("2.13."):
        pytest.skip("there is no GPU, and its stand-in is written for the CPU build of torch 2.13")
    if not shutil.which("g++"):
        pytest.skip("the stand-in for a GPU needs g++")
    home, library = Path(torch.__file__).parent, tmp_path_factory.getbasetemp() / "host_memory.so"
    if not library.exists():
        paths = f"-I{home}/include", f"-L{home}/lib", f"-Wl,-rpath,{home}/lib"
        build = "g++", "-std=c++20", "-shared", "-fPIC", STAND_IN / "host_memory.cpp", *paths
        subprocess.run([*build, "-lc10", "-ltorch_cpu", "-o", library], check=True)
    monkeypatch.setenv("STAND_IN", str(library))
    for name in ("PATH", "PYTHONPATH"):
        monkeypatch.setenv(name, str(STAND_IN), prepend=os.pathsep)
    return python


@pytest.fixture
def command(cuda):
    def run(name, *arguments, **variables):
        done = cuda("-m", "safecast", name, "--json", *arguments, **variables)
        assert done.stdout, done.stderr
        return json.loads(done.stdout)

    return run


def test_the_guard_and_the_self_check(cuda):
    done = cuda("-m", "pytest", "-q", Path(__file__).with_name("cuda_checks.py"))
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]


def test_check_switches_a_rule_of_the_cpu_on_by_its_probe_on_the_gpu(command, cuda, write):
    shared, of_the_cpu = "aot-backward-traced-under-autocast", "aten-histc-counts-in-half"

    def states():
        return {r["id"]: r["on_cuda"] for r in command("doctor")["rules"]}

    assert states()[shared] == "inactive"
    report = command("check", "--device", "cuda", shared, "cudnn-attention-gradient-nan")
    assert report["device"] == "cuda" and report["rules"][0]["verdict"] == "mitigated"
    assert report["rules"][1]["verdict"] in ("mitigated", "unaffected")
    assert (states()[shared], states()[of_the_cpu]) == ("active", "inactive")


def test_diagnose_names_the_device_in_its_rule_and_reproducer(command, cuda, write):
    script = write("model.py", """
        import torch
        x = torch.rand(4, device="cuda")
        torch.compile(lambda x: x.tanh() + (x * torch.ones_like(x)).sum())(x)
        torch.compile(lambda x: x * torch.ones_like(x))(x)
    """)  # fmt: skip
    skipped = command("verify", "--ignore-table", script)
    assert skipped["coverage"] == 0 and "SAFECAST_CUDA=1" in str(skipped)
    report = command("diagnose", "--ignore-table", "--out", "found", script, SAFECAST_CUDA="1")
    assert report["verdict"] == "cured"
    folder = script.parent / "found"
    assert 'device = "cuda"' in (folder / "rule.toml").read_text()
    assert "# PyTorch on CUDA" in (folder / "report.md").read_text()
    assert 'set_default_device("cuda")' in (folder / "reproducer.py").read_text()
    assert cuda(folder / "reproducer.py").returncode == 1
    own = {"SAFECAST_RULES": str(folder / "rule.toml"), "SAFECAST_CUDA": "1"}
    assert cuda("-m", "safecast", "run", folder / "reproducer.py", **own).returncode == 0


def test_hunt_and_conform_run_there(command, tmp_path):
    on_gpu = "--framework", "torch", "--device", "cuda", "--jobs", "1"
    hunt = command("hunt", *on_gpu, "--programs", "4", "--source", "models", "--out", "hunt")
    assert hunt["cpu"].endswith("with cuda") and hunt["verdicts"]["right"] >= 3
    sweep = command("conform", *on_gpu, "--op", "shift_left", "--dtype", "int32")
    assert sweep["machine"].endswith("with cuda") and sweep["counts"]["guarded"]["right"]
