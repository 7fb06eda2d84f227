"""What two more judges say of a wrong result."""

from __future__ import annotations

from collections.abc import Mapping

from safecast.frameworks.jax.run.literals import Array, same_bits
from safecast.frameworks.jax.run.program import BlockCase
from safecast.frameworks.jax.run.worker import Worker, compare
from safecast.judge import Opinion

INTERPRETER, OP_BY_OP = "the StableHLO reference interpreter", "XLA op by op, unoptimised"


def second_opinions(worker: Worker, case: BlockCase) -> dict[str, Opinion]:
    trial = worker.trial(case)

    def opinion(outputs: list[Array] | None) -> Opinion:
        if outputs is None:
            return "none"
        if not compare(trial.expected or worker.judge(case).expected, outputs).is_wrong:
            return "right"
        return "same" if trial.outputs and same_bits(outputs, trial.outputs) else "other"

    return {
        INTERPRETER: opinion(worker.interpreted(case)),
        OP_BY_OP: opinion(worker.op_by_op(case)),
    }


def is_disputed(opinions: Mapping[str, Opinion]) -> bool:
    """The interpreter shares code with XLA's constant folder, so its word alone does not acquit."""
    return opinions[INTERPRETER] == "same" and opinions[OP_BY_OP] != "right"
