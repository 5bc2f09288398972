"""A plan's kernels, table and weights in one object, behind `NAME_run`."""

from __future__ import annotations

import numpy as np

from lowtide.ir import Graph
from lowtide.kernels.abi import RUN_TASK, Region
from lowtide.kernels.emit.function import Function
from lowtide.kernels.emit.values import Value
from lowtide.kernels.machine import compile_object, module_text
from lowtide.kernels.plan import Plan, make_plan
from lowtide.kernels.processor import Processor
from lowtide.kernels.regions import ALIGNMENT

_REGIONS: dict[int, str] = {Region.TABLES: "tables", Region.WEIGHTS: "weights"}


def _marker(symbol: str) -> bytes:
    return f"Lowtide puts the {symbol} here".encode()


def _reservation(symbol: str, size: int) -> str:
    """As text, megabytes of weights would take LLVM seconds to read. They are written over this in the object."""
    marker, zeros = f"[{len(_marker(symbol))} x i8]", f"[{size} x i8]"
    value = f'<{{ {marker} c"{_marker(symbol).decode()}", {zeros} zeroinitializer }}>'
    return f"@{symbol} = private constant <{{ {marker}, {zeros} }}> {value}, align {ALIGNMENT}"


def _entry(graph: Graph, plan: Plan) -> Function:
    """The workspace has the status word, then the tasks' own buffers, then the arena."""
    code = Function("ptr", "ptr", "ptr")
    inputs, outputs, workspace = code.parameters
    lists = ((inputs, graph.inputs), (outputs, graph.outputs))
    arguments = [code.read(code.address(array, at, 8), "ptr") for array, nodes in lists for at in range(len(nodes))]
    pointers: dict[int, Value] = {
        Region.STATUS: workspace,
        Region.ARENA: code.address(workspace, ALIGNMENT + plan.thread_bytes),
        **{region: code.symbol(symbol) for region, symbol in _REGIONS.items()},
        **dict(enumerate(arguments, Region.ARGUMENTS)),
    }
    bases = code.stack(8 * (Region.ARGUMENTS + len(arguments)))
    for region, pointer in pointers.items():
        code.store(code.address(bases, region, 8), pointer)
    code.store(workspace, code.constant(0, "i32"))
    for task in code.loop(plan.tasks.start, plan.tasks.stop):
        code.statement(f"call void @{RUN_TASK}({code.integer(task)}, {bases}, {code.address(workspace, ALIGNMENT)})")
    return code


def _source(graph: Graph, name: str, plan: Plan) -> str:
    entry = _entry(graph, plan)
    reserved = {_reservation("tables", plan.tables.size), _reservation("weights", plan.weights.size)}
    functions = plan.functions | {f"void @{name}_run": entry.body()}
    return module_text(functions, plan.declarations | reserved, exported=f"{name}_run")


def object_file(graph: Graph, name: str, processor: Processor) -> tuple[bytearray, int]:
    """The object, and the bytes of workspace that it needs."""
    plan = make_plan(graph, processor, threads=1)
    code = bytearray(compile_object(_source(graph, name, plan), processor))
    starts = {symbol: code.index(_marker(symbol)) for symbol in _REGIONS.values()}
    for symbol, constants in (("tables", plan.tables), ("weights", plan.weights)):
        memory = np.frombuffer(code, np.uint8, constants.size + len(_marker(symbol)), starts[symbol])
        memory[: len(_marker(symbol))] = 0
        constants.write(memory)
    return code, ALIGNMENT + plan.thread_bytes + plan.arena_bytes
