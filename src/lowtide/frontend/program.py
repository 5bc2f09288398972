"""An `ExportedProgram` as a graph and a signature."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from lowtide.errors import UnsupportedError
from lowtide.frontend.aliasing import MutableTensor
from lowtide.frontend.aten.complex_table import with_complex_results
from lowtide.frontend.buffers import Holdings
from lowtide.frontend.interpreter import Interpreter
from lowtide.frontend.items import Item, as_node
from lowtide.frontend.nesting import tree_of
from lowtide.frontend.pt2e import fold_quantization
from lowtide.frontend.quiet import quietly
from lowtide.frontend.sizes import Sizes
from lowtide.frontend.symbols import allow_empty, declare_symbols
from lowtide.ir import Graph, Node, build, ops
from lowtide.ir.control import all_nodes
from lowtide.ir.dims import Symbol, Symbolic, symbols_of, upper_bound
from lowtide.ir.graph import Kept
from lowtide.ir.sections import Bind
from lowtide.ir.signature import TENSOR, Signature, Tree


class Imported(NamedTuple):
    graph: Graph
    signature: Signature


def import_method(
    exported: ExportedProgram, state: set[str], kept: Kept, takes_empty: bool
) -> tuple[Imported, set[str]]:
    """Also gives the buffers that the program writes. The graph is right only if those are in `state`.

    Despite `takes_empty`, a size starts at 1 if a window slides along it, or if the import needs that.
    """
    labelled = labelled_inputs(exported)
    symbols = declare_symbols(exported, labelled)
    empty = allow_empty(exported, labelled, symbols) if takes_empty else set()
    while empty:
        widened = {it: Symbol(str(symbols.dims[it]), 0, upper_bound(symbols.dims[it])) for it in empty}
        try:
            imported, written = _import(exported, state, kept, Sizes(symbols.dims | widened, exported))
        except UnsupportedError:
            break
        windowed = _windowed_symbols(imported.graph)
        if windowed.isdisjoint(widened.values()):
            return imported, written
        empty = {it for it in empty if widened[it] not in windowed}
    return _import(exported, state, kept, Sizes(symbols.dims, exported))


def _windowed_symbols(graph: Graph) -> set[Symbol]:
    return {
        it
        for node in all_nodes(graph)
        for axis in _windowed_axes(node.op)
        for it in symbols_of(node.inputs[0].shape[axis])
    }


def _windowed_axes(op: ops.Op) -> Sequence[int]:
    if isinstance(op, ops.Conv):
        return op.spatial_axes
    return op.axes if isinstance(op, ops.Pool | ops.PoolIndices | ops.Resize) else ()


def _import(exported: ExportedProgram, state: set[str], kept: Kept, sizes: Sizes) -> tuple[Imported, set[str]]:
    examples = traced_arguments(exported)
    parameters = _parameters(exported, examples)
    labelled = labelled_inputs(exported)
    inputs = tuple(_input(label, example, sizes) for label, example in labelled.items())

    nodes = iter(inputs)
    arguments = (MutableTensor(next(nodes)) if isinstance(example, torch.Tensor) else example for example in examples)
    interpreter = Interpreter(sizes, kept)
    with quietly():
        holdings = Holdings(exported, state)
        values = [
            next(arguments) if spec.kind == InputKind.USER_INPUT else holdings.tensors[spec.target]
            for spec in exported.graph_signature.input_specs
        ]
        results = interpreter.run(exported.graph_module, values)
        _refuse_unsupported(interpreter)
        leaves = _finish(exported, results, holdings)
        written = holdings.written()
        held = sorted(holdings.state(), key=lambda it: it.tensor.is_written)

    outputs = [leaf for leaf in leaves if isinstance(leaf, Node)] + [it.last for it in held if it.tensor.is_written]
    if sizes.counts:
        bound, counts = zip(*sizes.counts, strict=True)
        outputs = [Node(Bind(bound), [node, *counts], origin=counts[0].origin) for node in outputs]
    graph = fold_quantization(Graph((*inputs, *(it.first for it in held)), tuple(outputs)))
    kind, *content = tree_of(exported.call_spec.out_spec, with_complex_results(exported, leaves))
    signature = Signature(parameters, ["tuple" if kind == "list" else kind, *content], tuple(it.tensor for it in held))
    return Imported(graph, signature), written


def labelled_inputs(exported: ExportedProgram) -> dict[str, torch.Tensor]:
    """A fake tensor for each input, by the name that the compiled program gives it."""
    examples = traced_arguments(exported)
    tensors = [example for example in examples if isinstance(example, torch.Tensor)]
    return dict(zip(Signature(_parameters(exported, examples), TENSOR).input_names, tensors, strict=True))


def traced_arguments(exported: ExportedProgram) -> list[Any]:
    """The flat arguments: a fake tensor, or the value that the export fixed."""
    placeholders = {node.name: node for node in exported.graph.find_nodes(op="placeholder")}
    specs = [spec.arg for spec in exported.graph_signature.input_specs if spec.kind == InputKind.USER_INPUT]
    return [spec.value if hasattr(spec, "value") else placeholders[spec.name].meta["val"] for spec in specs]


def _parameters(exported: ExportedProgram, examples: list[Any]) -> dict[str, Tree]:
    positional, keywords = exported.call_spec.in_spec.children()
    declared = exported.module_call_graph[0].signature.forward_arg_names or []
    names = [*declared, *(f"input_{index}" for index in range(len(declared), positional.num_children))]
    leaves = iter(examples)
    trees = [tree_of(spec, leaves) for spec in positional.children() + keywords.children()]
    return dict(zip(names[: positional.num_children] + keywords.context, trees, strict=True))


def _input(label: str, example: torch.Tensor, sizes: Sizes) -> Node:
    if example.dtype == torch.float64:
        raise UnsupportedError(
            f"input {label!r} is float64, which is not supported: convert the model and its inputs with .float()"
        )
    return build.placeholder(label, sizes.type(example))


def _finish(exported: ExportedProgram, results: list[Any], holdings: Holdings) -> list[Any]:
    """The user's results. The others are what the program assigns to the tensors that it holds."""
    values = [result.read() if isinstance(result, MutableTensor) else result for result in results]
    leaves = []
    for spec, value in zip(exported.graph_signature.output_specs, values, strict=True):
        if spec.kind == OutputKind.USER_OUTPUT:
            leaves.append(as_node(value) if isinstance(value, Symbolic | Item) else value)
        elif spec.target in holdings.tensors and spec.kind != OutputKind.USER_INPUT_MUTATION:
            holdings.tensors[spec.target].write(value)
        elif spec.kind != OutputKind.USER_INPUT_MUTATION:
            raise UnsupportedError(f"the model has a result of the kind {spec.kind.name}: export it for inference")
    return leaves


def _refuse_unsupported(interpreter: Interpreter) -> None:
    if not interpreter.refused:
        return
    lines = [f"  {origin}: {reason}" for origin, reason in interpreter.refused]
    lines += [f"  {origin}: it can run only as a stock ExecuTorch kernel" for origin in interpreter.foreign]
    raise UnsupportedError("\n".join(["the model has unsupported operators:", *dict.fromkeys(lines)]))
