"""Small graphs over the remainders, kernel sizes, strides and element types that decide what code is generated.

As a program, it compiles some for each processor of an architecture, and names each first in case LLVM aborts:
`python -m support.sweep x86_64 COUNT [FIRST_SEED]`.
"""

import itertools
import sys

from support.c_programs import object_of
from support.graphs import Builder, quantized

from lowtide.c_export.processors import PLATFORMS, named_processor
from lowtide.ir import Sliding, build, ops
from lowtide.ir.types import BFLOAT16, BOOL, FLOAT16, FLOAT32, INT8, INT16, INT64
from lowtide.kernels.processor import INSTRUCTION_SETS

KERNEL_SIZES = range(1, 10)
STRIDES = (1, 1, 2, 3, 4)
# Powers of two are read in one piece, and the others under a mask or in parts.
REMAINDERS = (0, 1, 1, 2, 2, 3, 4, 5, 7, 8, 9, 12, 15)
DTYPES = (FLOAT32, FLOAT32, FLOAT32, FLOAT16, BFLOAT16, INT8, INT16, INT64, BOOL)
_TUNING_GRAPHS = 2


class Sweeper(Builder):
    def length(self, vectors=2):
        return max(16 * self.randint(0, vectors) + self.choice(REMAINDERS), 1)

    def strided(self, *shape, dtype=FLOAT32):
        """An input, or a view of one that runs backwards or skips cells on an axis."""
        axis, step = self.randrange(len(shape)), self.choice([1, 1, 1, -1, -1, 2, -2])
        x = self.input(*ops.replaced(shape, axis, shape[axis] * abs(step)))
        x = build.cast(build.binary("mul", x, 9), dtype) if dtype != FLOAT32 else x
        return build.slice_axis(x, axis, x.shape[axis] - 1 if step < 0 else 0, shape[axis], step)

    def image_and_windows(self):
        sizes = self.choice([[self.length(3)], [self.randint(1, 9), self.length(1)], [self.randint(5, 12)] * 2])
        size, stride = self.choice(KERNEL_SIZES), self.choice(STRIDES)
        taps = [self.choice([size, size, size, self.choice(KERNEL_SIZES)]) for _ in sizes]
        windows = [Sliding(it, stride, pad=(it // 2, it // 2)) for it in taps]
        return self.strided(self.choice([1, 1, 2]), self.length(), *sizes), windows

    def convolution(self):
        x, windows = self.image_and_windows()
        return self.activation(self.conv(x, self.length(), windows, constant=self.random() < 0.9))

    def depthwise(self):
        x, windows = self.image_and_windows()
        return self.conv(x, x.shape[1], windows, groups=x.shape[1])

    def pool(self):
        x, windows = self.image_and_windows()
        return build.pool(self.choice(["max", "average"]), x, dict(enumerate(windows, 2)))

    def product(self):
        rows, depth, columns = self.length(1), self.length(), self.length()
        if self.random() < 0.5:
            return build.apply(ops.MatMul(), self.strided(2, rows, depth), self.strided(2, depth, columns))
        weight = self.choice([self.strided, lambda *shape: build.constant(self.normal(*shape))])(columns, depth)
        return build.apply(ops.Linear(), self.strided(rows, depth), weight)

    def transposition(self):
        return build.transpose(self.strided(self.length(), self.length(), dtype=self.choice(DTYPES)), (1, 0))

    def reduction(self):
        return self.over_axes(self.strided(2, self.length(1), self.length()))


ARCHITECTURES = {kind.architectures[0]: kind for kind in INSTRUCTION_SETS}
KINDS = ("convolution", "transposition", "product", "convolution", "pool", "depthwise", "reduction")


def swept(seed):
    """A graph, its inputs and its name. Every third is in int8."""
    builder, kind = Sweeper(seed), KINDS[seed % len(KINDS)]
    graph, inputs = builder.finish(getattr(builder, kind)())
    if seed % 3 == 0:
        return quantized(graph, inputs), inputs, f"int8 {kind} {seed}"
    return graph, inputs, f"{kind} {seed}"


def short_remainder():
    """Its last block has rows of two cells, which are permuted in registers."""
    builder = Builder(0)
    return builder.finish(build.transpose(builder.input(17, 18), (1, 0)))[0]


def processors(architecture):
    names = " ".join(ARCHITECTURES[architecture].named.values()).split()
    triple = next(it for it in PLATFORMS if it.startswith(architecture))
    return [named_processor(triple, name) for name in names]


def main(architecture, count, first="0"):
    seeds = itertools.count(int(first))
    seen = set()
    for processor in processors(architecture):
        # Processors with the same features differ only in their tuning, so the later ones take fewer graphs.
        share = _TUNING_GRAPHS if processor.features in seen else int(count)
        seen.add(processor.features)
        graphs = {name: graph for graph, _, name in map(swept, itertools.islice(seeds, share))}
        for name, graph in (graphs | {"short remainder": short_remainder()}).items():
            print(processor.cpu, name, flush=True)
            object_of(graph, processor)


if __name__ == "__main__":
    main(*sys.argv[1:])
