"""Sweep ops, dtypes and contexts on the real compiler, against an exact reference."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from safecast._errors import SafecastError
from safecast.adapter import adapters
from safecast.cli import _shared
from safecast.cli._progress import Progress
from safecast.conformance.reference.formats import FORMATS
from safecast.conformance.sweep import page
from safecast.conformance.sweep.measure import Sweeps
from safecast.conformance.sweep.plan import CONTEXTS, LEVELS, OPS, Plan
from safecast.conformance.sweep.report import Report, sweep

_FAILURES_SHOWN = 10


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    frameworks = [name for name, each in adapters().items() if isinstance(each, Sweeps)]
    add("--framework", choices=frameworks, default="jax", help="default: jax")
    _shared.add_device(parser)
    add("--level", choices=LEVELS, default="quick", help="default: quick")
    add("--op", action="append", default=[], help="only these ops, as in convert,add,chain")
    add("--dtype", action="append", default=[], help="only these operand dtypes or cast targets")
    add("--context", action="append", default=[], help="only these contexts, as in alone,max")
    add("--seed", type=int, default=0, help="draws other values, contexts and chains")
    guard = parser.add_mutually_exclusive_group().add_argument
    guard("--exact", action="store_true", help="cure faults of the last bit too, and fail on them")
    guard("--unguarded", action="store_true", help="measure the bare compiler only")
    add("--jobs", type=int, help="programs at a time (default: one for each core)")
    add("--out", type=Path, default="conform-report", help="a folder (default: %(default)s)")
    add("--resume", action="store_true", help="go on with the unfinished sweep in that folder")


def run(args: argparse.Namespace) -> int:
    _shared.use_device(args.device, [args.framework])
    jobs = _shared.cores() if args.jobs is None else args.jobs
    if jobs < 1 or args.seed < 0:
        raise SafecastError("--jobs must be at least 1, and --seed at least 0")
    ops, dtypes = _shared.names("op", args.op, OPS), _shared.names("dtype", args.dtype, FORMATS)
    contexts = _shared.names("context", args.context, CONTEXTS)
    plan = Plan(args.framework, args.level, args.seed, ops, dtypes, contexts)
    settings, _ = _shared.settings_and_table()
    guard = "off" if args.unguarded else "exact" if args.exact or settings.exact else "default"
    journal = args.out / "journal.jsonl"
    try:
        with Progress("programs") as bar:
            report = sweep(
                plan,
                guard,
                jobs=jobs,
                journal_path=journal,
                resume=args.resume,
                on_result=bar.count,
            )
        as_json = json.dumps(report.to_json())
        (args.out / "report.json").write_text(as_json)
        (args.out / "report.html").write_text(page.render(report), encoding="utf-8")
        journal.unlink()
    except OSError as error:
        raise SafecastError(f"cannot keep the results in {args.out}: {error}") from error
    except KeyboardInterrupt:
        _shared.say("interrupted; the same command with --resume goes on")
        raise
    if args.json:
        print(as_json)
    else:
        _print_summary(report, args.out)
    return int(bool(report.failures))


def _print_summary(report: Report, folder: Path) -> None:
    print(f"{report.compiler} on {report.machine}, level {report.plan.level}, guard {report.guard}")
    counts = report.counts()
    verdicts = [v for v in counts["unguarded"] if any(side[v] for side in counts.values())]
    rows = [(verdict, *(str(side[verdict]) for side in counts.values())) for verdict in verdicts]
    _shared.print_columns([("programs", *counts), *rows], indent="  ")
    for result in report.failures[:_FAILURES_SHOWN]:
        print(f"{result.final.verdict}: {result.cell}: {' '.join(result.final.detail.split())}")
    if report.guard == "default" and any(counts["guarded"][v] for v in ("last-bit", "zero-sign")):
        print("Faults of the last bit and of zero's sign are cured and counted only with --exact.")
    print(
        f"{len(report.failures)} of {len(report.results)} programs fail: {folder / 'report.html'}"
    )
