"""The code of a formula."""

from __future__ import annotations

from lowtide.ir import Node, ops
from lowtide.ir.ops.elementwise import DIVISIONS
from lowtide.kernels.emit import elementwise, formats
from lowtide.kernels.emit.faults import check_divisors, checked_indices
from lowtide.kernels.emit.kernel import Kernel, VectorSite, offset_of
from lowtide.kernels.plan.formula import Formula, Lookup, scalar_of
from lowtide.kernels.ssa.values import Offset, SsaValue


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


def store_steps(kernel: Kernel, formula: Formula, site: VectorSite, unrounded: SsaValue, *, may_be_nan: bool) -> None:
    """Store a sum that is already in the output's steps, from its zero point, which is also what NaN becomes."""
    assert formula.integer_limits and formula.output.quant
    if may_be_nan:
        unrounded = unrounded.is_nan().select(formula.output.quant.zero_point, unrounded)
    stored = formats.round_into(unrounded, formula.output.dtype, *formula.integer_limits)
    kernel.put_stored(formula.output, site, stored)


def store_result(kernel: Kernel, formula: Formula, site: VectorSite, seed: SsaValue | None = None) -> None:
    """Compute the formula for one vector, and store it."""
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
            values[previous] = result if exact else formats.rounded(result, previous.dtype, previous.quant)
        inputs = [values[source] if source in values else _scalar(kernel, source) for source in node.inputs]
        if _may_divide_by_zero(node):
            check_divisors(kernel, inputs[1], site.count)
        previous, result = node, _apply(node, inputs)
    assert result is not None
    if formula.rounds_for_products and (halves := kernel.processor.isa.to_bfloat16(result)) is not None:
        kernel.put_stored(formula.output, site, halves)
    else:
        kernel.put(formula.output, site, result)


def _may_divide_by_zero(node: Node) -> bool:
    if not (isinstance(node.op, ops.Binary) and node.op.function in DIVISIONS) or node.type.real.is_float:
        return False
    return not (node.inputs[1].is_constant and node.inputs[1].data.all())


def _scalar(kernel: Kernel, node: Node) -> SsaValue:
    number = scalar_of(node)
    assert number is not None
    return kernel.constant(number, formats.working_element(node.type.real.dtype), kernel.lanes)


def _apply(node: Node, inputs: list[SsaValue]) -> SsaValue:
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
