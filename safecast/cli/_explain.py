"""`safecast rules explain`."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict, replace

from safecast._errors import printable
from safecast.cli import _shared
from safecast.guard import children
from safecast.guard.activation import current_evidence, decide, load_table
from safecast.guard.settings import Settings


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id")
    _shared.add_program_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from safecast.sandbox import describe_exit
    from safecast.table.explain import Approach

    program = _shared.program_arguments(args)
    settings = Settings.from_environment(os.environ).with_arguments(ignore_table=args.ignore_table)
    table = load_table(settings)
    (rule,) = _shared.rules_named([args.id], table)
    state, reason, _ = decide(rule, current_evidence(table).get(rule.framework), settings)
    # The hook sees only rules that are on.
    alone = settings.for_rule_alone(rule.id, ())
    exported = children.export(replace(alone, disable=settings.disable - {rule.id}))
    with tempfile.NamedTemporaryFile("r", encoding="utf-8") as notes:
        variables = {**os.environ, children.EXPLAIN_VARIABLE: f"{rule.id} {notes.name}"}
        exported.restore()
        done = subprocess.run([sys.executable, *program], env=variables, stdout=2, check=False)
        seen = [json.loads(line) for line in notes]
    best = min((Approach(**note) for note in seen if note), key=lambda a: a.distance, default=None)
    is_matched = best is not None and not best.misses
    if args.json:
        _shared.print_json({
            "id": rule.id,
            "state": state,
            "reason": reason,
            "returncode": done.returncode,
            "matched": is_matched,
            "nearest": best and asdict(best),
        })  # fmt: skip
        return int(not is_matched)
    print(f"{rule.id} is {state} here: {reason}.")
    if done.returncode:
        print(f"The program {describe_exit(done.returncode)}, so only its start was seen.")
    if best is None:
        nothing = "No op that the rule names was compiled." if seen else "Nothing was compiled."
        print(nothing)
    else:
        what = "matches" if is_matched else "is the nearest miss of"
        print(f"{best.line or 'unknown line'}: {best.op} {what} pattern {best.pattern}")
        print("".join(f"  {printable(miss)}\n" for miss in best.misses), end="")
    return int(not is_matched)
