"""Evaluates graphs that have foreign operators, which only PyTorch can compute while compiling."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import torch

from lowtide.frontend.tensors import TORCH_DTYPES, to_numpy, to_torch
from lowtide.ir import Graph, Node, ops
from lowtide.ir.control import throughout
from lowtide.ir.evaluate import evaluate
from lowtide.ir.rewrite import specialize, transform
from lowtide.ir.sections import has_sections, in_sections
from lowtide.ir.sizes import bind_sizes


class _InTorch(ops.Foreign):
    def evaluate(self, *inputs: np.ndarray) -> np.ndarray:
        def decoded(value: Any) -> Any:
            match value:
                case ops.Operand(position):
                    return to_torch(inputs[position])
                case tuple():
                    return list(map(decoded, value))
                case np.dtype():
                    return TORCH_DTYPES[value]
            return value

        target: Any = reduce(getattr, self.operator.split("."), torch.ops)
        pairs = list(zip(target._schema.arguments, map(decoded, self.arguments), strict=True))
        args = [value for argument, value in pairs if not argument.kwarg_only]
        results = target(*args, **{argument.name: value for argument, value in pairs if argument.kwarg_only})
        return to_numpy(results if isinstance(results, torch.Tensor) else results[self.index])


def evaluable(op: ops.Op) -> ops.Op:
    """The same op, with an `evaluate` that works."""
    return _InTorch(op.operator, op.arguments, op.results, op.index) if isinstance(op, ops.Foreign) else op


def _evaluable_graph(graph: Graph) -> Graph:
    def rebuild(node: Node, inputs: list[Node]) -> Node:
        return Node(evaluable(node.op), inputs) if isinstance(node.op, ops.Foreign) else node.with_inputs(inputs)

    return throughout(graph, lambda part: transform(part, rebuild))


def torch_runner(graph: Graph) -> Callable[..., list[np.ndarray]]:
    """Runs the graph on the NumPy evaluator, and its foreign operators in PyTorch."""
    if has_sections(graph):
        return in_sections(graph, lambda section, _: torch_runner(section))
    runnable = _evaluable_graph(graph)

    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        sizes = bind_sizes(graph.inputs, [array.shape for array in arrays])
        return evaluate(specialize(runnable, sizes) if sizes else runnable, arrays)

    return run
