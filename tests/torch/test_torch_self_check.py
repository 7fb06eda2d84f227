"""The self-check heals faults that no rule knows, and a healthy program cannot tell it is there."""

import concurrent.futures
import gc
import json
import time
import uuid
import warnings
import weakref

import pytest

import safecast
from safecast.self_check.budget import BUDGET
from safecast.self_check.check import ProgramCheck

torch = pytest.importorskip("torch", reason="torch is not installed")
from tests.torch import planting  # noqa: E402

pytestmark = [
    pytest.mark.usefixtures("compiler"),
    # torch warns of its own code, which must not hide safecast's warnings.
    pytest.mark.filterwarnings("ignore", "error::safecast.SafecastWarning"),
]
aten, nn, F = torch.ops.aten, torch.nn, torch.nn.functional


@pytest.fixture(autouse=True)
def no_rules(monkeypatch):
    monkeypatch.setenv("SAFECAST_IGNORE_TABLE", "1")


def tally():
    return safecast.status().self_check


def healing(match="the compiler gets"):
    return pytest.warns(safecast.SafecastWarning, match=match)


def ramp(count=16):
    return torch.arange(1.0, count + 1)


def largest(x):
    return x.amax(0) + 1


def sine(x):
    return x.sin()


def test_wrong_result_is_healed_in_that_call_and_stays_compiled():
    safecast.install(verify=True)
    compiled = torch.compile(largest)
    line = largest.__code__.co_firstlineno + 1
    with planting.scaled(aten.amax.default):
        with healing(rf"self_check.py:{line}: .* largest .*33 where 17 is right.*diagnose"):
            assert compiled(ramp()) == 17
        assert [compiled(ramp() + n).item() for n in range(40)] == list(range(17, 57))
    assert [found.healed_by for found in tally().findings] == ["elementwise-only"]


def test_fault_that_warm_up_inputs_hide_is_caught_when_they_come_to_life():
    safecast.install(verify=True)
    compiled = torch.compile(largest)
    with planting.scaled(aten.amax.default):
        assert [compiled(torch.zeros(16)).item() for _ in range(4)] == [1] * 4
        with healing():
            assert compiled(ramp()) == 17


def test_modes_warn_and_raise_swap_nothing():
    with planting.scaled(aten.amax.default):
        safecast.install(verify=True, mode="warn")
        with healing("leaves it so"):
            assert torch.compile(largest)(ramp()) == 33
        safecast.install(verify=True, mode="raise")
        for _ in range(2):
            with pytest.raises(safecast.KnownFaultError, match="the compiler gets largest wrong"):
                torch.compile(largest)(ramp())


def test_wrong_gradient_is_healed_in_that_backward_pass_with_its_own_cotangent():
    safecast.install(verify=True)
    x, calls = ramp().requires_grad_(), []
    x.register_hook(calls.append)
    with planting.scaled(aten.cos.default):
        y = torch.compile(sine)(x)
        with healing("the gradient by input 0"):
            y.backward(-ramp(), retain_graph=True)
        y.backward(ramp() * 3)
        (later,) = torch.autograd.grad(torch.compile(sine)(x).sum(), x)
    torch.testing.assert_close(x.grad, 2 * ramp() * ramp().cos())
    torch.testing.assert_close(later, ramp().cos())
    assert len(calls) == 3


def test_gradient_through_views_and_a_written_input_is_healed():
    def halves(x, state):
        state.add_(x.sin())
        return x.sin().chunk(2)[0], x.sin().view(4, 4)

    def gradient(function):
        x = ramp().requires_grad_()
        state = x * 2
        first, square = function(x, state)
        return torch.autograd.grad(first.sum() + 3 * square.sum() + state.sum(), x)[0]

    safecast.install(verify=True)
    with planting.scaled(aten.cos.default), healing():
        torch.testing.assert_close(gradient(torch.compile(halves)), gradient(halves))


def test_wrongly_written_input_is_written_once_and_rightly():
    def accumulate(total, x):
        return total.add_(x.amax(0))

    safecast.install(verify=True)
    whole = torch.ones(6)
    total = whole[1::2]
    with planting.scaled(aten.amax.default), healing():
        assert torch.compile(accumulate)(total, ramp()) is total
    assert whole.tolist() == [1, 17] * 3
    assert total._version == 1


