"""What every framework's rules are held to, on the real compiler."""

import json
import sys

import pytest

from safecast.adapter import adapters, vocabularies
from safecast.table.measurements import CpuRecord, Measurement, Record
from tools import faults_page, matrix, vocabulary_page
from tools.lab import CHECKOUT, Interpreter

TOY_RULE = CHECKOUT / "tests" / "toy" / "rule.toml"


@pytest.fixture(params=["jax", "torch", pytest.param("tvm", marks=pytest.mark.lab), "toyc"])
def framework(request):
    """The ids of a framework's rules, and a Python that has it."""
    if request.param == "toyc":
        variables = {**request.getfixturevalue("toy"), "SAFECAST_RULES": str(TOY_RULE)}
        return ["neg-after-abs"], Interpreter([sys.executable], variables)
    ids = [rule.id for rule in matrix.rules_for(request.param)]
    if request.param == "tvm":
        return ids, request.getfixturevalue("lab")("native", "apache-tvm==0.27.0.post1", "pytest")
    if not adapters()[request.param].installed_version():
        pytest.skip(f"{request.param} is not installed")
    return ids, Interpreter([sys.executable], {"PYTHONPATH": str(CHECKOUT)})


def test_each_pattern_has_a_probe_that_fails_bare_and_passes_under_its_rule_alone(framework):
    ids, python = framework
    done = python.run("-m", "tools.matrix_cell", "--contract", *ids, timeout=1500)
    assert done.returncode == 0, done.stderr
    cell = json.loads(done.stdout)
    assert cell["problems"] == []
    marks = set(cell["marks"].values())
    assert Measurement.CURED.value in marks and Measurement.UNCURED.value not in marks


@pytest.mark.parametrize("name", adapters())
def test_the_bounds_agree_with_the_record(name):
    assert matrix.disagreements(name, Record.read(name)) == []


@pytest.mark.parametrize("name", adapters())
def test_each_rule_was_probed_on_each_release_that_counts_as_measured(name):
    record = Record.read(name)
    for rule in matrix.rules_for(name):
        rows = [cpu.rules[rule.id] for cpu in record.cpus.values() if rule.id in cpu.rules]
        marks = ["".join(column).strip() for column in zip(*rows, strict=True)]
        assert len(marks) == len(record.releases) and all(marks), rule.id


def test_each_jax_rule_was_seen_to_cure():
    cpus = Record.read("jax").cpus.values()
    cured = {name for cpu in cpus for name, marks in cpu.rules.items() if "C" in marks}
    unseen = {rule.id for rule in matrix.TABLE.of("jax")} - cured
    assert unseen == {"apple-vm-bf16-convert"}  # see jax/test_other_hosts.py


@pytest.mark.parametrize(
    ("rule", "mark", "complaint"),
    [
        ("sve-bf16-convert", "C", "present, but the rule is inactive"),
        ("fnuz-next-after-zero", ".", "absent, but the rule is active"),
        ("fnuz-next-after-zero", "U", "not cured"),
    ],
)
def test_the_matrix_objects_in_either_direction(rule, mark, complaint):
    record = Record(["0.5.0"], {"cpu": CpuRecord("x86_64", "", {rule: mark})})
    (problem,) = matrix.disagreements("jax", record)
    assert complaint in problem


def test_a_new_release_takes_its_place_in_the_record():
    record = Record(["1.0", "3.0"], {"cpu": CpuRecord("x86_64", "", {"old": "C."})})
    matrix.merge(record, "cpu", "2.0", {"arch": "x86_64", "features": [], "marks": {"new": "U"}})
    assert record == Record(
        ["1.0", "2.0", "3.0"], {"cpu": CpuRecord("x86_64", "", {"old": "C .", "new": " U "})}
    )


@pytest.mark.parametrize("tool", [faults_page, vocabulary_page])
def test_a_generated_page_is_current(tool):
    assert tool.page() == tool.PAGE.read_text(), f"run: python -m {tool.__name__}"


@pytest.mark.parametrize("name", ["jax", "torch"])
def test_each_remedy_loads(name):
    pytest.importorskip(name)
    vocabulary, package = vocabularies()[name], f"safecast.frameworks.{name}.guard.remedies"
    assert all(callable(vocabulary.remedy(package, word)) for word in vocabulary.remedies)
