"""What Lowtide keeps in a `.pte` beside the program, as named data that other runtimes ignore."""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from lowtide.errors import FormatError, LowtideError
from lowtide.formats import pte
from lowtide.formats.container import Blob
from lowtide.ir import Graph, TensorType, build, ops
from lowtide.ir.serialize import decode_graph, encode_graph
from lowtide.ir.signature import DEFAULT_METHOD, Signature, StateTensor
from lowtide.report import Report
from lowtide.runtime.preprocessing import Preprocessing
from lowtide.runtime.state import is_zero

MAX_JSON_BYTES = 1 << 28

_PARTS = ("tensors", "signature", "report")
_INITIAL = "lowtide.state.{}"


@dataclass(frozen=True)
class Manifest:
    inputs: tuple[ops.Input, ...]
    outputs: tuple[TensorType, ...]
    signature: Signature
    packed_report: bytes  # unpacked only on request, to keep loading quick
    preprocessing: Preprocessing | None = None

    @property
    def report(self) -> Report:
        return Report(_unpack(self.packed_report))


def packed(value: Any) -> bytes:
    return zlib.compress(json.dumps(value, separators=(",", ":")).encode())


def _unpack(data: bytes) -> Any:
    try:
        return json.loads(zlib.decompressobj().decompress(data, MAX_JSON_BYTES))
    except (zlib.error, ValueError, RecursionError) as error:
        raise FormatError(f"the file is damaged: its manifest does not parse ({error!s:.100})") from error


def _keys(method: str) -> list[str]:
    return [f"lowtide.{part}" + ("" if method == DEFAULT_METHOD else f".{method}") for part in _PARTS]


def write_manifest(
    method: str, graph: Graph, signature: Signature, report: dict[str, Any], preprocessing: Preprocessing | None = None
) -> dict[str, Blob]:
    # The tensors' types travel as a graph without operations, whose outputs are placeholders too.
    outputs = tuple(build.placeholder("", node.type) for node in graph.outputs[: len(signature.output_names)])
    tensors = encode_graph(Graph(graph.inputs[: len(signature.input_names)], outputs))
    state = {"state": [[tensor.name, tensor.is_written] for tensor in signature.state]} if signature.state else {}
    images = {"preprocessing": asdict(preprocessing)} if preprocessing else {}
    parts: list[Blob] = [tensors, packed(signature.to_json() | state | images), packed(report)]
    initial = {_INITIAL.format(it.name): it.initial for it in signature.state if not is_zero(it.initial)}
    return dict(zip(_keys(method), parts, strict=True)) | initial


def _named(program: pte.StoredProgram, key: str) -> bytes:
    if not isinstance(blob := program.named_data.get(key), memoryview):
        raise FormatError("the file is damaged: it has no manifest")
    return bytes(blob)


def _read_state(program: pte.StoredProgram, entries: Any) -> Iterator[StateTensor]:
    places = program.state
    for entry in entries if isinstance(entries, list) else [None]:
        match entry:
            case [str(name), bool(is_written)] if name in places:
                yield StateTensor(name, _initial_values(program, program.tensor(places[name])), is_written)
            case _:
                raise FormatError("the file is damaged: its manifest does not describe its state")


def _initial_values(program: pte.StoredProgram, tensor: pte.TensorValue) -> np.ndarray:
    """Zeros are not stored."""
    if (key := _INITIAL.format(tensor.state)) not in program.named_data:
        return np.broadcast_to(np.zeros((), tensor.dtype), tensor.sizes)
    if len(data := _named(program, key)) != tensor.nbytes:
        raise FormatError("the file is damaged: its state's initial values have the wrong size")
    return np.frombuffer(data, tensor.dtype).reshape(tensor.sizes)


def _read_preprocessing(fields: Any) -> Preprocessing | None:
    try:
        return None if fields is None else Preprocessing(**fields)
    except (TypeError, LowtideError) as error:
        raise FormatError(f"the file is damaged: its preprocessing is malformed ({error!s:.100})") from error


def read_manifest(program: pte.StoredProgram) -> Manifest:
    tensors, packed_signature, report = (_named(program, key) for key in _keys(program.name))
    content = _unpack(packed_signature)
    signature = replace(Signature.from_json(content), state=tuple(_read_state(program, content.get("state", []))))
    graph = decode_graph(tensors)
    inputs = tuple(node.op for node in graph.inputs[: len(program.inputs)] if isinstance(node.op, ops.Input))
    outputs = tuple(node.type for node in graph.outputs)
    manifest = Manifest(inputs, outputs, signature, report, _read_preprocessing(content.get("preprocessing")))
    stated = [(type.dtype, type.max_sizes) for type in (*(spec.type for spec in inputs), *outputs)]
    actual = [(tensor.dtype, tensor.sizes) for tensor in map(program.tensor, (*program.inputs, *program.outputs))]
    counts = (len(manifest.signature.input_names), len(manifest.signature.output_names))
    if stated != actual or not counts == (len(inputs), len(outputs)) == (len(program.inputs), len(program.outputs)):
        raise FormatError("the file is damaged: its manifest does not describe its program")
    return manifest
