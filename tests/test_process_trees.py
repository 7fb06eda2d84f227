import os
import site
import socket
import subprocess
import venv
from concurrent.futures import ThreadPoolExecutor

import pytest

from tools.lab import CHECKOUT

# Prints or returns False when cured.
FAULT = "import jax; print(jax.jit(lambda x: abs(x) >= 0)(float('nan')))"

WORKERS = """
    import multiprocessing
    from concurrent.futures import ProcessPoolExecutor
    import joblib

    def work():
        import jax
        return float(jax.jit(lambda x: x / 41)(jax.numpy.full(2, 41.0))[0])

    if __name__ == "__main__":
        import safecast
        safecast.install(exact=True)
        for method in ("fork", "spawn", "forkserver"):
            with multiprocessing.get_context(method).Pool(1) as pool:
                print(pool.apply(work))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(pool.submit(work).result())
        print(*joblib.Parallel(2)([joblib.delayed(work)()]))
"""


def test_workers_of_every_kind_get_the_guard_and_its_switches(python, write):
    done = python(write("parent.py", WORKERS))
    assert done.stdout.split() == ["1.0"] * 5, done.stderr


def test_a_child_may_opt_out(python):
    child = "import safecast; safecast.uninstall(); " + FAULT
    parent = f"import safecast, subprocess, sys; safecast.install(); subprocess.run([sys.executable, '-c', {child!r}])"  # noqa: E501
    assert python("-c", parent).stdout == "True\n"


def test_a_child_keeps_its_own_sitecustomize_and_imports_no_safecast(python, write):
    folder = write("site/sitecustomize.py", "print('mine')").parent
    script = write("plain.py", "import sys; print('safecast' in sys.modules)")
    done = python("-m", "safecast", "run", script, PYTHONPATH=f"{CHECKOUT}{os.pathsep}{folder}")
    assert done.stdout.split()[-2:] == ["mine", "False"]


def test_a_child_that_cannot_load_safecast_runs_on_and_says_so(python, write, tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    write("jax.py", "print('imported')")
    command = [str(tmp_path / "bare/bin/python"), "-c", "import jax"]
    done = python(
        "-c", f"import safecast, subprocess; safecast.install(); subprocess.run({command})"
    )
    assert done.stdout == "imported\n"
    assert "safecast is NOT guarding" in done.stderr


def test_enable_and_disable_switch_a_whole_environment(tmp_path):
    venv.create(tmp_path, symlinks=True)
    (packages,) = tmp_path.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join([str(CHECKOUT), *site.getsitepackages()]))

    def run(*arguments):
        command = [tmp_path / "bin/python", *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    run("-m", "safecast", "enable")
    assert run("-c", FAULT) == "False\n"
    assert run("-c", "import sys; print('safecast' in sys.modules)") == "False\n"
    run("-m", "safecast", "disable")
    assert run("-c", FAULT) == "True\n"
    assert not list(packages.glob("_safecast*"))


DISTRIBUTED = """
    import sys
    import jax, numpy as np
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    _, address, rank = sys.argv
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
    sharding = NamedSharding(Mesh(jax.devices(), ["d"]), PartitionSpec("d"))
    x = jax.make_array_from_process_local_data(sharding, np.full(8192, 200, np.uint8))
    print(f"result {jax.jit(lambda x: (x + x).max())(x)}")
"""


@pytest.mark.parametrize(("disable", "result"), [("", 144), ("1", 255)])
def test_both_processes_of_a_distributed_job_are_guarded(python, write, disable, result):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    script = write("job.py", DISTRIBUTED)

    def run(rank):
        return python("-m", "safecast", "run", script, address, rank, SAFECAST_DISABLE=disable)

    with ThreadPoolExecutor(2) as pool:
        for done in pool.map(run, (0, 1)):
            assert f"result {result}" in done.stdout, done.stderr


TESTS = """
    import jax

    def test_nan():
        assert not jax.jit(lambda x: abs(x) >= 0)(float("nan"))
"""
PLUGIN = ("-m", "pytest", "-p", "safecast._pytest_plugin", "-p", "xdist.plugin")


@pytest.mark.parametrize(
    ("ini", "flags"),
    [("safecast = true", ()), ("", ("--safecast", "-n", "1"))],
    ids=["ini", "xdist"],
)
def test_pytest_guards_and_reports(python, write, ini, flags):
    write("pytest.ini", f"[pytest]\n{ini}")
    done = python(*PLUGIN, *flags, write("test_it.py", TESTS), PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert done.returncode == 0, done.stdout
    (header,) = [line for line in done.stdout.splitlines() if "active rules" in line]
    assert "nan-at-least-zero" in header
    assert "safecast: fired: nan-at-least-zero x1" in done.stdout


def test_the_pytest_plugin_does_nothing_until_asked(python, write):
    write("pytest.ini", "[pytest]")
    done = python(*PLUGIN, write("test_it.py", TESTS), PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert "1 failed" in done.stdout
    assert "safecast:" not in done.stdout
