"""Every remedy, by a probe of one of its rules, on every way into Inductor.

The result must be right, or refused with a line. A pair that torch itself cannot run is skipped.
"""

import concurrent.futures
import copy
import functools
import re
import tempfile
import warnings

import pytest

import safecast
from tools.matrix import TABLE

torch = pytest.importorskip("torch", reason="torch is not installed")
with warnings.catch_warnings(action="ignore"):  # torch warns of its own code
    from torch._inductor.compile_fx import compile_fx as bound_before_install
from torch.autograd.forward_ad import unpack_dual  # noqa: E402
from torch.testing._internal.two_tensor import TwoTensor  # noqa: E402
from torch.utils._pytree import tree_map_only  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from safecast.frameworks.torch.guard.probe import run_by_route  # noqa: E402

pytestmark = [
    pytest.mark.usefixtures("compiler"),
    pytest.mark.filterwarnings("ignore", "error::safecast.SafecastWarning"),
]
RULES = [rule for rule in TABLE.of("torch") if "program" in rule.probes[0]]
REMEDIES = sorted({rule.remedy.name for rule in RULES})


def on_tensors(change, values):
    return tree_map_only(torch.Tensor, change, values)


def with_options(**options):
    return lambda function, compile: compile(function, **options)


def in_a_thread(function, compile):
    def call(*inputs):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            is_on = torch.is_autocast_enabled("cpu")
            casting = torch.autocast("cpu", torch.get_autocast_dtype("cpu"), enabled=is_on)
            return pool.submit(casting(compiled), *inputs).result()

    compiled = compile(function)
    return call


def from_the_cache(function, compile):
    def call(*inputs):
        compile(function)(*copies(inputs))
        torch.compiler.reset()
        return compile(function)(*inputs)

    return call


def copies(inputs):
    """Those that overlap still do."""
    detached = on_tensors(lambda x: x.detach().requires_grad_(x.requires_grad), inputs)
    return copy.deepcopy(detached)


def under_vmap(function, compile):
    def mapped(*inputs):
        axes = tuple(0 if torch.is_tensor(x) else None for x in inputs)
        batches = on_tensors(lambda x: x[None], inputs)
        results = torch.vmap(function, axes, randomness="different")(*batches)
        return on_tensors(lambda x: x[0], results)

    return compile(mapped)


def in_a_subclass(function, compile):
    def call(*inputs):
        if any(getattr(x, "requires_grad", False) for x in inputs):
            raise NotImplementedError("no gradient passes into the wrapper")
        return on_tensors(lambda x: getattr(x, "a", x), compiled(*on_tensors(paired, inputs)))

    def paired(x):
        return TwoTensor(x, x.new_empty_strided(x.shape, x.stride()).copy_(x))

    compiled = compile(function)
    return call


def in_a_checkpoint(function, compile):
    return compile(lambda *inputs: checkpoint(function, *inputs, use_reentrant=False))


def in_a_branch(function, compile):
    def body(*inputs):  # it may neither change nor return its inputs
        return on_tensors(torch.clone, function(*on_tensors(torch.clone, inputs)))

    def branch(is_set, *inputs):
        return torch.cond(is_set, body, body, inputs)

    return functools.partial(compile(branch), torch.tensor(True))


def compiled_ahead(function, compile, then=lambda compiled: compiled):
    def call(*inputs):
        if compile is uncompiled:
            return function(*inputs)
        code = function.__func__  # the module that it is bound to cannot be saved
        compiled = torch.compile(code, fullgraph=True).aot_compile(((None, *copies(inputs)), {}))
        return then(compiled)(None, *inputs)

    return call


def saved_and_loaded(compiled):
    with tempfile.TemporaryDirectory() as folder:
        compiled.save_compiled_function(f"{folder}/saved")
        torch.compiler.reset()
        with open(f"{folder}/saved", "rb") as file:
            return torch.compiler.load_compiled_function(file)


