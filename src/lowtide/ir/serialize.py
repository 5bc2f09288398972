"""A graph as bytes: a JSON description, then the constants. Decoding trusts nothing and infers every type again.

Records are stored by the names of their fields. A field may be added, with a default that means what files without it
meant. Any other change needs a new `VERSION`, and a step in `migrations.py`.
"""

from __future__ import annotations

import json
import math
import struct
import types
import typing
from collections.abc import Hashable, Sequence
from dataclasses import fields, is_dataclass
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np

from lowtide.errors import FormatError, GraphError
from lowtide.ir import dims, sections
from lowtide.ir.contents import Contents
from lowtide.ir.control import Control
from lowtide.ir.graph import Graph, Node, Origin
from lowtide.ir.limits import MAX_AXIS, MAX_DIM_DEPTH, MAX_DIM_TERMS, check_limits, check_node, check_node_count
from lowtide.ir.memory import align
from lowtide.ir.migrations import MIGRATIONS
from lowtide.ir.ops import OPS, Input, Op, Operand
from lowtide.ir.pieces import Pieces, Tail
from lowtide.ir.types import BOOL, DTYPES, FLOAT32, Quant, TensorType
from lowtide.ir.windows import Adaptive, Sampling, Sliding

MAGIC = b"LTGR"
VERSION = 2
ALIGNMENT = 64
_PAYLOAD_ALIGNMENT = 128  # that of a file's segments

_HEADER = struct.Struct("<4sIQ")  # magic, version, length of the description
_SHORT_LIST = 8  # more float32 numbers than this, such as a scale for each channel, are stored with the constants

RECORDS: dict[str, type] = OPS | {
    record.__name__: record for record in (Sliding, Adaptive, Sampling, Quant, TensorType, Operand, Origin)
}
_RECORD_NAMES = {record: name for name, record in RECORDS.items()}


def _as_float32(values: tuple[Any, ...]) -> np.ndarray | None:
    if len(values) <= _SHORT_LIST or set(map(type, values)) != {float}:
        return None
    with np.errstate(over="ignore"):
        array = np.array(values, FLOAT32)
    return array if tuple(array.tolist()) == values else None


class _Encoder:
    def __init__(self) -> None:
        self.arrays: list[tuple[int, np.ndarray]] = []
        self.size = 0
        self.dims: list[list[Any]] = []
        self.bodies: list[dict[str, Any]] = []  # each after those that it holds
        self._body_indices: dict[Graph, int] = {}
        self._contents = Contents()
        self._offsets: dict[Hashable, int] = {}
        self._dim_indices: dict[dims.Symbolic, int] = {}

    def value(self, value: Any) -> Any:
        if isinstance(value, tuple):
            floats = _as_float32(value)
            return [self.value(item) for item in value] if floats is None else {"floats": self._array(floats)}
        if isinstance(value, np.dtype):
            return {"dtype": value.name}
        if isinstance(value, np.ndarray):
            return {"array": self._array(value)}
        if isinstance(value, dims.Symbolic):
            return {"dim": self._dim(value)}
        if isinstance(value, Graph):
            if value not in self._body_indices:
                self.bodies.append(self.graph(value))
                self._body_indices[value] = len(self.bodies) - 1
            return {"body": self._body_indices[value]}
        if is_dataclass(value):
            content = {field.name: self.value(getattr(value, field.name)) for field in fields(value)}
            return {_RECORD_NAMES[type(value)]: content}
        return value.item() if isinstance(value, np.generic) else value

    def _array(self, array: np.ndarray) -> dict[str, Any]:
        if (key := self._contents.key(array)) not in self._offsets:
            if array.ndim == 2 and self._contents.key(array.T) in self._offsets:
                return self._array(array.T) | {"transposed": True}
            self._offsets[key] = self.size
            self.arrays.append((self.size, array))
            self.size = align(self.size + array.nbytes, ALIGNMENT)
        return {"dtype": array.dtype.name, "shape": array.shape, "offset": self._offsets[key]}

    def _dim(self, dim: dims.Symbolic) -> int:
        if dim not in self._dim_indices:
            if isinstance(dim, dims.Expression):
                self.dims.append([dim.operation, self.value(dim.left), self.value(dim.right)])
            elif isinstance(dim, dims.Symbol):
                self.dims.append(["symbol", dim.name, dim.low, dim.high])
            self._dim_indices[dim] = len(self.dims) - 1
        return self._dim_indices[dim]

    def graph(self, graph: Graph) -> dict[str, Any]:
        check_limits(graph)
        index = {node: position for position, node in enumerate(graph.nodes)}
        nodes = [
            {
                "op": self.value(node.op),
                "inputs": [index[source] for source in node.inputs],
                "quant": self.value(node.quant),
                "origin": self.value(node.origin) if node.inputs else None,
            }
            for node in graph.nodes
        ]
        return {"nodes": nodes, "outputs": [index[node] for node in graph.outputs], "state_pairs": graph.state_pairs}