def test_result_in_the_memory_of_an_input_is_a_fault():
    safecast.install(verify=True)
    x = ramp()
    with planting.returning_its_operand(aten.abs.default), healing("shares memory"):
        torch.compile(lambda x: x.abs())(x).zero_()
    assert x.tolist() == ramp().tolist()


def test_fault_under_dynamic_shapes_is_healed_for_every_size():
    safecast.install(verify=True)
    compiled = torch.compile(largest, dynamic=True)
    with planting.scaled(aten.amax.default), healing():
        assert [compiled(ramp(n)).item() for n in (16, 5, 700)] == [17, 6, 701]


@pytest.mark.parametrize("op", [aten.sin.default, aten.cos.default], ids=["forward", "backward"])
def test_compile_error_falls_back(op):
    safecast.install(verify=True)
    x = ramp().requires_grad_()
    with planting.failing(op), healing("raises .*planted"):
        y = torch.compile(sine)(x)
        y.sum().backward()
    torch.testing.assert_close((y, x.grad), (ramp().sin(), ramp().cos()))


def test_users_own_error_is_raised_and_is_no_fault():
    safecast.install(verify=True)
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        torch.compile(lambda x, at: x[at])(ramp(), torch.tensor([99]))
    assert not tally().findings


@pytest.mark.parametrize("op", [aten.sin.default, aten.cos.default], ids=["forward", "backward"])
def test_fault_beside_dropout_is_healed_under_one_mask(op):
    safecast.install(verify=True)
    x = ramp(64).requires_grad_()
    with planting.scaled(op), healing():
        y = torch.compile(lambda x: F.dropout(x.sin(), 0.5))(x)
        y.sum().backward()
    kept = 2.0 * (y != 0)
    assert 0 < kept.count_nonzero() < 64
    torch.testing.assert_close((y, x.grad), (kept * ramp(64).sin(), kept * ramp(64).cos()))


def training(dtype=None, wrap=lambda model: model):
    """All that three steps leave behind. The bias before the norm has a gradient of mere noise."""
    torch.manual_seed(0)
    layers = nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.3), nn.Linear(32, 4)
    model = nn.Sequential(*layers)
    compiled, seen = wrap(torch.compile(lambda x: model(x))), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            loss = F.cross_entropy(compiled(torch.randn(16, 8).requires_grad_()), ramp().long() % 4)
        loss.backward()
        optimizer.step()
        seen.append(loss)
    state = [*seen, *model.state_dict().values(), torch.get_rng_state()]
    return [(x.tolist(), x._version) for x in state]


def checkpointed(function):
    return lambda x: torch.utils.checkpoint.checkpoint(function, x, use_reentrant=False)


@pytest.mark.parametrize(
    "options", [{}, {"dtype": torch.bfloat16}, {"wrap": checkpointed}], ids=["f32", "bf16", "saved"]
)
def test_training_with_dropout_and_batch_norm_is_checked_and_keeps_its_bits(options):
    unguarded = training(**options)
    safecast.install(verify=True)
    assert training(**options) == unguarded
    assert tally().headline() == "programs: 2 right; coverage 100%"


FORKING = """
import os, random, signal, safecast, torch

torch.set_num_threads(1)
high = random.randrange(2, 2**30)  # so that no cache holds the kernels
compiled = torch.compile(lambda x: x + torch.randint(high, (64,)) % 2)
compiled(torch.ones(64))
if not os.fork():
    signal.alarm(300)
    safecast.install(verify=True)
    torch.compiler.reset()
    compiled(torch.ones(64))
    print(safecast.status().self_check.headline(), flush=True)
    os._exit(0)
os.wait()
"""


def test_draws_are_checked_in_silence_in_a_forked_child(python, write):
    done = python("-Wignore", write("forking.py", FORKING), TORCHINDUCTOR_COMPILE_THREADS="2")
    noise = [line for line in done.stderr.splitlines() if "No CUDA runtime is found" not in line]
    noise = [line for line in noise if "triton not found" not in line]  # both are torch's own
    assert (done.stdout, noise) == ("programs: 1 right; coverage 100%\n", [])


def test_chaos_is_undecided_and_keeps_its_bits():
    def orbit(x):
        for _ in range(12):
            x = (40 * x.float()).sin().bfloat16() * 3
        return x

    x = ramp(64).bfloat16()
    unguarded = torch.compile(orbit)(x)
    assert not torch.allclose(unguarded, orbit(x), atol=1)
    safecast.install(verify=True)
    assert torch.equal(torch.compile(orbit)(x), unguarded)
    assert tally().headline() == "programs: 1 undecided; coverage 0%"


