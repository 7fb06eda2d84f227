"""List, show, lint and explain rules, or print their JSON Schema."""

from __future__ import annotations

import argparse
import json
import textwrap

from safecast._errors import printable
from safecast.adapter import vocabularies
from safecast.cli import _explain, _lint, _shared
from safecast.table.schema import json_schema
from safecast.table.write import as_data


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    for name, action, add_arguments, about in (
        ("list", _list, None, "One line for each rule."),
        ("show", _show, lambda p: p.add_argument("id"), "All of one rule, as safecast read it."),
        ("lint", _lint.run, _lint.configure, "Find errors, and rules that cannot work, in files."),
        ("explain", _explain.run, _explain.configure, "Say why a rule does not match a script."),
        ("schema", _schema, None, "The JSON Schema of rule files, for editors."),
    ):
        own = actions.add_parser(name, help=about, description=about)
        own.add_argument(
            "--json", action="store_true", default=argparse.SUPPRESS, help="print JSON"
        )
        own.set_defaults(action=action)
        if add_arguments:
            add_arguments(own)


def run(args: argparse.Namespace) -> int:
    return args.action(args) or 0


def _list(args: argparse.Namespace) -> None:
    rules = _shared.settings_and_table()[1].rules.values()
    if args.json:
        _shared.print_json({"rules": [as_data(rule) for rule in rules]})
    else:
        label = _shared.evidence_label
        _shared.print_columns(
            [(r.id, r.framework, r.tier, label(r.evidence), r.symptom) for r in rules]
        )


def _show(args: argparse.Namespace) -> None:
    (rule,) = _shared.rules_named([args.id], _shared.settings_and_table()[1])
    data = as_data(rule)
    if args.json:
        _shared.print_json({"rule": data, "source": rule.source})
        return
    data.update(evidence=_shared.evidence_label(rule.evidence), source=rule.source)
    probes = data.pop("probe")
    for key, value in data.items():
        for item in value if isinstance(value, list) else [value]:
            print(f"{key:10} {printable(item) if isinstance(item, str) else json.dumps(item)}")
    for probe in probes:
        print("probe")
        for key, value in probe.items():
            print(textwrap.indent(printable(f"{key}: {value}"), "  "))


def _schema(args: argparse.Namespace) -> None:
    print(json.dumps(json_schema(vocabularies()), indent=1))
