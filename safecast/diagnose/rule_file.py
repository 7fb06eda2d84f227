"""Writes rules as TOML, bounded to this host and release."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from safecast import host
from safecast._guard import current_facts
from safecast.diagnose.cures import Cure
from safecast.diagnose.exhibit import Exhibit, as_list
from safecast.diagnose.literals import Array
from safecast.frameworks import all_frameworks
from safecast.table import Facts
from safecast.table.parse import FORMAT

# The features that decide which instructions XLA emits.
_TARGET_FEATURES = {
    "x86_64": ("avx", "avx2", "avx512f", "avx512_bf16", "amx_tile"),
    "aarch64": ("bf16", "sve", "sve2"),
}


@dataclass(frozen=True)
class Draft:
    exhibit: Exhibit
    cure: Cure
    match: Sequence[Mapping[str, Any]]
    outputs: Sequence[Array] = ()
    """What the cured program gives, which the judge has accepted."""
    note: str = "Not proven by a rerun of the program that it was written for."


def host_facts() -> Facts:
    facts = current_facts(all_frameworks()["jax"])
    assert facts is not None
    return facts


def condition() -> dict[str, Any]:
    facts = host_facts()
    release = facts.version.partition(".dev")[0].partition("+")[0].partition("rc")[0]
    relevant = _TARGET_FEATURES.get(facts.arch, ())
    keys = {
        "versions": f"=={release}",
        "arch": facts.arch,
        "os": facts.os,
        "features": [name for name in relevant if name in facts.features],
        "lacks": [name for name in relevant if name not in facts.features],
    }
    return {key: value for key, value in keys.items() if value}


def evidence() -> str:
    return "emulated" if host.detect().translated or "QEMU_CPU" in os.environ else "native"


def rule_file(drafts: Sequence[Draft]) -> str:
    return f'format = {FORMAT}\nframework = "jax"\n' + "".join(map(_rule, drafts))


def _rule(draft: Draft) -> str:
    exhibit, remedy = draft.exhibit, draft.cure.remedy
    keys = {
        "id": exhibit.rule_id,
        "symptom": exhibit.symptom,
        "evidence": evidence(),
        "note": f"Written by safecast diagnose. {draft.note}",
        "when": condition(),
        "match": draft.match[0] if len(draft.match) == 1 else draft.match,
        "remedy": remedy["name"] if len(remedy) == 1 else remedy,
    }
    inputs, expect = (
        list(map(as_list, arrays)) for arrays in (exhibit.fault.case.inputs, draft.outputs)
    )
    program = _toml(exhibit.text) if "'''" in exhibit.text else f"'''\n{exhibit.text}'''"
    lines = "".join(f"{key} = {_toml(value)}\n" for key, value in keys.items())
    return (
        f"\n[[rule]]\n{lines}\n[[rule.probe]]\nprogram = {program}\n"
        f"inputs = {_toml(inputs)}\nexpect = {_toml(expect)}\n"
    )


def _toml(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"{{ {', '.join(f'{key} = {_toml(item)}' for key, item in value.items())} }}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_toml, value))}]"
    return repr(value) if isinstance(value, float) else json.dumps(value)
