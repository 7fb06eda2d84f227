"""Writes findings down: rules bounded to this host and release, reproducers and reports."""

from __future__ import annotations

import hashlib
import itertools
import os
import platform
import re
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safecast import host
from safecast._errors import SafecastError
from safecast.adapter import adapters
from safecast.diagnose.backend import Backend, Description
from safecast.diagnose.finding import Finding
from safecast.guard.activation import current_facts
from safecast.host import nvidia
from safecast.table import parse_version
from safecast.table.write import as_toml

RULE_FILE = "rule.toml"
VERBS = {
    "wrong result": "gives a wrong result",
    "crash": "kills the process",
    "hang": "hangs",
    "error": "raises an error in the compiler",
    "memory": "needs far more memory",
}
_NOTES = {
    True: "With it, a rerun of the program that it was written for no longer showed the fault.",
    False: "Not proven by a rerun of the program that it was written for.",
}
# The features that decide which instructions a compiler emits.
_TARGET_FEATURES = {
    "x86_64": ("avx", "avx2", "avx512f", "avx512_bf16", "amx_tile"),
    "aarch64": ("bf16", "sve", "sve2"),
}


def prepare_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / ".writable").touch()
        (folder / ".writable").unlink()
    except OSError as error:
        raise SafecastError(f"{folder}: {error.strerror}") from None
    for pattern in (RULE_FILE, "rule-*.toml", "report*.md", "reproducer*.py"):
        for path in folder.glob(pattern):
            raise SafecastError(f"{path} exists; name another folder with --out")


def write_folder(findings: Sequence[Finding], folder: Path, keep_data: bool) -> list[Path]:
    files = rule_files(findings)
    for number, finding in enumerate(findings, start=1):
        if description := finding.description:
            suffix = f"-{number}" if number > 1 else ""
            with_values = keep_data or not description.is_private
            if with_values:
                files[f"reproducer{suffix}.py"] = description.reproducer
            files[f"report{suffix}.md"] = _report(finding, description, with_values)
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")
    return [folder / name for name in files]


def rule_files(findings: Sequence[Finding]) -> dict[str, str]:
    """By name. A file holds the rules of one framework."""
    rules: dict[str, list[dict[str, Any]]] = {}
    for finding in findings:
        if draft := finding.draft:
            notes = (_NOTES[finding.is_proven], *appraisal(finding))
            rules.setdefault(finding.backend.framework, []).append({
                "id": rule_id(finding),
                "symptom": symptom(finding),
                "evidence": _evidence(),
                "note": " ".join(["Written by safecast diagnose.", *notes]),
                "when": _condition(finding.backend),
                "match": draft.match[0] if len(draft.match) == 1 else draft.match,
                "remedy": draft.remedy["name"] if len(draft.remedy) == 1 else draft.remedy,
                "probe": [draft.probe],
            })  # fmt: skip
    return {
        f"rule-{framework}.toml" if number else RULE_FILE: as_toml(framework, own)
        for number, (framework, own) in enumerate(rules.items())
    }


def rule_id(finding: Finding) -> str:
    names = dict.fromkeys(name.split()[0] for name in finding.ops[-3:])
    words = re.findall(r"[a-z0-9]+", " ".join(names).lower()) or ["constant"]
    listing = finding.description.listing if finding.description else ""
    return "-".join(["local", *words, hashlib.sha256(listing.encode()).hexdigest()[:4]])


def symptom(finding: Finding) -> str:
    outline = finding.outline
    dtypes = dict.fromkeys(dtype for op in outline for dtype in op.dtypes[:1] + op.dtypes[-1:])
    names = [name for name, _ in itertools.groupby(op.name for op in outline)]
    chain = " then ".join(names[-6:]) or "a constant"
    return f"{chain}{' on ' * bool(dtypes)}{', '.join(dtypes)} {VERBS[finding.failure.kind]}."


def _condition(backend: Backend[Any]) -> dict[str, Any]:
    facts = current_facts(adapters()[backend.framework], backend.device)
    assert facts is not None
    numbers = [*parse_version(facts.version), 0, 0, 0][: max(3, len(parse_version(facts.version)))]
    is_cpu, capabilities = facts.device == "cpu", facts.gpu.get("capability", ())
    relevant = _TARGET_FEATURES.get(facts.arch, ()) if is_cpu else ()
    keys = {
        "versions": f"=={'.'.join(map(str, numbers))}",
        "arch": facts.arch,
        "os": facts.os,
        "features": [name for name in relevant if name in facts.features],
        "lacks": [name for name in relevant if name not in facts.features],
        "device": "" if is_cpu else facts.device,
        "capability": f"=={capabilities[0]}" if len(capabilities) == 1 else "",
    }
    return {key: value for key, value in keys.items() if value}


