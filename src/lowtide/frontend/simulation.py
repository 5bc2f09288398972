"""Runs a graph, float or quantized, on PyTorch's kernels, which are quick for any size and have gradients."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch

from lowtide.frontend.backward import propagate
from lowtide.frontend.foreign import evaluable
from lowtide.frontend.torch_ops import differentiable
from lowtide.ir import Graph, Node, ops
from lowtide.ir.evaluate import real_values
from lowtide.ir.rewrite import bound
from lowtide.ir.sizes import sizes_of
from lowtide.ir.types import FLOAT32
from lowtide.quantize.calibrate import Observer
from lowtide.quantize.heap import release_freed_memory

Value: TypeAlias = torch.Tensor | np.ndarray  # a tensor if its real values are float32

_MANY_WEIGHTS = 1 << 19


class Simulation:
    """A quantized tensor is held as the real numbers that it stands for."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._uses = Counter(source for node in graph.nodes for source in node.inputs) + Counter(graph.outputs)

    def run(self, arrays: Sequence[np.ndarray], observe: Observer | None = None) -> list[np.ndarray]:
        """`observe` sees each float32 tensor that is not a constant."""

        def visit(node: Node, exact: list[torch.Tensor]) -> list[torch.Tensor]:
            value = _rounded(node, exact[0])
            if observe and not node.is_constant:
                observe(node, value.numpy())
            return [value]

        with _plain_modes():
            return [_as_array(value) for (value,) in self._walk([arrays], visit)]

    def run_together(
        self, calls: Sequence[Sequence[np.ndarray]], shift: Callable[[Node, list[np.ndarray]], np.ndarray | None]
    ) -> None:
        """`shift` sees each computed tensor in every call before it is rounded, and may give something to add to it."""

        def visit(node: Node, exact: list[torch.Tensor]) -> list[torch.Tensor]:
            addend = shift(node, [value.numpy() for value in exact]) if node.inputs else None
            for at, value in enumerate(exact):  # one at a time, so that the calls' tensors are not held twice
                exact[at] = _rounded(node, value if addend is None else value + torch.from_numpy(addend))
            return exact

        with _plain_modes():
            self._walk(calls, visit)

    def differentiate(
        self,
        arrays: Sequence[np.ndarray],
        watched: Container[Node],
        seed: Callable[[Node, np.ndarray], np.ndarray | None],
        observe: Callable[[Node, np.ndarray, np.ndarray], None],
    ) -> None:
        """`seed` sees each watched tensor, and may give a gradient to start from.

        `observe` then sees the tensor as it was before rounding, or a constant as it is stored, and its gradient.
        Rounding passes a gradient on, and saturating does not.
        """
        seeds: list[tuple[torch.Tensor, torch.Tensor]] = []
        hooks: dict[Any, Callable[[torch.Tensor], torch.Tensor]] = {}

        weights = _Weights()

        def report(node: Node, values: np.ndarray, gradient: torch.Tensor) -> torch.Tensor:
            if not gradient.sum().isfinite():  # a root's slope at zero, or a mask's infinity
                gradient = gradient.nan_to_num(0, 0, 0)
            observe(node, values, gradient.numpy())
            return gradient

        def visit(node: Node, exact: list[torch.Tensor]) -> list[torch.Tensor]:
            value = _rounded(node, exact[0])
            if node not in watched:
                return [value]
            if node.is_constant and node.quant:
                hooks[weights.track(node, value)] = partial(report, node, node.data)
                return [value]
            value = (value if value.requires_grad else value.detach().requires_grad_()).view_as(value)
            hooks[value.grad_fn] = partial(report, node, _as_array(exact[0]))
            if (gradient := seed(node, _as_array(value))) is not None:
                seeds.append((value, torch.from_numpy(gradient)))
            return [value]

        with _plain_modes(), torch.autograd.graph.saved_tensors_hooks(weights.pack, weights.unpack):
            self._walk([arrays], visit)
            propagate(seeds, hooks)

    def _walk(
        self, calls: Sequence[Sequence[np.ndarray]], visit: Callable[[Node, list[Any]], list[Any]]
    ) -> list[list[Value]]:
        """One node at a time, for all the calls."""
        given = dict(zip(self.graph.inputs, zip(*calls, strict=True), strict=True))
        sizes = [sizes_of(self.graph, arrays) for arrays in calls]
        values: dict[Node, list[Value]] = {}
        waiting = self._uses.copy()
        for node in self.graph.nodes:
            if node.is_constant:
                own = [_stored_value(node, node.data)] * len(calls)
            elif node in given:
                own = [_stored_value(node, array) for array in given[node]]
            else:
                own = [_computed_value(node, [values[x][at] for x in node.inputs], it) for at, it in enumerate(sizes)]
            values[node] = visit(node, own) if isinstance(own[0], torch.Tensor) else own
            for source in node.inputs:
                waiting[source] -= 1
                if not waiting[source]:
                    del values[source]
        return [values[node] for node in self.graph.outputs]


