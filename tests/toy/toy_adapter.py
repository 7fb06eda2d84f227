"""All that safecast needs of a framework, in one module. SAFECAST_ADAPTERS=toyc:toy_adapter."""

import json
import random
import sys
from array import array
from dataclasses import replace

from safecast.adapter import Adapter
from safecast.diagnose.backend import Backend, Description, Draft, OpSummary
from safecast.diagnose.recording import COMPILING
from safecast.hunt.generator import GeneratedCase, Generator
from safecast.judge import RIGHT, Case, Verdict
from safecast.probing import guard_with
from safecast.self_check.check import Variants
from safecast.table import OpSpec, RemedySpec, TensorType, Vocabulary


class Chain:
    """A GraphView. Op n takes value n - 1, and gives value n."""

    def __init__(self, names):
        self.ops, self.name = range(len(names)), names.__getitem__

    def operands(self, op):
        return [op - 1]

    def results(self, op):
        return [op]

    def producer(self, value):
        return value if value >= 0 else None

    def aliases(self, value):
        return None

    def type_of(self, value):
        return TensorType("int64", ())

    def attribute(self, op, name):
        return ()

    def line(self, op):
        return None


def fence_before(ops, position):
    ops.insert(position, "fence")


def attach(guard):
    import toyc

    original, matcher = toyc.compile, guard.matcher(guard.active_rules(guard.facts()))

    def guarded(ops):
        cured = list(ops)
        for position, rule in reversed(matcher.find(Chain(ops))):
            if guard.fire(rule):
                fence_before(cured, position)
        return original(cured)

    toyc.compile = guarded
    return lambda: setattr(toyc, "compile", original)


def check_programs(self_check):
    import toyc

    original = toyc.compile
    variants = {
        "": original,
        "fenced": lambda ops: original([op for each in ops for op in ("fence", each)]),
    }

    def checked(ops):
        check = self_check.program(repr(ops), "chain", None, len(ops))

        def call(numbers):
            def is_right(name):
                return variants[name](ops)(numbers) == toyc.interpret(ops, numbers)

            def judge():
                return RIGHT if is_right(check.variant) else Verdict("wrong result", "it differs")

            if check.is_due(1, lambda _: not any(numbers)):
                check.judge([judge], Variants(["fenced"], is_right, lambda _: None))
            return variants[check.variant](ops)(numbers)

        return call

    toyc.compile = checked
    return lambda: setattr(toyc, "compile", original)


def run_probe(probe):
    import toyc

    got = toyc.compile(probe["ops"])(probe["input"])
    right = toyc.interpret(probe["ops"], probe["input"])
    return None if got == right else f"got {got} where {right} is right"


def probe_graphs(probe):
    return [Chain(probe["ops"])]


def probe_of(case):
    return {"ops": list(case.program), "input": list(case.inputs[0])}


def run_under(settings, probe):
    guard_with(settings)
    return run_probe(probe)


def without_one_op(case):
    ops = case.program
    return (replace(case, program=ops[:n] + ops[n + 1 :]) for n in range(len(ops)))


class ToyBackend(Backend):
    framework = "toyc"
    compiler = "The toy compiler"

    def op_passes(self):
        return [lambda shrinker: shrinker.repeat(without_one_op)]

    @staticmethod
    def record(recorder):
        import toyc

        original = toyc.compile

        def recorded(ops):
            entry = recorder.program("chain", json.dumps(ops).encode(), {})
            with recorder.busy(entry, COMPILING):
                function = original(ops)

            def call(numbers):
                if recorder.is_sampled(number := next(entry.calls)):
                    recorder.save(entry, number, "inputs", [memoryview(array("q", numbers))], list)
                with recorder.busy(entry, number):
                    return function(numbers)

            return call

        toyc.compile = recorded

    def load(self, compiled):
        return tuple(json.loads(compiled.content))

    def test(self, case):
        problem = self.session.call(run_under, self.settings, probe_of(case), timeout=60)
        return Verdict("wrong result", problem) if problem else RIGHT

    def outline(self, program):
        return list(map(OpSummary, program))

    def drafts(self, case):
        for earlier, op in zip(case.program, case.program[1:], strict=False):
            pattern = {"op": op, "operands": [{"op": earlier}]}
            yield [Draft({"name": "fence-before"}, [pattern], probe_of(case))]

    def describe(self, case, failure, symptom):
        ops, numbers = probe_of(case).values()
        script = f"import toyc\nassert toyc.compile({ops})({numbers}) == toyc.interpret({ops}, {numbers})\n"  # noqa: E501
        return Description(" ".join(ops), script)


class ToyGenerator(Generator):
    def draw(self, source, seed):
        chance = random.Random(seed)
        ops = chance.choices(("abs", "neg", "inc", "double"), k=4)
        if source == "probes":
            ops[2:] = chance.choice(self.rules).probes[0]["ops"]
        return GeneratedCase(Case(tuple(ops), ([3, -5],)))


class ToyAdapter(Adapter):
    name = distribution = version_module = "toyc"
    vocabulary = Vocabulary(
        ops=dict.fromkeys(("abs", "neg", "inc", "double", "fence"), OpSpec(operands=1)),
        remedies={"fence-before": RemedySpec("fence_before", "one more op")},
        probe_required={"ops": list[str], "input": list[int]},
    )
    attach, check_programs = staticmethod(attach), staticmethod(check_programs)

    def probes(self):
        return sys.modules[__name__]

    def backend_type(self):
        return ToyBackend

    def generator_type(self):
        return ToyGenerator


ADAPTER = ToyAdapter()