def _evidence() -> str:
    return "emulated" if host.detect().translated or "QEMU_CPU" in os.environ else "native"


def appraisal(finding: Finding) -> list[str]:
    """Of its draft, in sentences."""
    said = []
    if corpus := finding.corpus:
        hit = [name for name, fires in corpus.items() if fires]
        share = f"{len(hit) or 'none'} of {len(corpus)} healthy programs"
        said.append(f"It fires on {share}{': ' * bool(hit)}{', '.join(hit)}.")
    if finding.cost is not None:
        said.append(f"With it, the call that showed the fault takes {finding.cost:.2f}x the time.")
    elif finding.draft and finding.draft.is_plain:
        said.append("Its cost was not measured.")
    return said


def explanation(finding: Finding) -> list[str]:
    """What experiments on its reproducer showed, in sentences."""
    if not finding.reproduces:
        is_tried = finding.reproduces is not None
        return [f"The reproducer {'does NOT show the fault' if is_tried else 'was not run'}."]
    said = ["No part of the compiler was singled out."]
    if cause := finding.cause:
        evidence = cause.evidence or "the reproducer is right without that"
        said = [f"The fault needs {cause.component}: {evidence}."]
    if history := finding.releases:
        name, first = history.distribution, history.first_bad
        said.append(
            f"The first bad release is {name} {first}; {history.last_good} is right."
            if history.last_good
            else f"It goes back to {name} {first} at least; the release before could not be tried."
        )
        state = {True: "is still wrong", False: "is right", None: "could not be tried"}
        newest = f", {history.newest}," if history.newest else ""
        said.append(f"The newest release{newest} {state[history.newest_is_wrong]}.")
    return said


def _report(finding: Finding, description: Description, with_values: bool) -> str:
    """In the upstream tracker's template. Without values, it holds the ops and their types only."""
    backend, failure = finding.backend, finding.failure
    compiler = backend.compiler.format(device=backend.device.upper())
    sections = [f"# {compiler}: {symptom(finding).removesuffix('.')}"]
    sections += [f"<!-- For {backend.tracker.url} -->"] * bool(backend.tracker.url)
    sections.append(f"### {backend.tracker.problem}")
    if with_values:
        detail = re.sub(r"(?<![\w)>])/[^\s\"']+/[^\s\"']+", "<path>", failure.detail)
        sections += [f"````python\n{description.reproducer}````", "What happens:", _code(detail)]
    else:
        what = f"This {VERBS[failure.kind]}, on values that are left out:"
        sections += [what, _code(description.types or "\n".join(finding.ops))]
    opinions = (f"{j[0].upper()}{j[1:]}: {says}." for j, says in finding.opinions_in_words.items())
    sections.append("\n".join(f"- {line}" for line in (*explanation(finding), *opinions)))
    if finding.workaround:
        sections += ["Workaround:", _code(finding.workaround.workaround)]
    elif finding.reproduces:
        sections.append("No flag or option that was tried cures it.")
    if with_values:
        listing = _code(description.listing)
        sections.append(f"<details><summary>The program</summary>\n\n{listing}\n\n</details>")
    target = _condition(backend)
    environment = {
        **description.environment,
        "python": platform.python_version(),
        "system": f"{target['os']} on {target['arch']} ({_evidence()})",
        "CPU": host.detect().cpu_id,
        "features": " ".join(target.get("features", [])),
        **(_about_gpus() if backend.device == "cuda" else {}),
    }
    sections += [
        f"### {backend.tracker.environment}",
        _code("\n".join(f"{name}: {value}" for name, value in environment.items() if value)),
    ]
    return "\n\n".join(sections) + "\n"


def _about_gpus() -> dict[str, str]:
    versions = {key: ", ".join(found) for key, found in nvidia.installed_versions().items()}
    return {"GPU": ", ".join(gpu.name for gpu in nvidia.gpus()), **versions}


def _code(text: str) -> str:
    """Indented, so that nothing in it can end the block."""
    return textwrap.indent(text, "    ")
