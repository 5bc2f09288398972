"""Deciding whether a program's outputs are right."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lowtide.ir import Graph, Node, ops
from lowtide.ir.types import FLOATS
from lowtide.verification.compare import ROUNDING, Comparison, errors, largest, rounding_error

_MOST_NOISE = 0.25  # of the signal, on the very data that the model was calibrated on


@dataclass(frozen=True)
class Tolerance:
    """An element may be off by `atol + rtol * |expected| + qtol` steps. `None` allows for what rounding explains."""

    atol: float | None = None
    rtol: float | None = None
    qtol: float | None = None
    least: float = 0.0  # what a `None` stands for at least

    def allowed(self, expected: np.ndarray, step: float = 0.0) -> np.ndarray | float:
        steps = (3 if self.qtol is None else self.qtol) * step
        if expected.dtype not in FLOATS:
            return steps
        atol = max(rounding_error(expected), self.least) if self.atol is None else self.atol
        rtol = max(ROUNDING[expected.dtype.name], self.least) if self.rtol is None else self.rtol
        magnitudes = np.nan_to_num(np.abs(expected.astype(np.float64)), posinf=0)
        return atol + rtol * magnitudes + steps


def output_steps(graph: Graph, expected: Sequence[np.ndarray]) -> list[float]:
    """Each output's quantization step. One that is computed in float from integers gets the step that it would have."""
    levels = min((node.quant.limits[1] for node in graph.nodes if node.quant and not node.is_constant), default=np.inf)

    def step(node: Node, values: np.ndarray) -> float:
        if values.dtype not in FLOATS:
            return float(bool(node.quant))
        while not node.quant and isinstance(node.op, ops.Cast | ops.Reshape | ops.Transpose):
            node = node.inputs[0]
        return node.quant.scale if node.quant else largest(values) / levels

    return list(map(step, graph.outputs, expected))


def drift(ideal: np.ndarray, exact: np.ndarray) -> float:
    """How far two right implementations of one quantized graph may part, beyond the last layer's steps.

    A tie that rounds the other way grows through later layers, up to the size of quantization's own error. And 16-bit
    functions come from tables that interpolate.
    """
    if exact.dtype not in FLOATS:
        return 0.0
    return min(2 * float(errors(ideal, exact).max(initial=0)), largest(exact) / 10) + largest(exact) / 256


def against_quantized(
    actual: np.ndarray, exact: np.ndarray, ideal: np.ndarray, allowed: np.ndarray | float
) -> Comparison:
    """`ideal` is the quantized graph's own result. A target that lands nearer to the `exact` one is right too."""
    if actual.shape != ideal.shape:
        return Comparison(actual, ideal, allowed)
    nearest = np.where(errors(actual, exact) < errors(actual, ideal), exact, ideal)
    if ideal.dtype in FLOATS:
        between = (np.minimum(exact, ideal) <= actual) & (actual <= np.maximum(exact, ideal))
        nearest = np.where(between, actual, nearest)
    return Comparison(actual, nearest, allowed)


def lost_to_quantization(ideal: np.ndarray, exact: np.ndarray, step: float) -> Iterator[str]:
    """Says so if the quantized graph is too far from the model for a match with it to mean anything."""
    if exact.dtype not in FLOATS or not exact.size:
        return
    finite = np.isfinite(exact.astype(np.float32))
    noise = np.sqrt(np.square(errors(ideal, exact)[finite]).sum() / exact.size)
    if noise > _MOST_NOISE * np.sqrt(np.square(exact[finite].astype(np.float64)).sum() / exact.size) + 3 * step + 1e-6:
        yield f"quantizing has lost it: {Comparison(ideal, exact, 0).statistics()}"