def test_op_with_effects_runs_once_and_is_counted_as_unchecked():
    calls = []

    @torch.library.custom_op(f"test_{uuid.uuid4().hex}::note", mutates_args=())
    def note(x: torch.Tensor) -> torch.Tensor:
        calls.append(x)
        return x.clone()

    note.register_fake(torch.empty_like)
    safecast.install(verify=True)
    assert torch.compile(lambda x: note(x))(ramp()).tolist() == ramp().tolist()
    assert len(calls) == 1
    assert "unchecked: it calls note, which may have effects" in repr(tally())


def test_graph_breaks_inference_mode_and_threads(capsys):
    def broken(x):
        y = largest(x)
        print("once")
        return largest(x + y)

    def call(_):
        with torch.inference_mode():
            return compiled(ramp()).item()

    safecast.install(verify=True)
    compiled = torch.compile(broken)
    assert call(0) == 34
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert list(pool.map(call, range(40))) == [34] * 40
    assert capsys.readouterr().out.count("once") == 41
    assert tally()


def test_a_profiler_counts_no_op_of_a_check():
    def ops_of_a_step():
        compiled(x).sum().backward()
        with torch.profiler.profile() as profile:
            compiled(x).sum().backward()
        return [event.name for event in profile.events() if event.name.startswith("aten::")]

    compiled, x = torch.compile(sine), ramp().requires_grad_()
    unguarded = ops_of_a_step()
    safecast.install(verify=True)
    assert ops_of_a_step() == unguarded
    assert tally().to_json()["checked_calls"] == 2


def test_a_check_leaves_the_garbage_of_a_compile_to_the_program(monkeypatch):
    def judge(*arguments, **options):
        within.append(gc.get_threshold())
        return real(*arguments, **options)

    if not hasattr(torch._dynamo.utils, "deferred_full_gc"):
        pytest.skip("this release puts off no collection")
    before, within, real = gc.get_threshold(), [], ProgramCheck.judge
    monkeypatch.setattr(ProgramCheck, "judge", judge)
    safecast.install(verify=True)
    torch.compile(sine)(ramp())
    assert within[0][2] > before[2]
    assert gc.get_threshold() == before


def test_a_fault_that_only_late_data_shows_is_healed():
    BUDGET._start_anew()
    safecast.install(verify=True, check_budget=0.5)
    compiled, end = torch.compile(largest), time.monotonic() + 600
    with planting.scaled(aten.amax.default):
        assert {compiled(1 - ramp()).item() for _ in range(100)} == {1}
        with healing(r"Its \d+ calls since the check at .* went unchecked"):
            while compiled(ramp()) != 17 and time.monotonic() < end:
                pass
        assert {compiled(ramp()).item() for _ in range(50)} == {17}


def test_a_variant_that_is_wrong_in_its_next_call_gives_way():
    safecast.install(verify=True)
    compiled, gradients = torch.compile(lambda batch, w: batch @ w), []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(6):
            batch, w = ramp(18).view(3, 6), torch.ones(6, 2, requires_grad=True)
            want, y = batch.sum(0), compiled(batch, w)
            batch.fill_(9)
            try:
                gradients.append(torch.autograd.grad(y.sum(), w)[0][:, 0])
            except RuntimeError as error:
                assert "inplace operation" in str(error)
    assert all(torch.equal(gradient, want) for gradient in gradients)


def test_a_check_never_sets_the_generator_that_other_threads_draw_from(monkeypatch):
    safecast.install(verify=True)
    compiled = torch.compile(lambda x: F.dropout(x.sin(), 0.5))
    compiled(ramp(64).requires_grad_()).sum().backward()  # compiling sets it, guarded or not
    monkeypatch.setattr(torch, "set_rng_state", None)
    compiled(ramp(64).requires_grad_()).sum().backward()
    assert tally() and tally().to_json()["checked_calls"] == 2


