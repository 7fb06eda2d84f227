"""One live call of an op that autograd differentiates: whether its formula is right there.

A wrong formula is as wrong in float64, and compiled code shares it. So the op's derivative in a
random direction is held to finite differences of its own values, all in float64. Only the results
count that are smooth at these operands.
"""

from __future__ import annotations

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from typing import Any, Literal, TypeVar

import torch
from torch.autograd import forward_ad

from safecast.frameworks.torch import private, private_autograd
from safecast.frameworks.torch.devices import CPU
from safecast.frameworks.torch.ir.calls import flattened, named_arguments, op_name
from safecast.frameworks.torch.private import Operator
from safecast.frameworks.torch.run import derivative_routes as routes
from safecast.frameworks.torch.run.derivative_routes import (
    DIFFERENCES,
    FORWARD_MODE,
    PARTS,
    STEP,
    Function,
    Tensors,
)
from safecast.frameworks.torch.run.kernels import kind_of
from safecast.frameworks.torch.run.memory import limits_on
from safecast.frameworks.torch.run.own_work import THREAD
from safecast.frameworks.torch.run.snapshot import is_ordinary, wide
from safecast.judge import RIGHT, Mismatch, OutputKey, Verdict
from safecast.judge.tolerance import TOLERANCES

T = TypeVar("T")
Mode = Literal["gradient", "tangent", "second tangent"]

# Not the commonest ops, whose calls are many and whose formulas are plain. Nor those whose
# derivative is a convention where they seem smooth: a median of ties, `copysign` of zeros, an
# embedding's padding, the CTC loss, and factorisations that assume a symmetry or a phase.
_WATCHED = """
    acos acosh addcdiv addr asin asinh atan atan2 atanh celu cosh digamma elu erfc erfinv
    expm1 fmod glu hardswish hypot i0 igamma igammac ldexp lerp lgamma log1p log_sigmoid_forward
    logaddexp logaddexp2 logit mish mvlgamma polygamma remainder sinc sinh softplus tan xlogy
    special_entr special_erfcx special_i0e special_i1 special_i1e special_log_ndtr special_ndtri
    special_xlog1py special_zeta _prelu_kernel
    amax amin cummax cummin cumprod dist linalg_vector_norm logcumsumexp logsumexp nansum norm prod
    renorm std std_mean var var_mean _cdist_forward _euclidean_dist _pdist_forward
    index_add index_copy index_fill index_reduce masked_scatter scatter_reduce segment_reduce take
    _linalg_det _linalg_slogdet _linalg_solve_ex cholesky_inverse cholesky_solve linalg_cross
    linalg_inv_ex linalg_matrix_exp linalg_solve_triangular triangular_solve
    _trilinear _weight_norm_interface native_group_norm native_layer_norm
    _adaptive_avg_pool3d avg_pool3d col2im im2col
    reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
    replication_pad3d binary_cross_entropy binary_cross_entropy_with_logits huber_loss
    smooth_l1_loss soft_margin_loss
    """
_TRIANGLES = {"cholesky_inverse": 0, "cholesky_solve": 1}
"""The argument of which the op reads one triangle, though its formula reads both."""
_TOLERANCE = TOLERANCES["cpu"]["float64 kernel"]
_TRIALS, _COPIES = 3, 12
_LEAST_ERROR = 1e-10
_MOST_ELEMENTS = 1024
"""For a gradient by finite differences, in which each takes three calls of the op."""
_NOT_SMOOTH = Verdict("undecided", "it is not smooth and finite there")


def watched_ops() -> list[Operator]:
    forms = (op for name in _WATCHED.split() for op in private.overloads(name))
    pure = (op for op in forms if not private.schema(op).is_mutable)
    return [op for op in pure if private.has_own_kernel(op) and private.has_kernel(op, "Autograd")]


