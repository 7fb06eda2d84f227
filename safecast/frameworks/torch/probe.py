"""Runs a probe: one convolution of small integers, while new memory is full of NaN."""

from __future__ import annotations

import contextlib
import ctypes
import platform
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from safecast._errors import SafecastError
from safecast.frameworks.torch.matcher import convolution_graph
from safecast.table.graph import GraphView

_M_PERTURB = -6


def probe_graphs(probe: Mapping[str, Any]) -> Iterator[GraphView]:
    stride, dilation = ([probe.get(key, 1)] for key in ("stride", "dilation"))
    yield convolution_graph(probe["op"], torch.empty(probe["weight"]), stride, dilation)


def run_probe(probe: Mapping[str, Any]) -> str | None:
    axes = len(probe["weight"]) - 2
    if axes not in (1, 2, 3):
        raise SafecastError("a probe's weight has 3 to 5 sizes")
    options = {key: probe[key] for key in ("stride", "padding", "dilation") if key in probe}

    def compute(input: Any, weight: Any) -> Any:
        if probe["op"] == "convolution":
            return getattr(torch, f"conv{axes}d")(input, weight, **options)
        input.requires_grad_()
        output = getattr(torch, f"conv_transpose{axes}d")(input, weight, **options)
        return torch.autograd.grad((output * small_integers(*output.shape)).sum(), input)[0]

    input, weight = small_integers(*probe["input"]), small_integers(*probe["weight"])
    want = compute(input.double(), weight.double())  # oneDNN has no part in float64
    with nan_in_new_memory():
        got = compute(input, weight)
    wrong = got != want
    return (
        f"got {got[wrong][0].item()} where {want[wrong][0].item()} is right"
        if wrong.any()
        else None
    )


def small_integers(*shape: int) -> Any:
    """bfloat16 holds them exactly, so fast math has no excuse for any error."""
    return torch.randint(-4, 5, shape, generator=torch.Generator().manual_seed(0)).float()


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