@pytest.mark.parametrize(("x", "is_healed"), [([1, 2], False), ([1, torch.nan], True)])
def test_a_number_becomes_nan_only_if_one_came_in(x, is_healed):
    safecast.install(verify=True)
    with planting.returning_its_operand(aten.sqrt.default), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        root = torch.compile(lambda x: (-x).sqrt() + 1)(torch.tensor(x).float())
    assert root[0].isnan() == is_healed == bool(tally().findings)
    assert is_healed or "nothing is swapped" in repr(tally())


def test_a_plain_run_that_would_take_far_more_memory_is_not_made():
    safecast.install(verify=True)
    x = ramp(1500 * 32).view(1500, 32)
    assert not torch.compile(lambda x: (x[:, None] - x).square().sum(-1).amin(1))(x).any()
    assert "unchecked: a plain run would take too much memory" in repr(tally())


def test_verify_checks_the_gradient_too():
    compiled, x = torch.compile(sine), ramp().requires_grad_()
    right = safecast.verify(compiled, x)
    assert right and right.coverage == 1 and x.grad is None
    right.value.sum().backward(retain_graph=True)
    with planting.scaled(aten.cos.default), warnings.catch_warnings():
        found = safecast.verify(compiled, x)
    assert not found
    assert "the gradient by input 0" in found.findings[0].detail


def test_importing_torch_loads_no_compiler(python):
    script = (
        "import safecast, sys; safecast.install(verify=True); import torch;"
        "print([name for name in ('torch._dynamo', 'torch._inductor') if name in sys.modules])"
    )
    assert python("-c", script).stdout == "[]\n"


DYING = """
import os, sys, safecast, torch
from tests.torch import planting
from torch._inductor import lowering

library = torch.library.Library("planted", "DEF")
library.define("abort(Tensor x) -> Tensor")
library.impl("abort", lambda x: os.abort(), "CPU")
library.impl("abort", torch.empty_like, "Meta")
at_run_time = lowering.fallback_handler(torch.ops.planted.abort.default)
change = {"compile": lambda right, x: os.abort(), "call": lambda right, x: at_run_time(x)}
safecast.install(verify=True)
with planting.lowered(torch.ops.aten.neg.default, change[sys.argv[1]], f"dying-{sys.argv[1]}"):
    print(torch.compile(lambda x: -x)(torch.arange(1, 3)).tolist())
"""


@pytest.mark.parametrize("step", [pytest.param("compile", marks=pytest.mark.slow), "call"])
def test_program_that_killed_the_process_is_healed_in_the_next(step, python, write):
    script = write("dying.py", DYING)
    first, second = (python(script, step) for _ in range(2))
    assert first.returncode == -6
    assert second.stdout == "[-1, -2]\n", second.stderr
    assert "is fatal: a process that tried it died (Aborted)" in second.stderr


def test_next_installation_starts_healed():
    with planting.scaled(aten.amax.default):
        safecast.install(verify=True)
        with healing():
            torch.compile(largest)(ramp())
        safecast.uninstall()
        safecast.install(verify=True)
        assert torch.compile(largest)(ramp()) == 17
    assert "wrong: in an earlier run; healed by the variant 'elementwise-only'" in repr(tally())


def test_a_graph_on_another_device_counts_as_unchecked():
    def both():
        torch.compile(sine)(ramp())
        torch.compile(largest)(ramp().to("meta"))

    result = safecast.verify(both)
    assert not result and "1 right, 1 unchecked" in repr(result)


