"""Judges a recorded op in float64, and a recorded graph op by op. No text is run as Python."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from safecast._errors import Inconclusive, SafecastError
from safecast.compare.distance import of_arrays
from safecast.compare.referee import Finding, RecordedCall
from safecast.frameworks.torch import private
from safecast.frameworks.torch.guard import probe_language
from safecast.frameworks.torch.guard.eager import inputs_of, outs_of
from safecast.frameworks.torch.guard.graph_capture import graphs_seen
from safecast.frameworks.torch.guard.stages import is_matched_in
from safecast.frameworks.torch.ir.aten_graph import AtenGraph
from safecast.frameworks.torch.ir.calls import Call, flattened, named_arguments, op_name
from safecast.frameworks.torch.ir.source_graph import SourceGraph
from safecast.frameworks.torch.recording import forms
from safecast.frameworks.torch.recording.values import array_of, tensor_of
from safecast.frameworks.torch.run import kernels
from safecast.frameworks.torch.run.arithmetic import is_inexact
from safecast.frameworks.torch.run.call_judge import CallJudge
from safecast.frameworks.torch.run.kernel_call import KernelCall
from safecast.frameworks.torch.run.observing import observe
from safecast.frameworks.torch.run.program import values_in
from safecast.frameworks.torch.run.residuals import EQUATIONS
from safecast.frameworks.torch.run.snapshot import Snapshot, written_by
from safecast.frameworks.torch.run.written_out import FORMULAS
from safecast.judge import RIGHT, OutputKey
from safecast.record.format import GENERATOR, NUMBER, OUTSIDE, Value
from safecast.table import Rule
from safecast.table.match import Matcher

_STAGES: dict[type, tuple[str, ...]] = {SourceGraph: ("source",), AtenGraph: ("graph", "kernels")}


def judge(call: RecordedCall) -> Finding:
    if call.program.form is None:
        raise Inconclusive("its program could not be written down")
    if call.program.draws:
        raise Inconclusive("it draws random numbers")
    try:
        return _judge_graph(call) if call.program.is_compiled else _judge_op(call)
    except SafecastError as error:  # of the language, which is no damage to the recording
        raise Inconclusive(str(error).replace("a probe", "its graph")) from None


def explain(
    call: RecordedCall, found: Finding, rules: Sequence[Rule]
) -> tuple[str, Finding] | None:
    if call.program.is_compiled:
        module, snapshot, cotangents = _graph_call(call)
        compiled = torch.compile(module.forward)
        views = graphs_seen(lambda: _quietly(observe, compiled, snapshot, cotangents))
    else:
        op, arguments, options = _op_call(call)
        views = [Call(op_name(op).removesuffix("_"), named_arguments(op, arguments, options))]
        views += graphs_seen(lambda: _quietly(op, *arguments, **options))
        if op_name(op) == "_embedding_bag_backward":
            views.append(
                Call("_embedding_bag_dense_backward", named_arguments(op, arguments, options))
            )
    for view in views:
        stages = _STAGES.get(type(view), ("kernels", "loops", "calls", "convolution"))
        fitting = [rule for rule in rules if any(is_matched_in(rule, x) for x in stages)]
        for _, rule in Matcher(fitting).find(view):
            named = {name for pattern in rule.match for name in pattern.ops}
            steps = zip(call.program.form.get("ops", ()), call.program.lines, strict=False)
            op_, line = next(((x, y) for x, y in steps if x in named), (found.op, found.line))
            return rule.id, replace(found, op=op_, line=line)
    return None


def _quietly(function: Any, *arguments: Any, **options: Any) -> None:
    with contextlib.suppress(Exception):  # what was seen before an error counts
        function(*arguments, **options)


def _inputs(call: RecordedCall) -> list[Any]:
    return [
        probe_language.run(value.digest, {}) if value.dtype == NUMBER else tensor_of(value, array)
        for value, array in call.inputs
        if value.dtype != GENERATOR
    ]


def _outputs(call: RecordedCall) -> list[Any]:
    return [
        x if x is None else tensor_of(Value("", x.dtype.name, x.shape, (), OUTSIDE, ""), x)
        for x in call.outputs
    ]


def _op_call(call: RecordedCall) -> tuple[Any, list[Any], dict[str, Any]]:
    form, tensors = call.program.form, _inputs(call)
    space, _, whole = form["op"].partition("::")
    name, _, overload = whole.partition(".")
    if space != "aten" or not probe_language.is_within_tensors(name):
        raise Inconclusive(f"{form['op']} has no reference")
    op = getattr(getattr(torch.ops.aten, name), overload or "default")
    if form["overwrites"]:
        tensors.insert(0, torch.zeros_like(next(x for x in _outputs(call) if x is not None)))
    options = {key: forms.read(x, tensors) for key, x in form["options"].items()}
    if outs_of(op):  # the form that returns new tensors computes the same
        op = next(pure for own, pure in _forms(name) if own is op)
    return op, forms.read(form["arguments"], tensors), options


def _forms(name: str) -> list[tuple[Any, Any]]:
    pure = {
        inputs_of(op): op for op in private.overloads(name) if not private.schema(op).is_mutable
    }
    return [(op, pure[inputs_of(op)]) for op in private.overloads(name) if inputs_of(op) in pure]


def _judge_op(call: RecordedCall) -> Finding:
    (op, arguments, options), got = _op_call(call), _outputs(call)
    name, given = op_name(op), named_arguments(op, arguments, options)
    if name in EQUATIONS:
        usual = flattened([op(*arguments, **options)])
        whole = [own if x is None else x for own, x in zip(usual, got, strict=True)]
        verdict = KernelCall(op, given).judge(whole, True)
        return Finding(
            replace(verdict, kind="unchecked") if verdict.kind == "undecided" else verdict
        )
    if kernels.has_several_answers(name):
        raise Inconclusive("it has more than one right answer")

    def by(function: Any, seed: int) -> list[Any]:
        generator = torch.Generator().manual_seed(seed) if seed else None
        wide = private.tree_map(lambda x: kernels.widened(x, generator), (arguments, options))
        found: Sequence[Any]
        if function is None:
            found = FORMULAS[name](named_arguments(op, *wide))
        else:
            found = flattened([function(*wide[0], **wide[1])])
            found = [x for x in found if torch.is_tensor(x)] or written_by(op, *wide)
        return [*found, *[None] * len(got)][: len(got)]

    # A fault that does not turn on the dtype is in this release's float64 too.
    is_mutable = private.schema(op).is_mutable
    parts = (
        None if is_mutable or not any(map(is_inexact, got)) else private.reference_decomposition(op)
    )
    routes = [None] if name in FORMULAS else [*filter(None, [parts]), op]
    operands = [x for key, x in given.items() if torch.is_tensor(x) and "mask" not in key]
    for route in routes:
        with contextlib.suppress(*[Exception] * (parts is not None and route is parts)):
            run = functools.cache(functools.partial(by, route))
            pairs = kernels.comparable(got, run(0))
            if not pairs:
                continue
            verdict = kernels.compare(got, run, operands, [name.removesuffix("_")])
            error = max(of_arrays(array_of(x), array_of(y)).relative for x, y in pairs)
            return Finding(verdict if verdict.is_wrong else RIGHT, error)
    raise Inconclusive("it has no reference")


def _graph_call(call: RecordedCall) -> tuple[Any, Snapshot, Any]:
    form, inputs = call.program.form, _inputs(call)
    module = probe_language.trace("\n".join([*form["steps"], form["returned"]]), form["params"])
    count = len(form["params"])
    pairs = zip(inputs[:count], form["needs_gradient"], strict=True)
    changed = {key[1] for key in form["outputs"] if key[0] == "input"}
    arguments = [x.requires_grad_() if needs else x for x, needs in pairs]
    arguments = [
        x.view_as(x) if n in changed and x.requires_grad else x for n, x in enumerate(arguments)
    ]
    autocast = form["autocast"] and forms.read(
        ["torch", form["autocast"].removeprefix("torch.")], []
    )
    autocasts = {"cpu": autocast} if autocast else {}
    snapshot = Snapshot(arguments, has_grad=any(form["needs_gradient"]), autocasts=autocasts)
    cotangents = {
        OutputKey(*key): x for key, x in zip(form["cotangents"], inputs[count:], strict=True)
    }
    return module, snapshot, cotangents or None


def _judge_graph(call: RecordedCall) -> Finding:
    form, judge = call.program.form, CallJudge(*_graph_call(call))
    pairs = zip(form["outputs"], _outputs(call), strict=True)
    got = {OutputKey(*key): x for key, x in pairs if x is not None}
    verdict = judge.compare(got)
    errors = {
        key: of_arrays(array_of(x), array_of(judge.plain.values[key])).relative
        for key, x in got.items()
    }
    if not verdict.is_wrong:
        return Finding(
            RIGHT
            if verdict.kind == "right" or verdict.decided
            else replace(verdict, kind="unchecked"),
            max(errors.values()),
        )
    key, step = verdict.mismatches[0].output, len(form["steps"]) - 1
    if key.kind == "result" and len(names := values_in(form["returned"])) > key.number:
        step = next(
            (n for n, x in enumerate(form["steps"]) if x.startswith(f"{names[key.number]} =")), step
        )
    return Finding(verdict, errors[key], form["ops"][step], call.program.lines[step])
