"""Eager kernels are held to an independent route under a plain `install()`, with no rule on."""

import contextlib
import itertools
import threading
import time
import warnings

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
aten, F = torch.ops.aten, torch.nn.functional


@pytest.fixture(autouse=True)
def no_rules(monkeypatch):
    monkeypatch.setenv("SAFECAST_IGNORE_TABLE", "1")
    DISPATCHER.unregister_idle()


@contextlib.contextmanager
def planted(op, spoil, **settings):
    """The kernel's first result is spoilt in place, beneath the guard."""
    right = private.kernel_behind(op, "CPU")

    def kernel(keys, *arguments, **options):
        result = right(keys, *arguments, **options)
        spoil(result[0] if isinstance(result, tuple) else result, *arguments)
        return result

    undo = private.register_kernel(op, "CPU", kernel)
    safecast.install(**settings)
    BUDGET._start_anew()
    try:
        yield
    finally:
        safecast.uninstall()
        DISPATCHER.unregister_idle()
        undo()


def in_float32(result, *arguments):
    if result.dtype == torch.float32:
        result[(-1,) * result.dim()] += 1 + result.abs().max()


def always(result, *arguments):
    result[(-1,) * result.dim()] += 1 + result.abs().max()


def normal(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


def healing(match="the kernel of"):
    return pytest.warns(safecast.SafecastWarning, match=match)


def gradient(function, x):
    return torch.autograd.grad(function(x := x.requires_grad_()).square().sum(), x)[0]


def attend(x):
    return F.scaled_dot_product_attention(
        x, x[:, :1] * 2, x[:, :1], is_causal=True, enable_gqa=True
    )


def recur(x, **settings):
    torch.manual_seed(0)
    return torch.nn.LSTM(3, 4, **settings).to(x.dtype)(x)[0]


ROWS, SQUARE = torch.tensor([0, 2, 2, 1]), normal(5, 5) + 4 * torch.eye(5)
FAULTS = {
    "product": (aten.mm.default, in_float32, lambda: normal(3, 4) @ normal(4, 5)),
    "product in float64": (aten.mm.default, always, lambda: SQUARE.double() @ SQUARE.double()),
    "product of integers": (aten.mm.default, always, lambda: SQUARE.long() @ SQUARE.long()),
    "large product": (
        aten.addmm.default,
        in_float32,
        lambda: F.linear(normal(40, 600), normal(4000, 600), normal(4000)),
    ),
    "product with out=": (
        aten.mm.out,
        in_float32,
        lambda: torch.mm(SQUARE, SQUARE, out=torch.empty(0)),
    ),
    "convolution": (
        aten.convolution.default,
        in_float32,
        lambda: F.conv2d(normal(2, 3, 8, 8), normal(4, 3, 3, 3)),
    ),
    "its gradient": (
        aten.convolution_backward.default,
        in_float32,
        lambda: gradient(lambda x: F.conv1d(x, normal(4, 3, 3)), normal(2, 3, 8)),
    ),
    "attention": (
        aten._scaled_dot_product_flash_attention_for_cpu.default,
        always,
        lambda: attend(normal(1, 2, 6, 8)),
    ),
    "attention's gradient": (
        aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
        always,
        lambda: gradient(attend, normal(1, 2, 6, 8)),
    ),
    "layer norm": (
        aten.native_layer_norm.default,
        always,
        lambda: F.layer_norm(normal(3, 8), (8,), normal(8)),
    ),
    "batch norm": (
        aten.native_batch_norm.default,
        always,
        lambda: F.batch_norm(normal(5, 3, 2), None, None, training=True),
    ),
    "sum": (aten.sum.dim_IntList, in_float32, lambda: normal(3, 5000).sum(1)),
    "scatter in place": (
        aten.index_add_.default,
        always,
        lambda: torch.ones(3, 2).index_add_(0, ROWS, normal(4, 2)),
    ),
    "embedding's gradient": (
        aten.embedding_dense_backward.default,
        always,
        lambda: gradient(lambda x: F.embedding(ROWS, x), normal(3, 2)),
    ),
    "accumulation by index": (
        aten._index_put_impl_.default,
        in_float32,
        lambda: torch.ones(3, 2).index_put_((ROWS,), torch.tensor(2.0), accumulate=True),
    ),
    "LSTM": (aten.mkldnn_rnn_layer.default, always, lambda: recur(normal(5, 2, 3))),
    "LSTM's gradient": (
        aten.mkldnn_rnn_layer_backward.default,
        always,
        lambda: gradient(lambda x: recur(x, bias=False), normal(5, 2, 3)),
    ),
    "resampling": (
        aten.grid_sampler_2d.default,
        in_float32,
        lambda: F.grid_sample(normal(1, 2, 5, 6), normal(1, 3, 3, 2), align_corners=False),
    ),
    "padding's gradient": (
        aten.replication_pad1d_backward.default,
        in_float32,
        lambda: gradient(lambda x: F.pad(x, (2, 3), "replicate"), normal(2, 3, 4)),
    ),
    "solve": (
        aten._linalg_solve_ex.default,
        in_float32,
        lambda: torch.linalg.solve(SQUARE, normal(5)),
    ),
    "cholesky": (
        aten.linalg_cholesky_ex.default,
        in_float32,
        lambda: torch.linalg.cholesky(SQUARE @ SQUARE.T),
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_wrong_kernel_is_healed_from_its_first_call(name):
    op, spoil, call = FAULTS[name]
    right = call()
    with planted(op, spoil, verify=False):
        assert not torch.allclose(call().double(), right.double(), atol=0.1)
    with planted(op, spoil, check_budget=0.9):
        with healing(r"test_kernel_check.py:\d+: the kernel of") as seen:
            results = [call() for _ in range(3)]
        assert len(seen) == 1
    for result in results:
        torch.testing.assert_close(result, right, atol=1e-3, rtol=1e-3, check_stride=True)


def test_a_fault_of_one_layout_is_healed_by_contiguous_operands():
    def with_gaps(result, x, *others):
        result += not x.is_contiguous()

    with planted(aten.cumsum.default, with_gaps):
        assert torch.ones(3).cumsum(0).tolist() == [1, 2, 3]
        with healing("'contiguous'"):
            assert torch.ones(6)[::2].cumsum(0).tolist() == [1, 2, 3]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_kernel_that_ignores_the_strides_of_out_leaves_the_gaps_as_they_were(dtype):
    def pooled():
        whole = torch.full((1, 2, 2, 2, 2), 7, dtype=dtype)
        aten.avg_pool3d.out(x, [2, 2, 2], out=whole[..., 0])
        return whole

    x = normal(1, 4, 4, 4).to(dtype)
    x[0, -1, -1, -1] = torch.inf
    right = torch.stack([y := F.avg_pool3d(x, 2), torch.full_like(y, 7)], -1)
    if torch.equal(pooled(), right):
        pytest.skip("avg_pool3d of this torch heeds them")
    safecast.install(check_budget=0.9)
    BUDGET._start_anew()
    aten.avg_pool3d.out(x, [2, 2, 2], out=y)
    with healing("'contiguous'"):
        assert all(torch.equal(pooled(), right) for _ in range(3))


def of_large(value):
    def spoil(result, x, *others):
        if x.dtype == torch.float32 and x[0] > 5:
            result[0] = value

    return spoil


def test_the_first_result_that_is_not_finite_is_checked():
    with planted(aten.cumsum.default, of_large(torch.nan)):
        for _ in range(100):
            torch.ones(2).cumsum(0)
        with healing("nan where float64 gives 9"):
            assert torch.full((2,), 9.0).cumsum(0).tolist() == [9, 18]


def sum_until_left_alone(end):
    place = aten.cumsum.default, "CPU"
    while place in DISPATCHER._slots and time.monotonic() < end:
        torch.ones(2).cumsum(0)
    assert place not in DISPATCHER._slots


def sum_until_healed(end):
    with healing("went unchecked"):
        while torch.full((2,), 9.0).cumsum(0)[0] != 9 and time.monotonic() < end:
            pass


@pytest.mark.parametrize(("pause", "budget"), [(0, 0.1), (10, 0.4)])
def test_a_hot_op_is_left_alone_and_comes_back_to_be_checked(pause, budget):
    op, end = aten.cumsum.default, time.monotonic() + 120
    with planted(op, of_large(0), check_budget=budget):
        torch.ones(2).cumsum(0)
        BUDGET.pay_for_look(pause)  # as if the garbage collector had run within a look
        sum_until_left_alone(end)
        sum_until_healed(end)
        assert all(torch.full((2,), 9.0).cumsum(0)[0] == 9 for _ in range(5000))


def test_a_pause_at_each_return_of_an_op_leaves_budget_for_its_check(monkeypatch):
    op, end, find = aten.cumsum.default, time.monotonic() + 60, private.kernel_behind
    with planted(op, of_large(0), check_budget=0.1), monkeypatch.context() as patch:
        sum_until_left_alone(end)
        # So long may glibc take to merge the blocks that such a loop has freed.
        patch.setattr(private, "kernel_behind", lambda *place: time.sleep(0.2) or find(*place))
        sum_until_healed(end)


def test_a_kernel_that_does_not_repeat_is_called_so():
    turns, events = itertools.count(1), []

    def racing(result, x, *others):
        result += next(turns) * (x.dtype == torch.float32)

    with planted(aten.cumsum.default, racing, on_event=events.append), healing("does not repeat"):
        assert torch.ones(2).cumsum(0).tolist() == [1, 2]
    assert [event.verdict for event in events if event.kind == "wrong"] == ["does not repeat"]


def test_the_modes_warn_and_raise_swap_nothing():
    with planted(aten.cumsum.default, of_large(0), mode="warn"), healing("leaves it so"):
        assert [torch.full((1,), 9.0).cumsum(0).item() for _ in range(3)] == [0] * 3
    with planted(aten.cumsum.default, of_large(0), mode="raise"):
        for _ in range(2):
            with pytest.raises(safecast.KnownFaultError, match="the kernel of cumsum"):
                torch.full((1,), 9.0).cumsum(0)


def training():
    torch.manual_seed(0)
    nn = torch.nn
    layers = (
        nn.Conv1d(3, 8, 3),
        nn.BatchNorm1d(8),
        nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True),
    )
    model = nn.Sequential(*layers, nn.Dropout(), nn.GroupNorm(2, 8), nn.Flatten(), nn.Linear(64, 4))
    optimizer = torch.optim.Adam(model.parameters())
    with torch.profiler.profile() as profile:
        for dtype in (None, torch.bfloat16, None):
            with torch.autocast("cpu", dtype, enabled=dtype is not None):
                F.cross_entropy(model(torch.randn(4, 3, 10)), torch.arange(4)).backward()
            optimizer.step()
    ops = [event.name for event in profile.events() if event.name.startswith("aten::")]
    return [(x.tolist(), x._version) for x in (*model.state_dict().values(), torch.rand(1))], ops


def test_healthy_training_keeps_its_bits_and_a_profilers_counts():
    unguarded = training()
    safecast.install(verify=True)
    assert training() == unguarded
    counts = safecast.status().self_check.to_json()
    assert counts["kernel_right"] > 30 and not counts["kernel_undecided"]


def test_no_kernel_check_is_spent_on_what_a_judge_computes_for_itself():
    weight, events = torch.nn.Parameter(normal(1024, 1024)), []
    safecast.install(verify=True, on_event=events.append)
    torch.compile(lambda x: x @ weight)(normal(2, 1024)).backward(normal(2, 1024))
    names = {event.program for event in events if event.kind == "checked"}
    assert "mm" in names and any(name.startswith("the gradient of") for name in names)
    assert "sum" not in names  # by which it tells whether a large parameter has changed


def test_threads_keep_their_results_while_ops_come_and_go():
    def work():
        while time.monotonic() < end:
            results.add((x @ x).softmax(0).sum(1).numpy().tobytes())

    x, results, end = normal(8, 8), set(), time.monotonic() + 4
    results.add((x @ x).softmax(0).sum(1).numpy().tobytes())
    safecast.install(check_budget=0.2)
    threads = [threading.Thread(target=work) for _ in range(3)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert len(results) == 1


def test_a_program_may_still_register_a_kernel_of_its_own():
    safecast.install()
    with warnings.catch_warnings(), torch.library._scoped_library("aten", "IMPL") as library:
        warnings.simplefilter("ignore")
        library.impl("dot", lambda x, y: torch.tensor(7.0), "CPU")
        assert torch.ones(2) @ torch.ones(2) == 7
    assert torch.ones(2) @ torch.ones(2) == 2


def test_a_nan_that_attention_drops_is_put_back():
    def dropping(result, *arguments):
        result.nan_to_num_()

    x, op = normal(1, 1, 3, 8), aten._scaled_dot_product_flash_attention_for_cpu.default
    query = x.index_fill(2, torch.tensor([0]), torch.nan)
    with planted(op, dropping), healing("drops a NaN"):
        assert torch.equal(F.scaled_dot_product_attention(query, x, x).isnan(), query.isnan())


HALVES, CLOSE = normal(40, 30).bfloat16() * 3, 1000 + normal(40, 30) / 100
ROUNDED = {
    "a number as the dividend": lambda: 10001.0 % HALVES,
    "a wider dividend of no axes": lambda: torch.tensor(10001.3).fmod(HALVES),
    "a wider divisor of no axes": lambda: HALVES.half() % torch.tensor(0.1, dtype=torch.float64),
    "integers beside halves": lambda: (normal(40, 30) * 3000).long().fmod(HALVES),
    "a sum in a narrower type": lambda: torch.cat([CLOSE, -CLOSE.flip(0)], 1).sum(
        1, dtype=torch.float16
    ),
    "a running sum into integers": lambda: torch.cumsum(HALVES, 1, out=torch.empty(0).long()),
    "the mean of a short row": lambda: F.layer_norm(10000 + normal(12, 2), [2]),
    "the gradient of a row of one": lambda: gradient(
        lambda x: F.layer_norm(x, [1], torch.tensor([1.7])) + normal(24, 1), normal(24, 1) / 1e4
    ),
    "the gradient of a saturated attention": lambda: gradient(
        lambda x: F.scaled_dot_product_attention(x, x, x), 100 + normal(3, 4, 5, 5)
    ),
    "the coordinates along a long axis": lambda: F.interpolate(
        normal(1, 1, 2, 50000), (3, 70001), mode="bicubic"
    ),
    "those of a gradient": lambda: gradient(
        lambda x: F.interpolate(x, (2, 333), mode="bilinear"), normal(1, 1, 2, 50000)
    ),
    "the gradient of a grid that meets the pixels": lambda: gradient(
        lambda x: F.grid_sample(normal(1, 2, 50, 70), x, align_corners=True),
        F.affine_grid(torch.eye(2, 3)[None], [1, 2, 50, 70], align_corners=True),
    ),
    "a long LSTM": lambda: gradient(lambda x: recur(x, bidirectional=True), normal(500, 2, 3) * 9),
    "a threshold": lambda: F.softplus(torch.full((999,), 0.1), threshold=0.1),
}


@pytest.mark.parametrize("name", ROUNDED)
def test_what_torch_must_round_convicts_no_kernel(name):
    unguarded = ROUNDED[name]()
    safecast.install(verify=True)
    assert torch.equal(ROUNDED[name](), unguarded)
    assert safecast.status().self_check.to_json()["kernel_right"] > 0


ADDITIONS = {
    "index_put_": lambda x: x.index_put_((torch.arange(4),), torch.ones(4, 3), accumulate=True),
    "index_add_": lambda x: x.index_add_(1, torch.arange(3), torch.ones(4, 3)),
    "scatter_add_": lambda x: x.scatter_add_(1, torch.arange(3).repeat(4, 1), torch.ones(4, 3)),
}


@pytest.mark.parametrize("name", ADDITIONS)
def test_adding_into_windows_that_overlap_is_left_as_it_is(name):
    def overlap_add():
        ADDITIONS[name]((signal := torch.zeros(6)).unfold(0, 3, 1))
        return signal.tolist()

    unguarded = overlap_add()
    safecast.install(verify=True)
    assert overlap_add() == unguarded == [1, 2, 3, 3, 2, 1]


@pytest.mark.parametrize("precision", ["medium", "highest"])
def test_a_product_may_be_as_coarse_as_the_program_allows(precision):
    """As with AMX, or on Arm. Other CPUs do not take the offer."""

    def through_bfloat16(result, x, y):
        if result.dtype == torch.float32:
            result.copy_(x.bfloat16().double() @ y.bfloat16().double())

    torch.set_float32_matmul_precision(precision)
    try:
        with (
            planted(aten.mm.default, through_bfloat16, verify=True),
            healing() if precision == "highest" else contextlib.nullcontext(),
        ):
            normal(60, 50) @ normal(50, 70)
            assert len(safecast.status().self_check.findings) == (precision == "highest")
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("product", [torch.prod, torch.cumprod])
@pytest.mark.parametrize("factor", [2.0**40, 2.0**-40])
def test_a_product_that_leaves_its_range_on_the_way_is_left_as_it_is(product, factor):
    x = torch.tensor([factor] * 4 + [1 / factor] * 4, dtype=torch.bfloat16)
    unguarded = product(x, 0)
    safecast.install(verify=True)
    assert torch.equal(product(x, 0), unguarded)


def test_a_timeout_within_a_check_reaches_the_program(timeout_signal, monkeypatch):
    safecast.install()
    monkeypatch.setattr("safecast.frameworks.torch.run.kernels.compare", timeout_signal)
    with pytest.raises(TimeoutError):
        normal(4, 4) @ normal(4, 4)


def test_an_operand_with_a_lazy_conjugate_is_checked():
    def if_conjugate(result, left, right):
        result += left.is_conj()

    x = torch.complex(normal(3, 3), normal(3, 3).T).to(torch.complex128)
    right = x.conj().resolve_conj() @ x
    with planted(aten.mm.default, if_conjugate), healing():
        torch.mm(x, x)
        torch.testing.assert_close(torch.mm(x.conj(), x), right)