def encode_graphs(graphs: Sequence[Graph]) -> list[Tail]:
    """A payload for each graph. All end in the same constants, so each skips the descriptions that come after it."""
    encoder = _Encoder()
    descriptions = [encoder.graph(graph) for graph in graphs]
    heads: list[bytes] = []
    for description in reversed(descriptions):
        content = {"dims": encoder.dims, "bodies": encoder.bodies, **description, "skip": sum(map(len, heads))}
        text = json.dumps(content, separators=(",", ":")).encode()
        text = text.ljust(align(_HEADER.size + len(text), _PAYLOAD_ALIGNMENT) - _HEADER.size)
        heads.insert(0, _HEADER.pack(MAGIC, VERSION, len(text)) + text)
    *starts, end = accumulate(map(len, heads), initial=0)
    arrays = [(0, np.frombuffer(b"".join(heads), np.uint8)), *((end + at, array) for at, array in encoder.arrays)]
    whole = Pieces(arrays, end + encoder.size)
    return [Tail(whole, start) for start in starts]


def encode_graph(graph: Graph) -> bytearray:
    (payload,) = encode_graphs([graph])
    result = bytearray(len(payload))
    payload.whole.move_to(result)
    return result


@cache
def _field_hints(record: type) -> dict[str, Any]:
    hints = typing.get_type_hints(record)
    return {field.name: hints[field.name] for field in fields(record)}


def _too_new(what: str) -> FormatError:
    return FormatError(f"the graph has {what}: upgrade Lowtide if a newer one wrote it; otherwise it is damaged")


def _conforms(value: Any, hint: Any) -> bool:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return any(_conforms(value, option) for option in arguments)
    if origin is typing.Literal:
        return isinstance(value, str) and value in arguments
    if origin is tuple:
        if not isinstance(value, tuple):
            return False
        if arguments[-1] is Ellipsis:
            return all(_conforms(item, arguments[0]) for item in value)
        return len(value) == len(arguments) and all(map(_conforms, value, arguments))
    if hint is int:
        return type(value) is int and abs(value) <= 1 << 63
    if hint is float:
        return type(value) is float or _conforms(value, int)
    return isinstance(hint, typing.ForwardRef) or isinstance(value, origin or hint)


