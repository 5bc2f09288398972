"""The code of a formula."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from lowtide.ir import Node, ops
from lowtide.ir.ops.elementwise import DIVISIONS
from lowtide.kernels.emit import elementwise, formats
from lowtide.kernels.emit.faults import check_divisors, checked_indices
from lowtide.kernels.emit.kernel import Kernel, VectorSite, offset_of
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


def _result(kernel: Kernel, formula: Formula, site: VectorSite, seed: SsaValue | None) -> SsaValue:
    values = {
        node: _look_up(kernel, source, site) if isinstance(source, Lookup) else kernel.get(source, site)
        for node, source in formula.operands.items()
    }
    result = next(iter(values.values()), None) if seed is None else seed
    previous = formula.seed
    for node in formula.nodes:
        if previous and result is not None:
            # Rounding before a clamp on the same grid changes nothing.
            exact = isinstance(node.op, ops.Clamp) and node.quant == previous.quant and _is_private(formula, previous)
            rounded = partial(formats.rounded, result, previous.dtype, previous.quant, is_finite=formula.is_finite)
            values[previous] = result if exact else rounded()
        inputs = [values[source] if source in values else _scalar(kernel, source) for source in node.inputs]
        if may_divide_by_zero(node):
            check_divisors(kernel, inputs[1], site.count)
        previous, result = node, None
        if isinstance(node.op, ops.Unary):
            result = tabulated(node.op.function, inputs[0], is_coarse=_is_rounded_coarsely(formula, node))
        result = apply_node(node, inputs) if result is None else result
    assert result is not None
    return result


def _put_steps(
    kernel: Kernel, output: View, sites: Sequence[VectorSite], steps: Sequence[SsaValue], limits: tuple[int, int]
) -> None:
    """Round consecutive vectors together, where the processor can."""
    counts = [site.count for site in sites if isinstance(site.count, int)]
    is_run = len(counts) == len(sites) > 1 and sites[0].stride_in(output) == 1 and sum(counts) % _BYTES_IN_A_LANE == 0
    if is_run and (stored := formats.round_to_bytes(steps, output.dtype, *limits)) is not None:
        pointer = kernel.pointer(output, offset_of(output, sites[0].position))
        kernel.write_run(pointer, stored.bitcast("i32", kernel.lanes), sum(counts) // _BYTES_IN_A_LANE)
        return
    for site, vector in zip(sites, steps, strict=True):
        kernel.put_stored(output, site, formats.round_into(vector, output.dtype, *limits))


def store_results(
    kernel: Kernel, formula: Formula, sites: Sequence[VectorSite], seeds: Sequence[SsaValue | None]
) -> None:
    """Compute the formula for vectors that follow one another along their axis, and store them."""
    output = formula.output
    for first in range(0, len(sites), _BYTES_IN_A_LANE):
        part = slice(first, first + _BYTES_IN_A_LANE)
        results = [_result(kernel, formula, site, seed) for site, seed in zip(sites[part], seeds[part], strict=True)]
        if output.quant:
            steps = [formats.in_steps(result, output.quant, is_finite=formula.is_finite) for result in results]
            _put_steps(kernel, output, sites[part], steps, output.quant.limits)
            continue
        narrow = formats.narrow_operand if formula.rounds_for_products else formats.narrow
        for site, result in zip(sites[part], results, strict=True):
            kernel.put_stored(output, site, narrow(result, output.dtype))


def store_result(kernel: Kernel, formula: Formula, site: VectorSite, seed: SsaValue | None = None) -> None:
    store_results(kernel, formula, [site], [seed])


def store_sums(kernel: Kernel, formula: Formula, sites: Sequence[VectorSite], sums: Sequence[SsaValue]) -> None:
    """As `store_results`, for a kernel whose constants give the output's steps if the formula has `integer_limits`."""
    output, limits = formula.output, formula.integer_limits
    if not (limits and output.quant):
        store_results(kernel, formula, sites, sums)
        return
    steps = sums if formula.is_finite else [it.is_nan().select(output.quant.zero_point, it) for it in sums]
    for first in range(0, len(sites), _BYTES_IN_A_LANE):
        part = slice(first, first + _BYTES_IN_A_LANE)
        _put_steps(kernel, output, sites[part], steps[part], limits)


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
