import json
import os
import site
import socket
import subprocess
import venv
from concurrent.futures import ThreadPoolExecutor

import pytest

from tools.lab import CHECKOUT, conda_python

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


@pytest.mark.lab
def test_a_child_on_a_python_that_is_too_old_runs_on_and_says_so(lab, python, write):
    write("torch.py", "print('imported')")
    command = [str(conda_python("3.8")), "-c", "import torch"]
    done = python(
        "-c", f"import safecast, subprocess; safecast.install(); subprocess.run({command})"
    )
    assert done.stdout == "imported\n"
    assert "safecast is NOT guarding" in done.stderr and "Python 3.10" in done.stderr


@pytest.fixture
def environment(tmp_path):
    """A new virtual environment's site-packages, and what runs its Python."""
    venv.create(tmp_path, symlinks=True)
    (packages,) = tmp_path.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join([str(CHECKOUT), *site.getsitepackages()]))

    def run(*arguments):
        command = [tmp_path / "bin/python", *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    return packages, run


@pytest.mark.parametrize(
    ("release", "start"), [("released", ""), ("released_9a5e3ca", "; _safecast_autostart.watch()")]
)
def test_an_environment_that_an_earlier_release_enabled_is_still_guarded(
    environment, release, start
):
    packages, run = environment
    stored = CHECKOUT / "tests" / "data" / release / "_safecast_autostart.py.txt"
    (packages / "_safecast_autostart.py").write_text(stored.read_text())
    (packages / "_safecast_autostart.pth").write_text(f"import _safecast_autostart{start}\n")
    assert run("-c", FAULT) == "False\n"
    (script := packages / "script.py").write_text(FAULT)
    assert run("-m", "safecast", "run", script) == "False\n"
    assert json.loads(run("-m", "safecast", "verify", "--json", script))["calls_judged"] == 1
    run("-m", "safecast", "disable")
    assert run("-c", FAULT) == "True\n"


def test_an_environment_that_safecast_has_left_runs_on_and_says_so(environment, tmp_path):
    packages, run = environment
    run("-m", "safecast", "enable")
    pointer = packages / "_safecast_autostart.py"
    pointer.write_text(pointer.read_text().replace("_startup", "_gone"))
    done = subprocess.run([tmp_path / "bin/python", "-c", "1"], capture_output=True, text=True)
    assert (done.returncode, "safecast is NOT guarding" in done.stderr) == (0, True)


def test_enable_and_disable_switch_a_whole_environment(environment):
    packages, run = environment
    run("-m", "safecast", "enable")
    assert run("-c", FAULT) == "False\n"
    assert run("-c", "import sys; print('safecast' in sys.modules)") == "False\n"
    # As Python 3.15 starts it, in the place of the .pth file.
    entry = (packages / "_safecast_autostart.start").read_text().strip()
    (packages / "_safecast_autostart.pth").write_text("")
    assert run("-c", f"import pkgutil; pkgutil.resolve_name({entry!r})(); {FAULT}") == "False\n"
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
    x = jax.make_array_from_process_local_data(sharding, np.full(8192, 2.75, np.float32))
    print(f"result {jax.jit(lambda x: x.astype(np.uint8).max())(x)}")
"""


@pytest.mark.parametrize(("disable", "result"), [("", 2), ("1", 3)])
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
    assert "  nan-at-least-zero: test_it.py::test_nan" in done.stdout


def test_pytest_may_be_called_from_a_guarded_program_and_leaves_it_guarded(python, write):
    write("pytest.ini", "[pytest]")
    arguments = ["-W", "error", "--safecast", str(write("test_it.py", TESTS))]
    code = f"import safecast, pytest; safecast.install(); print(int(pytest.main({arguments})));"
    assert python("-c", code + FAULT).stdout.split()[-2:] == ["0", "False"]


def test_the_pytest_plugin_does_nothing_until_asked(python, write):
    write("pytest.ini", "[pytest]")
    done = python(*PLUGIN, write("test_it.py", TESTS), PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert "1 failed" in done.stdout
    assert "safecast:" not in done.stdout


def test_a_child_may_import_in_two_threads_at_once(python, write):
    write("tvm.py", "")  # it stands for a framework, whose own import would only add time
    child = write(
        "child.py",
        """
        import faulthandler, sys, threading
        faulthandler.dump_traceback_later(60, exit=True)
        thread = threading.Thread(target=__import__, args=["asyncio"])
        thread.start()
        import tvm
        thread.join()
        print(sys.modules["safecast._state"].is_installed())
        """,
    )
    parent = (
        "import safecast, subprocess, sys; safecast.install();"
        f"[subprocess.run([sys.executable, {str(child)!r}], check=True) for _ in range(5)]"
    )
    assert python("-c", parent).stdout == "True\n" * 5
