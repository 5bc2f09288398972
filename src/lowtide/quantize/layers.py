"""The weights and biases of the quantized graph's layers, and its embedding tables."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from lowtide.errors import CalibrationError
from lowtide.ir import Node, Quant, build, ops
from lowtide.ir.types import FLOAT32, INT8, INT16
from lowtide.quantize.covariance import Covariance, WeightsKey, weights_key
from lowtide.quantize.formats import Formats
from lowtide.quantize.noise import Gains
from lowtide.quantize.progress import progress
from lowtide.quantize.ranges import Range
from lowtide.quantize.roles import groups_of, is_layer, weights_of
from lowtide.quantize.scales import quant_for
from lowtide.quantize.weights import Rounded, round_weights

_SMALLEST_MULTIPLIER = 2.0**-30  # from a sum's steps to the result's, in fixed point
_ACCUMULATORS = {1: 2.0**30, 2: 2.0**38}  # how far a bias may reach, by the bytes of the layer's input


class Rounder:
    """Rounds each layer's weights once for the gains of its input, however often the graph is converted."""

    def __init__(self, covariances: Mapping[WeightsKey, Covariance]) -> None:
        self.covariances = covariances
        self._rounded: dict[WeightsKey, tuple[bytes, Rounded]] = {}

    def round(self, formats: Formats, gains: Gains) -> dict[Node, Rounded]:
        nodes = [node for node in formats.graph.operations if node in formats.int8_weights]
        tables = {weights_of(node) for node in nodes if not is_layer(node)}
        nodes.sort(key=lambda node: not is_layer(node))  # a layer's limit holds for a table that it shares
        return {node: self._one(node, formats, gains, tables) for node in progress(nodes, "rounding weights")}

    def _one(self, node: Node, formats: Formats, gains: Gains, tables: set[Node]) -> Rounded:
        weights = weights_of(node)
        # A table that an output layer shares is rounded to suit lookups, so that it is stored once.
        key = (weights, ops.Take(0)) if weights in tables else weights_key(node)
        own = gains.get(node.inputs[0])
        version = b"" if own is None else own.tobytes()
        if key not in self._rounded or self._rounded[key][0] != version:
            if not np.isfinite([weights.data.min(), weights.data.max()]).all():
                raise CalibrationError(f"the weights of {node.origin} hold NaN or infinity, which have no integer form")
            self._rounded[key] = version, round_weights(node, own, self.covariances.get(key), formats.scheme)
        return self._rounded[key][1]


