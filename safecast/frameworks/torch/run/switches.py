"""Inductor's switches. The self-check's variants and a fault's causes use them."""

from __future__ import annotations

from typing import NamedTuple


class Switch(NamedTuple):
    option: str
    value: bool | int
    part: str
    """What that value turns off."""
    is_rewrite: bool = False
    """The variant "no-rewrites" sets it."""


# Narrowest first.
SWITCHES = (
    Switch("joint_graph_constant_folding", False, "constant folding", True),
    Switch("pattern_matcher", False, "pattern matcher", True),
    Switch("use_joint_graph_passes", False, "joint-graph passes"),
    Switch("use_post_grad_passes", False, "post-grad passes"),
    Switch("inplace_buffers", False, "reuse of buffers in place", True),
    Switch("allow_buffer_reuse", False, "reuse of freed buffers", True),
    Switch("layout_optimization", False, "choice of layouts", True),
    Switch("emulate_precision_casts", True, "removal of casts"),
    Switch("cpp.enable_tiling_heuristics", False, "tiling heuristics", True),
    Switch("cpp.simdlen", 1, "vectorised C++"),
    Switch("max_fusion_size", 1, "fusion of loops"),
    Switch("fallback_by_default", True, "lowerings"),
)
NO_REWRITES = {switch.option: switch.value for switch in SWITCHES if switch.is_rewrite}
