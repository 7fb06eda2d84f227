"""What two more judges say of a wrong result."""

from __future__ import annotations

from collections.abc import Mapping

from safecast.frameworks.jax.diagnose.bench import Bench, compare
from safecast.frameworks.jax.diagnose.literals import Array, same_bits
from safecast.frameworks.jax.diagnose.program import BlockCase

INTERPRETER, OP_BY_OP = "the StableHLO reference interpreter", "XLA op by op, unoptimised"
RIGHT, SAME = "gives the right result", "gives the same wrong result"


def second_opinions(bench: Bench, case: BlockCase) -> dict[str, str]:
    trial = bench.trial(case)

    def opinion(outputs: list[Array] | None) -> str:
        if outputs is None:
            return "cannot run it"
        if compare(trial.expected or bench.judge(case).expected, outputs) is None:
            return RIGHT
        is_same = trial.outputs and same_bits(outputs, trial.outputs)
        return SAME if is_same else "gives yet another result"

    return {INTERPRETER: opinion(bench.interpreted(case)), OP_BY_OP: opinion(bench.op_by_op(case))}


def is_disputed(opinions: Mapping[str, str]) -> bool:
    """The interpreter shares code with XLA's constant folder, so its word alone does not acquit."""
    return opinions[INTERPRETER] == SAME and opinions[OP_BY_OP] != RIGHT
