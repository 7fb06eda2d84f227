"""Checks a folder that diagnose wrote: python -m tools.diagnose_proof FOLDER

Prints what is amiss. Forks, so that jax is imported once.
"""

import multiprocessing
import os
import runpy
import sys
from pathlib import Path

import safecast
from safecast import table
from safecast.adapter import vocabularies
from safecast.frameworks.jax.guard import probe


def run_probes(folder):
    rule = table.read_file(folder / "rule.toml", vocabularies())[0]
    sys.exit(probe.run_probe(rule.probes[0]))


def run_reproducer(folder):
    runpy.run_path(str(folder / "reproducer.py"), run_name="__main__")


def passes(check, folder, guarded):
    def child():
        os.dup2(2, 1)
        if guarded:
            os.environ.update(SAFECAST_RULES=str(folder), SAFECAST_IGNORE_TABLE="1")
            safecast.install(verify=False)
        check(folder)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(120)
    process.kill()
    return process.exitcode == 0


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    if passes(run_probes, folder, guarded=False):
        print("the probe passes unguarded")
    for name, check in (("probe", run_probes), ("reproducer", run_reproducer)):
        if not passes(check, folder, guarded=True):
            print(f"the {name} fails under the rule")
