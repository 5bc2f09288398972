"""A model on its way through the compiler, with the earlier forms kept to compare with."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from lowtide import compiler
from lowtide.frontend.foreign import torch_runner
from lowtide.ir import Graph
from lowtide.ir.sections import has_sections
from lowtide.ir.signature import STATE_PREFIX, Signature
from lowtide.program import Program
from lowtide.quantize import Accuracy, Quantization
from lowtide.quantize.heads import head_of
from lowtide.quantize.layer_errors import LayerError
from lowtide.quantize.streams import Stream
from lowtide.targets import FLOAT_PRECISIONS, get_target
from lowtide.targets.placement import place
from lowtide.verification.boundary import Boundary, boundary_between
from lowtide.verification.layers import layer_errors
from lowtide.verification.original import Original


class Subject(Original):
    def __init__(self, exported: Any, target: str, precision: str | None, options: Mapping[str, Any]) -> None:
        super().__init__(exported, get_target(target, precision, **options))
        self.precision = compiler.settle_precision(target, precision, compiler.stored_precision(self.original))
        self.target = get_target(target, self.precision, **options)
        compiler.check_shapes(self.original, self.target)
        self.quantizes = self.precision not in FLOAT_PRECISIONS and not compiler.stored_precision(self.original)
        self.graph, self.quantization = self.original, Quantization()
        self.accuracy: Accuracy | None = None

    def reset(self) -> None:
        """Start `pytorch` and each `evaluator` from the state that the model was exported with."""
        super().reset()
        self.evaluator = cache(lambda graph: Stream(torch_runner(graph), self.signature, {}))

    @property
    def boundary(self) -> Boundary:
        """Between `original` and `graph`."""
        inputs, outputs = ([node.type for node in side] for side in (self.graph.inputs, self.graph.outputs))
        counts = len(self.signature.input_names), len(self.signature.output_names)
        is_last = self.quantization.channels_last_io
        return boundary_between(self.original, inputs[: counts[0]], outputs[: counts[1]], is_last)

    def quantize(self, calibration: Any, quantization: Quantization | None) -> None:
        self.graph, self.accuracy = compiler.quantize_method(
            self.original, self.signature, self.target, self.precision, calibration, quantization
        )
        self.quantization = quantization or Quantization()

    def compile(self, *, rewrites: bool) -> Program:
        return self._compiled(self.graph, self.signature, rewrites, self.accuracy)

    def run(self, runner: Callable[..., Sequence[np.ndarray]], arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Call something that computes `graph`, with the model's own axis order and dtypes on both sides."""
        boundary = self.boundary
        return boundary.restored(runner(*boundary.stored(arrays)))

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
            [*self.boundary.stored(arrays), *self._state],
            runner,
            self.accuracy.gains if self.accuracy else {},
        )

    def _compiled(
        self, graph: Graph, signature: Signature, rewrites: bool, accuracy: Accuracy | None = None
    ) -> Program:
        return compiler.serialize(
            compiler.emit(place(graph, self.target, rewrites), signature, self.precision, accuracy)
        )
