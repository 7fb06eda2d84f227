"""Remedies for loops."""

from __future__ import annotations

from safecast.frameworks.jax.builder import Site


def remove_dead_loop(site: Site) -> None:
    """Exact for a loop that is `dead`: nothing uses its results, and it has no effects."""
    if not any(True for result in site.op.results for _ in result.uses):
        site.replace(*site.operands)
