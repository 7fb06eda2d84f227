"""List the known faults of any release, and the nearest releases without them."""

from __future__ import annotations

import argparse
import functools
import re
from dataclasses import replace

from safecast import host
from safecast._errors import SafecastError, unknown
from safecast.adapter import adapters
from safecast.cli import _shared
from safecast.guard.activation import facts_on
from safecast.host.named import host_named
from safecast.table import Facts, why_unaffected
from safecast.table.advice import nearest_without
from safecast.table.gaps import gaps_of
from safecast.table.measurements import is_measured


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("release", help="such as jaxlib==0.5.0 or torch==2.7.1")
    parser.add_argument("--cpu", help="an archspec name such as neoverse-v2 (default: this host)")
    _shared.add_device(parser)


def run(args: argparse.Namespace) -> int:

    framework, version = _parse_release(args.release)
    _, table = _shared.settings_and_table()
    machine = host_named(args.cpu) if args.cpu else host.detect()
    adapter, device = adapters()[framework], args.device
    if device not in adapter.devices:
        raise SafecastError(f"--device {device}: safecast guards {framework} only on the CPU")

    @functools.cache
    def facts_of(release: str) -> Facts:
        facts = facts_on(device, adapter, machine, release)
        # Another release brings its own libraries.
        cards = {key: x for key, x in facts.gpu.items() if key in ("capability", "driver")}
        return replace(facts, gpu=cards)

    gaps = gaps_of(framework, version) if device == "cpu" else []
    faults = [rule for rule in table.of(framework) if not why_unaffected(rule, facts_of(version))]
    nearest = {r: nearest_without([r], version, facts_of) for r in faults}
    # Some faults are in every release; asking to be rid of those too would leave no answer.
    avoidable = [rule for rule in faults if nearest[rule][1]]
    upgrade = nearest_without(avoidable, version, facts_of)[1]
    older, newer = nearest_without(faults, version, facts_of)
    report = {
        "package": adapter.distribution,
        "version": version,
        "cpu": machine.cpu_id,
        "device": device,
        "measured": is_measured(framework, version, device),
        "faults": [
            {
                "id": rule.id,
                "symptom": rule.symptom,
                "tier": rule.tier,
                "evidence": rule.evidence,
                "older_without": nearest[rule][0],
                "newer_without": nearest[rule][1],
            }
            for rule in faults
        ],
        "without_a_rule": gaps,
        "older_without_all": older,
        "newer_without_all": newer,
        "newer_without_the_fixed": upgrade,
    }
    if args.json:
        _shared.print_json(report)
        return 0
    place = machine.cpu_id if device == "cpu" else device
    print(f"{report['package']} {version} on {place}: {len(faults)} known faults")
    if device != "cpu" and not report["measured"]:
        print(f"It is UNMEASURED on {device}, where it may share the CPU's faults too.")
    elif not report["measured"]:
        print("This release is UNMEASURED: the list follows the nearest measured ones.")
    rows = [
        (
            rule.id,
            f"gone in {nearest[rule][1]}" if nearest[rule][1] else "no fix measured",
            _shared.evidence_label(rule.evidence),
            rule.symptom,
        )
        for rule in faults
    ]
    _shared.print_columns(rows, indent="  ")
    if older or newer:
        print(f"Nearest without any of them: {' and '.join(filter(None, (older, newer)))}")
    elif upgrade:
        print(f"Nearest without the {len(avoidable)} that are fixed: {upgrade}")
    elif faults:
        print("No measured release is without them.")
    _shared.print_gaps(gaps)
    return 0


def _parse_release(text: str) -> tuple[str, str]:
    found = re.fullmatch(r"\s*([\w-]+)\s*==\s*([0-9]+(?:\.[0-9]+)+[\w.+]*)\s*", text.lower())
    if not found:
        raise SafecastError(f"bad release {text!r}; write it like jaxlib==0.5.0")
    names = {alias: f.name for f in adapters().values() for alias in (f.name, f.distribution)}
    if found[1] not in names:
        raise SafecastError(unknown("package", found[1], names))
    return names[found[1]], found[2]
