import json

import pytest

from safecast.cli import main
from tools.lab import CHECKOUT

GOOD = """
format = 1
framework = "jax"

[[rule]]
id = "my-rule"
symptom = "Something \\u001b[2J goes wrong."
evidence = "native"
when = { versions = ">=0.4.30" }
match = { op = "abs" }
remedy = "operand-barrier"

[[rule.probe]]
program = '''
func.func @main(%x: tensor<f32>) -> tensor<f32> {
  %0 = stablehlo.abs %x : tensor<f32>
  return %0 : tensor<f32>
}'''
inputs = [[-1]]
expect = [[1]]
"""
ABS, BARRIER = '{ op = "abs" }', '"operand-barrier"'
MISTAKES = {
    "unknown value 'gte'": {
        ABS: '{ op = "compare", attrs = { comparison_direction = "gte" } }'
    },
    "the nearest valid one is 'maximum'": {ABS: '{ op = "reduce", attrs = { reducer = "max" } }'},
    "the nearest valid one is 'while'": {ABS: '{ op = "abs", attrs = { inside = "whlie" } }'},
    "never the number 1": {ABS: '{ op = "abs", attrs = { dead = 1 } }'},
    "abs has no attribute": {ABS: '{ op = "abs", attrs = { window_strides = 2 } }'},
    "unknown feature 'avx512'": {'30" }': '30", features = "avx512" }'},
    "in both 'features' and 'lacks'": {'30" }': '30", features = "avx2", lacks = "avx2" }'},
    "abs takes at most 1": {ABS: '{ op = "abs", operands = [{}, {}, {}] }'},
    "compare never gives float32": {ABS: '{ op = "compare", dtype = "float32" }'},
    "rank 0 has one element": {ABS: '{ op = "abs", rank = 0, size = ">=2" }'},
    "no tensor has a size of 1.5": {ABS: '{ op = "abs", size = 1.5 }'},
    "no tensor has a size of -1": {ABS: '{ op = "abs", operands = { size = -1 } }'},
    "operand 7, which abs lacks": {BARRIER: '{ name = "operand-barrier", operands = [7] }'},
    "valid one is 'algsimp'": {BARRIER: '{ name = "disable-passes", passes = "algsmip" }'},
    "needs straight = true": {ABS: '{ op = "case" }', BARRIER: '"branches-to-select"'},
    "needs dead = true": {ABS: '{ op = "while" }', BARRIER: '"remove-dead-loop"'},
    "not a StableHLO program": {"func.func @main": "hello"},
    "the rule does not match it": {ABS: '{ op = "negate" }'},
    "pattern 2: no probe exercises it": {ABS: f'[{ABS}, {{ op = "negate" }}]'},
    "'v0.5' is not a version": {"inputs =": 'since = "v0.5"\ninputs ='},
    "expect does not fit": {"[[1]]": "[[2026-01-01]]"},
}  # fmt: skip
TORCH = (
    (CHECKOUT / "rules" / "torch_acl.toml").read_text().replace('stride = ">1"', 'stride = "two"')
)


def test_each_mistake_is_a_warning_and_the_file_still_loads(write, capsys):
    folder = write("rules/good.toml", GOOD).parent
    write("rules/torch.toml", TORCH)
    for number, edits in enumerate(MISTAKES.values()):
        text = GOOD.replace("my-rule", f"rule-{number}")
        for right, wrong in edits.items():
            text = text.replace(right, wrong)
        write(f"rules/{number}.toml", text)
    assert main(["rules", "lint", "--json", str(folder)]) == 0
    report = json.loads(capsys.readouterr().out)
    said = {rule["id"]: "" for rule in report["rules"]}
    for warning in report["warnings"]:
        said[warning["id"]] += warning["message"]
    assert [words for n, words in enumerate(MISTAKES) if words not in said[f"rule-{n}"]] == []
    assert "never the word 'two'" in said["acl-conv-unzeroed-padding"]
    assert said["my-rule"] == ""


@pytest.mark.parametrize("command", [["list"], ["show", "my-rule"]])
def test_a_rules_control_characters_are_shown_as_text(write, capsys, monkeypatch, command):
    monkeypatch.setenv("SAFECAST_RULES", str(write("mine.toml", GOOD)))
    main(["rules", *command])
    assert "Something \\x1b[2J goes wrong" in capsys.readouterr().out
