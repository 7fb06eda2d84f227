"""Sparse kernels under a plain `install()`, with no rule on. Those of COO add up halves as such."""

import subprocess
import sys

import pytest

import safecast
from safecast.self_check.budget import BUDGET

torch = pytest.importorskip("torch", reason="torch is not installed")
if not hasattr(torch.library, "get_kernel"):
    pytest.skip("kernels are checked from torch 2.9 on", allow_module_level=True)
from safecast.frameworks.torch import private  # noqa: E402
from safecast.frameworks.torch.guard.dispatcher import DISPATCHER  # noqa: E402

pytestmark = [
    pytest.mark.usefixtures("by_default"),
    pytest.mark.filterwarnings("ignore", "error::safecast.SafecastWarning"),
]
COUNT = 4096


@pytest.fixture(autouse=True)
def no_rules(monkeypatch):
    monkeypatch.setenv("SAFECAST_IGNORE_TABLE", "1")
    DISPATCHER.unregister_idle()


def install():
    safecast.install(check_budget=0.9)
    BUDGET._start_anew()


def row(dtype):
    return torch.ones(1, COUNT, dtype=dtype).to_sparse()


def column(dtype):
    return torch.ones(COUNT, 1, dtype=dtype)


def repeated(dtype):
    return torch.sparse_coo_tensor([[0] * COUNT], column(dtype)[:, 0], [1])


def embedding_step(dtype):
    table = torch.nn.Embedding(1, 1, sparse=True, _weight=torch.zeros(1, 1, dtype=dtype))
    table(torch.zeros(COUNT, dtype=torch.long)).sum().neg().backward()
    torch.optim.SGD(table.parameters(), lr=1).step()
    return table.weight.detach()


def gradient(dtype):
    x = torch.ones(1, 1, dtype=dtype, requires_grad=True)
    return torch.autograd.grad(torch.sparse.mm(row(dtype).t(), x), x, column(dtype))[0]


SUMS = {
    "mm": lambda t: torch.sparse.mm(row(t), column(t)),
    "mm with out=": lambda t: torch.mm(row(t), column(t), out=torch.empty(1, 1, dtype=t)),
    "dense by sparse": lambda t: column(t).T @ row(t).t(),
    "addmm in place": lambda t: torch.zeros(1, 1, dtype=t).addmm_(row(t), column(t)),
    "mv": lambda t: row(t) @ column(t)[:, 0],
    "hspmm": lambda t: torch.hspmm(row(t), column(t)).values(),
    "sum": lambda t: torch.sparse.sum(row(t), 1).values(),
    "coalesce": lambda t: repeated(t).coalesce().values(),
    "to_dense": lambda t: repeated(t).to_dense(),
    "gradient": gradient,
    "step of an embedding": embedding_step,
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", SUMS)
def test_a_long_sum_of_halves_is_healed(name, dtype):
    if SUMS[name](dtype).item() == COUNT:
        pytest.skip("this torch adds these up in float32")
    install()
    with pytest.warns(safecast.SafecastWarning, match="the kernel of sparse"):
        results = [SUMS[name](dtype) for _ in range(3)]
    assert [(x.item(), x.dtype) for x in results] == [(COUNT, dtype)] * 3


def test_of_a_large_table_only_the_updated_rows_are_checked_and_healed():
    table = torch.zeros(2**20, 64, dtype=torch.bfloat16)
    values = torch.ones(COUNT + 1, 64, dtype=table.dtype)
    update = torch.sparse_coo_tensor([[5] * COUNT + [2]], values, table.shape)
    safecast.install()
    BUDGET._start_anew()
    with pytest.warns(safecast.SafecastWarning, match="the kernel of sparse add"):
        table.add_(update, alpha=2)
    assert table[:7, -1].tolist() == [0, 0, 2, 0, 0, 2 * COUNT, 0]


def test_a_planted_fault_of_a_compressed_layout_is_healed():
    op = torch.ops.aten.mm.default
    right = private.kernel_behind(op, "SparseCsrCPU")

    def kernel(keys, x, y):
        return right(keys, x, y) * (2 if x.dtype == torch.float32 else 1)

    undo = private.register_kernel(op, "SparseCsrCPU", kernel)
    try:
        matrix = row(torch.float32).to_sparse_csr()
        assert (matrix @ column(torch.float32)).item() == 2 * COUNT
        install()
        with pytest.warns(safecast.SafecastWarning, match="the kernel of sparse mm"):
            assert (matrix @ column(torch.float32)).item() == COUNT
    finally:
        safecast.uninstall()
        DISPATCHER.unregister_idle()
        undo()


def train(optimizer, layout):
    torch.manual_seed(0)
    table = torch.nn.Embedding(50, 8, sparse=True)
    edges = (torch.rand(30, 30) * (torch.rand(30, 30) < 0.2)).to_sparse(layout=layout)
    optimizer = optimizer(table.parameters(), lr=0.1)
    for _ in range(5):
        optimizer.zero_grad()
        for _ in range(2):
            torch.sparse.mm(edges, table(torch.randint(50, [30]))).square().mean().backward()
        optimizer.step()
    return table.weight


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
@pytest.mark.parametrize("optimizer", ["SGD", "SparseAdam", "Adagrad"])
def test_healthy_sparse_training_is_judged_and_keeps_its_bits(optimizer, layout):
    optimizer = getattr(torch.optim, optimizer)
    unguarded, events = train(optimizer, layout), []
    safecast.install(verify=True, on_event=events.append)
    assert torch.equal(train(optimizer, layout), unguarded)
    assert {x.verdict for x in events if "sparse" in str(x.program)} == {"right"}


def test_a_profiler_counts_no_more_sparse_ops():
    def values_read():
        with torch.profiler.profile() as profile:
            train(torch.optim.SGD, torch.sparse_coo)
        return sum(x.name == "aten::_values" for x in profile.events())

    unguarded = values_read()
    install()
    assert values_read() == unguarded > 0


RANKS = """
import sys, torch, safecast
safecast.install(check_budget=0.2)
rank = int(sys.argv[1])
torch.distributed.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
table = torch.nn.Embedding(2, 1, sparse=True, _weight=torch.zeros(2, 1))
model = torch.nn.parallel.DistributedDataParallel(table)
optimizer = torch.optim.SGD([table.weight], 1)
for _ in range(1000):
    optimizer.zero_grad()
    model(torch.tensor([rank, rank, 0, 0])).sum().backward()
    optimizer.step()
print(table.weight.tolist())
torch.distributed.destroy_process_group()
"""


def test_two_ranks_reduce_sparse_gradients_in_threads_of_their_own(tmp_path):
    commands = ([sys.executable, "-c", RANKS, rank, tmp_path / "store"] for rank in "01")
    ranks = [subprocess.Popen(x, stdout=subprocess.PIPE, text=True) for x in commands]
    try:
        outputs = [(x.communicate(timeout=300)[0], x.returncode) for x in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert outputs == [("[[-3000.0], [-1000.0]]\n", 0)] * 2
