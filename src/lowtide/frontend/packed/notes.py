"""Ops that say what a tensor is, and keep it from being folded. `pack_layers` uses them and removes them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from lowtide.ir import Node, TensorType, ops
from lowtide.ir.blocks import BlockMatrix

Kind: TypeAlias = Literal["integers", "chosen", "steps", "rounded", "product"]


@dataclass(frozen=True)
class Note(ops.Op):
    """Its first input, which is one of these:

    - `integers`: a constant matrix of int8 weights.
    - `chosen`: a scale or a zero point that was chosen for the second input.
    - `steps`: the second input, quantized to 8 bits with those.
    - `rounded`: the real values of such steps.
    - `product`: the product of the second and the third input, which are integers.
    """

    name = "note"

    kind: Kind

    def infer(self, value: TensorType, *about: TensorType) -> TensorType:
        return value


@dataclass(frozen=True, eq=False)
class Weights(ops.Op):
    """The real values of a quantized tensor, which are a matrix or else a constant. A subclass has `inner` tensors."""

    name = "weights"

    values: BlockMatrix | Node
    type: TensorType
    inner: Mapping[str, Node] = field(default_factory=dict)

    def infer(self) -> TensorType:
        return self.type


def noted(kind: Kind, value: Node, *about: Node) -> Node:
    return Node(Note(kind), [value, *about])


def behind(x: Node) -> Node:
    """The node whose values `x` has in another shape or dtype."""
    while isinstance(x.op, ops.Cast | ops.Reshape):
        x = x.inputs[0]
    return x


def note_behind(x: object, kind: Kind) -> Node | None:
    return source if isinstance(x, Node) and (source := behind(x)).op == Note(kind) else None


def unnoted(x: Any) -> Any:
    """The constant, if `x` is a matrix of weights."""
    return x.inputs[0] if isinstance(x, Node) and x.op == Note("integers") else x
