"""Deciding whether a program's outputs are right."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from lowtide.ir import Graph, Node, ops
from lowtide.ir.types import FLOATS
from lowtide.quantize.accuracy import errors
from lowtide.verification.compare import ROUNDING, Comparison, largest, rounding_error
from lowtide.verification.subject import Subject

Arrays: TypeAlias = Sequence[np.ndarray]

_USUAL_STEPS = 3  # of quantization, by which a right result may be off
_MOST_NOISE = 0.25  # of the signal, on the very data that the model was calibrated on


@dataclass(frozen=True)
class Tolerance:
    """An element may be off by `atol + rtol * |expected| + qtol` steps. `None` allows for what rounding explains."""

    atol: float | None = None
    rtol: float | None = None
    qtol: float | None = None
    least: float = 0.0  # what a `None` stands for at least

    def allowed(self, expected: np.ndarray, step: float = 0.0) -> np.ndarray | float:
        steps = (_USUAL_STEPS if self.qtol is None else self.qtol) * step
        if expected.dtype not in FLOATS:
            return steps
        atol = max(rounding_error(expected), self.least) if self.atol is None else self.atol
        rtol = max(ROUNDING[expected.dtype.name], self.least) if self.rtol is None else self.rtol
        magnitudes = np.nan_to_num(np.abs(expected.astype(np.float64)), posinf=0)
        return atol + rtol * magnitudes + steps


@dataclass(frozen=True)
class Judge:
    subject: Subject
    tolerance: Tolerance
    reference: Literal["quantized", "float"]

    def problems(self, inputs: Arrays, actual: Arrays, exact: Arrays, *, is_calibration: bool) -> Iterator[str]:
        """What is wrong with the program's outputs, given PyTorch's `exact` ones."""
        subject = self.subject
        if len(actual) != len(exact):
            yield f"it has {len(actual)} outputs, and PyTorch {len(exact)}"
            return
        imported = subject.evaluator(subject.original)(*inputs) if subject.quantizes else exact
        ideal = subject.run(subject.evaluator(subject.graph), inputs) if subject.quantizes else exact
        steps = output_steps(subject.graph, exact)
        for i, name in enumerate(subject.signature.output_names):
            before = Comparison(imported[i], exact[i], Tolerance(least=self.tolerance.least).allowed(exact[i]))
            after = self._compared(actual[i], exact[i], ideal[i], steps[i])
            if not before.matches:
                yield f"{name}, before quantizing: {before.mismatch()}"
            elif not after.matches:
                yield f"{name}: {after.mismatch()}" + (f"\n  a quantization step is {steps[i]:.3g}" if steps[i] else "")
            elif is_calibration and _is_lost(ideal[i], exact[i], steps[i]):
                yield f"{name}: quantizing has lost it: {Comparison(ideal[i], exact[i], 0).statistics()}"

    @property
    def _rounds_weights(self) -> bool:
        has_weights = any(isinstance(node.op, ops.Conv | ops.Linear | ops.Take) for node in self.subject.original.nodes)
        return has_weights and self.subject.precision == "bfloat16"

    def _compared(self, actual: np.ndarray, exact: np.ndarray, ideal: np.ndarray, step: float) -> Comparison:
        allowed = self.tolerance.allowed(exact, step)
        if self._rounds_weights and self.tolerance.atol is None and exact.dtype in FLOATS:
            allowed = allowed + ROUNDING["bfloat16"] * largest(exact)
        if self.reference == "float" and exact.dtype in FLOATS:  # indices follow the ties that quantizing makes
            # An infinity has no integer form, and saturates.
            return Comparison(actual, np.where(np.isinf(exact.astype(np.float32)), ideal, exact), allowed)
        if step and self.tolerance.qtol is None:
            allowed = allowed + _drift(ideal, exact)
        return _against_quantized(actual, exact, ideal, allowed)


def output_steps(graph: Graph, expected: Sequence[np.ndarray]) -> list[float]:
    """Each output's quantization step. One that is widened gets the step that it would have in the narrowest format."""
    levels = min((node.quant.limits[1] for node in graph.nodes if node.quant and not node.is_constant), default=np.inf)

    def step(node: Node, values: np.ndarray) -> float:
        if values.dtype not in FLOATS:
            return float(bool(node.quant))
        while not node.quant and isinstance(node.op, ops.Cast | ops.Reshape | ops.Transpose):
            node = node.inputs[0]
        return node.quant.scale * node.quant.limits[1] / levels if node.quant else largest(values) / levels

    return list(map(step, graph.outputs, expected))


def _drift(ideal: np.ndarray, exact: np.ndarray) -> float:
    """How far two right implementations of one quantized graph may part, beyond the last layer's steps.

    A tie that rounds the other way grows through later layers, up to the size of quantization's own error. And 16-bit
    functions come from tables that interpolate.
    """
    if exact.dtype not in FLOATS:
        return 0.0
    return min(2 * float(errors(ideal, exact).max(initial=0)), largest(exact) / 10) + largest(exact) / 256


def _against_quantized(
    actual: np.ndarray, exact: np.ndarray, ideal: np.ndarray, allowed: np.ndarray | float
) -> Comparison:
    """`ideal` is the quantized graph's own result. A target that lands nearer to the `exact` one is right too."""
    if (actual.shape, actual.dtype) != (ideal.shape, ideal.dtype):
        return Comparison(actual, ideal, allowed)
    nearest = np.where(errors(actual, exact) < errors(actual, ideal), exact, ideal)
    if ideal.dtype in FLOATS:
        between = (np.minimum(exact, ideal) <= actual) & (actual <= np.maximum(exact, ideal))
        nearest = np.where(between, actual, nearest)
    return Comparison(actual, nearest, allowed)


def _is_lost(ideal: np.ndarray, exact: np.ndarray, step: float) -> bool:
    """Whether the quantized graph is too far from the model for a match with it to mean anything."""
    if exact.dtype not in FLOATS or not exact.size:
        return False
    finite = np.isfinite(exact.astype(np.float32))
    noise, signal = (np.linalg.norm(values[finite]) for values in (errors(ideal, exact), exact.astype(np.float64)))
    return bool(noise > _MOST_NOISE * signal + (_USUAL_STEPS * step + 1e-6) * np.sqrt(exact.size))
