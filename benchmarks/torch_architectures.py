"""Ten architectures of the transformers package in miniature, and three at their published size.
All have random weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import transformers as hf

_WIDTHS = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
_LAYERS = {**_WIDTHS, "num_hidden_layers": 2}
Built = tuple[Any, dict[str, Any]]
"""A model, and a batch with labels."""


def _images(kind: Any, config: Any) -> Built:
    return kind(config), {
        "pixel_values": torch.randn(4, 3, 128, 128),
        "labels": torch.arange(4) % 2,
    }


def _text(kind: Any, config: Any) -> Built:
    tokens = torch.randint(3, 256, (4, 64))
    mask = torch.ones_like(tokens)
    mask[0, 24:] = 0
    return kind(config), {"input_ids": tokens, "attention_mask": mask, "labels": tokens.clone()}


def _whisper() -> Built:
    sizes = {"layers": 1, "attention_heads": 4, "ffn_dim": 512}
    config = hf.WhisperConfig(
        **{f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()},
        **{f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")},
        d_model=256,
        vocab_size=256,
        num_mel_bins=16,
        max_source_positions=32,
        use_cache=False,
    )
    batch = {"input_features": torch.randn(4, 16, 64), "labels": torch.randint(3, 256, (4, 16))}
    return hf.WhisperForConditionalGeneration(config), batch


_TEXT = {"vocab_size": 256, "use_cache": False}
ARCHITECTURES: dict[str, Callable[[], Built]] = {
    "resnet": lambda: _images(
        hf.ResNetForImageClassification,
        hf.ResNetConfig(embedding_size=32, hidden_sizes=[128, 256], depths=[1, 1]),
    ),
    "regnet": lambda: _images(
        hf.RegNetForImageClassification,
        hf.RegNetConfig(embedding_size=32, hidden_sizes=[128, 256], depths=[1, 1], groups_width=16),
    ),
    "convnext": lambda: _images(
        hf.ConvNextForImageClassification,
        hf.ConvNextConfig(num_stages=2, hidden_sizes=[64, 128], depths=[1, 1]),
    ),
    "vit": lambda: _images(
        hf.ViTForImageClassification, hf.ViTConfig(image_size=128, patch_size=16, **_LAYERS)
    ),
    "swin": lambda: _images(
        hf.SwinForImageClassification,
        hf.SwinConfig(image_size=128, embed_dim=32, depths=[2], num_heads=[2], window_size=4),
    ),
    "bert": lambda: _text(hf.BertForMaskedLM, hf.BertConfig(**_TEXT, **_LAYERS)),
    "gpt2": lambda: _text(
        hf.GPT2LMHeadModel,
        hf.GPT2Config(n_embd=256, n_layer=2, n_head=4, attn_implementation="eager", **_TEXT),
    ),
    "llama": lambda: _text(
        hf.LlamaForCausalLM, hf.LlamaConfig(num_key_value_heads=2, **_TEXT, **_LAYERS)
    ),
    "t5": lambda: _text(
        hf.T5ForConditionalGeneration,
        hf.T5Config(
            d_model=256,
            d_kv=64,
            d_ff=512,
            num_layers=1,
            num_heads=4,
            decoder_start_token_id=0,
            **_TEXT,
        ),
    ),
    "whisper": _whisper,
}


def _whisper_tiny() -> Built:
    """On one clip of 30 seconds, the length to which the model pads every input."""
    batch = {"input_features": torch.randn(1, 80, 3000), "labels": torch.randint(3, 256, (1, 64))}
    return hf.WhisperForConditionalGeneration(hf.WhisperConfig(use_cache=False)), batch


FULL_SIZE: dict[str, Callable[[], Built]] = {
    "resnet-50": lambda: _images(hf.ResNetForImageClassification, hf.ResNetConfig()),
    "bert-base": lambda: _text(hf.BertForMaskedLM, hf.BertConfig(use_cache=False)),
    "whisper-tiny": _whisper_tiny,
}
