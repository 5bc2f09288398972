"""The object for a Cortex-M, with or without an Ethos-U, and what it needs of the device."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lowtide.c_export.interface import Interface, Method
from lowtide.errors import LowtideError
from lowtide.ir import Node, Quant
from lowtide.ir.memory import align
from lowtide.kernels.processor import Processor
from lowtide.kernels.ssa.builder import module_text
from lowtide.micro.code import WORD, Code
from lowtide.micro.generate import NPU_SECTION, Generator
from lowtide.micro.link import Linked, link
from lowtide.micro.machine.cores import Core
from lowtide.micro.machine.plain import Plain
from lowtide.micro.plan.state import formats_read, with_quantized_state
from lowtide.runtime.state import is_zero

_MOST_NAMED = 8


@dataclass(frozen=True)
class Firmware:
    """`source` is LLVM's text. `float_layers` compute in floats, other than to convert an input or an output."""

    linked: Linked
    source: str
    weight_bytes: int
    npu_bytes: int
    workspace_bytes: int
    float_layers: Sequence[str]

    def __str__(self) -> str:
        code, constants, has_npu = self.linked.code_bytes, self.weight_bytes + self.npu_bytes, bool(self.npu_bytes)
        lines = [
            f"Flash: {code + constants:,} bytes ({code:,} of code and {constants:,} of constants)",
            f"RAM:   {self.workspace_bytes:,} bytes of workspace, beside the inputs and outputs",
        ]
        if self.linked.core:
            lines += [f"Stack: {self.linked.stack_bytes:,} bytes" + ", beside the driver's own" * has_npu]
            lines += [f"The NPU must reach the workspace, and {self.npu_bytes:,} bytes in {NPU_SECTION}"] * has_npu
        if self.float_layers:
            remedy = "" if has_npu else " (compiling with integer_only=True leaves fewer)"
            lines += [
                f"These layers compute in floats{remedy}:",
                *(f"  {it}" for it in self.float_layers[:_MOST_NAMED]),
            ]
            lines += [f"  and {len(self.float_layers) - _MOST_NAMED} more"] * (len(self.float_layers) > _MOST_NAMED)
        return "\n".join(lines)


def _state_inputs(method: Method) -> dict[str, Node]:
    return dict(zip(method.state, method.graph.inputs[len(method.inputs) :], strict=True))


def _with_small_state(interface: Interface) -> Interface:
    """State that every method reads through one quantization is stored in it."""
    read: dict[str, set[Quant | None]] = defaultdict(set)
    for method in interface.methods.values():
        for name, node in _state_inputs(method).items():
            read[name] |= formats_read(method.graph, node)
    quants = {name: quant for name, found in read.items() if len(found) == 1 and (quant := found.pop())}

    def changed(method: Method) -> Method:
        formats = {node: quants[name] for name, node in _state_inputs(method).items() if name in quants}
        return replace(method, graph=with_quantized_state(method.graph, formats))

    state = {name: quants[name].quantize(it) if name in quants else it for name, it in interface.state.items()}
    return replace(interface, methods={prefix: changed(it) for prefix, it in interface.methods.items()}, state=state)


def _reset(interface: Interface, generator: Generator, offsets: dict[str, int]) -> Code:
    code = Code("ptr")
    code.put(code.parameters[0], code.number(0), WORD)
    for name, initial in interface.state.items():
        content = np.ascontiguousarray(initial).reshape(-1).view(np.int8)
        if is_zero(content - content[:1]):
            intrinsic, value = "memset.p0", code.constant(content[:1].sum(), "i8")
        else:
            intrinsic, value = "memcpy.p0.p0", generator.flash.add(code, content)
        place = code.at(code.parameters[0], offsets[name])
        code.call(f"llvm.{intrinsic}.i32", place, value, code.number(initial.nbytes), code.constant(0, "i1"))
    return code


def firmware_object(interface: Interface, target: Core | Processor, workspace_limit: int | None = None) -> Firmware:
    """For a processor that is no Cortex-M, the same stages are in plain arithmetic."""
    if any(method.graph.symbols for method in interface.methods.values()):
        raise LowtideError("a Cortex-M object has fixed shapes: give --shape for each input")
    interface = _with_small_state(interface)
    offsets, reserved = {}, WORD  # the status comes first
    for name, initial in interface.state.items():
        offsets[name], reserved = reserved, reserved + align(initial.nbytes, WORD)
    generator = Generator(target.isa if isinstance(target, Core) else Plain(), reserved, workspace_limit)
    entries = {
        f"{prefix}_run": generator.entry(method.graph, [offsets[name] for name in method.state])
        for prefix, method in interface.methods.items()
    }
    workspace_bytes = max(entry.workspace_bytes for entry in entries.values())
    if workspace_limit is not None and workspace_bytes > workspace_limit:
        remedy = (
            "compile with optimise='Size'"
            if generator.npu_flash.is_used
            else "make the model's input or its widest layers smaller"
        )
        raise LowtideError(
            f"this program cannot run in a workspace of {workspace_limit} bytes: the least is {workspace_bytes}. "
            f"Raise the limit, or {remedy}"
        )
    exported = {name: entry.code for name, entry in entries.items()}
    exported[f"{interface.name}_reset"] = _reset(interface, generator, offsets)
    functions = {f"void @{name}": body for body, name in generator.functions.names.items()}
    functions |= {f"void @{name}": code.body() for name, code in exported.items()}
    declarations = generator.functions.declarations.union(*(code.declarations for code in exported.values()))
    source, flashes = module_text(functions, declarations, *exported), [generator.flash, generator.npu_flash]
    stages = [stage for entry in entries.values() for step in entry.schedule.steps for stage in step.stages]
    weight_bytes, npu_bytes = (len(flash.contents()) for flash in flashes)
    float_layers = list(dict.fromkeys(str(stage.origin) for stage in stages if stage.uses_floats))
    return Firmware(link(source, flashes, target), source, weight_bytes, npu_bytes, workspace_bytes, float_layers)
