"""What differs between the CPU and a GPU. Nothing here starts CUDA for a program that has not."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from safecast.host import target_device
from safecast.table.vocabulary import DEVICES

CPU = torch.device("cpu")


def device_of(values: Iterable[Any]) -> torch.device:
    """Where an op on these runs. Beside a GPU's tensors, those of the CPU are scalars."""
    return next((x.device for x in values if torch.is_tensor(x) and not x.is_cpu), CPU)


def target() -> torch.device:
    return CPU if target_device() == "cpu" else torch.device("cuda", torch.cuda.current_device())


def on_target() -> Any:
    """A context in which new tensors are made there."""
    return contextlib.nullcontext() if target() == CPU else target()


def autocasts() -> dict[str, torch.dtype]:
    """By the type of each device for which it is on."""
    return {x: torch.get_autocast_dtype(x) for x in DEVICES if torch.is_autocast_enabled(x)}


@contextlib.contextmanager
def casting(dtypes: Mapping[str, torch.dtype]) -> Iterator[None]:
    """Autocast is on for just those devices within."""
    with contextlib.ExitStack() as stack:
        for name in {"cpu", *dtypes, *autocasts()}:
            stack.enter_context(torch.autocast(name, dtypes.get(name), enabled=name in dtypes))
        yield


def generator_of(device: torch.device) -> Any:
    """The one that an op takes if it is given none."""
    return torch.default_generator if device == CPU else torch.cuda.default_generators[device.index]


@contextlib.contextmanager
def keeping_random_state(device: torch.device) -> Iterator[None]:
    state = generator_of(device).get_state()
    try:
        yield
    finally:
        generator_of(device).set_state(state)


def is_capturing(device: torch.device) -> bool:
    """A CUDA graph is being recorded. Ops do not run then, and to read a value is an error."""
    return device != CPU and bool(torch.cuda.is_current_stream_capturing())


def wait_for(device: torch.device) -> None:
    """For the work of this thread's stream alone."""
    if device != CPU:
        torch.cuda.current_stream(device).synchronize()


def uses_tf32(library: str) -> bool:
    """Of "matmul" or "conv". From 2.9 on, the old switch may raise if the new one is set."""
    backends = torch.backends
    if not hasattr(backends, "fp32_precision"):
        return bool((backends.cudnn if library == "conv" else backends.cuda.matmul).allow_tf32)
    settings = backends.cudnn.conv if library == "conv" else backends.cuda.matmul
    return bool(settings.fp32_precision == "tf32")


def onednn_precision(library: str) -> str:
    """What float32 may be computed in on the CPU: "bf16", "tf32" or "none". As `uses_tf32`."""
    if hasattr(torch.backends.mkldnn, library):
        return str(getattr(torch.backends.mkldnn, library).fp32_precision).replace("ieee", "none")
    setting = torch.get_float32_matmul_precision() if library == "matmul" else ""
    return {"high": "tf32", "medium": "bf16"}.get(setting, "none")