def mode_of(arguments: Sequence[Any]) -> tuple[Mode, tuple[int, ...]] | None:
    """How a call is differentiated, and by which arguments. None if not, or if it is traced."""
    is_dual = private.is_in_dual_level()
    if not (is_dual or torch.is_grad_enabled()):
        return None
    tensors = {n: x for n, x in enumerate(arguments) if isinstance(x, torch.Tensor)}
    places = tuple(n for n, x in tensors.items() if x.requires_grad and torch.is_grad_enabled())
    if not (is_dual or places):
        return None
    if not all(
        is_ordinary(x) and x.is_cpu for x in map(private_autograd.innermost, tensors.values())
    ):
        return None
    if moving := tuple(
        n for n, x in tensors.items() if is_dual and private_autograd.has_tangent(x)
    ):
        return "second tangent" if private_autograd.forward_depth() > 1 else "tangent", moving
    return ("gradient", places) if places else None


def kind_of_call(arguments: Any, options: Any, mode: str, places: Sequence[int]) -> Hashable:
    return mode, places, *map(kind_of, flattened([*arguments, *options.values()]))


def bytes_for(arguments: Sequence[Any]) -> int:
    return 8 * _COPIES * sum(x.numel() for x in arguments if torch.is_tensor(x))


def apart(work: Callable[[], T]) -> T:
    """In a thread of its own, which no transform, mode, profiler or hook of the program reaches."""
    future: Future[T] = Future()

    def run() -> None:
        THREAD.is_checking_kernel = True
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    (thread := threading.Thread(target=run, name="safecast")).start()
    thread.join()
    return future.result()


