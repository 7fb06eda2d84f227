"""The steps of `reference.chains`, in JAX."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from safecast.conformance.reference.chains import Chain, Ints, lowest, weights


def run(steps: Chain, x: Any, zero: Any) -> Any:
    """`zero` is an argument of the program: an index that adds it is unknown to the compiler."""

    def chain(steps: Chain, x: Any) -> Any:
        for step in steps:
            x = functions[step.name](x, *step.arguments)
        return x

    def indices(values: Ints, known: bool) -> Any:
        return np.array(values, np.int32) + (0 if known else zero)

    def assign(x: Any, source: Chain, starts: Ints, accumulate: bool) -> Any:
        patch = chain(source, x)
        place = x.at[tuple(slice(s, s + n) for s, n in zip(starts, patch.shape, strict=True))]
        return place.add(patch) if accumulate else place.set(patch)

    def scatter_add(x: Any, axis: int, where: Ints, known: bool) -> Any:
        before = (slice(None),) * axis
        return x.at[(*before, indices(where, known))].add(x[(*before, slice(len(where)))])

    def loop(
        x: Any, start: int, test: str, bound: int, stride: int, counted: bool, body: Chain
    ) -> Any:
        def iterate(state: Any) -> Any:
            y = chain(body, state[1])
            return state[0] + stride, y + state[0].astype(y.dtype) if counted else y

        goes_on = getattr(operator, test)
        return lax.while_loop(lambda state: goes_on(state[0], bound), iterate, (start, x))[1]

    def scan(x: Any, reverse: bool, body: Chain) -> Any:
        def iterate(carry: Any, row: Any) -> Any:
            return carry + chain(body, row), carry

        return lax.scan(iterate, jnp.zeros_like(x[0]), x, reverse=reverse)[1]

    functions: dict[str, Callable[..., Any]] = {
        "slice": lax.slice,
        "dynamic_slice": lambda x, starts, sizes, known: lax.dynamic_slice(
            x, list(indices(starts, known)), sizes
        ),
        "update": lambda x, source, starts, known: lax.dynamic_update_slice(
            x, chain(source, x), list(indices(starts, known))
        ),
        "assign": assign,
        "pad": lambda x, value, config: lax.pad(x, np.array(value, x.dtype), config),
        "window": _window,
        "convolve": _convolve,
        "reverse": jnp.flip,
        "transpose": lax.transpose,
        "reshape": lax.reshape,
        "broadcast": lambda x, axis, n: jnp.broadcast_to(
            jnp.expand_dims(x, axis), (*x.shape[:axis], n, *x.shape[axis:])
        ),
        "concatenate": lambda x, axis, *parts: lax.concatenate([chain(p, x) for p in parts], axis),
        "take": lambda x, axis, where, known: jnp.take(x, indices(where, known), axis, mode="clip"),
        "scatter_add": scatter_add,
        "reduce": lambda x, how, axis: (
            x.sum(axis, dtype=x.dtype) if how == "sum" else getattr(x, how)(axis)
        ),
        "cumsum": lambda x, axis: lax.cumsum(x, axis),
        "sort": jnp.sort,
        "dot": lambda x, n: jnp.dot(x, weights((x.shape[-1], n), x.dtype), precision="highest"),
        "convert": lax.convert_element_type,
        "combine": lambda x, name, other: getattr(jnp, name)(x, chain(other, x)),
        "where": lambda x, test, left, other: jnp.where(
            getattr(operator, test)(chain(left, x), x), x, chain(other, x)
        ),
        "full": jnp.full_like,
        "weights": lambda x: jnp.asarray(weights(x.shape, x.dtype)),
        "iota": lambda x, axis: lax.broadcasted_iota(x.dtype, x.shape, axis),
        "loop": loop,
        "scan": scan,
        "cond": lambda x, limit, above, below: lax.cond(
            x.ravel()[0] > limit, lambda x: chain(above, x), lambda x: chain(below, x), x
        ),
    }
    return chain(steps, x)


def _window(x: Any, how: str, *window: Any) -> Any:
    start, combine = (0, lax.add) if how == "sum" else (lowest(x.dtype), lax.max)
    return lax.reduce_window(x, np.array(start, x.dtype), combine, *window)


def _convolve(x: Any, features: int, sizes: Ints, *window: Any) -> Any:
    spatial = "DHW"[-len(sizes) :]
    layout = (f"N{spatial}C", f"{spatial}IO", f"N{spatial}C")
    kernel = weights((*sizes, x.shape[-1], features), x.dtype)
    return lax.conv_general_dilated(x[None], kernel, *window, layout, precision="highest")[0]
