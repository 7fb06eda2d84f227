"""oneDNN's layer of an LSTM, step by step. It has no form in float64 of its own."""

from __future__ import annotations

from typing import Any

import torch

from safecast.frameworks.torch.guard.remedies.kernels import Arguments

_LSTM = 2


def _unrolled(given: Arguments, weights: list[Any], cell: Any) -> list[tuple[Any, ...]]:
    """For each step, in the order of the run: its time, its gates, and the states around it."""
    if given["mode"] != _LSTM or given["batch_sizes"]:
        raise NotImplementedError("it has no independent route")
    driven, hidden, steps = given["input"] @ weights[0].T, given["hx_"], []
    if given["has_biases"]:
        driven += weights[2] + weights[3]
    for time in range(len(driven))[:: -1 if given["reverse"] else 1]:
        enter, keep, new, show = (driven[time] + hidden @ weights[1].T).chunk(4, -1)
        gates = enter, keep, new, show = enter.sigmoid(), keep.sigmoid(), new.tanh(), show.sigmoid()
        before, cell = (hidden, cell), keep * cell + enter * new
        hidden = show * cell.tanh()
        steps.append((time, gates, before, (hidden, cell)))
    return steps


def lstm(given: Arguments) -> tuple[Any, ...]:
    steps = _unrolled(given, [given[f"weight{n}"] for n in range(4)], given["cx_"])
    in_time = steps[::-1] if given["reverse"] else steps
    return torch.stack([after[0] for *_, after in in_time]), *steps[-1][-1], None


def lstm_backward(given: Arguments) -> tuple[Any, ...]:
    x, weights = given["input"], [given[f"weight{n}"] for n in range(1, 5)]
    by_output, by_hidden, by_cell = (
        torch.zeros_like(given[result]) if given[name] is None else given[name]
        for name, result in (("grad_output", "output"), ("grad_hy", "hy_"), ("grad_cy", "cy_"))
    )
    by_gates, earlier = x.new_empty(*x.shape[:2], len(weights[0])), torch.empty_like(by_output)
    for time, gates, before, (_, cell) in reversed(_unrolled(given, weights, given["cx_tmp"])):
        (enter, keep, new, show), shown = gates, cell.tanh()
        by_hidden = by_hidden + by_output[time]
        by_cell = by_cell + by_hidden * show * (1 - shown**2)
        parts = (
            by_cell * new * enter * (1 - enter),
            by_cell * before[1] * keep * (1 - keep),
            by_cell * enter * (1 - new**2),
            by_hidden * shown * show * (1 - show),
        )
        by_gates[time], earlier[time] = torch.cat(parts, -1), before[0]
        by_hidden, by_cell = by_gates[time] @ weights[1], by_cell * keep
    rows = by_gates.flatten(0, 1)
    by_weights = (rows.T @ each.flatten(0, 1) for each in (x, earlier))
    by_bias = rows.sum(0) if given["has_biases"] else None
    return by_gates @ weights[0], *by_weights, by_bias, by_bias, by_hidden, by_cell
