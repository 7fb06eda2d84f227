"""`safecast rules lint`."""

from __future__ import annotations

import argparse

from safecast._errors import printable
from safecast.adapter import adapters
from safecast.cli import _shared
from safecast.guard.activation import load_table
from safecast.guard.settings import Settings
from safecast.table.write import as_data


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="*", metavar="PATH", help="files or folders (default: the table in use)"
    )


def run(args: argparse.Namespace) -> int:
    from safecast.host.named import known_features
    from safecast.probing import Prober
    from safecast.table.lint import mistakes

    own = Settings(rules=tuple(args.paths), ignore_table=True)
    settings = own if args.paths else _shared.settings_and_table()[0]
    rules, features = list(load_table(settings).rules.values()), known_features()
    warnings, unread = [], []
    with Prober(settings) as prober:
        for rule in rules:
            framework = adapters()[rule.framework]
            found = list(mistakes(rule, framework.vocabulary, features))
            try:
                if not framework.installed_version():
                    raise NotImplementedError(f"{framework.distribution} is not installed")
                found += prober.mistakes(rule)
            except NotImplementedError as error:
                unread.append({"id": rule.id, "reason": str(error)})
            warnings += [{"id": rule.id, "source": rule.source, "message": m} for m in found]
    if args.json:
        data = list(map(as_data, rules))
        _shared.print_json({"rules": data, "warnings": warnings, "probes_not_read": unread})
        return 0
    for warning in warnings:
        print(printable("{source}: rule {id!r}: warning: {message}".format(**warning)))
    for reason in dict.fromkeys(entry["reason"] for entry in unread):
        count = _shared.count(sum(entry["reason"] == reason for entry in unread), "rule")
        print(f"The probes of {count} were not read: {reason}.")
    verdict = _shared.count(len(warnings), "warning") if warnings else "no mistakes"
    print(f"{_shared.count(len(rules), 'rule')}, {verdict}")
    return 0
