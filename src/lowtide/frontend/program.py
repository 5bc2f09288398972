"""An `ExportedProgram` as a graph and a signature."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from lowtide.errors import UnsupportedError
from lowtide.frontend.aliasing import Tensor
from lowtide.frontend.interpreter import Interpreter
from lowtide.frontend.sizes import Sizes, as_tensor
from lowtide.frontend.tensors import to_numpy
from lowtide.ir import Graph, Node, build
from lowtide.ir.dims import Symbolic
from lowtide.ir.signature import TENSOR, Signature, Tree

_PLAIN = (bool, int, float, str, type(None))


class Imported(NamedTuple):
    graph: Graph
    signature: Signature


def import_program(exported: ExportedProgram) -> Imported:
    """The graph's constants are read-only views of the program's weights: serialize the graph to keep them."""
    sizes = Sizes(exported.range_constraints)
    parameters, arguments = _parameters(exported, sizes)
    inputs = tuple(argument.node for argument in arguments if isinstance(argument, Tensor))
    interpreter = Interpreter(sizes)
    results = interpreter.run(exported.graph_module, list(_placeholder_values(exported, iter(arguments))))
    _refuse_unsupported(interpreter)
    leaves = list(_user_outputs(exported, results))
    result = _tree(exported.call_spec.out_spec, iter(leaves))
    if result[0] == "list":
        result[0] = "tuple"
    outputs = tuple(leaf for leaf in leaves if isinstance(leaf, Node))
    if not outputs:
        raise UnsupportedError("the model returns no tensor")
    return Imported(Graph(inputs, outputs), Signature(parameters, result))


def _parameters(exported: ExportedProgram, sizes: Sizes) -> tuple[dict[str, Tree], list[Any]]:
    """The tree of each parameter of `forward`, and the value of each leaf."""
    placeholders = {node.name: node for node in exported.graph.find_nodes(op="placeholder")}
    specs = [spec.arg for spec in exported.graph_signature.input_specs if spec.kind == InputKind.USER_INPUT]
    examples = [spec.value if hasattr(spec, "value") else placeholders[spec.name].meta["val"] for spec in specs]

    positional, keywords = exported.call_spec.in_spec.children()
    declared = exported.module_call_graph[0].signature.forward_arg_names or []
    names = [*declared, *(f"input_{index}" for index in range(len(declared), positional.num_children))]
    names = names[: positional.num_children] + keywords.context
    leaves = iter(examples)
    trees = [_tree(spec, leaves) for spec in positional.children() + keywords.children()]
    parameters = dict(zip(names, trees, strict=True))

    labels = iter(Signature(parameters, TENSOR).input_names)
    return parameters, [
        _input(next(labels), example, sizes) if isinstance(example, torch.Tensor) else example for example in examples
    ]


def _input(label: str, example: torch.Tensor, sizes: Sizes) -> Tensor:
    if example.dtype == torch.float64:
        raise UnsupportedError(
            f"input {label!r} is float64, which no target computes in. Convert the model and its example inputs with "
            ".float()"
        )
    sizes.declare(label, example)
    return Tensor(build.placeholder(label, sizes.type(example)))


def _placeholder_values(exported: ExportedProgram, arguments: Iterator[Any]) -> Iterator[Any]:
    stored = {**exported.state_dict, **exported.constants}
    for spec in exported.graph_signature.input_specs:
        if spec.kind == InputKind.USER_INPUT:
            yield next(arguments)
            continue
        weight = stored.get(spec.target)
        if not isinstance(weight, torch.Tensor):
            raise UnsupportedError(f"the model holds {spec.target or spec.arg.name!r}, which is not a tensor")
        if weight.is_meta:
            raise UnsupportedError(f"{spec.target!r} is on the meta device and has no values: load the weights first")
        yield Tensor(build.constant(to_numpy(weight)), state=spec.target)


def _user_outputs(exported: ExportedProgram, results: list[Any]) -> Iterator[Any]:
    for spec, result in zip(exported.graph_signature.output_specs, results, strict=True):
        if spec.kind == OutputKind.USER_OUTPUT:
            yield (
                result.read()
                if isinstance(result, Tensor)
                else as_tensor(result)
                if isinstance(result, Symbolic)
                else result
            )
        elif spec.kind != OutputKind.USER_INPUT_MUTATION:
            raise UnsupportedError(
                f"the model changes {spec.target!r}, and a compiled program keeps no state between calls. "
                "If it is in training mode, call model.eval() before exporting it"
            )


def _tree(spec: Any, leaves: Iterator[Any]) -> Tree:
    if spec.is_leaf():
        leaf = next(leaves)
        if isinstance(leaf, torch.Tensor | Node):
            return TENSOR
        if not isinstance(leaf, _PLAIN):
            raise UnsupportedError(f"the model takes or returns a {type(leaf).__name__}: use a tensor instead")
        return ["value", leaf]
    children = [_tree(child, leaves) for child in spec.children()]
    if issubclass(spec.type, dict) if isinstance(spec.type, type) else False:
        return ["dict", [[key, child] for key, child in zip(spec.context, children, strict=True)]]
    return ["list" if spec.type is list else "tuple", children]


def _refuse_unsupported(interpreter: Interpreter) -> None:
    if not interpreter.refused:
        return
    lines = [f"  {origin}: {reason}" for origin, reason in interpreter.refused]
    lines += [f"  {origin}: it can run only as a stock ExecuTorch kernel" for origin in interpreter.foreign]
    raise UnsupportedError("\n".join(["the model has operators that cannot be compiled:", *dict.fromkeys(lines)]))
