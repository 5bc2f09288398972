"""Calls of an Ethos-U. Its tensors lie in one block of scratch memory, at the places that Vela chose."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from lowtide.formats import vela
from lowtide.ir import Node, TensorType, ops
from lowtide.ir.types import UINT8
from lowtide.kernels.place.views import View, dense, weights
from lowtide.micro.plan.stages import NPU_REGION, Npu
from lowtide.micro.plan.tensors import Tensors


@dataclass(frozen=True, eq=False)
class Invocation:
    """`fast_bytes` is the size of the cache, in a memory mode that has one."""

    stream: vela.Stream
    fast_bytes: int
    results: tuple[TensorType, ...]


@dataclass(frozen=True)
class NpuResult(ops.Op):
    name = "npu"
    invocation: Invocation
    index: int

    def infer(self, *inputs: TensorType) -> TensorType:
        return self.invocation.results[self.index]


def _constant(content: bytes | memoryview) -> View:
    return weights([len(content)], UINT8, lambda: np.frombuffer(content, UINT8), region=NPU_REGION)


class NpuCalls:
    """The first call's inputs are computed straight into its scratch memory, and the last one's results are read there.

    Other results are copied out at once, so that only one block is ever in use.
    """

    def __init__(self, tensors: Tensors) -> None:
        self.tensors = tensors
        self._waiting: dict[Invocation, list[Node]] = defaultdict(list)  # each with its results, in order
        for node in tensors.graph.operations:
            if isinstance(node.op, NpuResult):
                self._waiting[node.op.invocation].append(node)
        self._prepare_next()

    def _place(self, node: Node, tensor: vela.StreamTensor) -> View:
        view = dense(node.shape, node.dtype, node.quant)
        return replace(view, buffer=self._scratch.buffer, offset=tensor.offset // tensor.element_size)

    def _prepare_next(self) -> None:
        if not self._waiting:
            return
        invocation, results = next(iter(self._waiting.items()))
        self._scratch = dense([invocation.stream.scratch_size], UINT8)
        for node, tensor in zip(results[0].inputs, invocation.stream.inputs, strict=True):
            if self.tensors.is_only_for(node, results):
                self.tensors.give_home(node, self._place(node, tensor), is_lent=True)

    def place(self, invocation: Invocation) -> None:
        if not (results := self._waiting.pop(invocation, None)):
            return
        tensors, stream = self.tensors, invocation.stream
        for node, tensor in zip(results[0].inputs, stream.inputs, strict=True):
            tensors.deliver(node, self._place(node, tensor))
        tensors.add(
            "npu", Npu(_constant(stream.commands), _constant(stream.weights), invocation.fast_bytes), self._scratch
        )
        for node in results:
            assert isinstance(node.op, NpuResult)
            view = tensors.views[node] = self._place(node, stream.outputs[node.op.index])
            if self._waiting:
                tensors.copy(view, tensors.new(node))
        self._prepare_next()
