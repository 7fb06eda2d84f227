"""How far a result may lie from its reference, by device and by the kind of reference.

The rows differ since the references do: one that moves each rounding spreads further than one that
moves only the inputs. `python -m tools.verdicts` shows what a change here does.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Tolerance:
    last_places: float
    """What two results may differ by with no further run."""
    by_dtype: Mapping[str, float] = field(default_factory=dict)
    """Exceptions to that. "narrow" stands for any other dtype of 16 bits or fewer."""
    least_share: float = 0
    """Of the value, however fine its last place."""
    margin: float = 8
    """The multiple of the measured spread that is allowed."""
    narrow_margin: float = 8
    blurred: float = 0.25
    """An allowance above this share of a typical element could hide a fault."""

    def share(self, eps: float, dtype: str = "", itemsize: int = 4) -> float:
        usual = self.by_dtype.get("narrow" if itemsize <= 2 else "", self.last_places)
        return max(self.least_share, self.by_dtype.get(dtype, usual) * eps)


_MEASURED_ON_CPU = {
    "nudged inputs": Tolerance(32, {"bfloat16": 2, "float16": 4, "float64": 1024}, blurred=0.1),
    "jittered roundings": Tolerance(32, {"narrow": 2}, narrow_margin=4),
    "interpreted roundings": Tolerance(32, least_share=0.01, margin=16),
    "float64 kernel": Tolerance(16, least_share=1e-3),
    "optimizer's step": Tolerance(4, least_share=0.01),
    "probe": Tolerance(4, least_share=1e-4),
}
# CUDA's rows are not measured. The adapters widen them where TF32 or sums in half types are on.
TOLERANCES: Mapping[str, Mapping[str, Tolerance]] = {
    "cpu": _MEASURED_ON_CPU,
    "cuda": _MEASURED_ON_CPU,
}
