"""Immutable SSA nodes, and the graph that orders them."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np

from lowtide.ir.dims import Shape, Symbol, symbols_of, upper_bound
from lowtide.ir.ops import Constant, Input, Op
from lowtide.ir.types import FLOAT32, INTEGERS, DType, Quant, TensorType


@dataclass(frozen=True)
class Origin:
    """The part of the user's model that a node came from."""

    operator: str = ""  # "aten.avg_pool2d.default"
    module: str = ""  # "features.3.pool"
    source: str = ""  # "model.py:42"
    label: str = ""  # the node's name in the exported graph, which tells apart two calls on one line

    def __str__(self) -> str:
        parts = [self.operator, self.module and f"in {self.module}", self.source and f"at {self.source}"]
        return " ".join(part for part in parts if part) or "an inserted operation"


_origin: ContextVar[Origin | None] = ContextVar("origin", default=None)


@contextmanager
def originating(origin: Origin) -> Iterator[None]:
    """Give this origin to the nodes built inside."""
    token = _origin.set(origin)
    try:
        yield
    finally:
        _origin.reset(token)


class Node:
    """One operator applied to other nodes. Its type is inferred here, once.

    `quant` quantizes a float32 result. Without it, an op that only selects elements keeps its first input's
    quantization, and any other gives real numbers.
    """

    __slots__ = ("inputs", "op", "origin", "type")

    def __init__(
        self, op: Op, inputs: Sequence[Node] = (), quant: Quant | None = None, origin: Origin | None = None
    ) -> None:
        self.op = op
        self.inputs = tuple(inputs)
        self.origin = origin or _origin.get() or Origin()
        self.type: TensorType = op.infer(*(node.type.real for node in self.inputs))
        op.require(all(upper_bound(dim) >= 0 for dim in self.type.shape), "{} has a negative size", self.type)
        if quant is None and op.selects and (inherited := self.inputs[0].type.quant) and inherited.axis is None:
            quant = inherited
        if quant:
            self._check_quant(quant)
            self.type = TensorType(self.type.shape, quant.dtype, quant)

    def _check_quant(self, quant: Quant) -> None:
        holds = quant.dtype if isinstance(self.op, Constant | Input) else FLOAT32
        self.op.require(quant.dtype in INTEGERS and self.dtype == holds, "cannot quantize {}", self.type)
        length = 1 if quant.axis is None else dict(enumerate(self.shape)).get(quant.axis)
        valid = length == len(quant.scales) and 0 < min(quant.scales) <= max(quant.scales) < np.inf
        low, high = quant.limits
        self.op.require(valid and low <= quant.zero_point <= high, "the quantization does not suit {}", self.type)

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def quant(self) -> Quant | None:
        return self.type.quant

    @property
    def is_constant(self) -> bool:
        return isinstance(self.op, Constant)

    @property
    def data(self) -> np.ndarray:
        """A constant's stored values."""
        assert isinstance(self.op, Constant)
        return self.op.data

    def with_inputs(self, inputs: Sequence[Node]) -> Node:
        """This node, reading other nodes."""
        return self if tuple(inputs) == self.inputs else Node(self.op, inputs, self.quant, self.origin)

    def __repr__(self) -> str:
        return f"<{self.op.name} {self.type}>"


Kept: TypeAlias = Mapping[str, Callable[[Node], bool]]  # which calls of these ATen operators stay foreign


def topological(outputs: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """The nodes that `outputs` need, each after its inputs. The walk does not enter `known` nodes."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(node, False) for node in reversed(list(outputs))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            order.append(node)
        elif node not in seen and node not in known:
            seen.add(node)
            stack.append((node, True))
            stack.extend((source, False) for source in reversed(node.inputs))
    return order


@dataclass(frozen=True, eq=False)
class Graph:
    """A pure function. Each of its last `state_pairs` outputs is the next value of the input as far from the end.

    The caller has no more use for such an input, so the output may be written over it.
    """

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    state_pairs: int = 0

    @property
    def results(self) -> tuple[Node, ...]:
        """The outputs that are not state."""
        return self.outputs[: len(self.outputs) - self.state_pairs]

    @property
    def state(self) -> list[tuple[Node, Node]]:
        """Each input that is updated, with its next value."""
        return [(self.inputs[at], self.outputs[at]) for at in range(-self.state_pairs, 0)]

    @cached_property
    def nodes(self) -> list[Node]:
        """The inputs, then every node that an output needs, each after its own inputs."""
        return topological([*self.inputs, *self.outputs])

    @cached_property
    def operations(self) -> list[Node]:
        """The nodes that are neither inputs nor constants."""
        return [node for node in self.nodes if not isinstance(node.op, Input | Constant)]

    @cached_property
    def users(self) -> dict[Node, list[Node]]:
        """Each node's distinct readers, in order. Being an output does not count."""
        users: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for source in dict.fromkeys(node.inputs):
                users[source].append(node)
        return users

    @cached_property
    def symbols(self) -> list[Symbol]:
        return list(dict.fromkeys(s for node in self.inputs for dim in node.shape for s in symbols_of(dim)))