class _Decoder:
    def __init__(self, constants: memoryview) -> None:
        self.constants = constants
        self.dims: list[dims.Dim] = []
        self.bodies: list[Graph] = []
        self._sizes: dict[Graph, int] = {}  # in nodes, with a body counted wherever it is used

    def add_dim(self, operation: str, *arguments: Any) -> None:
        if operation == "symbol":
            name, low, high = arguments
            if not (_conforms(tuple(arguments), tuple[str, int, int]) and 0 <= low < high <= MAX_AXIS):
                raise ValueError("a dynamic dimension has bad bounds")
            self.dims.append(dims.Symbol(name, low, high))
        else:
            left, right = operands = self.value(list(arguments))
            if not _conforms(operands, tuple[dims.Dim, dims.Dim]):
                raise ValueError("a dynamic dimension has bad operands")
            dim = dims.combine(operation, left, right)
            if isinstance(dim, dims.Symbolic) and (dim.depth > MAX_DIM_DEPTH or dim.terms > MAX_DIM_TERMS):
                raise FormatError(f"a dynamic size has at most {MAX_DIM_TERMS:,} terms, {MAX_DIM_DEPTH} deep")
            self.dims.append(dim)

    def value(self, value: Any) -> Any:
        if isinstance(value, list):
            return tuple(self.value(item) for item in value)
        if not isinstance(value, dict):
            return value
        ((tag, content),) = value.items()
        match tag:
            case "dtype":
                return DTYPES[content]
            case "dim":
                return _element(self.dims, content)
            case "body":
                return _element(self.bodies, content)
            case "array":
                return self._array(**content)
            case "floats":
                return tuple(self._array(**content).ravel().tolist())
        return self._record(tag, {name: self.value(item) for name, item in dict(content).items()})

    def _record(self, tag: str, values: dict[str, Any]) -> Any:
        if tag not in RECORDS:
            raise _too_new(f"an unknown kind of record, {tag!r:.40}")
        hints = _field_hints(RECORDS[tag])
        for name, value in values.items():
            if name not in hints:
                raise _too_new(f"a {tag} with an unknown field, {name!r:.40}")
            if not _conforms(value, hints[name]):
                raise ValueError(f"the {name} of a {tag} has the wrong type")
        return RECORDS[tag](**values)

    def _array(self, dtype: str, shape: list[int], offset: int, transposed: bool = False) -> np.ndarray:
        if not all(type(number) is int and number >= 0 for number in (*shape, offset)) or offset % ALIGNMENT:
            raise ValueError("a constant has a bad shape or offset")
        array = np.frombuffer(self.constants, DTYPES[dtype], math.prod(shape), offset).reshape(shape)
        array = array.T if transposed else array
        return array.view(np.uint8).astype(BOOL) if array.dtype == BOOL else array

    def node(self, earlier: list[Node], op: Any, inputs: list[int], quant: Any, origin: Any) -> Node:
        op, quant, origin = self.value([op, quant, origin])
        if not (isinstance(op, Op) and isinstance(quant, Quant | None) and isinstance(origin, Origin | None)):
            raise ValueError("a node has a field of the wrong type")
        node = Node(op, [_element(earlier, index) for index in inputs], quant, origin)
        check_node(node)
        return node

    def graph(self, description: dict[str, Any]) -> Graph:
        nodes: list[Node] = []
        for entry in description["nodes"]:
            nodes.append(self.node(nodes, **entry))
        inputs = tuple(node for node in nodes if isinstance(node.op, Input))
        outputs = tuple(_element(nodes, index) for index in description["outputs"])
        graph = Graph(inputs, outputs, _count(description, "state_pairs"))
        if any(old.type != new.type for old, new in graph.state):
            raise ValueError("an update changes the type of its state")
        sections.check_bindings(graph)
        calls = {(node.op.bodies, node.inputs) for node in nodes if isinstance(node.op, Control)}
        self._sizes[graph] = len(nodes) + sum(self._sizes[body] for bodies, _ in calls for body in bodies)
        check_node_count(self._sizes[graph])
        return graph


def _count(description: dict[str, Any], key: str) -> int:
    count = description.get(key, 0)
    if type(count) is not int or count < 0:
        raise ValueError(f"its {key} is not a count")
    return count


def _element(items: list[Any], index: Any) -> Any:
    if type(index) is not int or not 0 <= index < len(items):
        raise ValueError(f"reference {index!r:.20} points at nothing")
    return items[index]


def decode_graph(payload: bytes | bytearray | memoryview) -> Graph:
    """The graph in `payload`. Its constants are views of `payload`."""
    view = memoryview(payload).toreadonly()
    if len(view) < _HEADER.size or view[:4] != MAGIC:
        raise FormatError("the payload is not a Lowtide graph")
    _, version, length = _HEADER.unpack_from(view)
    if version != VERSION and version not in MIGRATIONS:
        raise _too_new(f"format version {version}, and this Lowtide reads up to {VERSION}")
    try:
        description = json.loads(bytes(view[_HEADER.size : _HEADER.size + length]))
        check_node_count(len(description["nodes"]) + len(description["dims"]))
        for older in range(version, VERSION):
            description = MIGRATIONS[older](description)
        decoder = _Decoder(view[align(_HEADER.size + length + _count(description, "skip"), ALIGNMENT) :])
        for dim in description["dims"]:
            decoder.add_dim(*dim)
        for body in description.get("bodies", ()):
            decoder.bodies.append(decoder.graph(body))
        return decoder.graph(description)
    except (GraphError, ValueError, TypeError, LookupError, ArithmeticError, RecursionError) as error:
        raise FormatError(f"the graph is damaged: {error!s:.200}") from error
