"""Remedies for loops and branches."""

from __future__ import annotations

from safecast.frameworks.jax.ir.builder import Site, Tensor
from safecast.frameworks.jax.ir.ops import body_ops, is_used


def remove_dead_loop(site: Site) -> None:
    """Exact for a loop that is `dead`: nothing uses its results, and it has no effects."""
    if not is_used(site.op):
        site.replace(*site.operands)


def branches_to_select(site: Site) -> None:
    """Runs every branch and selects. Exact if they are `straight`: finite, with no effects."""
    outcomes = []
    for region in site.op.regions:
        *computing, returning = body_ops(region)
        for op in computing:
            op.move_before(site.op)
        outcomes.append([Tensor(site, value) for value in returning.operands])
    (index,), chosen = site.operands, outcomes.pop()  # any index out of range takes the last
    for number, outcome in enumerate(outcomes):
        is_taken = index.compare("EQ", number)
        chosen = [old.unless(is_taken, new) for old, new in zip(chosen, outcome, strict=True)]
    site.replace(*chosen)
