"""Deciding where each operation runs: in a target's delegate, or as a stock kernel on the host."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from lowtide.errors import UnsupportedError
from lowtide.ir import Graph, Node, Origin, ops
from lowtide.ir.control import Cond, Control, bodies_of, with_bodies
from lowtide.ir.sections import has_sections
from lowtide.passes.control import without_scans
from lowtide.passes.layout import apply_layout
from lowtide.passes.lower import Check, Refusal, Rewrite, lower
from lowtide.passes.partition import Partition, partition, with_own_outputs
from lowtide.passes.simplify import merge_parallel_convolutions, move_slices_early
from lowtide.report.wording import merged
from lowtide.targets import TARGETS, portable
from lowtide.targets.base import Target
from lowtide.targets.portable.weights import dequantize_when_run, share_transposed_weights

_CONSTANT_COPY = Refusal("a delegate does not return constants", "keep the constant outside the model")
_BRANCH = Refusal("a delegate has no branches", "use torch.where, which computes both sides")
_LOOP = Refusal("only the cpu target runs loops", "compile for cpu, or give the loop a fixed number of steps")
_COUNT = Refusal(
    "a size depends on a tensor's values, which only the cpu target follows",
    "compile for cpu, or return the mask or a fixed number of results",
)


@dataclass(frozen=True)
class Placement:
    target: Target
    graph: Graph  # after the target's rewrites
    partitions: list[Partition]  # each with a graph that is ready to emit
    fallbacks: dict[Node, Refusal]
    rewrites: list[Rewrite]
    branches: dict[Graph, Placement] = field(default_factory=dict)  # those between which the host chooses

    @property
    def delegate_calls(self) -> list[Partition]:
        return [part for placement in self.with_branches() for part in placement.partitions if part.delegated]

    def with_branches(self) -> Iterator[Placement]:
        yield self
        for branch in self.branches.values():
            yield from branch.with_branches()


def runs_on_stock_runtime(target: Target) -> bool:
    return target.name in TARGETS and TARGETS[target.name].runs_on_stock_runtime


def place(graph: Graph, target: Target, rewrites: bool = True) -> Placement:
    """Raises `UnsupportedError`, naming every operation that can run nowhere."""
    if target.has_control_flow:
        return _place(
            with_bodies(graph, lambda body: place(body, target, rewrites).graph), target, target.check, rewrites
        )
    if has_sections(graph):
        _require_none_refused(target, [(count.origin, str(_COUNT)) for count in graph.outputs[0].inputs[1:]])
    placement = _place(without_scans(graph), target, partial(_check_flow, target.check, target.emit is None), rewrites)
    # Lowtide's own runtime hands a whole branch to the stock one, which has none of the other delegates.
    inner = target if runs_on_stock_runtime(target) else portable.target("portable", "float")
    return replace(placement, branches={body: place(body, inner, rewrites) for body in bodies_of(placement.graph)})


def _check_flow(check: Check, is_host: bool, node: Node) -> Refusal | None:
    if isinstance(node.op, Cond):
        return None if is_host else _BRANCH
    return _LOOP if isinstance(node.op, Control) else check(node)


def _place(graph: Graph, target: Target, check: Check, rewrites: bool) -> Placement:
    # Two simplifications wait until now: calibration must see every row, and weights must have their final precision.
    graph = move_slices_early(graph, lambda node: check(node) is None)
    graph = merge_parallel_convolutions(target.prepare(graph) if target.prepare else graph)
    rules = target.rules if rewrites or not target.emit else ()
    lower_by = partial(lower, with_own_outputs(graph), lambda n: None if target.leaves_to_host(n) else check(n))
    lowered = lower_by(rules)
    graph, refused, applied = with_own_outputs(lowered.graph), dict(lowered.refused), list(lowered.rewrites)
    if refused and target.rules and not rules:
        unhelped = {node.origin for node in lower_by(target.rules).refused}
        for node in (node for node in refused if node.origin not in unhelped):
            refused[node] = replace(refused[node], remedy=f"{refused[node].remedy}, or allow rewrites")
    if not target.falls_back:
        _require_none_refused(target, [(node.origin, str(refusal)) for node, refusal in refused.items()])
        ready = _finished(graph, target)
        whole = Partition(ready, target.emit is not None, graph.inputs, graph.outputs, tuple(graph.operations))
        return Placement(target, graph, [whole], {}, applied)

    refused |= {node: reason for node in graph.operations if (reason := target.leaves_to_host(node))}
    for node in graph.outputs:
        if isinstance(node.op, ops.Reshape) and node.inputs[0].is_constant:
            refused[node] = _CONSTANT_COPY
        elif node not in lowered.graph.users and (refusal := check(node)):  # a copy that a rewrite called for
            refused[node] = refusal
    reasons = {node.origin: refusal for node, refusal in refused.items()}
    partitions, hopeless = [], []
    for part in partition(graph, refused):
        if part.delegated:
            partitions += _delegate_calls(graph, part, target)
        else:
            on_host = lower(
                part.graph, partial(_check_flow, portable.check, True), (dequantize_when_run, *portable.RULES)
            )
            hopeless += [(n.origin, _both(reasons[n.origin], why)) for n, why in on_host.refused.items()]
            applied += on_host.rewrites
            partitions.append(replace(part, graph=with_own_outputs(share_transposed_weights(on_host.graph))))
    _require_none_refused(target, hopeless)
    fallbacks = {node: refusal for node, refusal in refused.items() if not _is_boundary_conversion(graph, node)}
    return Placement(target, graph, partitions, fallbacks, applied)


def _finished(graph: Graph, target: Target) -> Graph:
    laid_out = apply_layout(graph, target.layout) if target.layout else graph
    return with_own_outputs(target.finish(laid_out) if target.finish else laid_out)


def _delegate_calls(graph: Graph, part: Partition, target: Target) -> list[Partition]:
    """The partition ready to emit, in several if one call cannot take it."""
    ready = _finished(part.graph, target)
    middle = len(part.members) // 2
    if not middle or target.fits(ready):
        return [replace(part, graph=ready)]
    calls = []
    for members in (part.members[:middle], part.members[middle:]):
        (half,) = (piece for piece in partition(graph, set(graph.operations).difference(members)) if piece.delegated)
        calls += _delegate_calls(graph, half, target)
    return calls


def _is_boundary_conversion(graph: Graph, node: Node) -> bool:
    """Quantizing an input or widening an output is the host's part of a delegate call, and no fallback."""
    if not isinstance(node.op, ops.Cast):
        return False
    source, result = node, node
    while isinstance(source.op, ops.Cast):
        (source,) = source.inputs
    while len(users := graph.users[result]) == 1 and isinstance(users[0].op, ops.Cast):
        (result,) = users
    return isinstance(source.op, ops.Input) or result in graph.outputs


def _both(on_target: Refusal, on_host: Refusal) -> str:
    if on_target == on_host:
        return str(on_target)
    return f"{on_target}. It cannot fall back to the host either: {on_host}"


def _require_none_refused(target: Target, problems: list[tuple[Origin, str]]) -> None:
    layers: dict[str, list[str]] = defaultdict(list)
    for origin, reason in problems:
        layers[reason].append(str(origin))
    lines = [line for reason, alike in layers.items() for line in (*(f"  {x}" for x in merged(alike)), f"    {reason}")]
    if lines:
        raise UnsupportedError("\n".join([f"the model has operations unsupported on target {target.name}:", *lines]))