class _Weights:
    """Quantized constants, which a backward pass dequantizes again, so that their floats are never all held."""

    def __init__(self) -> None:
        self._nodes: dict[Any, Node] = {}

    def track(self, node: Node, value: torch.Tensor) -> Any:
        """Gives the value a `grad_fn` that does not refer to it."""
        _release_before(node)
        self._nodes[value.add_(torch.zeros((), requires_grad=True)).grad_fn] = node
        return value.grad_fn

    def pack(self, tensor: torch.Tensor) -> Any:
        node = self._nodes.get((tensor if tensor._base is None else tensor._base).grad_fn)
        return (node, tensor.shape, tensor.stride(), tensor.storage_offset()) if node else tensor.detach()

    def unpack(self, packed: Any) -> Any:
        if isinstance(packed, torch.Tensor):
            return packed
        node, *view = packed
        _release_before(node)
        return torch.as_tensor(_stored_value(node, node.data)).as_strided(*view)


def _release_before(weights: Node) -> None:
    """The activations that a backward pass keeps would otherwise pin the pages of every layer's float weights."""
    if weights.data.size >= _MANY_WEIGHTS:
        release_freed_memory()


@contextmanager
def _plain_modes() -> Iterator[None]:
    """Whatever the caller has switched on."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        np.errstate(all="ignore"),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        yield


def _as_array(value: Value) -> np.ndarray:
    return value.detach().numpy() if isinstance(value, torch.Tensor) else value


def _shared(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array.copy() if min(array.strides, default=0) < 0 else array)


def _stored_value(node: Node, stored: np.ndarray) -> Value:
    if node.quant:
        steps = _shared(stored).float().sub_(node.quant.zero_point)
        return steps.mul_(_shared(node.quant.scale_array(node.rank)))
    return _shared(stored) if node.dtype == FLOAT32 else stored


def _computed_value(node: Node, operands: list[Value], sizes: dict[str, int]) -> Value:
    op = bound(node.op, sizes) if sizes else node.op
    is_float32 = node.type.real.dtype == FLOAT32
    result = differentiable(op, operands) if is_float32 else None
    if result is None:
        pairs = zip(map(_as_array, operands), node.inputs, strict=True)
        array = np.asarray(evaluable(op).evaluate(*(real_values(values, x.type.real) for values, x in pairs)))
        if not is_float32:
            return array.astype(node.dtype, copy=False)
        result = torch.from_numpy(np.array(array, FLOAT32))
    return result


def _rounded(node: Node, real: torch.Tensor) -> torch.Tensor:
    is_moved = isinstance(node.op, ops.Reshape | ops.Transpose | ops.Slice) and node.quant == node.inputs[0].quant
    if not node.quant or not node.inputs or is_moved:
        return real
    scale = node.quant.scale
    result = real.clamp(*((limit - node.quant.zero_point) * scale for limit in node.quant.limits))
    result.detach().div_(scale).round_().nan_to_num_().mul_(scale)
    return result
