"""Healthy PyTorch programs. Each function builds one and gives its step, which gives tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from torch import nn

from benchmarks.torch_architectures import ARCHITECTURES

Step = Callable[[], Sequence[Any]]
_TEXT = (
    "A compiler turns a program into machine code. Most of the time that code computes what the "
    "program says, and nobody looks at it. When it does not, the numbers are simply wrong, and a "
    "model trains a little worse than it should."
)


def _training(model: Any, loss_of: Callable[[], Any], autocast: bool = False) -> Step:
    optimizer = torch.optim.SGD(model.train().parameters(), 0.01)

    def step() -> Sequence[Any]:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = loss_of()
        loss.backward()
        optimizer.step()
        return [loss, *model.state_dict().values()]

    return step


def _architecture(name: str, autocast: bool = False) -> Step:
    model, batch = ARCHITECTURES[name]()
    compiled = torch.compile(model)
    return _training(model, lambda: compiled(**batch).loss, autocast)


def _distilgpt2(dtype: Any, trains: bool = False) -> Step:
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, use_cache=False)
    tokens = transformers.AutoTokenizer.from_pretrained(name)(_TEXT, return_tensors="pt").input_ids
    compiled = torch.compile(model)
    if trains:
        return _training(model, lambda: compiled(tokens, labels=tokens).loss)
    return torch.no_grad()(lambda: [compiled(tokens).logits])  # type: ignore[no-any-return]


def _autoencoder() -> Step:
    """Draws normal noise, drops whole channels, and compiles its optimizer too."""
    encoder = nn.Sequential(nn.Conv2d(1, 8, 3, 2), nn.BatchNorm2d(8), nn.SiLU(), nn.Dropout2d(0.2))
    middle, decoder = nn.Linear(8 * 7 * 7, 16), nn.Linear(8, 256)
    model = nn.ModuleList([encoder, middle, decoder])
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    update = torch.compile(optimizer.step)

    @torch.compile
    def loss_of(images: Any) -> Any:
        mean, log_variance = middle(encoder(images).flatten(1)).chunk(2, 1)
        logits = decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp())
        error = nn.functional.binary_cross_entropy_with_logits(logits, images.flatten(1))
        return error + (mean**2 + log_variance.exp() - log_variance).mean()

    def step() -> Sequence[Any]:
        optimizer.zero_grad()
        loss_of(torch.rand(16, 1, 16, 16)).backward()
        update()
        return list(model.state_dict().values())

    return step


def _encoder() -> Step:
    """On sequences of changing length."""
    model = nn.TransformerEncoderLayer(32, 4, 64, activation="gelu", batch_first=True)
    compiled = torch.compile(model, dynamic=True)

    def loss_of() -> Any:
        return compiled(torch.randn(3, int(torch.randint(9, 30, ())), 32)).sin().mean()

    return _training(model, loss_of)


PROGRAMS: dict[str, Callable[[], Step]] = {
    "distilgpt2-f32": lambda: _distilgpt2(torch.float32),
    "distilgpt2-bf16": lambda: _distilgpt2(torch.bfloat16),
    "distilgpt2-training": lambda: _distilgpt2(torch.float32, trains=True),
    **{name: functools.partial(_architecture, name) for name in ARCHITECTURES},
    "resnet-autocast": lambda: _architecture("resnet", autocast=True),
    "bert-autocast": lambda: _architecture("bert", autocast=True),
    "autoencoder": _autoencoder,
    "encoder-dynamic": _encoder,
}
