"""Runs PyTorch's own OpInfo samples eagerly, unguarded and with kernels and gradients checked.

    python -m tools.kernel_opinfo [--samples 5000] [--seed 0]

No rule is on. It takes only samples that reach a watched op, and needs the package expecttest.
Exits with 1 if one was called wrong, or a bit or an error changed.
"""

from __future__ import annotations

import argparse
import copy
import os
import random
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

import safecast
from safecast import _state
from safecast.frameworks.torch.guard.dispatcher import DISPATCHER
from safecast.judge import OUTCOMES
from safecast.self_check.budget import BUDGET
from tools.torch_opinfo import DTYPES, Sample, bits, call_one, results

SAMPLES_OF_A_KIND = 8


def samples(seed: int) -> Iterator[Sample]:
    from torch.testing._internal.common_methods_invocations import op_db

    ops = [op for op in op_db if not any(word in op.name for word in ("empty", "jiterator"))]
    chance, pairs = random.Random(seed), [(op, x) for op in ops for x in {*DTYPES, torch.complex64}]
    pairs.sort(key=lambda pair: (pair[0].full_name, str(pair[1])))
    for op, dtype in chance.sample(pairs, len(pairs)):
        if dtype in op.supported_dtypes("cpu"):
            backward = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
            backward &= dtype.is_floating_point or dtype.is_complex
            torch.manual_seed(seed)
            found = list(enumerate(op.sample_inputs("cpu", dtype, requires_grad=backward)))
            for n, x in chance.sample(found, min(len(found), SAMPLES_OF_A_KIND)):
                yield Sample(
                    f"{op.full_name} {dtype} #{n}", backward, (op.op, (x.input, *x.args), x.kwargs)
                )


def _apart(sample: Sample) -> Sample:
    """Samples of a batch norm share their running statistics."""
    is_shared = "batch_norm" in sample.name
    return (
        sample._replace(call=(sample.call[0], *copy.deepcopy(sample.call[1:])))
        if is_shared
        else sample
    )


def outcome(sample: Sample) -> str:
    try:
        return bits(results(call_one, [_apart(sample)])[0])
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def checked(sample: Sample) -> tuple[str, dict[str, Any]]:
    """Each of its calls is the first of its kind."""
    for slot in DISPATCHER._slots.values():
        slot.watcher.__self__._kinds.clear()
        slot.watcher.__self__._by_signature.clear()
    checks = _state._installed.checks
    checks._open.clear()
    checks._totals.clear()
    BUDGET._start_anew()
    return outcome(sample), checks.to_json()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    os.environ["SAFECAST_IGNORE_TABLE"] = "1"
    torch.set_num_threads(1)
    unguarded = [(x, outcome(x), outcome(x)) for x in samples(options.seed)]
    safecast.install(verify=True)
    counts = Counter[str]()
    for sample, first, second in unguarded:
        got, found = checked(sample)
        found = {**found, **{x: found[f"kernel_{x}"] + found[f"derivative_{x}"] for x in OUTCOMES}}
        counts["with a derivative"] += bool(found["derivative_right"])
        if found["wrong"]:
            print(
                f"{sample.name}: {found['not_right'][0]['name']}: {found['not_right'][0]['detail']}"
            )
        elif got != first == second:
            counts["changed"] += 1
            print(f"{sample.name}: changed from {first} to {got}")
        verdicts = (x for x in reversed(OUTCOMES) if found[x])
        counts.update(list(verdicts)[:1])
        if sum(counts[x] for x in OUTCOMES) >= options.samples:
            break
    print(f"torch {torch.__version__}: {dict(counts)}")
    return int(bool(counts["wrong"] or counts["changed"]))


if __name__ == "__main__":
    raise SystemExit(main())
