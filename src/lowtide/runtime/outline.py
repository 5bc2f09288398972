"""The outline of an Ethos-U method: its graph, in which each delegate call is one operation.

The file's own calls of stock kernels compute in floats, and need the ExecuTorch runtime. Firmware is made from this.
"""

from __future__ import annotations

import zlib
from dataclasses import replace

import numpy as np
import xxhash

from lowtide.errors import FormatError, LowtideError
from lowtide.formats import pte
from lowtide.formats.container import Blob
from lowtide.ir import Graph, Node, build, ops
from lowtide.ir.rewrite import transform
from lowtide.ir.serialize import decode_graph, encode_graph
from lowtide.runtime.manifest import MAX_JSON_BYTES

DELEGATE = "lowtide.delegate"
"""The foreign operator of a call. Its arguments are its number among the method's, and its bytes of fast memory."""

_OUTLINE = "lowtide.outline.{}"
_CONSTANT = "lowtide.constant."
_LARGE = 256  # bytes of a constant that is a blob of its own, which the file shares with the stock kernels' copy


def write_outline(method: str, graph: Graph) -> dict[str, Blob]:
    blobs: dict[str, Blob] = {}
    stand_ins: list[Node] = []

    def rebuild(node: Node, inputs: list[Node]) -> Node:
        if not (node.is_constant and node.data.nbytes >= _LARGE):
            return node.with_inputs(inputs)
        data = np.ascontiguousarray(node.data)
        blobs[key := _CONSTANT + xxhash.xxh3_128_hexdigest(data.reshape(-1).view(np.uint8).data)] = data
        stand_ins.append(build.placeholder(key, node.type))
        return stand_ins[-1]

    bare = transform(graph, rebuild)
    return blobs | {
        _OUTLINE.format(method): zlib.compress(encode_graph(replace(bare, inputs=(*stand_ins, *bare.inputs))))
    }


def has_outline(program: pte.StoredProgram) -> bool:
    return _OUTLINE.format(program.name) in program.named_data


def _key(node: Node) -> str | None:
    return node.op.label if isinstance(node.op, ops.Input) and node.op.label.startswith(_CONSTANT) else None


def read_outline(program: pte.StoredProgram) -> Graph:
    if not has_outline(program):
        raise LowtideError("an earlier Lowtide saved this Ethos-U program: compile it again, or export it with --array")

    def blob(key: str) -> memoryview:
        if not isinstance(found := program.named_data.get(key), memoryview):
            raise ValueError("a part is missing")
        return found

    def rebuild(node: Node, inputs: list[Node]) -> Node:
        if not (key := _key(node)):
            return node.with_inputs(inputs)
        return build.constant(np.frombuffer(blob(key), node.dtype).reshape(node.type.sizes), quant=node.quant)

    try:
        bare = decode_graph(zlib.decompressobj().decompress(blob(_OUTLINE.format(program.name)), MAX_JSON_BYTES))
        return replace(transform(bare, rebuild), inputs=tuple(node for node in bare.inputs if not _key(node)))
    except (zlib.error, ValueError) as error:
        raise FormatError(f"the file is damaged: its outline does not parse ({error!s:.100})") from error
