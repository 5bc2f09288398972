"""An Ethos-U file as firmware without a runtime needs it: one command stream, and how its tensors are converted."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from lowtide.c_export.interface import Method
from lowtide.errors import LowtideError
from lowtide.formats import pte, vela
from lowtide.ir import Graph, Node, Quant, build
from lowtide.ir.types import FLOAT32
from lowtide.runtime.host_calls import VIEW, is_conversion, quant_of
from lowtide.runtime.manifest import read_manifest

_BACKEND = "EthosUBackend"


class Passage(NamedTuple):
    """The caller's tensor `number` is the stream's `tensor`. With `quant`, the caller has it in float32."""

    number: int
    tensor: vela.StreamTensor
    quant: Quant | None


@dataclass(frozen=True)
class NpuProgram:
    """The graph of its `method` has only the tensors' types."""

    method: Method
    stream: vela.Stream
    fast_bytes: int
    inputs: list[Passage]
    outputs: list[Passage]


def is_for_npu(programs: dict[str, pte.StoredProgram]) -> bool:
    return any(call.backend == _BACKEND for program in programs.values() for call in program.delegates)


def _refusal(problem: str) -> LowtideError:
    return LowtideError(
        f"an Ethos-U object runs one command stream and converts its tensors, but {problem}. Move that work into the "
        "application, or keep the ExecuTorch runtime and export with --array"
    )


def _origin(program: pte.StoredProgram, index: int) -> tuple[int, Quant | None]:
    """The value that this one was reshaped or converted from."""
    makers = {call.args[-1]: call for call in program.calls if isinstance(call, pte.KernelCall)}
    quant = None
    while call := makers.pop(index, None):
        if call.operator != VIEW:
            floats = [program.tensor(it).dtype == FLOAT32 for it in (call.args[0], index)]
            if quant or not any(floats) or (quant := quant_of(program, call)) is None:
                raise _refusal(f"this program calls {call.operator}")
        index = call.args[0]
    return index, quant


def read_npu_program(programs: dict[str, pte.StoredProgram]) -> NpuProgram:
    program, *others = programs.values()
    manifest = read_manifest(program)
    if others or manifest.signature.state:
        raise _refusal("this program has state or several methods")
    if fallbacks := [
        call for call in program.calls if call not in program.delegates and not is_conversion(call, program)
    ]:
        names = dict.fromkeys(getattr(call, "operator", "a branch") for call in fallbacks)
        raise _refusal(f"this program falls back to {', '.join(names)}, for the layers that its report names")
    call, *more = program.delegates
    stream = vela.read_stream(call.payload)
    reads, writes = call.args[: len(stream.inputs)], call.args[len(stream.inputs) :]
    stream.require_suits(*(list(map(program.tensor, indices)) for indices in (reads, writes)))
    sources, results = ([_origin(program, index) for index in indices] for indices in (reads, program.outputs))
    if more or any(it not in program.inputs for it, _ in sources) or any(it not in writes for it, _ in results):
        raise _refusal("some of this program's tensors go round the NPU")
    inputs = [
        Passage(program.inputs.index(it), tensor, quant)
        for (it, quant), tensor in zip(sources, stream.inputs, strict=True)
    ]
    outputs = [Passage(number, stream.outputs[writes.index(it)], quant) for number, (it, quant) in enumerate(results)]
    signature = manifest.signature
    types = Graph(tuple(map(Node, manifest.inputs)), tuple(build.placeholder("", it) for it in manifest.outputs))
    has_cache = call.specs.get("memory_mode", b"").lower().startswith(b"dedicated")
    fast_bytes = manifest.report.to_dict()["estimates"]["sram_bytes"] if has_cache else 0
    return NpuProgram(Method(types, signature.output_names), stream, fast_bytes, inputs, outputs)
