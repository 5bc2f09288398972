"""Helium's inner loops, on LLVM's model of the Cortex-M55. A low count of instructions must not come from stalls."""

import re
import shutil
import subprocess

import pytest
from support.c_programs import require
from support.micro_graphs import Maker

from lowtide.c_export.firmware import firmware_object
from lowtide.c_export.interface import Interface, Method
from lowtide.ir import Sliding
from lowtide.ir.types import INT8
from lowtide.micro.machine.cores import Core

CORE = Core("cortex-m55")
TURNS = 20


def innermost_loops(channels, outputs, groups, size):
    make = Maker(3, INT8)
    x = make.quantized(make.conv(make.input(1, channels, 12, 12), outputs, groups, (Sliding(size),) * 2))
    graph = make.graph(make.quantized(make.conv(x, 1, 1, (Sliding(1, 20),) * 2)))
    assembly = firmware_object(Interface("net", {"net": Method(graph)}), CORE).linked.assembly
    loop = r"^(\.LBB\w+):\n((?:(?!\.LBB\w+:).*\n)*?)\t(?:le|bne\S*)\t(?:lr, )?\1$"
    return [body for _, body in re.findall(loop, assembly, re.MULTILINE)]


def cycles(loop):
    require(tool := shutil.which("llvm-mca-19") or "llvm-mca")
    command = [tool, f"-mtriple={CORE.triple}", f"-mcpu={CORE.cpu}"]
    report = subprocess.check_output([*command, f"-iterations={TURNS}"], input=loop, text=True)
    return int(re.search(r"Total Cycles: +(\d+)", report)[1]) / TURNS


@pytest.mark.parametrize(("channels", "size"), [(48, 1), (80, 1), (16, 3), (40, 3)])
def test_products_keep_the_multiplier_busy(channels, size):
    """It takes two cycles for each dot product."""
    loop = max(innermost_loops(channels, 24, 1, size), key=lambda body: body.count("vmlav"))
    assert cycles(loop) <= 2.3 * loop.count("vmlav")


def test_a_depthwise_filter_takes_about_a_cycle_for_each_product():
    loop = max(innermost_loops(24, 24, 24, 3), key=lambda body: body.count("vmul.i16"))
    assert loop.count("vmul.i16") == 18
    assert cycles(loop) <= 1.1 * 18 * CORE.isa.lanes
