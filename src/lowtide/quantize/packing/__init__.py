"""The `w8` and `w4` precisions: weights are packed, and activations are rounded as they come."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lowtide.errors import CalibrationError, LowtideError
from lowtide.ir import Graph, Node, build, ops
from lowtide.ir.contents import Contents
from lowtide.ir.control import all_nodes, throughout, with_bodies
from lowtide.ir.packed import PackedWeights
from lowtide.ir.rewrite import transform
from lowtide.quantize.calibrate import Simulation
from lowtide.quantize.covariance import Covariance
from lowtide.quantize.layer_errors import LayerPairs, sample_layers
from lowtide.quantize.options import Quantization, Scheme
from lowtide.quantize.packing.formats import BITS, BlockFormat, choose_formats, needing_floats, packable_weights
from lowtide.quantize.packing.judge import judge
from lowtide.quantize.packing.layers import as_linear_layers
from lowtide.quantize.packing.observe import observe
from lowtide.quantize.packing.random_calls import RandomCalls
from lowtide.quantize.packing.rounding import round_matrix
from lowtide.quantize.progress import progress
from lowtide.quantize.regions import nodes_within
from lowtide.quantize.samples import samples
from lowtide.quantize.verdict import Accuracy

__all__ = ["BITS", "Packer", "packed_precision"]

_FOR_ACTIVATIONS = ("per_channel", "symmetric", "integer_io", "channels_last_io", "repair")


def packed_precision(graph: Graph) -> str | None:
    """The precision of a graph that has packed weights."""
    bits = {node.op.bits for node in all_nodes(graph) if isinstance(node.op, ops.Packed)}
    return f"w{min(bits)}" if bits else None


class Packer:
    """Packs the methods of one program. Equal weights are rounded once, for the first method that has them."""

    def __init__(self) -> None:
        self._contents = Contents()
        self._packed: dict[Hashable, tuple[PackedWeights, BlockFormat]] = {}

    def pack(
        self,
        graph: Graph,
        batches: Any,
        simulate: Callable[[Graph], Simulation],
        scheme: Scheme,
        names: Sequence[str] = (),
    ) -> tuple[Graph, Accuracy | None]:
        """Without `batches` of calibration data, only the accuracy of 4 bits is estimated. `names` are the outputs'."""
        options = scheme.options
        if idle := [it for it in _FOR_ACTIVATIONS if getattr(options, it) != getattr(Quantization(), it)]:
            raise LowtideError(f"{' and '.join(idle)} would have no effect in {scheme.precision}, only in int8")
        in_float = {node.origin for node in nodes_within(graph, options.keep_float) | needing_floats(graph)}
        graph = throughout(graph, lambda part: as_linear_layers(part, in_float, scheme))
        readers = self._readers([node for node in all_nodes(graph) if node.origin not in in_float])
        formats = choose_formats(graph, readers, scheme)
        watched = readers if options.rounding == "compensated" else {}
        names = names or list(map(str, range(len(graph.outputs))))
        if batches is not None:
            seen = observe(simulate(graph), samples(batches, graph.inputs), watched, formats)
            result = _with_packed(graph, self._round_all(readers, formats, seen.covariances))
            layers = sample_layers(LayerPairs(graph, result, {}), simulate, seen.judged[:1])
            accuracy = judge(graph, result, simulate, seen.judged, names, scheme)
            return result, replace(accuracy, is_held_out=seen.is_held_out, layers=layers)
        if readers and BITS[scheme.precision] == 4 and (calls := RandomCalls(graph, simulate, names)).are_possible:
            packed = self._round_all(readers, formats, calls.energies(watched))
            return _with_packed(graph, packed), calls.estimate(_with_packed(calls.judged, packed), scheme)
        return _with_packed(graph, self._round_all(readers, formats, {})), None

    def _round_all(
        self,
        readers: Mapping[Node, Sequence[Node]],
        formats: Mapping[Node, BlockFormat],
        inputs: dict[Node, Covariance] | dict[Node, np.ndarray],
    ) -> dict[Node, tuple[PackedWeights, BlockFormat]]:
        """What each reader gets. It empties `inputs` as it goes, which frees their memory."""
        packed: dict[Node, tuple[PackedWeights, BlockFormat]] = {}
        for weights, nodes in progress(readers.items(), "rounding weights"):
            rounded = self._rounded(weights, nodes[0], formats[weights], inputs.pop(weights, None))
            packed |= dict.fromkeys(nodes, rounded)
        return packed

    def _key(self, weights: Node) -> Hashable:
        return weights.type, self._contents.key(weights.data)

    def _readers(self, nodes: Sequence[Node]) -> dict[Node, list[Node]]:
        first: dict[Hashable, Node] = {}
        readers: dict[Node, list[Node]] = defaultdict(list)
        for node in nodes:
            if weights := packable_weights(node):
                readers[first.setdefault(self._key(weights), weights)].append(node)
        return readers

    def _rounded(
        self, weights: Node, reader: Node, format: BlockFormat, inputs: Covariance | np.ndarray | None
    ) -> tuple[PackedWeights, BlockFormat]:
        if (key := self._key(weights)) not in self._packed:
            if not np.isfinite([weights.data.min(), weights.data.max()]).all():
                raise CalibrationError(
                    f"the weights of {reader.origin} hold NaN or infinity, which have no integer form: leave the "
                    "layer in float with Quantization(keep_float=[...]) or --keep-float"
                )
            self._packed[key] = PackedWeights(round_matrix(weights.data, format, inputs)), format
        return self._packed[key]


def _with_packed(graph: Graph, packed: Mapping[Node, tuple[PackedWeights, BlockFormat]]) -> Graph:
    outer = transform(graph, lambda node, inputs: _rebuilt(node, inputs, packed.get(node)))
    return with_bodies(outer, lambda body: _with_packed(body, packed))


def _rebuilt(node: Node, inputs: list[Node], packed: tuple[PackedWeights, BlockFormat] | None) -> Node:
    if packed is None:
        return node.with_inputs(inputs)
    weights, format = packed
    if isinstance(node.op, ops.Linear):
        return weights.linear(inputs[0], next(iter(inputs[2:]), None), format.rounding)
    return build.cast(weights.take(inputs[1]), node.dtype)
