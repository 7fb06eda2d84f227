"""The shrinker, on programs that are tuples of letters."""

from dataclasses import replace

import pytest

from safecast._errors import Inconclusive
from safecast.diagnose.backend import Backend, OpSummary
from safecast.diagnose.finding import Finding
from safecast.diagnose.shrink import Shrinker
from safecast.guard.settings import Settings
from safecast.judge import Case, Verdict
from safecast.sandbox.session import OutOfTime, Session


class Letters(Backend):
    """Wrong if it has an a and a b. Crashes with an a alone, and cannot tell with a b alone."""

    record = load = op_passes = drafts = describe = None

    def test(self, case):
        self.setup["tested"].append(case.program)
        if len(self.setup["tested"]) > self.setup["most"]:
            raise OutOfTime
        if "a" not in case.program:
            raise Inconclusive("no a")
        return Verdict("wrong result" if "b" in case.program else "crash", case.program)

    def outline(self, program):
        return list(map(OpSummary, program))


def without_one(case):
    text = case.program
    return (replace(case, program=text[:n] + text[n + 1 :]) for n in range(len(text)))


def drop_letters(shrinker):
    shrinker.repeat(without_one)


@pytest.fixture
def finding():
    with Session(60, 60) as session:
        backend = Letters(session, Settings(), {"tested": [], "most": 1000})
        yield Finding(backend, Case("xxaxxbxx", ()), Verdict("wrong result", ""))


def test_it_ends_at_the_least_case_that_fails_in_the_same_way(finding):
    finding.shrink([drop_letters])
    assert (finding.case.program, finding.failure) == ("ab", Verdict("wrong result", "ab"))
    assert finding.original.program == "xxaxxbxx"


def test_no_case_is_tested_twice(finding):
    finding.shrink([drop_letters, drop_letters])
    tested = finding.backend.setup["tested"]
    assert len(tested) == len(set(tested))


def test_a_further_predicate_holds_of_every_case_that_is_taken(finding):
    finding.shrink([drop_letters], only_if=lambda case: case.program.endswith("x"))
    assert finding.case.program == "abx"


def test_a_larger_case_is_refused_and_a_cycle_ends(finding):
    test = finding.backend.test
    shrinker = Shrinker(finding.case, finding.failure, test, lambda c: len(c.program), repr)
    assert not shrinker.attempt(Case("xxaxxbxxx", ()))
    assert shrinker.repeat(lambda case: [replace(case, program=case.program[::-1])])
    assert finding.backend.setup["tested"] == ["xxbxxaxx"]


def test_the_best_case_so_far_survives_the_end_of_the_budget(finding):
    finding.backend.setup["most"] = 2
    with pytest.raises(OutOfTime):
        finding.shrink([drop_letters])
    assert finding.case.program == "axxbxx"


def test_errors_are_alike_only_if_they_begin_alike():
    error = Verdict("error", "INTERNAL: bad layout of f32[4]")
    assert error.resembles(Verdict("error", "INTERNAL: bad layout of s8[2]"))
    assert not error.resembles(Verdict("error", "INVALID_ARGUMENT: bad layout"))
