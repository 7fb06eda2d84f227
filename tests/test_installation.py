import os
import re

import pytest

import safecast

ALWAYS_ON = "fnuz-next-after-zero"
LAST_BIT = "divide-by-constant-rounds-twice"
ELSEWHERE = "apple-vm-bf16-convert"


def states():
    by_id = {status.id: status.state for status in safecast.status()}
    return by_id[ALWAYS_ON], by_id[LAST_BIT], by_id[ELSEWHERE]


@pytest.mark.parametrize(
    ("arguments", "variables", "expected"),
    [
        ({}, {}, ("active", "inactive", "inactive")),
        ({"exact": True}, {}, ("active", "active", "inactive")),
        ({}, {"EXACT": " True "}, ("active", "active", "inactive")),
        ({"exact": False}, {"EXACT": "1"}, ("active", "inactive", "inactive")),
        ({"disable": True}, {}, ("disabled",) * 3),
        ({"force": ELSEWHERE}, {"DISABLE": "1"}, ("disabled",) * 3),
        ({}, {"DISABLE": "0"}, ("active", "inactive", "inactive")),
        (
            {},
            {"DISABLE": f"{ALWAYS_ON.upper()}, {LAST_BIT},"},
            ("disabled", "disabled", "inactive"),
        ),
        ({"disable": [ALWAYS_ON]}, {"DISABLE": LAST_BIT}, ("disabled", "disabled", "inactive")),
        ({"force": [ELSEWHERE]}, {"FORCE": LAST_BIT}, ("active",) * 3),
    ],
)
def test_switches_set_the_states(monkeypatch, arguments, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(f"SAFECAST_{name}", value)
    safecast.install(**arguments)
    assert states() == expected


def test_before_install_nothing_claims_to_be_guarded():
    assert states()[0] == "unguarded"


def test_a_librarys_plain_install_keeps_the_programs_choice():
    safecast.install(exact=True, disable=ALWAYS_ON)
    safecast.install()
    assert states()[:2] == ("disabled", "active")
    safecast.install(disable=False)
    assert states()[:2] == ("active", "active")


@pytest.mark.parametrize(
    ("name", "value", "complaint"),
    [
        ("DISABLE", "sve-bf16-convrt", "DISABLE.*the nearest valid one is 'sve-bf16-convert'"),
        ("FORCE", "1", "FORCE.*unknown rule '1'"),
        ("EXACT", "maybe", "SAFECAST_EXACT: unknown value 'maybe'"),
        ("MODE", "rase", "the nearest valid one is 'raise'"),
        ("RULES", "/no/such.toml", "/no/such.toml: No such file"),
    ],
)
def test_a_bad_setting_is_named_and_installs_nothing(monkeypatch, name, value, complaint):
    monkeypatch.setenv(f"SAFECAST_{name}", value)
    before = dict(os.environ)
    with pytest.raises(safecast.SafecastError, match=complaint):
        safecast.install()
    assert dict(os.environ) == before
    monkeypatch.delenv(f"SAFECAST_{name}")
    assert states()[0] == "unguarded"


def test_a_failed_install_leaves_the_earlier_one_standing(write):
    safecast.install()
    with pytest.raises(safecast.SafecastError):
        safecast.install(exact=True, rules=write("bad.toml", "format = 1"))
    assert states() == ("active", "inactive", "inactive")


def test_the_off_switch_works_beside_a_broken_rule_file(python, write):
    broken = str(write("bad.toml", "?"))
    code = "import safecast; safecast.install()"
    assert python("-c", code, SAFECAST_RULES=broken).returncode == 1
    assert python("-c", code, SAFECAST_RULES=broken, SAFECAST_DISABLE="1").returncode == 0


def test_the_off_switch_works_beside_a_bad_variable(monkeypatch):
    monkeypatch.setenv("SAFECAST_MODE", "rase")
    safecast.install(disable=True)
    assert states() == ("disabled",) * 3
    safecast.uninstall()
    monkeypatch.setenv("SAFECAST_DISABLE", "1")
    safecast.install()
    assert states() == ("disabled",) * 3


def test_the_status_is_a_list_that_shows_as_one_line():
    statuses = safecast.status()
    assert isinstance(statuses, list) and isinstance(statuses[0], safecast.RuleStatus)
    assert re.fullmatch(r"<\d+ rule statuses: [\w ,]+; fired: none>", repr(statuses))


@pytest.mark.parametrize("verify", [False, True])
def test_the_guard_loads_no_tool_even_while_it_heals(python, verify):
    code = (
        f"import safecast, jax, sys; safecast.install(verify={verify}, disable='nan-at-least-zero')"
    )
    code += "; jax.jit(lambda x: abs(x) >= 0)(float('nan')); print(*sys.modules)"
    loaded = python("-c", code).stdout
    assert "safecast.frameworks.jax.guard.hook" in loaded
    assert re.findall(r"safecast\S*\.(?:cli|conformance|diagnose|hunt)", loaded) == []


def test_uninstall_restores_the_environment(monkeypatch):
    monkeypatch.setenv("SAFECAST_DISABLE", LAST_BIT)
    before = dict(os.environ)
    safecast.install(exact=True, disable=ALWAYS_ON, mode="warn")
    safecast.install(mode="raise")
    assert dict(os.environ) != before
    safecast.uninstall()
    assert dict(os.environ) == before


def test_install_imports_no_framework_and_starts_no_backend(python):
    done = python(
        "-c",
        "import sys, safecast; safecast.install(); safecast.status()\n"
        "print(sorted({'jax', 'jaxlib', 'torch', 'tvm', 'numpy', 'archspec'} & set(sys.modules)))\n"
        "import jax; safecast.install(exact=True); print(jax._src.xla_bridge._backends)",
    )
    assert (done.stdout, done.stderr) == ("[]\n{}\n", "")