class Parameters:
    """Constants that layers share are built once."""

    def __init__(
        self,
        formats: Formats,
        gains: Gains,
        rounded: Mapping[Node, Rounded],
        quants: Mapping[Node, Quant],
        shifts: Mapping[Node, np.ndarray],
    ) -> None:
        self.formats, self.gains, self.rounded, self.quants = formats, gains, rounded, quants
        self.shifts = shifts
        self._uses: dict[int, list[Node]] = defaultdict(list)
        for node in filter(is_layer, rounded):
            self._uses[id(rounded[node])].append(node)
        self._weights: dict[int, Node] = {}
        self._tables: dict[tuple[int, bool], tuple[Node, Node]] = {}

    def of(self, layer: Node) -> tuple[Node, Node | None]:
        """The weights, and the bias unless it is computed or absent."""
        bias = self._bias(layer)
        constant = None if bias is None else build.constant(bias, FLOAT32)
        if layer not in self.rounded:
            return self._float_weights(layer), constant
        key = id(self.rounded[layer])
        if key not in self._weights:
            self._weights[key] = self._int8_weights(self._uses[key])
        return self._weights[key], constant

    def weights_error(self, layer: Node, quant: Quant, stored: np.ndarray, gradient: np.ndarray) -> float:
        """The rounding error's product with `gradient`, without a float copy of the weights."""
        x, weights = layer.inputs[:2]
        groups, (outputs, depth) = groups_of(layer), weights.type.sizes[:2]
        slopes, *forms = (it.reshape(groups, outputs // groups, depth, -1) for it in (gradient, stored, weights.data))
        inverse = (1 / self.gains.get(x, np.ones(groups * depth, FLOAT32))).reshape(groups, depth)
        rounded = np.einsum("goik,goik->go", slopes, forms[0]).ravel() * np.array(quant.scales)
        exact = np.einsum("goik,goik,gi->go", slopes, forms[1], inverse).ravel() * self.gains.get(layer, 1)
        return float((rounded - exact).sum())

    def bias_error(self, layer: Node, values: np.ndarray, gradient: np.ndarray) -> float:
        """Likewise, for what the bias adds to make up for the weights."""
        bias = sum(source.data for source in layer.inputs[2:] if source.is_constant)
        return float(np.vdot(values - bias * self.gains.get(layer, 1) - self.shifts.get(layer, 0), gradient))

    def look_up(self, node: Node, indices: Node) -> Node:
        """Rows of integers, each times its own scale."""
        rounded, is_integer = self.rounded[node], self.formats.is_integer(node)
        if (key := (id(rounded), is_integer)) not in self._tables:
            table = build.constant(rounded.stored, quant=Quant(INT8, (1.0,)) if is_integer else None)
            column = build.constant(rounded.scales[:, None], FLOAT32)
            fine = quant_for(Range.of(column.data), INT16, self.formats.scheme)
            self._tables[key] = table, build.quantize(column, fine if is_integer else None)
        rows, scales = (Node(node.op, [table, indices]) for table in self._tables[key])
        if is_integer:
            return build.binary("mul", rows, scales, self.quants[node])
        return build.binary("mul", build.cast(rows, FLOAT32), scales)

    def _bias(self, layer: Node) -> np.ndarray | None:
        if not all(source.is_constant for source in layer.inputs[2:]):
            return None
        terms = [source.data for source in layer.inputs[2:]]
        if layer in self.rounded and self.rounded[layer].shortfall.any():
            terms.append(self.rounded[layer].shortfall)
        if not terms and layer not in self.shifts:
            return None
        return np.asarray(sum(terms) * self.gains.get(layer, 1) + self.shifts.get(layer, 0))

    def _float_weights(self, layer: Node) -> Node:
        x, weights = layer.inputs[:2]
        if x not in self.gains and layer not in self.gains:
            return weights
        groups, (outputs, depth) = groups_of(layer), weights.type.sizes[:2]
        values = weights.data.reshape(groups, outputs // groups, depth, -1)
        if x in self.gains:
            values = values / self.gains[x].reshape(groups, 1, depth, 1)
        if layer in self.gains:
            values = values * self.gains[layer].reshape(groups, -1, 1, 1)
        return build.constant(values.reshape(weights.type.sizes))

    def _int8_weights(self, layers: Sequence[Node]) -> Node:
        """Scales must be large enough for the bias to fit the accumulator, and for a fixed-point multiplier."""
        stored, scales, _ = self.rounded[layers[0]]
        least = scales = np.maximum(scales * self.gains.get(layers[0], np.float32(1)), np.finfo(FLOAT32).tiny)
        for layer in layers:
            if self.formats.is_integer(layer) and (source := self.quants.get(layer.inputs[0])):
                if result := self.quants.get(layer):
                    least = np.maximum(least, result.scale / source.scale * _SMALLEST_MULTIPLIER)
                if (bias := self._bias(layer)) is not None:
                    least = np.maximum(least, np.abs(bias) / (source.scale * _ACCUMULATORS[source.dtype.itemsize]))
            if not np.isfinite(least).all():
                raise CalibrationError(f"the bias of {layer.origin} holds NaN or infinity, which have no integer form")
        per_channel = self.formats.scheme.options.per_channel
        least = (least if per_channel else np.full_like(least, least.max())).astype(FLOAT32)
        if (coarser := least > scales).any():
            stored = stored.copy()
            stored[coarser] = np.rint(stored[coarser] * ops.along((scales / least)[coarser], 0, stored.ndim))
        quant = Quant(INT8, tuple(least.tolist()), axis=0) if per_channel else Quant(INT8, (float(least[0]),))
        return build.constant(stored, quant=quant)
