"""What a target is: a value that says what it runs, how to get round the rest, and how to write its payload."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from lowtide.ir.dims import Dim
from lowtide.ir.graph import Graph, Kept, Node, Origin
from lowtide.ir.pieces import Tail
from lowtide.ir.rewrite import Rule
from lowtide.ir.text import op_label
from lowtide.passes.layout import Layout
from lowtide.passes.lower import Check, Refusal
from lowtide.quantize.options import Constraints

__all__ = ["Check", "Layout", "Payload", "Refusal", "Target", "lacks"]


def lacks(subject: str, node: Node) -> Refusal:
    """The refusal of an operator that a target does not have at all."""
    return Refusal(f"{subject} has no {op_label(node.op)} operator", "express the layer with other operators")


@dataclass(frozen=True)
class Payload:
    """One compiled partition."""

    backend: str  # the name that the ExecuTorch runtime looks up, such as "XnnpackBackend"
    data: bytes | bytearray | Graph | Tail  # the compiler encodes graphs, so that methods share their constants
    specs: Mapping[str, bytes] = field(default_factory=dict)  # compile specs
    named_data: Mapping[str, np.ndarray] = field(default_factory=dict)  # constants that the payload refers to by key
    constants: Sequence[Node] = ()  # constants that the call takes as arguments, between its inputs and its outputs
    estimates: Mapping[str, int] = field(default_factory=dict)  # such as "cycles" and "sram_bytes", for the report
    takes_scalars: bool = True  # otherwise it is handed each scalar as a vector of one
    resizes_outputs: bool = True  # otherwise the program gives dynamic outputs their sizes before the call
    sizes: Sequence[Dim] = ()  # dynamic sizes that the call takes after its constants, each as an int64 vector of one
    order: Sequence[int] = ()  # if the call takes its arguments in another order, the usual place of each
    steps: Sequence[tuple[Origin, int, int]] = ()  # for each step of an NPU: its layer, cycles and bytes of SRAM in use

    @property
    def size(self) -> int:
        assert not isinstance(self.data, Graph)
        return len(self.data)


@dataclass(frozen=True)
class Target:
    """Where a model runs. A partition goes through `check` and `rules`, then `layout`, `finish` and `emit`.

    A target's package has a function `target(name, precision, **options)` that builds this value.
    """

    name: str

    check: Check
    """Nothing for an operation that `emit` can write once it is laid out, otherwise the reason."""

    emit: Callable[[Graph, int], Payload] | None
    """Compiles a partition, given its number. Each of its outputs is an operation of its own. None: no delegate."""

    rules: Sequence[Rule] = ()
    """Tried in order on the nodes that `check` refuses, unless the user turns rewrites off."""

    layout: Layout | None = None
    """The axis order in which a node must have its operands, or None for a node that takes any."""

    finish: Callable[[Graph], Graph] | None = None
    """The target's own passes over a partition that is laid out. They keep its input and output types."""

    constraints: Constraints = field(default_factory=Constraints)
    """What the quantizer must respect."""

    prepare: Callable[[Graph], Graph] | None = None
    """The target's own passes over the whole graph, after quantizing and before `check`."""

    fits: Callable[[Graph], bool] = lambda graph: True
    """Whether one delegate call can take a finished partition. Otherwise its halves are tried."""

    leaves_to_host: Check = lambda node: None
    """The reason why the host makes a conversion that rules may use all the same, such as widening indices."""

    dynamic: bool = False
    """Whether a model may have dynamic dimensions at all. `check` judges each node's."""

    takes_empty: bool = False
    """Whether a dynamic dimension may be 0."""

    falls_back: bool = True
    """Whether a refused node may run as a stock kernel. Otherwise it is an error, and `emit` gets the whole graph."""

    has_control_flow: bool = False
    """Whether `emit` takes branches, loops and sizes that depend on values. Otherwise the host runs the branches."""

    kept: Kept = field(default_factory=dict)
    """ATen operators that it would rather have whole, by name. Each has a test of the call, as a foreign node."""

    note: str = ""
    """What the report should say about every program."""