class DerivativeCall:
    def __init__(
        self,
        op: Operator,
        arguments: Sequence[Any],
        options: Any,
        mode: Mode,
        places: Sequence[int],
    ) -> None:
        self._op, self._arguments, self._options = op, arguments, options
        self.mode, self._places = mode, places
        self.outputs: Sequence[int] = ()
        """The positions of its differentiable results, once it has been judged."""
        self._judged: DerivativeCall

    def judge(self, result: Any, is_thorough: bool) -> tuple[Verdict, str]:
        """If it is wrong, with a route that is right. Raises NotImplementedError."""
        tensors = [x for x in (*self._arguments, *flattened([result])) if torch.is_tensor(x)]
        if any(x.is_complex() or (x.is_floating_point() and x.itemsize < 2) for x in tensors):
            raise NotImplementedError("it has no route by real numbers")
        limits_on(CPU, is_thorough).need_bytes(bytes_for(tensors))
        return apart(self._judge_plain_copy)

    def repeat(self, route: str) -> None:
        """Takes a derivative of the call that was judged, to time it. "" is autograd's own way."""

        def run() -> None:
            copy, operands = self._judged, self._judged._operands()
            if self.mode == "gradient":
                copy.gradients(route, copy._call(*operands))
            else:
                copy._tangents(route, operands, [x.clone() for x in operands])

        apart(run)

    def gradients(self, route: str, cotangents: Tensors) -> Tensors:
        """By its differentiated arguments, in float64."""
        operands = [x.detach() for x in self._operands()]
        cotangents = [x.detach().double() for x in cotangents]
        if not route:
            return self._own_gradients(cotangents)
        if route == DIFFERENCES:
            return routes.gradients_by_differences(
                self._call, operands, cotangents, self._is_pointwise
            )
        if route == FORWARD_MODE:
            return routes.gradients_by_tangents(self._call, operands, cotangents)
        return routes.gradients_by_autograd(self._in_parts, operands, cotangents)

    def with_tangents(self, route: str, result: Any) -> Any:
        """The op's own result, with the route's tangents wherever they are finite."""
        operands, directions = zip(*map(forward_ad.unpack_dual, self._operands()), strict=True)
        results = flattened([result])
        for n, right in zip(self.outputs, self._tangents(route, operands, directions), strict=True):
            value, own = forward_ad.unpack_dual(results[n])
            right = right.to(value.dtype)
            results[n] = forward_ad.make_dual(
                value, right if own is None else torch.where(right.isfinite(), right, own)
            )
        return tuple(results) if isinstance(result, tuple) else results[0]

    def _operands(self) -> list[Any]:
        return [self._arguments[n].double() for n in self._places]

    def _call(self, *operands: Any, function: Any = None) -> list[Any]:
        given = {
            **dict(enumerate(self._arguments)),
            **dict(zip(self._places, operands, strict=True)),
        }
        arguments = [x if n in self._places else _constant(x) for n, x in given.items()]
        options = {name: _constant(x) for name, x in self._options.items()}
        results = flattened([(function or self._op)(*arguments, **options)])
        return [results[n] for n in self.outputs] or results

    def _in_parts(self, *operands: Any) -> list[Any]:
        if not (decomposition := private.reference_decomposition(self._op)):
            raise NotImplementedError("it has no parts")
        return self._call(*operands, function=decomposition)

    def _tangents(self, route: str, operands: Tensors, directions: Tensors) -> Tensors:
        if route == DIFFERENCES:
            return routes.tangents_by_differences(self._call, operands, directions)
        return routes.tangents_by_duals(
            self._in_parts if route else self._call, operands, directions
        )

    def _judge_plain_copy(self) -> tuple[Verdict, str]:
        plain = [
            _constant(private_autograd.plain_values(x)) if torch.is_tensor(x) else x
            for x in self._arguments
        ]
        copy = self._judged = DerivativeCall(
            self._op, plain, self._options, self.mode, self._places
        )
        results = copy._call(*(x.detach().requires_grad_() for x in copy._operands()))
        self.outputs = copy.outputs = [n for n, y in enumerate(results) if y.requires_grad]
        if not (self.outputs and all(x.numel() for x in (*copy._operands(), *results[:1]))):
            return Verdict("undecided", "it has no elements to differentiate"), ""
        if not all(x.isfinite().all() for x in copy._operands()):
            return _NOT_SMOOTH, ""
        if not (verdict := copy._verdict("")).is_wrong:
            return verdict, ""
        for route in copy._routes():
            with contextlib.suppress(Exception):
                if copy._verdict(route) == RIGHT:
                    return verdict, route
        return Verdict("undecided", f"{verdict.detail}, but no other route bears that out"), ""

    def _routes(self) -> list[str]:
        if self.mode != "gradient":
            return [PARTS, DIFFERENCES]
        is_small = sum(x.numel() for x in self._operands()) <= _MOST_ELEMENTS
        return [PARTS, FORWARD_MODE, *[DIFFERENCES] * (is_small or self._is_pointwise)]

    @property
    def _is_pointwise(self) -> bool:
        return torch.Tag.pointwise in self._op.tags

    def _verdict(self, route: str) -> Verdict:
        """Wrong only if it is so in each of several directions."""
        for seed in range(_TRIALS):
            generator = torch.Generator().manual_seed(seed)
            if not (verdict := self._trial(route, generator)).is_wrong:
                break
        return verdict

    def _trial(self, route: str, generator: Any) -> Verdict:
        operands = self._operands()
        directions = self._directions(generator)
        slopes = _Slopes(self._call, operands, directions)
        if self.mode == "gradient":
            cotangents = [_normal(y, generator) * y for y in slopes.is_smooth]
            return slopes.judge_gradients(self.gradients(route, cotangents), cotangents)
        verdict = slopes.judge_tangents(self._tangents(route, operands, directions), "tangent")
        if verdict != RIGHT or self.mode == "tangent":
            return verdict
        first = functools.partial(self._nested_tangents, route, directions)
        directions = self._directions(generator)
        second = torch.func.jvp(first, tuple(operands), tuple(directions))[1]
        exact = functools.partial(self._nested_tangents, "", first.args[1])
        return _Slopes(exact, operands, directions).judge_tangents(second, self.mode)

    def _nested_tangents(self, route: str, directions: Tensors, *operands: Any) -> Tensors:
        if route == DIFFERENCES:
            return self._tangents(route, operands, directions)
        function = self._in_parts if route else self._call
        found: Tensors = torch.func.jvp(function, operands, tuple(directions))[1]
        return found

    def _directions(self, generator: Any) -> list[Any]:
        """Such that a step along them does not round."""
        found = []
        for place, x in zip(self._places, self._operands(), strict=True):
            move = STEP * _normal(x, generator) * routes.scale_of(x)
            if _TRIANGLES.get(op_name(self._op)) == place:
                is_upper = named_arguments(self._op, self._arguments, self._options)["upper"]
                move = move.triu() if is_upper else move.tril()
            found.append(((x + move) - x).nan_to_num(0) / STEP)
        return found

    def _own_gradients(self, cotangents: Tensors) -> Tensors:
        """Past autograd's engine, whose threads a process that forks must not have started."""
        operands = [x.detach().requires_grad_() for x in self._operands()]
        results = self._call(*operands)
        node, given = results[0].grad_fn, dict(zip(results, cotangents, strict=True))
        with torch.no_grad():
            found = flattened(
                [node(*(given[y] for y in sorted(results, key=lambda y: y.output_nr)))]
            )
        edges = [(edge, x) for (edge, _), x in zip(node.next_functions, found, strict=True) if edge]
        if [id(getattr(edge, "variable", None)) for edge, _ in edges] != list(map(id, operands)):
            raise NotImplementedError("autograd does not take it in one step")
        pairs = zip(edges, operands, strict=True)
        return [x * 0 if got is None else got.sum_to_size(x.shape) for (_, got), x in pairs]


