"""The self-check's false alarms and changed bits, on the hunt's programs under a plain install().

    python -m tools.self_check_generated FRAMEWORK COUNT [--seed N] [--start N]

Each program runs in one process with the rules alone, and in another with the default self-check
too, which has the budget of a new process each time. Where that convicts, the hunt's judge says
whether the rules had left the program wrong. Exits with 1 after a false alarm or a changed bit.
"""

from __future__ import annotations

import argparse
import hashlib
import os
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

import safecast
from safecast import _state
from safecast._errors import Inconclusive
from safecast.guard.activation import load_table
from safecast.guard.settings import Settings
from safecast.hunt.generator import SOURCES, has_portable_probes, hunting_adapters
from safecast.hunt.model import HuntPlan
from safecast.sandbox import CallFailed
from safecast.sandbox.session import Session
from safecast.self_check.budget import BUDGET

RULES_ALONE = Settings(verify=False)
PROGRAMS_A_PROCESS, SECONDS = 500, 120
REPEATS = 20
"""Threads that add atomically keep one order most of the time."""


def observed(run: Callable[[], list[bytes]], is_checked: bool) -> tuple[str, dict[str, Any]]:
    if not _state.is_installed():
        os.environ["SAFECAST_VERIFY"] = "" if is_checked else "0"
        safecast.install()
    warnings.simplefilter("ignore")
    BUDGET._start_anew()
    checks = _state._installed.checks
    for part in () if checks is None else (checks._open, checks._gaps, checks._totals):
        part.clear()
    with tempfile.TemporaryDirectory() as os.environ["SAFECAST_CACHE"]:
        bits = hashlib.sha256(b"".join(run())).hexdigest()
    return bits, {} if checks is None else checks.to_json()


def run_jax(build: Any, inputs: Any, is_checked: bool) -> tuple[str, dict[str, Any]]:
    from safecast.frameworks.jax.run import compiler

    compiler._guard_with = lambda _: None
    return observed(
        lambda: [np.asarray(x).tobytes() for x in compiler.execute(build, inputs)], is_checked
    )


def run_torch(case: Any, is_checked: bool) -> tuple[str, dict[str, Any]]:
    from safecast.frameworks.torch.run import compiler

    return observed(lambda: compiler.bits(case), is_checked)


def run_in(backend: Any, case: Any, is_checked: bool) -> tuple[str, dict[str, Any]]:
    try:
        if backend.framework == "torch":
            return backend.session.call(
                f"{__spec__.name}:run_torch", case, is_checked, timeout=SECONDS
            )
        name = f"{__spec__.name}:run_jax"
        return backend.worker.with_program(
            name, case.program, case.inputs, is_checked, timeout=SECONDS
        )
    except CallFailed as failure:
        return f"failed: {failure}", {}


def outcome_of(control: Any, checked: Any, lab: Any, case: Any) -> tuple[str, str]:
    (bits, _), (checked_bits, found) = run_in(control, case, False), run_in(checked, case, True)
    wrong = [each["detail"] for each in found.get("not_right", ()) if each["verdict"] == "wrong"]
    if bits.startswith("failed"):
        return "fails without the check", ""
    if wrong or "KnownFaultError" in checked_bits:
        is_true = lab.test(case).is_wrong
        return "a real fault" if is_true else "FALSE ALARM", str(wrong or checked_bits)
    if bits != checked_bits:
        if any(bits != run_in(lab, case, False)[0] for _ in range(REPEATS)):
            return "does not repeat without the check", ""
        return "CHANGED", checked_bits
    verdicts = {each["verdict"] for each in found["not_right"]}
    return max(verdicts, default="right"), ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", choices=hunting_adapters())
    parser.add_argument("count", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--start", type=int, default=0)
    options = parser.parse_args()
    adapter, counts = hunting_adapters()[options.framework], Counter[str]()
    plan = HuntPlan(options.framework, options.seed, tuple(sorted(SOURCES)), (1, 1), RULES_ALONE)
    rules = list(filter(has_portable_probes, load_table(RULES_ALONE).of(options.framework)))
    end = options.start + options.count
    for first in range(options.start, end, PROGRAMS_A_PROCESS):
        with (
            Session(1e9, SECONDS) as one,
            Session(1e9, SECONDS) as two,
            Session(1e9, SECONDS) as lab,
        ):
            generator = adapter.generator_type()(one, rules)
            for number in range(first, min(first + PROGRAMS_A_PROCESS, end)):
                try:
                    drawn = generator.draw(plan.source_of(number), plan.seed_of(number))
                    backends = (
                        adapter.backend_type()(x, RULES_ALONE, drawn.setup) for x in (one, two, lab)
                    )
                    outcome, detail = outcome_of(*backends, drawn.case)
                except Inconclusive as reason:
                    outcome, detail = "not judged", str(reason)
                counts[outcome] += 1
                if detail:
                    print(f"{number}: {outcome}: {detail}", flush=True)
        print(f"up to {number}: {dict(counts)}", flush=True)
    return int(any(outcome.isupper() for outcome in counts))


if __name__ == "__main__":
    raise SystemExit(main())
