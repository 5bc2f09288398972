"""The code of a formula."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from lowtide.ir import Node, ops
from lowtide.ir.ops.elementwise import DIVISIONS
from lowtide.kernels.emit import elementwise, formats
from lowtide.kernels.emit.faults import check_divisors, checked_indices
from lowtide.kernels.emit.kernel import Kernel, VectorSite, offset_of
from lowtide.kernels.emit.series import side_by_side
from lowtide.kernels.emit.tabulated import COARSE_ERROR, tabulated
from lowtide.kernels.place.views import View
from lowtide.kernels.plan.formula import Formula, Lookup, scalar_of
from lowtide.kernels.ssa.values import Offset, SsaValue

_BYTES_IN_A_LANE = 4  # and so the vectors that one register of bytes holds
_COARSE_STEP = 16 * COARSE_ERROR


def _look_up(kernel: Kernel, lookup: Lookup, site: VectorSite) -> SsaValue:
    if site.stride_in(lookup.indices) == 0 or not any(site.lane_offsets(lookup.indices) or [1]):
        pointer = kernel.pointer(lookup.indices, offset_of(lookup.indices, site.position))
        index = kernel.read(pointer, formats.stored_element(lookup.indices.dtype))
        return kernel.get(lookup.data, site, Offset(checked_indices(kernel, index, lookup.length)) * lookup.stride)
    mask = kernel.mask(site.count)
    indices = checked_indices(kernel, kernel.get(lookup.indices, site), lookup.length, mask)
    offsets = indices * kernel.integer(lookup.stride).splat(kernel.lanes) + kernel.lane_vector(lookup.data, site)
    pointers = kernel.pointers(lookup.data, offset_of(lookup.data, site.position), offsets)
    stored = kernel.read_masked(pointers, formats.stored_element(lookup.data.dtype), mask)
    return formats.decode(stored, lookup.data.dtype, lookup.data.quant)


def _is_private(formula: Formula, value: Node) -> bool:
    readers = [node for node in formula.nodes if value in node.inputs]
    return len(readers) == 1 and isinstance(readers[0].op, ops.Clamp)


def _is_rounded_coarsely(formula: Formula, value: Node) -> bool:
    """Whether it is stored as it is, in steps so long that a small error moves few values to the next."""
    quant, later = formula.output.quant, formula.nodes[formula.nodes.index(value) + 1 :]
    is_stored = all(isinstance(node.op, ops.Cast) and node.quant for node in later) and len(later) <= 1
    return bool(quant and quant.scale >= _COARSE_STEP and is_stored and formula.is_finite)


def _applied(kernel: Kernel, formula: Formula, node: Node, inputs: list[list[SsaValue]]) -> list[SsaValue]:
    """The node's value for each of several vectors, from its inputs for each."""
    if not isinstance(node.op, ops.Unary):
        return [apply_node(node, operands) for operands in inputs]
    function, vectors = node.op.function, [x for (x,) in inputs]

    def value(x: SsaValue) -> SsaValue:
        fitted = tabulated(function, x, is_coarse=_is_rounded_coarsely(formula, node))
        return apply_node(node, [x]) if fitted is None else fitted

    # A table in registers takes one vector at a time, and keeps chains short.
    if function in elementwise.LONG_CHAINS and not kernel.processor.isa.table_entries:
        return side_by_side(value, vectors)
    return list(map(value, vectors))


def _results(
    kernel: Kernel, formula: Formula, sites: Sequence[VectorSite], seeds: Sequence[SsaValue | None]
) -> list[SsaValue]:
    values = {
        node: [_look_up(kernel, source, it) if isinstance(source, Lookup) else kernel.get(source, it) for it in sites]
        for node, source in formula.operands.items()
    }
    results = [seed for seed in seeds if seed is not None] or next(iter(values.values()), [])
    previous = formula.seed
    for node in formula.nodes:
        if previous:
            # Rounding before a clamp on the same grid changes nothing.
            exact = isinstance(node.op, ops.Clamp) and node.quant == previous.quant and _is_private(formula, previous)
            rounded = partial(formats.rounded, dtype=previous.dtype, quant=previous.quant, is_finite=formula.is_finite)
            values[previous] = results if exact else list(map(rounded, results))
        inputs = [
            [values[source][at] if source in values else _scalar(kernel, source) for source in node.inputs]
            for at in range(len(sites))
        ]
        for site, operands in zip(sites, inputs, strict=True) if may_divide_by_zero(node) else ():
            check_divisors(kernel, operands[1], site.count)
        previous, results = node, _applied(kernel, formula, node, inputs)
    return results


