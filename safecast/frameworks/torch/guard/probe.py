"""Runs a probe on the real compiler or kernel."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import platform
import shutil
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from safecast._errors import KnownFaultError, SafecastError
from safecast.frameworks.torch import devices, private
from safecast.frameworks.torch.guard import probe_language
from safecast.frameworks.torch.guard.convolutions import convolution_graph
from safecast.frameworks.torch.guard.graph_capture import graphs_seen
from safecast.frameworks.torch.guard.probe_comparison import (
    cotangent,
    difference,
    first_difference,
    observe,
)
from safecast.frameworks.torch.guard.probe_language import integers
from safecast.frameworks.torch.guard.usages import USAGES
from safecast.table.graph import GraphView

_M_PERTURB = -6
Probe = Mapping[str, Any]


def run_probe(probe: Probe) -> str | None:
    with devices.on_target():
        if _is_convolution(probe):
            return _run_convolution(probe)
        with _settings(probe):
            return _run_program(probe)


def probe_graphs(probe: Probe) -> list[GraphView]:
    if _is_convolution(probe):
        stride, dilation = ([probe.get(key, 1)] for key in ("stride", "dilation"))
        return [convolution_graph(probe["op"], torch.empty(probe["weight"]), stride, dilation)]
    return graphs_seen(lambda: run_probe(probe))


def _is_convolution(probe: Probe) -> bool:
    is_program = "program" in probe
    if not is_program and not {"op", "input", "weight"} <= probe.keys():
        raise SafecastError("a probe has either `program`, or `op`, `input` and `weight`")
    if not probe.get("compiled", True) and not {"expect", "holds"} & probe.keys():
        raise SafecastError("a probe that is not compiled needs `expect` or `holds`")
    return not is_program


@contextlib.contextmanager
def _settings(probe: Probe) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        for category in (DeprecationWarning, FutureWarning):  # torch's, of its own code
            warnings.simplefilter("ignore", category)
        warnings.filterwarnings("error", "safecast is NOT guarding")  # half a cure is none
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(min(max(probe.get("threads", 1), 1), 8))
        stack.enter_context(torch.random.fork_rng(devices=[]))
        torch.manual_seed(0)
        if probe.get("compiled", True):
            if not shutil.which(os.environ.get("CXX", "g++")) and not shutil.which("clang++"):
                raise NotImplementedError("torch.compile needs a C++ compiler")
            torch.compiler.reset()
            stack.enter_context(private.inductor_settings({"compile_threads": 1}))
        if "memory_budget" in probe:
            budget = float(probe["memory_budget"])
            stack.enter_context(private.autograd_settings(activation_memory_budget=budget))
        yield


def run_by_route(probe: Probe, route: Callable[[Any], Any]) -> str | None:
    """As `run_probe`, with `route(function)` in place of what torch.compile makes of it."""
    with _settings({**probe, "compiled": True}):
        return _run_program(probe, route)


def _run_program(probe: Probe, route: Callable[[Any], Any] | None = None) -> str | None:
    names: dict[str, Any] = {}
    calls = []
    for text in probe.get("inputs") or [""]:
        probe_language.run(text, names)
        calls.append(dict(names))
    plain = probe_language.trace(probe["program"], list(names)).forward
    if route:
        tested = route(plain)
    else:
        tested = _compiled(plain, probe) if probe.get("compiled", True) else plain
    if "autocast" in probe:
        casting = torch.autocast(devices.target().type, getattr(torch, probe["autocast"]))
        plain, tested = casting(plain), casting(tested)
    if "usage" in probe:
        plain, tested = (functools.partial(USAGES[probe["usage"]], f) for f in (plain, tested))
    return next(filter(None, (_run_call(probe, plain, tested, call) for call in calls)), None)


def _compiled(function: Any, probe: Probe) -> Any:
    options = probe.get("options", {})
    if not all(isinstance(value, int | float) for value in options.values()):
        raise SafecastError("a probe's options are numbers, true or false")
    if missing := options.keys() - private.known_options(options).keys():
        raise NotImplementedError(f"this torch has no option {min(missing)}")
    if probe.get("in_branch"):
        function = _in_branch(function)
    return torch.compile(function, dynamic=probe.get("dynamic"), options=dict(options) or None)


def _in_branch(function: Any) -> Any:
    def branch(*inputs: Any) -> Any:
        return function(*inputs)

    return lambda *inputs: torch.cond(inputs[0].isnan().any(), branch, branch, inputs)


def _run_call(
    probe: Probe, plain: private.Function, tested: private.Function, names: dict[str, Any]
) -> str | None:
    inputs, gradient = list(names.values()), probe.get("gradient", False)
    # If the plain function raises, then the probe is at fault, and its outcome is unknown.
    want = observe(plain, inputs, gradient=gradient)
    try:
        got = want if tested is plain else observe(tested, inputs, gradient=gradient)
    except KnownFaultError:
        raise
    except Exception as error:
        if not _can_compile():
            raise NotImplementedError("torch.compile fails here on any function") from error
        return f"{type(error).__name__}: {error}"
    if "holds" in probe:
        seen = {"result": got.results[0], "cotangent": cotangent(got.results[0])}
        seen |= {"gradient": got.gradients[0]} if gradient else {}
        holds = torch.as_tensor(probe_language.run(probe["holds"], {**names, **seen})).all()
        return None if holds else f"it does not hold that {probe['holds']}"
    if "expect" not in probe:
        return first_difference(got, want, probe.get("tolerance"))
    right = probe_language.trace(probe["expect"], list(names)).forward
    want = observe(right, inputs, gradient=gradient)
    ours, theirs = got.results + got.gradients, want.results + want.gradients
    return difference(ours, theirs, probe.get("tolerance"), any_dtype=True)


def _can_compile() -> bool:
    try:
        torch.compile(lambda x: x + 1)(torch.ones(3))
    except Exception:
        return False
    return True


def _run_convolution(probe: Probe) -> str | None:
    axes = len(probe["weight"]) - 2
    if axes not in (1, 2, 3):
        raise SafecastError("a probe's weight has 3 to 5 sizes")
    options = {key: probe[key] for key in ("stride", "padding", "dilation") if key in probe}

    def compute(input: Any, weight: Any) -> Any:
        if probe["op"] == "convolution":
            return getattr(torch, f"conv{axes}d")(input, weight, **options)
        input.requires_grad_()
        output = getattr(torch, f"conv_transpose{axes}d")(input, weight, **options)
        return torch.autograd.grad((output * integers(*output.shape)).sum(), input)[0]

    input, weight = integers(*probe["input"]), integers(*probe["weight"])
    want = compute(input.double(), weight.double())  # oneDNN has no part in float64
    with nan_in_new_memory():
        return difference([compute(input, weight)], [want], any_dtype=True)


@contextlib.contextmanager
def nan_in_new_memory() -> Iterator[None]:
    """Makes a read of uninitialised memory show every time, if the C library is glibc."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_PERTURB, 0x100)  # new blocks get the complement of the low byte; 0 would mean off
    try:
        yield
    finally:
        mallopt(_M_PERTURB, 0)
