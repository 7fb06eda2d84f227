"""Search for compiler faults with generated programs, and test the guard's cures on them."""

from __future__ import annotations

import argparse
import functools
import math
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from safecast import host
from safecast._errors import SafecastError, printable, unknown
from safecast.adapter import adapters
from safecast.cli import _shared, verify
from safecast.cli._progress import Progress
from safecast.cli._shared import count
from safecast.guard.activation import APPLIED, current_evidence, decide, load_table
from safecast.guard.settings import Settings
from safecast.hunt import page
from safecast.hunt.generator import SOURCES, has_portable_probes, hunting_adapters
from safecast.hunt.model import FINDINGS, CaseResult, FailureGroup, HuntPlan
from safecast.hunt.search import Hunt, Limits
from safecast.hunt.summary import summarize

_DEFAULT_BUDGET = 600.0
_LEAST_GIGABYTES = 2
_USUAL_GIGABYTES = {"cpu": 3.0, "cuda": 12.0}


def configure(parser: argparse.ArgumentParser) -> None:
    add, positive = parser.add_argument, _shared.positive
    add("--framework", default="jax", help="jax (the default) or torch")
    add("--out", type=Path, required=True, metavar="DIR", help="empty, or a hunt's to go on with")
    add(
        "--budget",
        type=positive(float),
        metavar="SECONDS",
        help="begin no program after this long, earlier runs included (default: 600)",
    )
    add("--programs", type=positive(int), metavar="N", help="stop after this many")
    add("--seed", type=int, default=0, help="draws other programs")
    add("--source", action="append", default=[], help="only these of graphs,probes,models")
    add("--rule", action="append", default=[], metavar="ID", help="only vary these rules' probes")
    add("--shard", default="1/1", metavar="I/N", help="every Nth program, from the Ith")
    add("--jobs", type=positive(int), help="programs at a time (default: one for each core)")
    add(
        "--memory",
        type=positive(float),
        metavar="GB",
        help="the cap of each process (default: 3, and 12 for cuda)",
    )
    _shared.add_device(parser)
    _shared.add_ignore_table(parser)


def run(args: argparse.Namespace) -> int:
    plan, gigabytes = _plan(args), args.memory or _USUAL_GIGABYTES[args.device]
    if not _LEAST_GIGABYTES <= gigabytes < 2**20:
        raise SafecastError(f"--memory is in GB, and a compiler needs {_LEAST_GIGABYTES} or more")
    seconds = args.budget or (math.inf if args.programs else _DEFAULT_BUDGET)
    limits = Limits(seconds, args.programs, args.jobs or _shared.cores(), int(gigabytes * 2**30))
    hunt, is_interrupted = Hunt(plan, args.out, _header(plan)), False
    try:
        with _shared.signals_as_interrupts(), Progress("programs") as bar:
            hunt.run(limits, functools.partial(_show, bar, hunt, args.programs))
    except KeyboardInterrupt:
        is_interrupted = True
        _shared.say("interrupted; the same command goes on")
    summary = {**summarize(hunt), "interrupted": is_interrupted}
    try:
        with (args.out / "summary.json").open("w") as file:
            _shared.print_json(summary, file)
        (args.out / "summary.html").write_text(page.render(summary), encoding="utf-8")
    except OSError as error:
        raise SafecastError(f"{args.out}: {error.strerror}") from None
    if args.json:
        _shared.print_json(summary)
    else:
        _print(summary, args.out)
    if is_interrupted:
        return verify.INTERRUPTED
    if summary["findings"]:
        return verify.FOUND
    return verify.UNFINISHED if 2 * summary["verdicts"]["not judged"] >= summary["programs"] else 0


def _plan(args: argparse.Namespace) -> HuntPlan:

    if args.framework not in (hunted := hunting_adapters()):
        raise SafecastError(f"--framework: {unknown('framework', args.framework, hunted)}")
    _shared.use_device(args.device, [args.framework])
    shard = re.fullmatch(r"(\d{1,9})/(\d{1,9})", args.shard)
    if not (shard and 1 <= int(shard[1]) <= int(shard[2])):
        raise SafecastError(f"--shard takes I/N with I from 1 to N, as in 2/4, not {args.shard!r}")
    settings = Settings.from_environment(os.environ)
    if settings.disable_all:
        raise SafecastError("a hunt tests the guard: unset SAFECAST_DISABLE, or use --ignore-table")
    settings = settings.with_arguments(ignore_table=args.ignore_table, mode="fix", verify=False)
    rules = load_table(replace(settings, ignore_table=False)).of(args.framework)
    rules = [rule for rule in rules if has_portable_probes(rule)]
    mutated = _shared.names("rule", args.rule, [rule.id for rule in rules])
    usual = ["probes"] if mutated else [name for name in SOURCES if rules or name != "probes"]
    sources = _shared.names("source", args.source, SOURCES) or tuple(sorted(usual))
    if mutated and "probes" not in sources:
        raise SafecastError("--rule picks among the probes, which --source leaves out")
    if "probes" in sources and not rules:
        raise SafecastError(f"--source: there is no rule for {args.framework}, and so no probe")
    part = int(shard[1]), int(shard[2])
    return HuntPlan(args.framework, args.seed, sources, part, settings, mutated)


def _header(plan: HuntPlan) -> dict[str, Any]:
    """What must be the same for a hunt to go on."""

    table = load_table(plan.settings)
    if not (evidence := current_evidence(table).get(plan.framework)):
        raise SafecastError(f"{adapters()[plan.framework].distribution} is not installed")
    states = {r.id: decide(r, evidence, plan.settings).state for r in table.of(plan.framework)}
    return {
        "framework": plan.framework,
        "release": evidence.facts.version,
        "cpu": host.detect().cpu_id + host.about_target(),
        "seed": plan.seed,
        "sources": plan.sources,
        "mutated": plan.mutated,
        "shard": plan.shard,
        "ignore_table": plan.settings.ignore_table,
        "active_rules": [name for name, state in states.items() if state in APPLIED],
    }


def _show(bar: Progress, hunt: Hunt, total: int | None, entry: CaseResult | FailureGroup) -> None:
    if isinstance(entry, FailureGroup) and entry.verdict in FINDINGS:
        bar.say(f"{entry.verdict}: {entry.symptom}")
    found = sum(group.verdict in FINDINGS for group in hunt.groups.values())
    bar.count(len(hunt.results), total, count(found, "finding"))


def _print(summary: Mapping[str, Any], folder: Path) -> None:
    programs = count(summary["programs"], "program")
    print(f"{summary['framework']} {summary['release']}: {programs} in {summary['seconds']:.0f} s")
    _shared.print_columns([(word, str(n)) for word, n in summary["verdicts"].items()], indent="  ")
    for each in summary["findings"]:
        rules = (
            f" ({', '.join(each['rules'])})" if each["rules"] and each["verdict"] != "harm" else ""
        )
        print(printable(f"{each['verdict']}{rules}: {each['symptom']}"))
        print(f"  {count(each['programs'], 'program')}; see {folder / each['folder']}")
    print(f"{count(len(summary['findings']), 'finding')}: {folder / 'summary.html'}")
