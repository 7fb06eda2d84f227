"""What this host's own probes showed decides, on any release."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from safecast import SafecastWarning
from safecast.guard.activation import Evidence, load_table, state_by_evidence
from safecast.guard.settings import Settings
from safecast.table import Facts, why_unaffected
from safecast.table.measurements import Cache, CpuRecord, Measurement, Record, is_measured
from safecast.table.select import is_known_absent

RULES = load_table(Settings()).rules
RULE = RULES["nan-at-least-zero"]
FACTS = Facts("99.0", "x86_64", "linux", frozenset({"avx2"}))
STATES = (
    "import jax, safecast; safecast.install(); print(jax.jit(lambda x: abs(x) >= 0)(float('nan')))"
)


@pytest.fixture
def relabelled(write, monkeypatch):
    """`relabelled(version)` makes the guard of child processes take jaxlib for that release."""

    def relabel(version):
        path = write(
            "label/sitecustomize.py",
            f"""
            from safecast.adapter import Adapter
            real = Adapter.installed_version
            Adapter.installed_version = lambda f: {version!r} if f.name == "jax" else real(f)
            """,
        )
        monkeypatch.setenv("PYTHONPATH", str(path.parent))

    return relabel


@pytest.fixture
def bounded(write, monkeypatch):
    """The rule alone, with bounds that end before the label, as if upstream had fixed it."""
    text = Path(RULE.source).read_text().split("[[rule]]")
    path = write("mine.toml", "[[rule]]".join(text[:2]).replace(">=0.4.34", ">=0.4.34,<50"))
    monkeypatch.setenv("SAFECAST_RULES", str(path))
    monkeypatch.setenv("SAFECAST_IGNORE_TABLE", "1")
    return path


def doctor(python, name):
    rules = json.loads(python("-m", "safecast", "doctor", "--json").stdout)["rules"]
    return next((rule["state"], rule["decided_by"]) for rule in rules if rule["id"] == name)


def test_one_check_cures_a_fault_that_the_bounds_call_fixed(python, relabelled, bounded):
    relabelled("99.0")
    before = python("-c", f"{STATES}; jax.jit(jax.numpy.sin)(1.0); safecast.install(exact=True)")
    assert before.stdout == "True\n"
    assert before.stderr.count("has not measured jaxlib 99.0") == 1
    assert "safecast check" in before.stderr
    assert doctor(python, RULE.id) == ("inactive", "bounds")
    assert python("-m", "safecast", "check").returncode == 0
    after = python("-c", STATES, XLA_FLAGS="--xla_force_host_platform_device_count=2")
    assert (after.stdout, after.stderr) == ("False\n", "")
    assert doctor(python, RULE.id) == ("active", "check")
    assert python("-c", STATES, XLA_FLAGS="--xla_cpu_enable_fast_min_max=true").stdout == "True\n"
    bounded.write_text(bounded.read_text().replace("is true for NaN", "accepts NaN"))
    assert doctor(python, RULE.id) == ("active", "check")
    bounded.write_text(bounded.read_text().replace("[[nan, -1]]", "[[nan, -2]]"))
    assert doctor(python, RULE.id) == ("inactive", "bounds")


def test_a_rule_whose_fault_is_absent_goes_inactive(python, relabelled):
    relabelled("0.4.33")
    assert doctor(python, "sort-of-many-operands") == ("active", "record")
    python("-m", "safecast", "check", "sort-of-many-operands")
    assert doctor(python, "sort-of-many-operands") == ("inactive", "check")


def check(python, **variables):
    done = python("-m", "safecast", "check", "--json", RULE.id, **variables)
    (entry,) = json.loads(done.stdout)["rules"]
    return done.returncode, entry["outcome"], entry["verdict"]


def test_a_probe_that_cannot_run_is_unknown_and_leaves_the_rule_on(python, bounded):
    bounded.write_text(bounded.read_text().replace("program =", 'since = "99"\nprogram ='))
    assert check(python) == (0, "unknown", "unknown")
    assert doctor(python, RULE.id)[0] == "active"


def test_a_broken_installation_shows_no_fault_and_no_health(python):
    assert check(python, JAX_PLATFORMS="nothing") == (1, "unknown", "unknown")


def test_another_rules_cure_does_not_count(python, bounded, write, monkeypatch):
    text = bounded.read_text()
    other = write("other.toml", text.replace(RULE.id, "the-real-cure"))
    bounded.write_text(text.replace('"disguise-operands"', '"result-barrier"'))
    monkeypatch.setenv("SAFECAST_RULES", f"{bounded}{os.pathsep}{other}")
    assert check(python) == (1, "present", "vulnerable")
    assert doctor(python, RULE.id) == ("unguarded", "check")


@pytest.mark.parametrize("version", ["0.12.1.dev20261101", "0.12.1rc1"])
def test_a_nightly_is_unmeasured_and_has_the_faults_of_both_neighbours(version):
    def faults(release):
        facts = Facts(release, "x86_64", "linux", frozenset())
        return {
            r.id for r in RULES.values() if r.framework == "jax" and not why_unaffected(r, facts)
        }

    assert is_measured("jax", "0.12.1+local") and not is_measured("jax", version)
    assert faults(version) == faults("0.12.0.1") | faults("0.12.1") != faults("0.12.1")


@pytest.mark.parametrize(
    ("version", "arch", "nearest"),
    [
        ("1.0", "x86_64", ["1.0"]),
        ("2.0", "x86_64", ["1.0", "3.0"]),
        ("2.5", "x86_64", ["1.0", "3.0"]),
        ("0.1", "x86_64", ["1.0"]),
        ("9.0", "x86_64", ["3.0"]),
        ("3.0rc1", "x86_64", ["1.0", "3.0"]),
        ("1.0", "aarch64", ["1.0"]),
    ],
)
def test_a_gap_in_the_record_takes_the_nearest_evidence(version, arch, nearest):
    record = Record(["1.0", "2.0", "3.0"], {"cpu": CpuRecord("x86_64", "", {"rule": "C ."})})
    assert record.nearest("rule", Facts(version, arch, "linux", frozenset())) == nearest


def test_a_release_older_than_any_measured_is_guarded_as_the_oldest():
    def active(release):
        facts = Facts(release, "x86_64", "linux", frozenset({"avx2"}))
        rules = (rule for rule in RULES.values() if rule.framework == "torch")
        return {rule.id for rule in rules if not why_unaffected(rule, facts)}

    assert active("2.5.1") == active("2.6.0") > {"inductor-float-floor-division-rounds-up"}


def test_advice_never_comes_from_ignorance():
    rule = RULES["inductor-argmax-in-memory-order"]
    for version, arch in (("99.0", "x86_64"), ("2.16.0", "aarch64")):
        facts = Facts(version, arch, "linux", frozenset())
        assert why_unaffected(rule, facts) and not is_known_absent(rule, facts)
    assert is_known_absent(rule, Facts("2.16.0", "x86_64", "linux", frozenset()))


def test_concurrent_writers_lose_nothing():
    def write_all(_):
        for rule in RULES.values():
            Cache("jax", FACTS, "cpu").write(rule, Measurement.CURED)
        return Cache("jax", FACTS, "cpu").read(RULES.values())

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(write_all, range(4))) == [dict.fromkeys(RULES, Measurement.CURED)] * 4
    assert Cache("jax", FACTS, "another cpu").read(RULES.values()) == {}


@pytest.mark.parametrize("damage", [b"", b"\xff\xfe", b"nan-at-least-zero X", b"other-rule ."])
def test_a_damaged_result_costs_a_warning_and_is_not_believed(damage):
    cache = Cache("jax", FACTS, "damaged")
    cache.write(RULE, Measurement.ABSENT)
    (path,) = cache._folder.iterdir()
    path.write_bytes(damage)
    with pytest.warns(SafecastWarning, match="unreadable"):
        checked = cache.read([RULE])
    assert state_by_evidence(RULE, Evidence(FACTS, checked)).state == "active"


def test_a_cache_that_cannot_be_written_costs_a_warning(python, write):
    done = python("-m", "safecast", "check", RULE.id, SAFECAST_CACHE=str(write("a file", "")))
    assert done.returncode == 0
    assert done.stderr.count("cannot store results") == 1
