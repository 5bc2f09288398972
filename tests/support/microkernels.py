"""Every microkernel of every instruction set, and layers that try one at each of its edges."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from support.graphs import Builder
from support.sweep import ARCHITECTURES, processors

from lowtide.c_export.processors import named_processor
from lowtide.ir import Node, Quant, TensorType, build, ops
from lowtide.ir.types import FLOAT32, INT8, INT16
from lowtide.kernels.machine.instruction_set import InstructionSet
from lowtide.kernels.machine.microkernel import LongSums
from lowtide.kernels.machine.pairs import PairedMicrokernel
from lowtide.kernels.machine.x86 import AMX
from lowtide.kernels.plan import arithmetic, layers, products
from lowtide.kernels.processor import Processor, host_processor

_XEON = named_processor("x86_64-linux-gnu", "sapphirerapids")
XEON_WITH_AMX = replace(_XEON, features=_XEON.features.union(AMX.split()))


def all_microkernels():
    """Each with the first processor that has it."""
    found = {}
    for processor in [*(it for architecture in ARCHITECTURES for it in processors(architecture)), XEON_WITH_AMX]:
        for microkernel in processor.microkernels:
            found.setdefault(microkernel, processor)
    return found


def name_of(microkernel):
    kind = type(microkernel).__name__.strip("_")
    return f"{kind}-{microkernel.lanes}x{microkernel.depth}-{microkernel.left}-{microkernel.right}"


@dataclass(frozen=True)
class Expanded(Processor):
    """This machine, with the vectors and the microkernels of another."""

    other: Processor | None = None

    @cached_property
    def isa(self):
        isa, theirs = InstructionSet(frozenset()), self.other.isa
        isa.baseline, isa.lanes, isa.registers = host_processor().isa.baseline, theirs.lanes, theirs.registers
        isa.float_microkernel, isa.integer_microkernel = theirs.float_microkernel, theirs.integer_microkernel.expanded()
        isa.other_microkernels = lambda _: theirs.other_microkernels(self.other.cpu)
        return isa


def expanded(processor):
    host = host_processor()
    return Expanded(host.triple, host.cpu, host.features, expands=True, other=processor)


def runnable(processor):
    """Itself, or else in plain vectors."""
    if processor.features <= host_processor().features:
        return processor
    plain = expanded(processor)
    plain.isa.repeated_lanes = processor.isa.repeated_lanes
    return plain


def multiplying_words():
    """A processor that runs here, and has no dot product of bytes."""
    return runnable(named_processor("x86_64-linux-gnu", "x86-64-v3"))


def prefer(microkernel, monkeypatch):
    """Make layers take it wherever it is legal, and directly."""
    monkeypatch.setattr(layers, "choose_tiling", lambda *_: None)
    monkeypatch.setattr(products, "_WORTH_PAIRING", math.inf if isinstance(microkernel, PairedMicrokernel) else 0)
    monkeypatch.setattr(products, "_WORTH_SKIPPING", 0)
    cycles = arithmetic._cycles

    def biased(layer, candidate, processor):
        is_legal = cycles(layer, candidate, processor) < math.inf
        return 0 if is_legal and candidate.expanded() == microkernel.expanded() else cycles(layer, candidate, processor)

    monkeypatch.setattr(arithmetic, "_cycles", biased)


class Layers(Builder):
    """Operands are values that a microkernel's formats hold exactly, so that its results are as good as float32's."""

    def __init__(self, seed, microkernel):
        super().__init__(seed)
        self.microkernel = microkernel
        self.has_words = microkernel.left == INT16 and microkernel.depth > 1

    def integers(self, shape, dtype):
        return self.numbers.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)

    def operand(self, *shape):
        if not self.microkernel.is_integer:
            x = self.input(*shape)
            self.arrays[-1] = self.arrays[-1].astype(self.microkernel.left).astype(FLOAT32)
            return x
        quant = Quant(INT16, (2.0**-15,)) if self.has_words else Quant(INT8, (2.0**-7,), self.choice([0, -128, 5]))
        self.inputs.append(build.placeholder(f"x{len(self.inputs)}", TensorType(shape, quant.dtype, quant)))
        self.arrays.append(self.integers(shape, quant.dtype))
        return self.inputs[-1]

    def layer(self, op, x, *shape):
        if self.microkernel.is_integer:
            scales = tuple(self.numbers.uniform(0.005, 0.01, shape[0]).tolist())
            weight = build.constant(self.integers(shape, INT8), quant=Quant(INT8, scales, axis=0))
        else:
            weight = build.constant(self.normal(*shape), self.microkernel.right)
        return Node(op, [x, weight, *[build.constant(self.normal(shape[0]))] * (self.random() < 0.8)])

    def channels(self):
        if isinstance(self.microkernel, LongSums):
            return self.choice([512, 513, 700, 1024])
        return self.choice([1, 3, 7, 16, 21, 24, 32, 40] + [64, 65, 128] * (not self.has_words))

    def columns(self):
        return self.choice([1, 5, 16, 17, 32, 33, 48, 70])

    def linear(self):
        rows = self.choice([(16,), (17,), (2, 16), (33,), (3, 17), (5, 3, 5)])
        x = self.operand(*rows, self.channels() + 2)
        x = self.choice([x, x, build.slice_axis(x, x.rank - 1, 1, x.shape[-1] - 2)])
        return self.layer(ops.Linear(), x, self.columns(), x.shape[-1])

    def convolution(self):
        sizes = self.choice([(7, 7), (7, 7), (9, 12), (4, 33), (70,), (4, 6, 7)])
        groups, channels = self.choice([1, 1, 1, 1, 2, 4]), self.channels()
        windows = tuple(self.window(size, (1, 2, 3, 3), (1, 1, 1, 2)) for size in sizes)
        x = self.operand(self.choice([1, 1, 2]), *sizes, groups * channels)
        x = build.transpose(x, ops.inverse(ops.channels_last_order(x.rank)))
        kernel = [window.size for window in windows]
        return self.activation(self.layer(ops.Conv(windows, groups), x, groups * self.columns(), channels, *kernel))


def layers_for(microkernel, seed, count):
    builder = Layers(seed, microkernel)
    return builder.finish(*((builder.convolution if at % 3 else builder.linear)() for at in range(count)))
