"""Hides ops from each other. Exact, because a barrier is the identity."""

from __future__ import annotations

from collections.abc import Sequence

from safecast.frameworks.jax.builder import Site


def operand_barrier(site: Site, operands: Sequence[int] | None = None) -> None:
    for position, operand in enumerate(site.operands):
        if operands is None or position in operands:
            site.set_operand(position, operand.barrier())


def result_barrier(site: Site) -> None:
    site.map_results(lambda _, result: result.barrier())
