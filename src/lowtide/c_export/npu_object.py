"""The object for an Ethos-U. It calls Arm's core driver, and needs no ExecuTorch runtime."""

from __future__ import annotations

import numpy as np

from lowtide.c_export.entries import fill
from lowtide.c_export.npu_program import NpuProgram, Passage
from lowtide.ir.memory import align
from lowtide.kernels.abi import BUFFER_ALIGNMENT, Fault
from lowtide.kernels.emit import formats
from lowtide.kernels.link import compile_object
from lowtide.kernels.processor import Processor
from lowtide.kernels.ssa.builder import FunctionBuilder, byte_array, module_text
from lowtide.kernels.ssa.values import SsaValue
from lowtide.micro.link import link
from lowtide.micro.machine.cores import Core

_SCRATCH = BUFFER_ALIGNMENT  # after the status. The driver needs 16 bytes, and cleans whole cache lines


def _constant(symbol: str, content: bytes | memoryview) -> str:
    return f"@{symbol} = internal constant {byte_array(content)}, align {BUFFER_ALIGNMENT}"


def _pass(code: FunctionBuilder, passage: Passage, array: SsaValue, scratch: SsaValue, *, is_input: bool) -> None:
    number, tensor, quant = passage
    own, stored = code.read(code.pointer_at(array, number), "ptr"), code.address(scratch, tensor.offset)
    if quant is None:
        target, source = (stored, own) if is_input else (own, stored)
        fill(code, target, tensor.nbytes, source)
        return
    for index in code.loop(0, tensor.nbytes // tensor.element_size):
        real, whole = code.address(own, index, 4), code.address(stored, index, tensor.element_size)
        if is_input:
            # As the stock kernel does, it rounds before it adds the zero point.
            low, high = (limit - quant.zero_point for limit in quant.limits)
            scaled = code.load(real, "float") * float(np.float32(1) / np.float32(quant.scale))
            rounded = formats.saturate(scaled.is_nan().select(0, scaled), low, high) + formats.ROUNDER
            code.store(whole, formats.narrow(rounded.bitcast("i32") + quant.zero_point, quant.dtype))
        else:
            code.store(real, formats.decode(code.load(whole, formats.stored_element(quant.dtype)), quant.dtype, quant))


def _invoke(code: FunctionBuilder, program: NpuProgram, scratch: SsaValue) -> SsaValue:
    """Whether it failed. The regions are the weights, the scratch memory and its cache, which the driver may move."""
    stream, null = program.stream, SsaValue(code, "ptr", 0, "null")
    cache = code.address(scratch, align(stream.scratch_size, BUFFER_ALIGNMENT))
    regions = [
        (code.symbol("npu_weights"), len(stream.weights)),
        (scratch, stream.scratch_size),
        (cache, program.fast_bytes),
    ]
    addresses, sizes = (code.stack(8 * len(regions)) for _ in range(2))
    for number, (start, size) in enumerate(regions):
        code.store(code.address(addresses, number, 8), start.convert("ptrtoint", "i64"))
        code.store(code.pointer_at(sizes, number), code.integer(size).convert("inttoptr", "ptr"))  # a `size_t`
    driver, failed = code.returned("ethosu_reserve_driver", "ptr"), [code.constant(1, "i1")]
    with code.when(driver.convert("ptrtoint", "i64").differs(0), failed):
        length, count = (code.constant(it, "i32") for it in (len(stream.commands), len(regions)))
        arguments = driver, code.symbol("npu_commands"), length, addresses, sizes, count, null
        failed[0] = code.returned("ethosu_invoke_v3", "i32", *arguments).differs(0)
        code.call("ethosu_release_driver", driver)
    return failed[0]


def npu_object(name: str, program: NpuProgram, target: Core | Processor) -> tuple[bytes, int]:
    """The object, and the bytes of workspace that it needs."""
    run, reset, stream = FunctionBuilder("ptr", "ptr", "ptr"), FunctionBuilder("ptr"), program.stream
    inputs, outputs, workspace = run.parameters
    scratch = run.address(workspace, _SCRATCH)
    for passage in program.inputs:
        _pass(run, passage, inputs, scratch, is_input=True)
    run.store(workspace, _invoke(run, program, scratch).select(run.constant(Fault.NPU_FAILED, "i32"), 0))
    for passage in program.outputs:
        _pass(run, passage, outputs, scratch, is_input=False)
    reset.store(reset.parameters[0], reset.constant(0, "i32"))
    functions = {f"void @{name}_run": run.body(), f"void @{name}_reset": reset.body()}
    constants = {_constant("npu_commands", stream.commands), _constant("npu_weights", stream.weights)}
    source = module_text(functions, run.declarations | constants, f"{name}_run", f"{name}_reset")
    content = link(source, b"\0", target).content if isinstance(target, Core) else compile_object(source, target)
    return content, _SCRATCH + align(stream.scratch_size, BUFFER_ALIGNMENT) + align(
        program.fast_bytes, BUFFER_ALIGNMENT
    )
