"""A model on its way through the compiler, with the earlier forms kept to compare with."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from lowtide import compiler
from lowtide.frontend.foreign import torch_runner
from lowtide.ir import Graph, TensorType, ops
from lowtide.ir.sections import has_sections
from lowtide.ir.signature import STATE_PREFIX, Signature
from lowtide.ir.sizes import sizes_of
from lowtide.ir.types import FLOATS
from lowtide.program import Program
from lowtide.quantize import Accuracy, Quantization
from lowtide.quantize.accuracy import Tally, decibels
from lowtide.quantize.channels import Channels
from lowtide.quantize.heads import head_of
from lowtide.quantize.parts import label
from lowtide.quantize.streams import Stream
from lowtide.runtime.inputs import checked_inputs
from lowtide.targets import FLOAT_PRECISIONS, get_target
from lowtide.targets.placement import place
from lowtide.verification.buffers import StatefulReference
from lowtide.verification.compare import ROUNDING, Comparison, largest, rounding_error
from lowtide.verification.layers import LayerError, layer_errors


@dataclass(frozen=True)
class Verdict:
    name: str
    passed: bool
    detail: str

    def __str__(self) -> str:
        return f"  {self.name}: {self.detail}"


def _judged(name: str, comparison: Comparison, tally: Tally, min_snr: float) -> Verdict:
    parts = tally.parts()
    worst = max(parts)
    if not tally.labels.is_amount:
        share = (comparison.actual == comparison.expected).mean()
        return Verdict(name, decibels(worst.noise) >= min_snr, f"{share:.1%} of the elements are equal")
    where = f"in its values of about {worst.size:.3g}" if len(parts) > 1 else "about its mean"
    detail = f"{comparison.statistics()}, {decibels(worst.noise):.1f} dB {where} (at least {min_snr:g} dB is required)"
    return Verdict(name, decibels(worst.noise) >= min_snr, detail)


class Subject:
    def __init__(self, exported: Any, target: str, precision: str | None, options: Mapping[str, Any]) -> None:
        self.exported = exported
        self.original, self.signature = compiler.import_model(exported, get_target(target, precision, **options))
        self.precision = compiler.settle_precision(target, precision, compiler.stored_precision(self.original))
        self.target = get_target(target, self.precision, **options)
        compiler.check_shapes(self.original, self.target)
        self.quantizes = self.precision not in FLOAT_PRECISIONS and not compiler.stored_precision(self.original)
        self.graph, self.quantization = self.original, Quantization()
        self.accuracy: Accuracy | None = None
        self.reset()

    def reset(self) -> None:
        """Start `pytorch` and each `evaluator` from the state that the model was exported with."""
        self.pytorch = StatefulReference(self.exported, self.signature)
        self.evaluator = cache(lambda graph: Stream(torch_runner(graph), self.signature, {}))

    @property
    def _specs(self) -> list[ops.Input]:
        return [
            node.op
            for node in self.original.inputs[: len(self.signature.input_names)]
            if isinstance(node.op, ops.Input)
        ]

    @property
    def inputs(self) -> dict[str, TensorType]:
        return {spec.label: spec.type for spec in self._specs}

    @property
    def _state(self) -> list[np.ndarray]:
        return [tensor.initial for tensor in self.signature.state]

    def checked(self, values: Sequence[Any]) -> list[np.ndarray]:
        """Raises `InputError` unless the model takes these."""
        return checked_inputs(values, self._specs)

    def quantize(self, calibration: Any, quantization: Quantization | None) -> None:
        self.graph, self.accuracy = compiler.quantize_method(
            self.original, self.signature, self.target, self.precision, calibration, quantization
        )
        self.quantization = quantization or Quantization()

    def compile(self, *, rewrites: bool) -> Program:
        return self._compiled(self.graph, self.signature, rewrites, self.accuracy)

    def run(self, runner: Callable[..., Sequence[np.ndarray]], arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Call something that computes `graph`, with the model's own axis order and dtypes on both sides."""
        results = []
        stored = runner(*self._stored(arrays))
        for array, node, before in zip(stored, self.graph.outputs, self.original.outputs, strict=False):
            if node.quant and not before.quant:
                array = node.quant.dequantize(array).astype(before.dtype)
            results.append(array.transpose(ops.inverse(self.quantization.boundary_order(array.ndim))))
        return results

    def compare(
        self, program: Program, arrays: Sequence[np.ndarray], tolerance: float | None, min_snr: float
    ) -> list[Verdict]:
        """A model with state is called twice, since only the second call shows what the first one stored."""
        verdicts = self._compare_call(program, arrays, tolerance, min_snr)
        if self.signature.written:
            later = self._compare_call(program, arrays, tolerance, min_snr)
            verdicts += [replace(verdict, name=f"{verdict.name}, called again") for verdict in later]
        return verdicts

    def _compare_call(
        self, program: Program, arrays: Sequence[np.ndarray], tolerance: float | None, min_snr: float
    ) -> list[Verdict]:
        verdicts = []
        ours, theirs = self.run(program.run, arrays), self.pytorch(arrays)
        labels = label(self.original, self.original.outputs[: len(ours)], Channels(self.original))
        for name, own, actual, expected in zip(self.signature.output_names, labels, ours, theirs, strict=True):
            is_float = expected.dtype in FLOATS
            allowed = tolerance * largest(expected) if tolerance is not None and is_float else rounding_error(expected)
            if self.precision == "bfloat16" and tolerance is None and is_float:
                allowed = max(allowed, ROUNDING["bfloat16"] * largest(expected))
            comparison = Comparison(actual, expected, allowed)
            if comparison.matches:
                verdicts.append(Verdict(name, True, comparison.statistics()))
            elif self.precision == "float" or not comparison.same_type:
                verdicts.append(Verdict(name, False, comparison.mismatch()))
            else:
                tally = Tally(own)
                tally.add(expected, sizes_of(self.original, [*arrays, *self._state]), actual)
                verdicts.append(_judged(name, comparison, tally, min_snr))
        return verdicts

    def layer_errors(self, arrays: Sequence[np.ndarray], *, rewrites: bool) -> list[LayerError]:
        """What quantizing costs, by the evaluator. Otherwise the target's own error, with every layer as an output."""

        names = [*self.inputs, *(STATE_PREFIX + tensor.name for tensor in self.signature.state)]
        original, graph = (head_of(it) if has_sections(it) else it for it in (self.original, self.graph))

        def on_target(graph: Graph) -> Callable[..., list[np.ndarray]]:
            return self._compiled(graph, Signature.flat(names, len(graph.outputs)), rewrites).run

        runner = torch_runner if self.quantizes else on_target
        return layer_errors(
            original,
            graph,
            [*arrays, *self._state],
            [*self._stored(arrays), *self._state],
            runner,
            self.accuracy.gains if self.accuracy else {},
        )

    def _compiled(
        self, graph: Graph, signature: Signature, rewrites: bool, accuracy: Accuracy | None = None
    ) -> Program:
        return compiler.serialize(
            compiler.emit(place(graph, self.target, rewrites), signature, self.precision, accuracy)
        )

    def _stored(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        stored = []
        for node, array in zip(self.graph.inputs, arrays, strict=False):
            array = array.transpose(self.quantization.boundary_order(array.ndim))
            stored.append(np.asarray(node.quant.quantize(array) if node.quant else array, order="C"))
        return stored
