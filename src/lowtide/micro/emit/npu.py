"""A call of Arm's core driver for the Ethos-U."""

from __future__ import annotations

from lowtide.kernels.abi import Fault, Region
from lowtide.kernels.ssa.values import SsaValue
from lowtide.micro.emit.formulas import report_fault
from lowtide.micro.emit.kernel import Kernel
from lowtide.micro.plan.stages import Npu

_ADDRESS_BYTES = 8  # on every processor


def emit_npu(kernel: Kernel, plan: Npu) -> None:
    """The driver cleans and invalidates the data cache over each region, and puts the third in its own fast memory."""
    scratch = kernel.stage.target
    regions = [
        (kernel.pointer(plan.weights), plan.weights.sizes[0]),
        (kernel.pointer(scratch), scratch.sizes[0]),
        (kernel.pointer(Region.THREAD), plan.fast_bytes),
    ]
    addresses, sizes = (kernel.at_entry("ptr", f"alloca [{len(regions)} x {it}]") for it in ("i64", "ptr"))
    for number, (place, size) in enumerate(regions):
        kernel.store(kernel.at(addresses, number * _ADDRESS_BYTES), place.convert("ptrtoint", "i64"))
        kernel.store(kernel.pointer_at(sizes, number), kernel.number(size).convert("inttoptr", "ptr"))  # a `size_t`
    # A driver that is built for several kinds of NPU gives null here, and chooses one when it is invoked with that.
    driver = kernel.returned("ethosu_reserve_driver", "ptr")
    commands = kernel.pointer(plan.commands), kernel.number(plan.commands.sizes[0])
    arguments = addresses, sizes, kernel.number(len(regions)), SsaValue(kernel, "ptr", 0, "null")
    status = kernel.returned("ethosu_invoke_v3", "i32", driver, *commands, *arguments)
    kernel.call("ethosu_release_driver", driver)
    report_fault(kernel, status.differs(0), Fault.NPU_FAILED)