def _put_steps(
    kernel: Kernel,
    output: View,
    sites: Sequence[VectorSite],
    steps: Sequence[SsaValue],
    limits: tuple[int, int],
    run: int,
) -> None:
    """Round the vectors together, where the processor can."""
    counts = [site.count for site in sites if isinstance(site.count, int)]
    words, rest = divmod(sum(counts[:run]), _BYTES_IN_A_LANE)
    are_runs = len(counts) == len(sites) > 1 and sites[0].stride_in(output) == 1 and not rest
    if are_runs and (stored := formats.round_to_bytes(steps, output.dtype, *limits)) is not None:
        for first in range(0, len(sites), run):
            start = first * kernel.lanes // _BYTES_IN_A_LANE
            picks = [start + at if at < words else None for at in range(kernel.lanes)]
            pointer = kernel.pointer(output, offset_of(output, sites[first].position))
            kernel.write_run(pointer, stored.bitcast("i32", kernel.lanes).shuffle(None, picks), words)
        return
    for site, vector in zip(sites, steps, strict=True):
        kernel.put_stored(output, site, formats.round_into(vector, output.dtype, *limits))


def rows_together(run: int) -> int:
    """How many runs of so many vectors are best finished at once."""
    return max(_BYTES_IN_A_LANE // run, 1)


def _batches(count: int, run: int) -> Iterator[slice]:
    """Of the vectors that are finished at once: some whole runs, or a part of one."""
    length = run * rows_together(run)
    for start in range(0, count, length):
        for first in range(start, min(start + length, count), _BYTES_IN_A_LANE):
            yield slice(first, min(first + _BYTES_IN_A_LANE, start + length))


def store_results(
    kernel: Kernel, formula: Formula, sites: Sequence[VectorSite], seeds: Sequence[SsaValue | None], *, run: int
) -> None:
    """Compute the formula and store it. The sites are alike runs of `run` vectors that follow one another."""
    output = formula.output
    for part in _batches(len(sites), run):
        results = _results(kernel, formula, sites[part], seeds[part])
        if output.quant:
            steps = [formats.in_steps(result, output.quant, is_finite=formula.is_finite) for result in results]
            _put_steps(kernel, output, sites[part], steps, output.quant.limits, run)
            continue
        narrow = formats.narrow_operand if formula.rounds_for_products else formats.narrow
        for site, result in zip(sites[part], results, strict=True):
            kernel.put_stored(output, site, narrow(result, output.dtype))


def store_result(kernel: Kernel, formula: Formula, site: VectorSite, seed: SsaValue | None = None) -> None:
    store_results(kernel, formula, [site], [seed], run=1)


def store_sums(
    kernel: Kernel, formula: Formula, sites: Sequence[VectorSite], sums: Sequence[SsaValue], *, run: int
) -> None:
    """As `store_results`, for a kernel whose constants give the output's steps if the formula has `integer_limits`."""
    output, limits = formula.output, formula.integer_limits
    if not (limits and output.quant):
        store_results(kernel, formula, sites, sums, run=run)
        return
    steps = sums if formula.is_finite else [it.is_nan().select(output.quant.zero_point, it) for it in sums]
    for part in _batches(len(sites), run):
        _put_steps(kernel, output, sites[part], steps[part], limits, run)


def may_divide_by_zero(node: Node) -> bool:
    if not (isinstance(node.op, ops.Binary) and node.op.function in DIVISIONS) or node.type.real.is_float:
        return False
    return not (node.inputs[1].is_constant and node.inputs[1].data.all())


def _scalar(kernel: Kernel, node: Node) -> SsaValue:
    number = scalar_of(node)
    assert number is not None
    return kernel.constant(number, formats.working_element(node.type.real.dtype), kernel.lanes)


def apply_node(node: Node, inputs: list[SsaValue]) -> SsaValue:
    match node.op:
        case ops.Unary(function, alpha) if function in elementwise.PARAMETRIC_UNARY:
            return elementwise.PARAMETRIC_UNARY[function](inputs[0], alpha)
        case ops.Unary(function):
            return elementwise.UNARY[function](inputs[0])
        case ops.Clamp(low, high):
            return elementwise.clamp(inputs[0], low, high)
        case ops.Binary("pow") if (exponent := scalar_of(node.inputs[1])) is not None:
            return elementwise.power_of_constant(inputs[0], exponent)
        case ops.Binary(function):
            return elementwise.BINARY[function](*inputs)
        case ops.Where():
            return inputs[0].select(*inputs[1:])
        case ops.Cast(dtype):
            return formats.cast(inputs[0], dtype)
    raise AssertionError(f"{node} is not elementwise")
