import json
import os
import time
from pathlib import Path

import pytest

pytest.importorskip("jax", reason="verify and diagnose are for JAX programs")


@pytest.fixture
def command(python):
    """`command("verify", *arguments)` gives the exit code and the JSON report."""

    def run(name, *arguments, **variables):
        done = python("-m", "safecast", name, "--json", *arguments, **variables)
        assert done.stdout, done.stderr
        return done.returncode, json.loads(done.stdout)

    return run


@pytest.fixture
def survivors(tmp_path):
    """`survivors()` lists the live processes that work in the test's folder."""
    if not os.path.isdir("/proc/self"):
        pytest.skip("needs /proc")

    def is_ours(process):
        try:
            return os.readlink(process / "cwd") == str(tmp_path)
        except OSError:
            return False

    def find():
        deadline = time.monotonic() + 10
        while (
            found := list(filter(is_ours, Path("/proc").glob("[0-9]*")))
        ) and time.monotonic() < deadline:
            time.sleep(0.1)
        return found

    return find
