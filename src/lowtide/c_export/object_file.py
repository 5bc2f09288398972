"""A graph's kernels, table and weights in one object, behind `NAME_run`."""

from __future__ import annotations

import numpy as np

from lowtide.ir import Graph
from lowtide.kernels.abi import BUFFER_ALIGNMENT, RUN_TASK, Region
from lowtide.kernels.generate import Generated, generate
from lowtide.kernels.link import compile_object
from lowtide.kernels.processor import Processor
from lowtide.kernels.ssa.builder import FunctionBuilder, module_text
from lowtide.kernels.ssa.values import SsaValue

_REGIONS: dict[int, str] = {Region.TABLES: "tables", Region.WEIGHTS: "weights"}


def _marker(symbol: str) -> bytes:
    return f"Lowtide puts the {symbol} here".encode()


def _reservation(symbol: str, size: int) -> str:
    """As text, megabytes of weights would take LLVM seconds to read. They are written over this in the object."""
    marker, zeros = f"[{len(_marker(symbol))} x i8]", f"[{size} x i8]"
    value = f'<{{ {marker} c"{_marker(symbol).decode()}", {zeros} zeroinitializer }}>'
    return f"@{symbol} = private constant <{{ {marker}, {zeros} }}> {value}, align {BUFFER_ALIGNMENT}"


def _entry(graph: Graph, generated: Generated) -> FunctionBuilder:
    """The workspace has the status word, then the tasks' own buffers, then the arena."""
    code = FunctionBuilder("ptr", "ptr", "ptr")
    inputs, outputs, workspace = code.parameters
    lists = ((inputs, graph.inputs), (outputs, graph.outputs))
    arguments = [code.read(code.address(array, at, 8), "ptr") for array, nodes in lists for at in range(len(nodes))]
    pointers: dict[int, SsaValue] = {
        Region.STATUS: workspace,
        Region.ARENA: code.address(workspace, BUFFER_ALIGNMENT + generated.thread_bytes),
        **{region: code.symbol(symbol) for region, symbol in _REGIONS.items()},
        Region.STEPS: code.address(code.symbol("tables"), generated.table_start),
        **dict(enumerate(arguments, Region.ARGUMENTS)),
    }
    bases = code.stack(8 * (Region.ARGUMENTS + len(arguments)))
    for region, pointer in pointers.items():
        code.store(code.address(bases, region, 8), pointer)
    code.store(workspace, code.constant(0, "i32"))
    table = code.address(code.symbol("tables"), generated.table_start)
    for task in code.loop(code.word(table, 1), code.word(table, len(generated.steps) + 1)):
        code.statement(
            f"call void @{RUN_TASK}({code.integer(task)}, {bases}, {code.address(workspace, BUFFER_ALIGNMENT)})"
        )
    return code


def _source(graph: Graph, name: str, generated: Generated) -> str:
    entry = _entry(graph, generated)
    reserved = {_reservation("tables", generated.tables.size), _reservation("weights", generated.weights.size)}
    functions = generated.functions | {f"void @{name}_run": entry.body()}
    return module_text(functions, generated.declarations | reserved, f"{name}_run")


def object_file(graph: Graph, name: str, processor: Processor) -> tuple[bytearray, int]:
    """The object, and the bytes of workspace that it needs."""
    processor = processor.without_matrix_unit()  # the program would have to ask the system for it
    generated = generate(graph, processor, threads=1)
    code = bytearray(compile_object(_source(graph, name, generated), processor))
    starts = {symbol: code.index(_marker(symbol)) for symbol in _REGIONS.values()}
    for symbol, constants in (("tables", generated.tables), ("weights", generated.weights)):
        memory = np.frombuffer(code, np.uint8, constants.size + len(_marker(symbol)), starts[symbol])
        memory[: len(_marker(symbol))] = 0
        constants.write(memory)
    return code, BUFFER_ALIGNMENT + generated.thread_bytes + generated.arena_bytes
