import platform

import pytest

from safecast import host, table
from safecast.adapter import adapters, vocabularies
from safecast.host import Host, linux, macos

RULES = table.load(vocabularies()).rules

# The first block of QEMU's neoverse-n2, with fewer features.
NEOVERSE_N2 = """processor\t: 0
Features\t: fp asimd sve sve2 svebf16 i8mm bf16
CPU implementer\t: 0x41
CPU part\t: 0xd49
"""
NEOVERSE_N1 = NEOVERSE_N2.replace(" sve sve2 svebf16 i8mm bf16", "")


def mac(arch="aarch64", *, family, bf16, virtual=False, translated=False):
    """Made-up sysctl output."""
    kernel = "VMAPPLE" if virtual else "T8112"
    return macos.from_sysctl(
        arch,
        f"hw.cpufamily: {family}\nhw.optional.neon: 1\nhw.optional.arm.FEAT_BF16: {int(bf16)}\n"
        f"kern.hv_vmm_present: {int(virtual)}\nsysctl.proc_translated: {int(translated)}\n"
        f"kern.version: Darwin Kernel Version 23.6.0: root:xnu/RELEASE_ARM64_{kernel}\n",
    )


def is_affected(rule, machine, version):
    facts = adapters()["jax"].describe(machine, version)
    return table.why_unaffected(RULES[rule], facts) is None


def test_this_host_is_detected():
    assert host.detect().arch == platform.machine().replace("arm64", "aarch64")
    assert host.detect().features


@pytest.mark.parametrize(
    ("cpuinfo", "firmware", "virtual"),
    [
        ("flags : avx2 hypervisor", "", True),
        ("flags : avx2", "Dell Inc. PowerEdge", False),
        (NEOVERSE_N2, "Amazon EC2 c8g.large", True),
        (NEOVERSE_N2, "Amazon EC2 c8g.metal-24xl", False),
    ],
)
def test_a_virtual_linux_machine_is_recognised(cpuinfo, firmware, virtual):
    assert linux.from_cpuinfo("any", cpuinfo, firmware).virtual is virtual


@pytest.mark.parametrize(
    ("cpuinfo", "version", "affected"),
    [(NEOVERSE_N2, "0.5.0", True), (NEOVERSE_N2, "0.6.2", False), (NEOVERSE_N1, "0.5.0", False)],
)
def test_the_sve_rule_needs_the_feature_and_the_release(cpuinfo, version, affected):
    machine = linux.from_cpuinfo("aarch64", cpuinfo)
    assert is_affected("sve-bf16-convert", machine, version) is affected


@pytest.fixture(autouse=True)
def before_the_backend_starts(monkeypatch):
    """Afterwards XLA_FLAGS no longer counts, and an earlier test may have started it."""
    monkeypatch.setattr("safecast.frameworks.jax.facts._flags_at_start", None)


def test_lifting_xlas_cap_brings_the_sve_rule_back(monkeypatch):
    machine = linux.from_cpuinfo("aarch64", NEOVERSE_N2)
    assert not is_affected("sve-bf16-convert", machine, "0.6.0")
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_max_isa=SVE2")
    assert is_affected("sve-bf16-convert", machine, "0.6.0")


@pytest.mark.parametrize(
    ("machine", "version", "affected"),
    [
        (mac(family=0, bf16=False, virtual=True), "0.4.38", True),
        (mac(family=0, bf16=False, virtual=True), "0.5.1", False),
        (mac(family=458787763, bf16=False), "0.4.38", False),
        (mac(family=-634136515, bf16=True), "0.4.38", False),
        (mac(family=0, bf16=True, virtual=True), "0.4.38", False),
        (mac("x86_64", family=0, bf16=False, virtual=True, translated=True), "0.4.38", False),
    ],
    ids=["virtual M1", "fixed release", "real M1", "real M2", "virtual M2", "Rosetta"],
)
def test_the_apple_rule_is_for_a_virtual_m1_alone(machine, version, affected):
    assert is_affected("apple-vm-bf16-convert", machine, version) is affected


def test_a_mac_tells_its_family_and_rosetta():
    machine = mac("x86_64", family=-634136515, bf16=True, translated=True)
    assert machine.translated
    assert machine.cpu_id.endswith("0xda33d83d")


@pytest.mark.parametrize(
    ("arch", "version", "flags", "kept"),
    [
        ("aarch64", "0.5.0", "--xla_cpu_max_isa=NEON", "sve sve2"),
        ("aarch64", "0.6.2", "", ""),
        ("aarch64", "0.6.2", "--xla_cpu_max_isa=sve", "sve"),
        ("aarch64", "0.6.2", "--xla_cpu_max_isa=NEON --xla_cpu_max_isa=SVE2", "sve sve2"),
        ("x86_64", "0.6.2", "", "avx avx2 avx512f"),
        ("x86_64", "0.6.2", "--other=1 --xla_cpu_max_isa=AVX2", "avx avx2"),
    ],
)
def test_the_target_is_the_host_less_xlas_cap(monkeypatch, arch, version, flags, kept):
    monkeypatch.setenv("XLA_FLAGS", flags)
    features = {"aarch64": "sve sve2", "x86_64": "avx avx2 avx512f"}[arch]
    facts = adapters()["jax"].describe(Host(arch, "linux", frozenset(features.split())), version)
    assert facts.features == set(kept.split())
