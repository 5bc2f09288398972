"""Values that a mask can fill in, although calibration may never have set it."""

from __future__ import annotations

import numpy as np

from lowtide.ir import Graph, Node, ops
from lowtide.quantize.calibrate import Statistics
from lowtide.quantize.ranges import EVERYTHING, Bounds, Range
from lowtide.quantize.roles import function_of, is_layer, real_operands, variables


def after_masks(graph: Graph) -> set[Node]:
    """The tensors that a mask's fill may reach: from a `where` up to the next layer."""
    found: set[Node] = set()
    for node in graph.operations:
        if isinstance(node.op, ops.Where) or not (is_layer(node) or found.isdisjoint(node.inputs)):
            found.add(node)
    return found


def _is_idle(node: Node, bounds: dict[Node, Bounds], statistics: Statistics) -> bool:
    """Whether it comes from one input alone, and was zero throughout calibration."""
    source = node
    while len(variables(source)) == 1 and source not in statistics.learned:
        (source,) = variables(source)
    return bounds[node].whole == (0, 0) and not variables(source) and source not in statistics.learned


def idle_mask(node: Node, bounds: dict[Node, Bounds], unseen: dict[Node, Range], statistics: Statistics) -> list[Node]:
    """The tensors of a mask that is added here. It masked nothing in calibration, so its fill could be anything."""
    if function_of(node) not in ("add", "sub") or len(variables(node)) != 2:
        return []
    mask = [x for x in variables(node) if x not in unseen and _is_idle(x, bounds, statistics)]
    if len(mask) != 1:
        return []
    for tensor in mask:
        mask += [source for source in variables(tensor) if bounds[source].whole == (0, 0)]
    return mask


def unseen_range(
    node: Node, bounds: dict[Node, Bounds], unseen: dict[Node, Range], statistics: Statistics
) -> Range | None:
    """Values that the tensor can take although calibration may never have shown them, such as a mask's fill."""
    function, operands = function_of(node), [x for x in real_operands(node) if x.is_constant or x in bounds]
    reaches = [unseen[source] for source in operands if source in unseen]
    if isinstance(node.op, ops.Where):
        reaches += [Range.of(x.data) if x.is_constant else bounds[x].whole for x in operands]
        reaches = [EVERYTHING if np.isnan(reach).any() else reach for reach in reaches]
    elif node.op.selects:
        reaches += [Range.of(source.data) for source in operands if source.is_constant]
    elif function in ("add", "sub"):
        reaches += [Range(-reach.high, -reach.low) for reach in reaches if function == "sub"]
    elif function == "mul" and len(variables(node)) == 1:
        if not reaches and _is_idle(variables(node)[0], bounds, statistics):
            reaches = [Range(-1, 1)]  # a flag that was never set
        factors = next(Range.of(source.data) for source in operands if source.is_constant)
        reaches = [Range.of(np.nan_to_num(np.outer(reach, factors))) for reach in reaches]
    elif not isinstance(node.op, ops.Cast):
        return None
    return Range.hull(reaches) if reaches else None
