"""Checks that a kernel makes of its data. One that fails sets the call's status, and the kernel carries on safely."""

from __future__ import annotations

from lowtide.ir.types import INT32
from lowtide.kernels.abi import Fault, Region
from lowtide.kernels.emit.kernel import Kernel
from lowtide.kernels.place.views import dense
from lowtide.kernels.ssa.values import Index, SsaValue

_STATUS = dense((), INT32, region=Region.STATUS)


def is_sound(kernel: Kernel) -> SsaValue:
    """Whether no check has failed so far."""
    return kernel.load(kernel.pointer(_STATUS), "i32").equals(0)


def _report(kernel: Kernel, fault: Fault, condition: SsaValue) -> None:
    """The first fault stays, since its meaningless result may cause others."""
    with kernel.when(condition), kernel.when(is_sound(kernel)):
        kernel.store(kernel.pointer(_STATUS), kernel.constant(fault, "i32"))


def checked_indices(kernel: Kernel, indices: SsaValue, length: Index, lanes: SsaValue | None = None) -> SsaValue:
    """The indices as int64. One out of range, among `lanes`, becomes zero."""
    indices = indices.convert("sext", "i64")
    limit = kernel.integer(length)
    outside = ~indices.below_unsigned(limit.splat(indices.lanes) if indices.lanes else limit)
    _report(kernel, Fault.INDEX_OUT_OF_RANGE, outside if lanes is None else (outside & lanes).any())
    return outside.select(0, indices)


def check_divisors(kernel: Kernel, divisors: SsaValue, count: Index) -> None:
    """Of integers, in the first `count` lanes."""
    _report(kernel, Fault.DIVISION_BY_ZERO, (divisors.equals(0) & kernel.mask(count)).any())
