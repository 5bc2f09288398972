"""Compiling for the Arm targets, and judging what comes out."""

import numpy as np
from support.oracle import assert_results_match

from lowtide import compiler
from lowtide.ir.evaluate import evaluate
from lowtide.ir.signature import Signature
from lowtide.quantize import Quantization
from lowtide.targets import get_target
from lowtide.targets.placement import place
from lowtide.testing.outputs import output_steps

U55, U85 = "ethos-u55-128", "ethos-u85-256"
INTEGER_FLOWS = [f"{target}:{precision}" for target in ("tosa", U55, U85) for precision in ("int8", "a16w8")]


class Lowered:
    """A float graph compiled for `TARGET:PRECISION`, and calibrated on `inputs` where that is needed."""

    def __init__(self, graph, inputs, flow, repair=True, **options):
        name, precision = flow.split(":")
        target = get_target(name, precision, **options)
        settings = () if precision == "float" else ([tuple(inputs)], Quantization(rounding="nearest", repair=repair))
        self.inputs, self.graph = inputs, compiler.quantize_model(graph, target, precision, *settings)[0]
        self.placement = place(self.graph, target)
        signature = Signature.flat([node.op.label for node in graph.inputs], len(graph.outputs))
        self.program = compiler.serialize(compiler.emit(self.placement, signature, precision))

    @property
    def is_one_delegate(self):
        return not self.placement.fallbacks and sum(part.delegated for part in self.placement.partitions) == 1

    @property
    def estimates(self):
        return self.program.report.to_dict()["estimates"]

    def run(self):
        return self.program.run(*self.inputs)

    def assert_within(self, expected=None, steps=3, fraction=0.0):
        """Of `expected`, or else of the graph's own results: in steps, plus a part of the largest value."""
        expected = expected or evaluate(self.graph, self.inputs)
        for ours, theirs, step in zip(self.run(), expected, output_steps(self.graph, expected), strict=True):
            if step:
                allowed = steps * step * 1.001 + fraction * np.abs(theirs).max()
                np.testing.assert_allclose(ours, theirs, rtol=0, atol=allowed, strict=True)
            else:
                assert_results_match([ours], [theirs])
