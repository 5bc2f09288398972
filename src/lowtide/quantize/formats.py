"""How each tensor is stored, and so which operations compute in integers."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from lowtide.errors import CalibrationError
from lowtide.ir import Node, ops
from lowtide.ir.types import FLOAT32, INT8, INT16, DType
from lowtide.quantize.exact import PERIODIC
from lowtide.quantize.options import Scheme
from lowtide.quantize.ranges import HUGE, Bounds, Range, relevant_ranges
from lowtide.quantize.regions import Regions
from lowtide.quantize.roles import function_of, is_layer, is_pointwise, is_relu, is_tap, variables, weights_of

_MOST_FLOAT_WEIGHTS = 0.5  # beyond this share, the model would hardly be a quantized one
_FEW_WEIGHTS = 1 << 14  # may be floats whatever their share, if the result is poor without
_LONGEST_PHASE = 16.0  # a 16-bit table has 512 entries, between which it draws straight lines


class Site(NamedTuple):
    """Something that is rounded: a group of tensors, by its head, or the weights of a layer or a lookup."""

    node: Node
    is_weights: bool


class Formats:
    """A tensor that is not in `dtypes` stays as it is in the float graph. One that is, is rounded for every reader."""

    def __init__(self, regions: Regions, bounds: Mapping[Node, Bounds], scheme: Scheme) -> None:
        self.graph, self.scheme, self._integer = regions.graph, scheme, regions.integer
        self._outputs, self.relevant = set(self.graph.outputs), relevant_ranges(self.graph)
        self._by_rows, self._delicate, self._embeddings = regions.by_rows, regions.delicate, regions.embeddings
        self.rounded_by_readers = {node.inputs[0] for node in regions.by_rows}
        touched = {source for node in self._integer for source in variables(node)} | (self._integer - self._by_rows)
        rounded = (node for node in self.graph.nodes if node in touched and node.dtype == FLOAT32)
        self.dtypes: dict[Node, DType] = dict.fromkeys(rounded, scheme.dtype)
        if scheme.constraints.fuses:
            self._keep_only_stored()
        self.heads = self._heads()
        self.groups: dict[Node, list[Node]] = {}
        for node, head in self.heads.items():
            self.groups.setdefault(head, []).append(node)
        needs_8_bits = scheme.constraints.needs_8_bits
        self._narrow = {head for head in self.groups if any(map(needs_8_bits, self.readers(head)))}
        at_boundary = {head for node, head in self.heads.items() if self.is_at_boundary(node)}
        self._fixed = at_boundary if scheme.options.integer_io else set()
        finite_tables = (node for node in regions.embeddings if np.isfinite(weights_of(node).data).all())
        self.int8_weights = {*filter(is_layer, self._integer), *finite_tables}
        self._all_weights = sum(weights.data.size for weights in set(map(weights_of, self.int8_weights)))
        self._float_weights = 0
        self.float_products: set[Node] = set()  # layers that could round rows, and must not
        self.widened: dict[Site, DType] = {}
        self._useful = {head for head in self.groups if self._is_computed_on(head)} - self._fixed
        self._widen_what_cannot_be_rounded(regions, bounds)

    def copy(self) -> Formats:
        other = copy.copy(self)
        other.dtypes, other.int8_weights, other.widened = dict(self.dtypes), set(self.int8_weights), dict(self.widened)
        other.float_products = set(self.float_products)
        return other

    def is_integer(self, node: Node) -> bool:
        """Whether the operation reads its operands as they are stored."""
        if node not in self._integer or any(source not in self.dtypes for source in variables(node)):
            return False
        if (is_layer(node) or node in self._embeddings) and node not in self.int8_weights:
            return False
        if node in self._by_rows:
            return True
        if not self.scheme.constraints.fuses:
            return node in self.dtypes or node.dtype != FLOAT32
        if isinstance(node.op, ops.Elementwise):
            return node in self.dtypes and (is_tap(node) or self.heads[node] is not node)
        return node in self.dtypes or not node.op.selects

    def can_round_rows(self, node: Node) -> bool:
        """Whether a layer keeps its integer products beside a float tensor, where it would otherwise run in float."""
        is_offered = self.scheme.constraints.rounds_rows and self.scheme.dtype == INT8
        return is_offered and node in self.int8_weights and node not in self.float_products and is_pointwise(node)

    def readers(self, head: Node) -> list[Node]:
        """The operations outside a group that read it."""
        users = (user for node in self.groups[head] for user in self.graph.users[node])
        return [user for user in dict.fromkeys(users) if self.heads.get(user) is not head]

    def is_at_boundary(self, node: Node) -> bool:
        return isinstance(node.op, ops.Input) or node in self._outputs

    def wider(self, head: Node) -> DType | None:
        """The next format that a group can have."""
        if head not in self.dtypes or head in self._fixed:
            return None
        has_16_bits = self.scheme.constraints.integer_only and head not in self._narrow
        return INT16 if has_16_bits and self.dtypes[head] == INT8 else FLOAT32

    def is_owed(self, head: Node) -> bool:
        """Whether 16 bits would only give a group the accuracy that it has anyway where there is a float unit."""
        return self.wider(head) == INT16 and (head in self._delicate or self._is_summand(head))

    def _is_summand(self, head: Node) -> bool:
        """Whether it is part of a residual sum, which `cpu` keeps in floats. Layers read their own copies of that."""
        readers = [reader for reader in self.readers(head) if not is_tap(reader)]
        return (is_layer(head) or _is_sum(head)) and bool(readers) and all(map(_is_sum, readers))

    def widen(self, head: Node, dtype: DType) -> None:
        self._store(head, dtype)
        self.widened[Site(head, False)] = dtype

    def may_widen_weights(self, node: Node, is_needed: bool) -> bool:
        allowed = max(self._all_weights * _MOST_FLOAT_WEIGHTS, _FEW_WEIGHTS * is_needed)
        return self._float_weights + weights_of(node).data.size <= allowed

    def widen_weights(self, node: Node) -> None:
        self._float_weights += weights_of(node).data.size
        self.int8_weights.remove(node)
        self.widened[Site(node, True)] = FLOAT32

    def drop_useless(self) -> None:
        """A tensor that lay between integer operations, and now lies between float ones, needs no rounding."""
        for head in self.groups:
            if head in self._useful and head in self.dtypes and not self._is_computed_on(head):
                self._store(head, FLOAT32)

    def match_operands(self) -> None:
        """An NPU takes several passes to combine 8 bits with 16, and a layer writes 16 as quickly as 8."""
        for head in self.groups:
            if is_layer(head) and not self.scheme.constraints.fuses and self.wider(head) == INT16:
                readers = self.readers(head)
                if readers and all(map(self._mixes_widths, readers)):
                    self.widen(head, INT16)

    def _mixes_widths(self, node: Node) -> bool:
        return isinstance(node.op, ops.Binary) and INT16 in [self.dtypes[x] for x in node.inputs if x in self.dtypes]

    def _store(self, head: Node, dtype: DType) -> None:
        for node in self.groups[head]:
            if dtype == FLOAT32:
                self.dtypes.pop(node, None)
            else:
                self.dtypes[node] = dtype

    def _is_computed_on(self, head: Node) -> bool:
        return any(self.is_integer(node) and not is_tap(node) for node in (head, *self.readers(head)))

    def _keep_only_stored(self) -> None:
        """What only elementwise work reads stays in registers, where rounding it would just cost time."""
        for node in reversed(self.graph.nodes):
            readers = [user for user in self.graph.users[node] if user in self._integer]
            passing = [user for user in readers if user.op.selects or is_tap(user) or is_relu(user)]
            computing = [user for user in readers if user not in passing and not isinstance(user.op, ops.Elementwise)]
            is_needed = computing or any(user in self.dtypes for user in passing)
            is_moved_out = node in self._outputs and not isinstance(node.op, ops.Elementwise | ops.Conv | ops.Linear)
            if not (is_needed or is_moved_out or (self.scheme.options.integer_io and self.is_at_boundary(node))):
                self.dtypes.pop(node, None)

    def _heads(self) -> dict[Node, Node]:
        """Tensors joined by operations that need no arithmetic form a group, which has one scale."""
        heads: dict[Node, Node] = {}
        for node in filter(self.dtypes.__contains__, self.graph.nodes):
            follows = node in self._integer and node.inputs[0] in heads and _keeps_scale(node, self.relevant)
            heads[node] = heads[node.inputs[0]] if follows else node
        return heads

    def _widen_what_cannot_be_rounded(self, regions: Regions, bounds: Mapping[Node, Bounds]) -> None:
        for head, group in self.groups.items():
            reach = float(np.max([np.abs(bounds[node].whole) for node in group]))
            if head in self.rounded_by_readers:
                continue
            if np.isnan(reach):
                raise CalibrationError(
                    f"{head.origin} gives NaN during calibration, and NaN has no integer form: check the model and data"
                )
            is_phase = any(function_of(reader) in PERIODIC for reader in self.readers(head))
            if reach > HUGE or (is_phase and reach > _LONGEST_PHASE):
                self.widen(head, FLOAT32)
            elif not regions.precise.isdisjoint(group) and self.dtypes[head] == INT8 and (dtype := self.wider(head)):
                self.widen(head, dtype)
        self.drop_useless()


def _is_sum(node: Node) -> bool:
    return function_of(node) in ("add", "sub")


def _keeps_scale(node: Node, relevant: Mapping[Node, Range]) -> bool:
    match node.op:
        case ops.Clamp(low, high):
            return relevant[node.inputs[0]] == (low, high)
        case ops.Pool("average", _, None) | ops.Resize():
            return True
    return node.op.selects and not isinstance(node.op, ops.Concat)
