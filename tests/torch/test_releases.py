"""A plain `install()` on each release of PyTorch that CI does not run."""

import json
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.lab, pytest.mark.usefixtures("by_default")]
RELEASES = ["2.6.0", "2.7.1", "2.8.0", "2.9.1", "2.10.0", "2.11.0", "2.12.1", "2.14.1", "2.15.0"]


@pytest.mark.parametrize("release", RELEASES)
def test_healthy_training_keeps_its_bits_and_is_not_convicted(lab, tmp_path, release):
    def train(*arguments):
        script, cold = Path(__file__).with_name("healthy_steps.py"), str(tmp_path / "cache")
        done = python.run(script, *arguments, env={"TORCHINDUCTOR_CACHE_DIR": cold}, timeout=900)
        assert done.returncode == 0, done.stderr
        assert "SafecastWarning" not in done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    python, minor = lab("native", f"torch=={release}"), int(release.split(".")[1])
    losses, results = train("--guard")
    assert losses == train()[0]
    assert {x["verdict"] for x in results["not_right"]} <= {"unchecked"}
    assert not any(results[f"{layer}_wrong"] for layer in ("tracing", "kernel", "derivative"))
    assert results["right"] >= 2
    assert results["tracing_right"] == (2 if minor >= 8 else 0)
    assert (results["kernel_right"] > 0) == (minor >= 9)
    assert (results["derivative_right"] > 0) == (minor >= 10)
    assert ("that takes torch 2.10" in str(results["gaps"])) == (minor == 9)
