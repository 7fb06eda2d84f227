"""distilgpt2 with its real weights, in plain JAX: python tools/distilgpt2.py [float32|bfloat16]

Needs huggingface_hub and safetensors. The first run downloads 350 MB.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np

REPOSITORY = "distilbert/distilgpt2"
LAYERS, HEADS = 6, 12
# "A compiler turns a program into machine code, and most people trust it to do so without a
# mistake. When the numbers come out wrong, the last thing that they suspect is the"
PROMPT = """32 17050 4962 257 1430 656 4572 2438 11 290 749 661 3774 340 284 466 523 1231 257
7457 13 1649 262 3146 1282 503 2642 11 262 938 1517 326 484 4099 318 262"""


def weights(dtype="float32"):
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    with safe_open(hf_hub_download(REPOSITORY, "model.safetensors"), "numpy") as file:
        return {
            name.removeprefix("transformer."): jnp.asarray(
                file.get_tensor(name).astype(jnp.dtype(dtype), copy=False)
            )
            for name in file.keys()  # noqa: SIM118 (it is no mapping)
            if not name.endswith(".attn.bias")  # the causal mask
        }


def tokens():
    return np.array([PROMPT.split()], np.int32)


def _dense(params, name, x):
    return x @ params[f"{name}.weight"] + params[f"{name}.bias"]


def _norm(params, name, x):
    centred = x.astype(np.float32) - x.astype(np.float32).mean(-1, keepdims=True)
    normal = centred * jax.lax.rsqrt((centred * centred).mean(-1, keepdims=True) + 1e-5)
    return normal.astype(x.dtype) * params[f"{name}.weight"] + params[f"{name}.bias"]


def _attention(params, name, x):
    parts = jnp.split(_dense(params, f"{name}.c_attn", x), 3, -1)
    query, key, value = (part.reshape(*x.shape[:2], HEADS, -1) for part in parts)
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key).astype(np.float32) / query.shape[-1] ** 0.5
    shares = jax.nn.softmax(jnp.where(jnp.tri(x.shape[1], dtype=bool), scores, -1e9))
    mixed = jnp.einsum("bhqk,bkhd->bqhd", shares.astype(x.dtype), value)
    return _dense(params, f"{name}.c_proj", mixed.reshape(x.shape))


def logits(params, ids, after_layer=lambda layer, x: x):
    """`after_layer` may change the hidden state, as to plant a fault in the middle."""
    x = params["wte.weight"][ids] + params["wpe.weight"][: ids.shape[1]]
    for layer in range(LAYERS):
        name = f"h.{layer}"
        x = x + _attention(params, f"{name}.attn", _norm(params, f"{name}.ln_1", x))
        hidden = jax.nn.gelu(_dense(params, f"{name}.mlp.c_fc", _norm(params, f"{name}.ln_2", x)))
        x = after_layer(layer, x + _dense(params, f"{name}.mlp.c_proj", hidden))
    return _norm(params, "ln_f", x) @ params["wte.weight"].T


def main(dtype="float32"):
    scores = np.asarray(jax.jit(logits)(weights(dtype), tokens()))
    print("next token:", scores[0, -1].argmax())


if __name__ == "__main__":
    main(*sys.argv[1:])
