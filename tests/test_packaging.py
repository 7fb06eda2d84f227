"""The installed package does the job from outside the checkout."""

import shutil
import subprocess
import sys
import tarfile

import pytest

from tools.lab import CHECKOUT

UV = (sys.executable, "-m", "uv", "-q")


def call(*command):
    subprocess.run(list(map(str, command)), check=True)


def wheel_built_from_the_sdist(folder):
    call(*UV, "build", "--python", sys.executable, "--out-dir", folder, CHECKOUT)
    with tarfile.open(next(folder.glob("*.tar.gz"))) as sdist:
        assert any(name.endswith("rules/jax_arm.toml") for name in sdist.getnames())
    return next(folder.glob("*.whl"))


def git_url(folder):
    if not (shutil.which("git") and (CHECKOUT / ".git").exists()):
        pytest.skip("this tree is not a git checkout")
    return f"git+{CHECKOUT.as_uri()}"


@pytest.mark.parametrize("source", [wheel_built_from_the_sdist, git_url])
def test_the_guard_works_when_installed_from(source, python, tmp_path):
    target = tmp_path / "installed"
    package = source(tmp_path / "dist")
    call(
        *UV, "pip", "install", "--python", sys.executable, "--no-deps", "--target", target, package
    )
    where = python(
        "-c",
        "import safecast.table as t; print(t.load.__globals__['SHIPPED'])",
        PYTHONPATH=str(target),
    )
    assert where.stdout.strip() == str(target.resolve() / "safecast" / "rules")
    example = CHECKOUT / "examples" / "jax_int8_model.py"
    done = python(target / "bin" / "safecast", "run", example, PYTHONPATH=str(target))
    assert done.stdout.startswith("0 of 256"), done.stderr
