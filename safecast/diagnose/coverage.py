"""How much of a run's work was judged."""

from __future__ import annotations

from collections import defaultdict


class Coverage:
    """Of the sampled calls. Each framework has its own unit of work, so each weighs the same."""

    def __init__(self) -> None:
        self._calls: dict[str, list[tuple[float, float]]] = defaultdict(list)
        self._unsized = 0

    def add(self, framework: str, work: float, judged: float) -> None:
        self._calls[framework].append((work, judged))

    def add_unsized(self, calls: int) -> None:
        """Calls that were not judged, and whose work is unknown. Each counts as the largest."""
        self._unsized += calls

    @property
    def share(self) -> float:
        """From 0 to 1, and 0 if nothing ran."""
        shares = []
        for calls in self._calls.values():
            works, judged = zip(*calls, strict=True)
            total = sum(works) + self._unsized * max(works)
            shares.append(sum(judged) / total if total else float(not self._unsized))
        return min(sum(shares) / len(shares), 1.0) if shares else 0.0


def percent(share: float) -> str:
    """Rounded down, so that "100%" means all."""
    return f"{int(share * 1000 + 1e-6) / 10:g}%"
