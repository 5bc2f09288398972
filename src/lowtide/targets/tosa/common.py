"""What the targets that consume TOSA share."""

from __future__ import annotations

import bisect
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeAlias

from lowtide.errors import LowtideError, VendorError
from lowtide.files import write_atomically
from lowtide.ir import Graph, Node, ops
from lowtide.ir.rewrite import Rule
from lowtide.passes import decompose
from lowtide.passes.frames import convert_pixels_first
from lowtide.passes.long_sums import stage_long_sums
from lowtide.passes.lower import lower
from lowtide.passes.partition import with_own_outputs
from lowtide.passes.pooling import pooling_rules
from lowtide.passes.precision import in_float32
from lowtide.quantize import Constraints
from lowtide.targets.base import Payload, Target
from lowtide.targets.tosa.emit import emit_graph
from lowtide.targets.tosa.guards import guard_extremes, guard_operators
from lowtide.targets.tosa.indices import host_conversion, indices_in_32_bits
from lowtide.targets.tosa.movement import MAX_CONCAT
from lowtide.targets.tosa.roots import widen_sums_of_powers
from lowtide.targets.tosa.support import Support
from lowtide.targets.tosa.tensors import MAX_RANK

Folder: TypeAlias = str | os.PathLike[str] | None
Keep: TypeAlias = Callable[[str, bytes | bytearray], None]
"""Is offered each intermediate file, with the end of its name."""

_TRANSPOSE_RULES: tuple[Rule, ...] = (
    partial(decompose.lower_transpose_rank, limit=MAX_RANK),
    decompose.halve_transpose,
)
_RULES: tuple[Rule, ...] = (
    indices_in_32_bits,
    decompose.conv1d_as_2d,
    decompose.conv3d_as_2d,
    decompose.split_groups,
    decompose.linear_as_matmul,
    decompose.matmul_as_batch,
    decompose.unit_step_slices,
    decompose.take_as_slices,
    decompose.take_as_product,
    decompose.resize_by_axis,
    decompose.cumulation_as_masked_sum,
    decompose.fourier_as_products,
    partial(decompose.narrow_concat, limit=MAX_CONCAT),
    *_TRANSPOSE_RULES,
    partial(decompose.lower_axis_rank, limit=MAX_RANK),
    partial(decompose.lower_elementwise_rank, limit=MAX_RANK),
    decompose.expand_activation,
    decompose.expand_prelu,
    decompose.expand_power,
    decompose.expand_exact_division,
    decompose.softmax_by_parts,
    decompose.normalize_by_parts,
    decompose.through_float,
    in_float32,
)


def _widen_arithmetic(node: Node) -> Node | None:
    """A rewrite of 16-bit arithmetic would round, or overflow, at each of its steps."""
    return in_float32(node) if isinstance(node.op, ops.Unary | ops.Binary | ops.Softmax | ops.Pool) else None


def _of_two_tensors(rule: Rule) -> Rule:
    """A quantized function of one tensor is a table, which is more exact than any expansion."""
    return lambda node: None if any(x.is_constant and x.data.size == 1 for x in node.inputs) else rule(node)


_BEFORE_CALIBRATION = (decompose.division_as_reciprocal, decompose.expand_prelu, decompose.expand_division)


def tosa_target(
    name: str,
    support: Support,
    compile: Callable[[bytearray, Graph, Keep], Payload],
    intermediates: Folder,
    rules: Sequence[Rule] = (),
    finish: Callable[[Graph], Graph] = lambda graph: graph,
) -> Target:
    """`compile` makes the payload from a partition's TOSA. `rules` come before the shared ones."""
    if not isinstance(intermediates, str | os.PathLike | None):
        raise LowtideError(f"intermediates must be the path of a folder, not {intermediates!r}")

    def emit(graph: Graph, number: int) -> Payload:
        keep, tosa = partial(_keep, intermediates, f"partition{number}"), emit_graph(graph, support.tune)
        keep(".tosa", tosa)
        try:
            return compile(tosa, graph, keep)
        except VendorError as error:
            culprit = _first_failure(
                graph, lambda part: compile(emit_graph(part, support.tune), part, partial(_keep, None, ""))
            )
            raise VendorError(
                f"{error}\nIt first fails on {culprit.origin}: change that layer" if culprit else error
            ) from None

    def complete(graph: Graph) -> Graph:
        graph = guard_extremes(graph) if support.has_floats else graph
        return lower(finish(graph), support.check_laid_out, _TRANSPOSE_RULES).graph

    def prepare(graph: Graph) -> Graph:
        graph = convert_pixels_first(graph, quantizes=True)
        return stage_long_sums(widen_sums_of_powers(guard_operators(graph) if support.has_floats else graph))

    return Target(
        name,
        support.check,
        emit,
        rules=(_widen_arithmetic, *rules, *pooling_rules(support.pool_limits), *_RULES),
        layout=support.layout,
        finish=complete,
        constraints=Constraints(
            integer_only=not support.has_floats, rules=tuple(map(_of_two_tensors, _BEFORE_CALIBRATION))
        ),
        prepare=prepare,
        leaves_to_host=host_conversion,
    )


def _keep(folder: Folder, stem: str, ending: str, data: bytes | bytearray) -> None:
    if folder is None:
        return
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise LowtideError(f"cannot make the folder {folder}: {error.strerror}") from error
    write_atomically(Path(folder, stem + ending), data)


def _first_failure(graph: Graph, compile: Callable[[Graph], object]) -> Node | None:
    """Bisect for the shortest start of the graph that a tool rejects. None if it rejects even a bare copy."""

    def fails(count: int) -> bool:
        start = graph.operations[:count]
        read = {source for node in start for source in node.inputs}
        ends = tuple(node for node in start if node not in read) or graph.inputs[:1]
        inputs = tuple(node for node in graph.inputs if node in read or node in ends)
        try:
            compile(with_own_outputs(Graph(inputs, ends)))
        except VendorError:
            return True
        return False

    count = bisect.bisect_left(range(len(graph.operations)), True, key=fails)
    return graph.operations[count - 1] if count else None
