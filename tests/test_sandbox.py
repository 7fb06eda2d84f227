import os
import signal
import subprocess
import sys
import time

import pytest

from safecast.sandbox import Died, Hung, Raised, Sandbox
from tools.lab import CHECKOUT


def test_it_outlives_an_error_a_death_and_a_hang():
    with Sandbox({"GREETING": "hello"}) as sandbox:
        with pytest.raises(Raised, match="ValueError"):
            sandbox.call(int, "x", timeout=60)
        with pytest.raises(Died, match=r"died \(Aborted"):
            sandbox.call(os.abort, timeout=60)
        with pytest.raises(Hung):
            sandbox.call(time.sleep, 600, timeout=0.2)
        assert sandbox.call("os:getenv", "GREETING", timeout=60) == "hello"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_it_cannot_take_the_machines_memory():
    most = max(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 3 // 4, 5 * 2**30)
    with Sandbox() as sandbox, pytest.raises(Raised, match="MemoryError"):
        sandbox.call(eval, f"len(__import__('numpy').empty({most}, bool))", timeout=60)


def test_a_killed_command_leaves_no_program_and_no_recording(write, tmp_path):
    (scratch := tmp_path / "tmp").mkdir()
    script = write("slow.py", "import time; print('started', flush=True); time.sleep(600)")
    with subprocess.Popen(
        [sys.executable, "-m", "safecast", "verify", script],
        env={**os.environ, "PYTHONPATH": str(CHECKOUT), "TMPDIR": str(scratch)},
        stdout=subprocess.PIPE,
    ) as command:
        assert command.stdout.readline() == b"started\n" and os.listdir(scratch)
        command.send_signal(signal.SIGKILL)
        command.communicate(timeout=60)  # ends only when the program has let go of the pipe
    deadline = time.monotonic() + 60
    while os.listdir(scratch) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert os.listdir(scratch) == []
