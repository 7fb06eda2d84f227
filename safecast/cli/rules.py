"""List, show and lint rules, or print their JSON Schema."""

from __future__ import annotations

import argparse
import json
import textwrap

from safecast import table
from safecast.cli import _shared
from safecast.frameworks import vocabularies
from safecast.table.schema import json_schema
from safecast.table.write import as_data


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    parsers = {}
    for action in (_list, _show, _lint, _schema):
        name = action.__name__.lstrip("_")
        parsers[name] = actions.add_parser(name, help=action.__doc__, description=action.__doc__)
        parsers[name].add_argument(
            "--json", action="store_true", default=argparse.SUPPRESS, help="print JSON"
        )
        parsers[name].set_defaults(action=action)
    parsers["show"].add_argument("id")
    parsers["lint"].add_argument(
        "paths", nargs="*", metavar="PATH", help="files or folders (default: the table in use)"
    )


def run(args: argparse.Namespace) -> int:
    args.action(args)
    return 0


def _list(args: argparse.Namespace) -> None:
    """One line for each rule."""
    rules = _shared.settings_and_table()[1].rules.values()
    if args.json:
        _shared.print_json({"rules": [as_data(rule) for rule in rules]})
    else:
        label = _shared.evidence_label
        _shared.print_columns(
            [(r.id, r.framework, r.tier, label(r.evidence), r.symptom) for r in rules]
        )


def _show(args: argparse.Namespace) -> None:
    """All of one rule, as safecast read it."""
    (rule,) = _shared.rules_named([args.id], _shared.settings_and_table()[1])
    data = as_data(rule)
    if args.json:
        _shared.print_json({"rule": data, "source": rule.source})
        return
    data.update(evidence=_shared.evidence_label(rule.evidence), source=rule.source)
    probes = data.pop("probe")
    for key, value in data.items():
        for item in value if isinstance(value, list) else [value]:
            print(f"{key:10} {item if isinstance(item, str) else json.dumps(item)}")
    for probe in probes:
        print("probe")
        for key, value in probe.items():
            print(textwrap.indent(f"{key}: {value}", "  "))


def _lint(args: argparse.Namespace) -> None:
    """Read rule files as install() would, and exit with 2 at the first mistake."""
    if args.paths:
        rules = table.load(vocabularies(), args.paths, shipped=False).rules
    else:
        rules = _shared.settings_and_table()[1].rules
    if args.json:
        _shared.print_json({"rules": [as_data(rule) for rule in rules.values()]})
    else:
        print(f"{len(rules)} rule{'s' * (len(rules) != 1)}, no mistakes")


def _schema(args: argparse.Namespace) -> None:
    """The JSON Schema of rule files, for editors."""
    print(json.dumps(json_schema(vocabularies()), indent=1))