RANK = """
import contextlib, json, sys, warnings, safecast, torch
from tests.torch import planting
from torch.distributed import _functional_collectives as collectives

rank, folder, how = int(sys.argv[1]), sys.argv[2], sys.argv[3]
torch.set_num_threads(1)
torch.distributed.init_process_group("gloo", f"file://{folder}/{how}", rank=rank, world_size=2)
if how != "unguarded":
    safecast.install(verify=True)
torch.manual_seed(0)
nn = torch.nn
layers = nn.Linear(8, 512), nn.BatchNorm1d(512), nn.Dropout(), nn.Linear(512, 600), nn.Tanh()
class Net(nn.Sequential):  # within DDP, Dynamo compiles only a `forward` of the user's
    def forward(self, x):
        return super().forward(x)
model = nn.parallel.DistributedDataParallel(Net(*layers), bucket_cap_mb=1)
optimizer, compiled = torch.optim.SGD(model.parameters(), 0.1), torch.compile(model)
mean = torch.compile(lambda x: collectives.all_reduce(x, "sum", torch.distributed.group.WORLD) / 2)
torch.manual_seed(rank)
is_faulty = how == "faulty" and rank == 1
with planting.scaled(torch.ops.aten.tanh.default) if is_faulty else contextlib.nullcontext():
    for step in range(3):
        optimizer.zero_grad()
        output = compiled(torch.randn(16, 8))
        output.square().mean().backward()
        optimizer.step()
        loss = mean(output.detach().square().mean())
weights = [x.double().sum().item() for x in model.parameters()]
print(json.dumps([weights, loss.item(), output.abs().max().item()]))
print(safecast.status().self_check, file=sys.stderr)
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_ranks_keep_their_bits_and_stay_together_when_one_is_healed(python, write, tmp_path):
    script = write("rank.py", RANK)

    def run(how):
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            start = lambda rank: python(script, rank, tmp_path, how, GLOO_SOCKET_IFNAME="lo")  # noqa: E731
            ranks = list(pool.map(start, range(2)))
        assert [rank.returncode for rank in ranks] == [0, 0], ranks[0].stderr + ranks[1].stderr
        return [json.loads(rank.stdout) for rank in ranks], [rank.stderr for rank in ranks]

    checked, logs = run("checked")
    assert checked == run("unguarded")[0]
    for log in logs:
        assert "right, 1 unchecked;" in log and "takes part in a collective" in log, log
    (first, second), logs = run("faulty")
    assert first[:2] == second[:2] and second[2] <= 1
    assert ["the compiler gets" in log for log in logs] == [False, True]


def test_foreach_on_a_view_is_held_to_eagers_gradient(needs_fault):
    def scaled(x):
        row = (x + 1)[:1]
        torch._foreach_mul_([row], 3)
        return row.sum()

    needs_fault("aot-foreach-on-view-loses-gradient")
    safecast.install(verify=True)
    x = torch.ones(2, requires_grad=True)
    with healing():
        torch.compile(scaled)(x).backward()
    assert x.grad.tolist() == [3, 0]


TWO_RANKS = """\
import contextlib, json, os, torch, torch.distributed as dist, safecast
from tests.torch import planting
rank = int(os.environ["RANK"])
dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
with planting.scaled(torch.ops.aten.amax.default) if rank else contextlib.nullcontext():
    dist.all_reduce(torch.compile(lambda x: (x // 0.1).amax(0))(torch.full((16,), 1.05)))
json.dump(safecast.status().to_json(), open(f"status{rank}.json", "w"))
dist.destroy_process_group()
"""


def test_torchrun_names_the_rank_and_line_of_a_fault(python, write, tmp_path, monkeypatch):
    monkeypatch.delenv("SAFECAST_IGNORE_TABLE")
    script = write("train.py", TWO_RANKS)
    local = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
    command = ("run", "--verify", "torchrun", "--nproc-per-node=2", *local, script)
    done = python("-m", "safecast", *command, GLOO_SOCKET_IFNAME="lo", SAFECAST_EVENTS="events")
    assert done.returncode == 0, done.stderr
    events = list(map(json.loads, (tmp_path / "events").read_text().splitlines()))
    wrong = [(e["rank"], e["line"], e["error"]) for e in events if e["kind"] == "wrong"]
    assert wrong == [(1, f"{script}:6", 0.5)]
    assert f"  rank 1: {script}:6: <lambda>: wrong" in done.stderr
    statuses = [json.loads((tmp_path / f"status{n}.json").read_text()) for n in (0, 1)]
    assert [status["self_check"]["right"] for status in statuses] == [1, 0]
    assert "safecast: self-check: programs: 1 right, 1 wrong" in done.stderr
    for rank, status in enumerate(statuses):
        (fired,) = (rule for rule in status["rules"] if rule["fired"])
        assert f"rank {rank}: {fired['id']} x{fired['fired']}, first at {script}:6" in done.stderr


def test_a_plain_install_heals_the_first_call(by_default):
    safecast.install()
    with planting.scaled(aten.amax.default), healing():
        assert torch.compile(largest)(ramp()) == 17


def test_the_first_call_that_is_not_finite_is_healed_in_that_call(by_default):
    safecast.install(check_budget=0.5)
    compiled = torch.compile(largest)
    with planting.scaled(aten.amax.default):
        assert {compiled(1 - ramp()).item() for _ in range(100)} == {1}
        with healing("has inf where"):
            assert compiled(ramp() * 2e37).isfinite()


def test_what_only_moves_data_may_not_differ_at_all():
    x = torch.full((16,), 100.0, dtype=torch.bfloat16)
    with planting.scaled(aten.amax.default, 1.01):
        result = safecast.verify(torch.compile(lambda x: x.amax(0)), x)
    assert result.findings and result.value == 100


def test_a_small_element_is_judged_beside_large_ones():
    def from_exp(right, x):
        return planting.lowering.sub(planting.lowering.exp(x), 1.0)

    x = torch.cat([ramp() / 8, torch.tensor([1e-9])])
    with planting.lowered(aten.expm1.default, from_exp):
        result = safecast.verify(torch.compile(lambda x: x.expm1()), x)
    assert result.findings and result.value[-1] > 0


def test_a_quotient_of_exact_operands_has_no_excuse_at_a_threshold():
    x = torch.arange(64.0)
    assert torch.equal(safecast.verify(torch.compile(lambda x: x // 0.1), x).value, x // 0.1)


def test_forward_tangents_are_compared(by_default):
    safecast.install()
    compiled, forward_ad = torch.compile(sine), torch.autograd.forward_ad
    compiled(ramp())
    with forward_ad.dual_level(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tangent = forward_ad.unpack_dual(compiled(forward_ad.make_dual(ramp(), ramp()))).tangent
    torch.testing.assert_close(tangent, ramp().cos() * ramp())


def test_a_graph_that_is_differentiated_twice_is_left_uncompiled(by_default):
    safecast.install()
    x = ramp().requires_grad_()
    with healing("cannot be differentiated again"):
        (slope,) = torch.autograd.grad(torch.compile(sine)(x).sum(), x, create_graph=True)
    torch.testing.assert_close(torch.autograd.grad(slope.sum(), x)[0], -ramp().sin())


def test_a_check_that_outlasts_its_deadline_is_given_up(by_default, monkeypatch):
    monkeypatch.setattr("safecast.self_check.limits.SECONDS", -1)
    safecast.install()
    assert torch.compile(largest)(ramp()) == 17
    assert "largest: unchecked: a plain run would take too long" in repr(tally())


def test_large_arguments_are_shared_with_a_check_unless_they_are_written_to(by_default):
    safecast.install()
    total = torch.zeros(2**23 + 2**20)
    torch.compile(lambda total: total.add_(1))(total)
    assert total.min() == total.max() == 1
    assert tally().to_json()["right"] == 1


def test_an_input_with_a_lazy_sign_is_checked():
    x = torch.complex(ramp(), ramp()).conj().imag
    result = safecast.verify(torch.compile(lambda x: x.clone()), x)
    assert result.coverage == 1 and result.value.tolist() == (-ramp()).tolist()


def test_a_check_keeps_no_tensor_alive(by_default):
    safecast.install(verify=True)
    compiled = torch.compile(sine)
    compiled(ramp().requires_grad_()).sum().backward()
    gc.disable()
    try:
        compiled(x := ramp().requires_grad_()).sum().backward()
        memory = weakref.ref(x), weakref.ref(x.grad.untyped_storage())
        del x
        assert [each() for each in memory] == [None, None]
    finally:
        gc.enable()
    assert tally().to_json()["checked_calls"] == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_rounding_to_decimals_may_differ_in_its_last_bit(dtype):
    x = torch.linspace(0, 9, 1001, dtype=dtype)
    assert safecast.verify(torch.compile(lambda x: x.round(decimals=2)), x)


def test_the_coordinates_of_a_long_interpolation_may_round():
    sound = torch.randn(1, 2, 48000, generator=torch.Generator().manual_seed(0), requires_grad=True)
    assert safecast.verify(torch.compile(lambda x: F.interpolate(x, 44100, mode="linear")), sound)


def test_a_timeout_reaches_the_program_and_blames_nobody(timeout_signal, monkeypatch):
    safecast.install(verify=True)
    with (
        planting.lowered(aten.amax.default, timeout_signal),
        pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="TimeoutError"),
    ):
        torch.compile(largest)(ramp())
    monkeypatch.setattr(
        "safecast.frameworks.torch.run.call_judge.CallJudge.compare", timeout_signal
    )
    with pytest.raises(TimeoutError):
        torch.compile(sine)(ramp())
    assert not tally().findings
