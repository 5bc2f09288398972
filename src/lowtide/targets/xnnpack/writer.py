"""Collecting the values, nodes and constants of one XNNPACK graph.

The runtime frees the payload once it is loaded, and with the weights cache on, as on Android and iOS, the named data
too. So only the constants that XNNPACK packs into memory of its own are named data. The others are arguments of the
delegate call.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import xxhash

from lowtide.formats import xnnpack
from lowtide.formats.flat import Record
from lowtide.ir import Graph, Node, TensorType, ops
from lowtide.ir.blocks import BlockMatrix
from lowtide.ir.types import FLOAT16, INT8, UINT8, Quant
from lowtide.targets.base import Payload

BACKEND = "XnnpackBackend"
_PIXELS = Quant(UINT8, (1.0,))  # XNNPACK has uint8 only as a quantized type


def _unpacked_constants(graph: Graph) -> tuple[Node, ...]:
    def read_on_each_call(node: Node) -> tuple[Node, ...]:
        packs = isinstance(node.op, ops.Conv | ops.Linear | ops.MatMul | ops.PackedLinear)
        return node.inputs[:1] if packs else node.inputs

    return tuple(dict.fromkeys(x for node in graph.operations for x in read_on_each_call(node) if x.is_constant))


def fits_one_call(graph: Graph) -> bool:
    return len(graph.inputs) + len(_unpacked_constants(graph)) + len(graph.outputs) <= xnnpack.MAX_EXTERNALS


class Writer:
    def __init__(self, graph: Graph, fused: dict[Node, Node]) -> None:
        self.graph = graph
        self.ids: dict[Node, int] = {}
        self.fused = fused  # the clamp that a node applies as it writes
        self._values: list[Record] = []
        self._nodes: list[Record] = []
        self._constants: dict[str, np.ndarray] = {}
        self._constant_numbers: dict[str, int] = {}
        self._arguments = _unpacked_constants(graph)
        self._input_count = len(graph.inputs) + len(self._arguments)
        for position, node in enumerate((*graph.inputs, *self._arguments, *graph.outputs)):
            flags = xnnpack.EXTERNAL_INPUT if position < self._input_count else xnnpack.EXTERNAL_OUTPUT
            self.ids[node] = self.tensor(node.type, external=position, flags=flags)

    def tensor(self, type: TensorType, **fields: int) -> int:
        quant = type.quant or (_PIXELS if type.dtype == UINT8 else None)
        datatypes = xnnpack.PER_CHANNEL_DATATYPES if quant and quant.axis is not None else xnnpack.DATATYPES
        record = self._tensor_record(datatypes[type.dtype.name], type) | fields
        if not quant:
            value = ("Tensor", record)
        elif quant.axis is None:
            per_tensor = {"scale": quant.scale, "zero_point": quant.zero_point}
            value = ("Quantized", {"tensor": record, "quant": ("PerTensor", per_tensor)})
        else:
            per_channel = {"scales": quant.scales, "axis": quant.axis}
            value = ("Quantized", {"tensor": record, "quant": ("PerChannel", per_channel)})
        self._values.append({"value": value})
        return len(self._values) - 1

    def _tensor_record(self, datatype: int, type: TensorType) -> Record:
        place = {"id": len(self._values), "external": xnnpack.NO_VALUE}
        return {"datatype": datatype, "rank": type.rank, "sizes": type.max_sizes, **place}

    def rounded_rows(self, x: Node) -> int:
        """`x` quantized dynamically. XNNPACK moves this step into each product, so sharing it would save nothing."""
        source, record = self.id(x), self._tensor_record(xnnpack.PER_ROW_INT8, x.type)
        self._values.append({"value": ("Quantized", {"tensor": record, "quant": ("PerRow", {"row_axes": 1})})})
        self._nodes.append({"node": ("Convert", {"a": source, "output": record["id"]})})
        return record["id"]

    def packed(self, data: np.ndarray, type: TensorType, use: object = None) -> int:
        """A constant that XNNPACK packs. Equal data share a name, and their place in the file, if `use` is equal."""
        return self.tensor(type, constant=self._constant(data, use))

    def block_matrix(self, matrix: BlockMatrix, use: object) -> int:
        """The same, for small integers. Their name stands for their scales too."""
        type, is_blockwise = TensorType((len(matrix.values), matrix.depth), INT8), matrix.block < matrix.depth
        record = self._tensor_record(
            xnnpack.BLOCKWISE_INT4 if is_blockwise else xnnpack.PACKED_DATATYPES[matrix.bits], type
        )
        scales = np.ascontiguousarray(matrix.scales)
        record["constant"] = self._constant(matrix.values, (xxhash.xxh3_128_digest(scales.view(np.uint8).data), use))
        stored = {"scales_constant": self._constant(scales), "scale_count": scales.size}
        # The runtime reads the inline list of scales before it looks for stored ones.
        quant = (
            ("PerBlock", stored | {"block": matrix.block}) if is_blockwise else ("PerChannel", stored | {"scales": ()})
        )
        self._values.append({"value": ("Quantized", {"tensor": record, "quant": quant})})
        return int(record["id"])

    def _constant(self, data: np.ndarray, use: object = None) -> int:
        # A transposed view is hashed as it lies in memory: its only copy is the one into the file.
        cells = data.squeeze()
        order = np.argsort(cells.strides, kind="stable")[::-1].tolist()
        state = xxhash.xxh3_128(repr((cells.shape, order, use)).encode())
        state.update(np.ascontiguousarray(cells.transpose(order)).view(np.uint8).data)
        key = state.hexdigest()
        self._constants.setdefault(key, data)
        return self._constant_numbers.setdefault(key, len(self._constants))

    def holds(self, data: np.ndarray) -> bool:
        """Whether one of the graph's row-major constants has these values."""
        alike = (x.data for x in self.graph.nodes if x.is_constant and x.shape == data.shape)
        return any(x.flags.c_contiguous and np.array_equal(x[0], data[0]) and np.array_equal(x, data) for x in alike)

    def id(self, node: Node) -> int:
        if node not in self.ids:
            self.ids[node] = self.tensor(node.type)
        return self.ids[node]

    def add(self, kind: str, operands: Any, result: Node | TensorType, **fields: Any) -> int:
        """Write a node whose operands are nodes or ids. Its result is a node of the graph, or a temporary."""
        record: Record = {}
        if isinstance(result, Node):
            result = self.fused.get(result, result)
            if isinstance(result.op, ops.Clamp):
                record["clamp"] = {"low": result.op.low, "high": result.op.high}
        ids = [self.id(operand) if isinstance(operand, Node) else operand for operand in operands]
        output = self.id(result) if isinstance(result, Node) else self.tensor(result)
        record["node"] = (kind, dict(zip("abcde", ids, strict=False), output=output, **fields))
        self._nodes.append(record)
        return output

    def payload(self) -> Payload:
        inputs, externals = self._input_count, self._input_count + len(self.graph.outputs)
        record = {"nodes": self._nodes, "values": self._values, "externals": externals}
        record |= {"inputs": range(inputs), "outputs": range(inputs, externals)}
        # On a processor without float16 arithmetic, XNNPACK widens such weights and tells the cache, through a function
        # pointer that the runtime leaves unset. A graph without named data does not use the cache.
        inline = any(array.dtype == FLOAT16 for array in self._constants.values())
        data = xnnpack.write_payload(record, self._constants, inline)
        return Payload(BACKEND, data, named_data={} if inline else self._constants, constants=self._arguments)
