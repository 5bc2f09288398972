"""Quantizing a model with state. Its calibration data are successive calls, each from the state that the last left."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lowtide.ir import Graph, Node, build, ops
from lowtide.ir.rewrite import transform
from lowtide.ir.sections import Function
from lowtide.ir.signature import Signature
from lowtide.quantize.accuracy import Judgement, decibels
from lowtide.quantize.axis_orders import boundary_orders
from lowtide.quantize.channels import Channels
from lowtide.quantize.options import Quantization
from lowtide.quantize.parts import label
from lowtide.quantize.samples import samples
from lowtide.quantize.verdict import Accuracy

_MOST_REPLAYED = 256  # calls
_MOST_JUDGED = 1 << 24  # values of the outputs, past which no further call is replayed


class Stream:
    """Runs a method's graph call after call. `state` has the values by name, and is updated."""

    def __init__(self, run: Function, signature: Signature, state: dict[str, np.ndarray]) -> None:
        self._run, self._signature, self.state = run, signature, state

    def arguments(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [*inputs, *(self.state.get(tensor.name, tensor.initial) for tensor in self._signature.state)]

    def __call__(self, *inputs: np.ndarray) -> list[np.ndarray]:
        results, count = list(self._run(*self.arguments(inputs))), len(self._signature.output_names)
        for tensor, values in zip(self._signature.written, results[count:], strict=True):
            self.state[tensor.name] = np.asarray(values, tensor.initial.dtype)
        return results[:count]


class StreamCalibration:
    def __init__(
        self, graph: Graph, signature: Signature, state: dict[str, np.ndarray], simulate: Callable[[Graph], Function]
    ) -> None:
        self._graph, self._signature, self._simulate = graph, signature, simulate
        self._start, self._state = dict(state), state
        self._first_calls: list[list[np.ndarray]] = []

    def _stream(self, graph: Graph, state: dict[str, np.ndarray]) -> Stream:
        return Stream(self._simulate(graph), self._signature, state)

    def batches(self, calibration: Any) -> Iterator[list[np.ndarray]]:
        """Each of the user's calls, with the state that the float model has before it."""
        stream = self._stream(self._graph, self._state)
        for inputs in samples(calibration, self._graph.inputs[: len(self._signature.input_names)]):
            if len(self._first_calls) < _MOST_REPLAYED:
                self._first_calls.append([array.copy() for array in inputs])
            yield stream.arguments(inputs)
            stream(*inputs)

    def judged(self, quantized: Graph, accuracy: Accuracy, options: Quantization) -> Accuracy:
        """The quantizer judges calls from the float model's state. Here the errors also build up from call to call."""
        names = self._signature.output_names
        plain = with_own_types(quantized, self._graph, options, inputs=0, outputs=0)
        ours, theirs = (self._stream(graph, dict(self._start)) for graph in (plain, self._graph))
        judgement = Judgement(self._graph, label(self._graph, self._graph.outputs[: len(names)], Channels(self._graph)))
        tallies = judgement.tallies
        for inputs in self._first_calls if tallies else ():
            judgement.add(theirs.arguments(inputs), ours(*inputs), theirs(*inputs))
            if sum(tally.count.sum() for tally in tallies) > _MOST_JUDGED:
                break
        running = (decibels(part.noise) for part in judgement.worst_parts())
        snr = list(map(min, running, accuracy.snr))
        problem = accuracy.problem
        if not problem and snr and options.min_snr is not None and min(snr) < options.min_snr:
            problem = (
                f"the quantized model would be unusable: errors build up in its state, and over "
                f"{tallies[0].calls} calls output {names[snr.index(min(snr))]} has a signal to noise of "
                f"{min(snr):.1f} dB against float, where at least {options.min_snr:g} dB is required. Leave the layers "
                "that update the state in float with Quantization(keep_float=[...]), or use a wider precision"
            )
        return replace(accuracy, snr=snr, problem=problem)


def with_own_types(quantized: Graph, original: Graph, options: Quantization, inputs: int, outputs: int) -> Graph:
    """Undo `integer_io` and `channels_last_io`, but for this many of the first inputs and outputs."""
    originals = dict(zip(quantized.inputs[inputs:], original.inputs[inputs:], strict=True))
    orders = boundary_orders(original, options)

    def rebuild(node: Node, sources: list[Node]) -> Node:
        if node not in originals:
            return node.with_inputs(sources)
        return build.quantize(build.transpose(originals[node], orders[originals[node]]), node.quant)

    def restored(node: Node, model: Node) -> Node:
        return build.transpose(build.cast(node, model.dtype), ops.inverse(orders[model]))

    results = transform(quantized, rebuild).outputs
    return Graph(
        (*quantized.inputs[:inputs], *originals.values()),
        (*results[:outputs], *map(restored, results[outputs:], original.outputs[outputs:])),
    )