def as_a_package(function, compile):
    class Model(torch.nn.Module):
        def forward(self, *inputs):
            return function(*inputs)

    def call(*inputs):
        tensors = list(filter(torch.is_tensor, inputs))
        if any(x.requires_grad or unpack_dual(x).tangent is not None for x in tensors):
            raise NotImplementedError("a package has no derivative")
        if compile is uncompiled:
            return function(*inputs)
        with tempfile.TemporaryDirectory() as folder:
            exported = torch.export.export(Model(), tuple(copies(inputs)))
            path = torch._inductor.aoti_compile_and_package(
                exported, package_path=f"{folder}/a.pt2"
            )
            safecast.uninstall()  # as in a server without Python
            return torch._inductor.aoti_load_package(path)(*inputs)

    return call


def uncompiled(function, **options):
    return function


ROUTES = {
    "bound before install": with_options(backend=lambda gm, xs: bound_before_install(gm, xs)),
    "cache": from_the_cache,
    "vmap": under_vmap,
    "subclass": in_a_subclass,
}
SLOW_ROUTES = {
    "thread": in_a_thread,
    "checkpoint": in_a_checkpoint,
    "branch": in_a_branch,
    "dynamic": with_options(dynamic=True),
    "lite": with_options(mode="lite"),
    "freezing": with_options(options={"freezing": True}),
    "aot_compile": compiled_ahead,
    "saved": functools.partial(compiled_ahead, then=saved_and_loaded),
    "cpp_wrapper": with_options(options={"cpp_wrapper": True}),
    "package": as_a_package,
}

BEYOND_TORCH = {
    ("dynamic", "keep-whole"): "it runs uncompiled: softshrink's gradient takes no dynamic size",
    ("dynamic", "subsample-input"): "Inductor cannot lower this gradient for dynamic sizes",
    **{
        (name, remedy): "torch cannot compile a bare call of _fused_sgd_, which has no meta kernel"
        for name in ROUTES | SLOW_ROUTES
        for remedy in ("step-contiguously", "step-in-float32")
    },
}


def outcome(probe, route, compile):
    if probe.get("dynamic"):
        compile = compile if compile is uncompiled else functools.partial(compile, dynamic=True)
    try:
        return run_by_route(probe, lambda function: route(function, compile))
    except NotImplementedError as error:
        return f"NotImplementedError: {error}"


def is_error(problem):
    return bool(re.match(r"\w+(Error|Exception|Failed|Unsupported\w*)?: ", problem or ""))


@pytest.mark.parametrize("remedy", REMEDIES)
@pytest.mark.parametrize(
    "name", [*ROUTES, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_ROUTES)]
)
def test_the_remedy_holds_on_the_route(name, remedy):
    route = {**ROUTES, **SLOW_ROUTES}[name]
    safecast.install()
    active = {status.id for status in safecast.status() if status.state == "active"}
    rule = next((x for x in RULES if x.remedy.name == remedy and x.id in active), None)
    if rule is None:
        pytest.skip("this release has no fault with that remedy")
    probe = rule.probes[0]
    if problem := outcome(probe, route, uncompiled):
        pytest.skip(f"the route changes the program even uncompiled: {problem[:80]}")
    try:
        problem = outcome(probe, route, torch.compile)
    except safecast.KnownFaultError as refusal:
        assert re.match(r".+:\d+: known compiler fault", str(refusal))
        return
    if reason := BEYOND_TORCH.get((name, remedy)) if is_error(problem) else None:
        pytest.skip(reason)
    if is_error(problem) and "corrupts_memory" not in probe:
        safecast.uninstall()
        symptom = outcome(probe, with_options(), torch.compile)
        bare = outcome(probe, route, torch.compile)
        # Where torch fails, the guard runs the graph uncompiled, and its warning is the error here.
        is_alike = is_same(problem, bare) or ("runs uncompiled" in problem and is_error(bare))
        if is_alike and not is_same(bare or "", symptom):
            pytest.skip(f"torch cannot run {rule.id} this way: {problem[:80]}")
    assert problem is None


def is_same(problem, other):
    return re.sub(r"\d+", "", problem)[:60] == re.sub(r"\d+", "", other or "")[:60]
