"""Activations, softmax and dropout."""

from __future__ import annotations

from functools import partial
from typing import Any

from lowtide.frontend.aten.arithmetic import clamp
from lowtide.frontend.aten.operands import axis_of, per_channel, tensor
from lowtide.frontend.aten.table import TrainingMode, imports
from lowtide.ir import Node, TensorType, build, ops
from lowtide.ir.types import BOOL

for _function in ("silu", "hardsigmoid", "hardswish", "mish"):
    imports(_function)(partial(build.unary, _function))


def _times(x: Node, factor: float) -> Node:
    return x if factor == 1 else build.binary("mul", x, factor)


@imports("relu")
def relu(x: Node) -> Node:
    return clamp(x, 0)


@imports("relu6")
def relu6(x: Node) -> Node:
    return clamp(x, 0, 6)


@imports("hardtanh")
def hardtanh(x: Node, low: float = -1, high: float = 1) -> Node:
    return clamp(x, low, high)


@imports("leaky_relu")
def leaky_relu(x: Node, slope: float = 0.01) -> Node:
    return build.unary("leaky_relu", x, float(slope))


@imports("rrelu")
def rrelu(x: Node, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, *_: Any) -> Node:
    if training:
        raise TrainingMode
    return leaky_relu(x, (lower + upper) / 2)


@imports("prelu")
def prelu(x: Node, slopes: Node) -> Node:
    return build.binary("prelu", x, per_channel(slopes, x) if x.rank > 1 else build.reshape(slopes, ()))


@imports("elu")
def elu(x: Node, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Node:
    if input_scale > 0:
        return _times(build.unary("elu", _times(x, input_scale), alpha * input_scale), scale / input_scale)
    negative = _times(build.unary("expm1", _times(x, input_scale)), alpha)
    return _times(build.where(build.binary("gt", x, 0), x, negative), scale)


@imports("selu")
def selu(x: Node) -> Node:
    return elu(x, 1.6732632423543772, 1.0507009873554805)


@imports("celu")
def celu(x: Node, alpha: float = 1) -> Node:
    return elu(x, alpha, 1, 1 / alpha)


@imports("gelu")
def gelu(x: Node, approximate: str = "none") -> Node:
    return build.unary("gelu_tanh" if approximate == "tanh" else "gelu", x)


@imports("softplus")
def softplus(x: Node, beta: float = 1, threshold: float = 20) -> Node:
    scaled = _times(x, beta)
    smooth = _times(build.unary("softplus", scaled), 1 / beta)
    # From 15 on, softplus is its argument to float32's precision.
    return smooth if threshold >= 15 else build.where(build.binary("gt", scaled, threshold), x, smooth)


@imports("log_sigmoid")
def log_sigmoid(x: Node) -> Node:
    return build.unary("neg", build.unary("softplus", build.unary("neg", x)))


@imports("threshold")
def threshold(x: Node, limit: float, value: float) -> Node:
    return clamp(x, limit) if limit == value else build.where(build.binary("le", x, limit), value, x)


@imports("hardshrink")
def hardshrink(x: Node, limit: float = 0.5) -> Node:
    return build.where(build.binary("le", build.unary("abs", x), limit), 0, x)


@imports("softshrink")
def softshrink(x: Node, limit: float = 0.5) -> Node:
    return build.binary("sub", x, build.clamp(x, -limit, limit))


@imports("glu")
def glu(x: Node, dim: int = -1) -> Node:
    axis = axis_of(x, dim)
    half = x.shape[axis] // 2
    gate = build.unary("sigmoid", build.slice_axis(x, axis, half, half))
    return build.binary("mul", build.slice_axis(x, axis, 0, half), gate)


def _softmax(log: bool, masked: bool, x: Node, dim: int, *_: Any, result: TensorType, **__: Any) -> Node:
    rows = build.with_rank(tensor(x, result.dtype), max(x.rank, 1))
    return build.reshape(build.apply(ops.Softmax(axis_of(x, dim), log, masked), rows), x.shape)


imports("softmax", "_softmax", "special_softmax")(partial(_softmax, False, False))
imports("log_softmax", "_log_softmax", "special_log_softmax")(partial(_softmax, True, False))
imports("_safe_softmax")(partial(_softmax, False, True))


@imports("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
def dropout(x: Node, probability: float, training: bool | None) -> Node:
    if training is not False and probability > 0:
        raise TrainingMode
    return x


@imports("native_dropout")
def native_dropout(x: Node, probability: float, training: bool | None) -> tuple[Node, Node]:
    return dropout(x, probability, training), build.broadcast(tensor(True, BOOL), x.shape)
