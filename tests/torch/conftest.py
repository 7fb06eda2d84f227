import shutil

import pytest

import safecast


@pytest.fixture
def fired():
    """`fired()` gives the ids of the rules that have fired since `install()`."""
    return lambda: {status.id for status in safecast.status() if status.fired}


@pytest.fixture
def compiler(monkeypatch):
    """For a test that runs torch.compile, on one thread."""
    torch = pytest.importorskip("torch", reason="torch is not installed")
    if not shutil.which("g++"):
        pytest.skip("torch.compile needs a C++ compiler")
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.compiler.reset()
    with torch._inductor.config.patch(compile_threads=1):
        yield
    torch.set_num_threads(threads)
