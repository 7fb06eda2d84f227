"""The hunt on the real compiler."""

import json
import random

from safecast.frameworks.jax.hunt.generator import JaxGenerator
from safecast.frameworks.jax.hunt.mutations import _with_kin
from safecast.guard.activation import load_table
from safecast.guard.settings import Settings
from safecast.hunt.generator import SOURCES
from safecast.sandbox.session import Session

HUNT = ("-m", "safecast", "hunt", "--jobs", "1", "--json", "--out", "out")


def test_a_seeded_minute_finds_nothing(python):
    done = python(*HUNT, "--programs", 120)
    summary = json.loads(done.stdout)
    assert summary["findings"] == []
    assert summary["verdicts"]["cured"] >= 3
    assert summary["verdicts"]["not judged"] <= 12, summary["not_judged"]


def test_without_the_table_it_finds_a_fault_again_and_drafts_its_rule(
    python, needs_fault, tmp_path
):
    name = needs_fault("nan-at-least-zero").id
    done = python(*HUNT, "--ignore-table", "--rule", name, "--programs", 4)
    finding = next(each for each in json.loads(done.stdout)["findings"] if each["rules"] == [name])
    assert (done.returncode, finding["verdict"]) == (1, "new")
    folder = tmp_path / "out" / finding["folder"]
    assert python(folder / "reproducer.py").returncode == 1
    own = {"SAFECAST_RULES": str(folder / "rule.toml"), "SAFECAST_IGNORE_TABLE": "1"}
    assert python("-m", "safecast", "run", folder / "reproducer.py", **own).returncode == 0


def test_a_seed_draws_the_same_program_in_any_process():
    def drawn(seeds):
        with Session(600, 60) as session:
            generator = JaxGenerator(session, load_table(Settings()).of("jax"))
            cases = {(s, n): generator.draw(s, n).case for n in seeds for s in SOURCES}
        return {k: (c.program.text(), *(x.tobytes() for x in c.inputs)) for k, c in cases.items()}

    first = drawn("abcd")
    assert first == drawn("dcba")
    assert len(set(first.values())) == len(first)


def test_no_variation_takes_the_identity_from_a_maximum():
    text = "stablehlo.reduce(%x init: %zero) applies stablehlo.maximum : tensor<4xui2>"
    assert {_with_kin(random.Random(n), text) for n in range(20)} == {text}
    summed = text.replace("maximum", "add")
    assert len({_with_kin(random.Random(n), summed) for n in range(20)}) == 4
