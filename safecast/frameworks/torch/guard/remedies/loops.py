"""The remedy for Inductor's choices of loops."""

from __future__ import annotations

from safecast.frameworks.torch.guard.compilation import Compilation


def decline(compilation: Compilation) -> bool:
    """Each choice is an optimisation, and Inductor has a plain way to write the same loop."""
    return True