def _constant(x: Any) -> Any:
    if torch.is_tensor(x):
        return x.detach().to(wide(x.dtype))
    return wide(x) if isinstance(x, torch.dtype) else x


def _normal(like: Any, generator: Any) -> Any:
    return torch.randn(like.shape, generator=generator, dtype=torch.float32, device=CPU).double()


class _Slopes:
    """Of each result along one direction, by finite differences."""

    def __init__(self, function: Function, operands: Tensors, directions: Tensors) -> None:
        found = routes.changes(function, operands, [STEP * v for v in directions])
        self._directions, self.is_smooth = directions, [~x.size.isnan() for x in found]
        self._slopes = [x.size.nan_to_num(0) / STEP for x in found]
        doubts = (_TOLERANCE.margin * x.doubt / STEP + _LEAST_ERROR for x in found)
        self._doubts = [x.nan_to_num(0, 0) for x in doubts]

    def judge_tangents(self, tangents: Tensors, what: str) -> Verdict:
        rows = zip(tangents, self._slopes, self._doubts, self.is_smooth, strict=True)
        for got, want, doubt, is_smooth in rows:
            allowed = doubt + _TOLERANCE.least_share * (want.abs() + routes.largest(want))
            if (wrong := is_smooth & ~((got - want).abs() <= allowed)).any():
                return self._wrong(what, got[wrong][0].item(), want[wrong][0].item())
        return RIGHT if any(x.any() for x in self.is_smooth) else _NOT_SMOOTH

    def judge_gradients(self, gradients: Tensors, cotangents: Tensors) -> Verdict:
        def products(*sides: Tensors) -> Any:
            return torch.cat([(a * b).flatten() for a, b in zip(*sides, strict=True)])

        got, terms = products(gradients, self._directions), products(cotangents, self._slopes)
        allowed = products(cotangents, self._doubts).norm() + _TOLERANCE.least_share * terms.norm()
        if not (any(x.any() for x in self.is_smooth) and allowed.isfinite()):
            return _NOT_SMOOTH
        if (got.sum() - terms.sum()).abs() <= allowed + routes.NOISE / STEP * routes.largest(got):
            return RIGHT
        return self._wrong("gradient", got.sum().item(), terms.sum().item())

    def _wrong(self, what: str, got: float, want: float) -> Verdict:
        """NaN may have spread from an element that is rightly not finite."""
        if not (math.isfinite(got) or all(x.all() for x in self.is_smooth)):
            return _NOT_SMOOTH
        detail = f"in a random direction, its {what} is {got:.4g} where its values give {want:.4g}"
        mismatch = Mismatch(OutputKey("result", 0), "value", 1, got, want)
        return Verdict("wrong result", detail, (mismatch,))
