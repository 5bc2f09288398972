"""Comparing the Ethos-U simulator with the TOSA reference model, delegate by delegate and bit for bit."""

import itertools
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random

import numpy as np

from lowtide import compiler
from lowtide.errors import VendorError
from lowtide.ir import Graph, Node, Quant, TensorType, build, ops
from lowtide.ir.evaluate import evaluate
from lowtide.ir.rewrite import transform
from lowtide.ir.types import INT8, INT16
from lowtide.quantize import Quantization
from lowtide.runtime.arm.tosa import open_tosa
from lowtide.targets import get_target
from lowtide.targets.base import Payload
from lowtide.targets.ethos_u import check
from lowtide.targets.placement import place

MACS = {"u55": (32, 64, 128, 256), "u65": (256, 512), "u85": (128, 256, 512, 1024, 2048)}
MEMORY_MODES = ("Sram_Only", "Shared_Sram", "Dedicated_Sram_384KB")
ANY_ACCURACY = Quantization(rounding="nearest", repair=False, min_snr=None)


@dataclass(frozen=True)
class Setting:
    target: str
    memory_mode: str
    precision: str
    optimise: str = "Performance"
    linux: bool = False

    def __str__(self):
        return " ".join([self.target, self.memory_mode, self.precision, self.optimise, *["Linux"] * self.linux])

    def open(self, **options):
        options |= {"memory_mode": self.memory_mode, "optimise": self.optimise, "linux": self.linux}
        return get_target(self.target, self.precision, **options)


def settings(family):
    """Every MAC count, memory mode, precision and driver. A U55 has no port that a dedicated mode can write."""
    modes = MEMORY_MODES[: 2 if family == "u55" else 3]
    drivers = (False, True) if family == "u85" else (False,)
    choices = itertools.product(MACS[family], modes, ("int8", "a16w8"), ("Performance", "Size"), drivers)
    every = [Setting(f"ethos-{family}-{macs}", *rest) for macs, *rest in choices]
    return Random(0).sample(every, len(every))  # so that any few of them are unlike


@dataclass(frozen=True)
class Call:
    """A delegate call, the TOSA that Vela made it from, and what reaches it."""

    payload: Payload
    graph: Graph
    tosa: bytes
    samples: list[list[np.ndarray]]

    def open(self):
        return check.simulated(self.payload, self.graph)

    def differences(self):
        simulated, reference = self.open(), open_tosa(self.tosa, check.stored_types(self.graph.outputs))
        for number, sample in enumerate(self.samples):
            try:
                expected = reference(*sample)
            except VendorError as error:
                if number and "UNPREDICTABLE" in str(error):  # TOSA gives noise no meaning where a sum overflows
                    continue
                raise
            for index, (ours, theirs) in enumerate(zip(simulated(*sample), expected, strict=True)):
                if errors := np.abs(ours.astype(np.int64) - theirs)[ours != theirs].tolist():
                    yield f"sample {number}, output {index}: {len(errors)} of {ours.size} differ by up to {max(errors)}"


def quantized(graph, inputs, setting):
    return compiler.quantize_model(graph, setting.open(), setting.precision, [tuple(inputs)], ANY_ACCURACY)[0]


def jostled(graph, seed):
    """A quantized graph with changes of scale and width between its operations, as repairs and PT2E leave them."""
    random = Random(seed)

    def rebuild(node, inputs):
        node = node.with_inputs(inputs)
        if not node.inputs or not node.quant or node.dtype.itemsize > 2 or random.random() < 0.6:
            return node
        if random.random() < 0.3:
            wide = Quant(INT16, (node.quant.scale / (100 if node.dtype == INT8 else 1.1),))
            return build.quantize(build.quantize(node, wide), node.quant)
        return build.quantize(node, replace(node.quant, scales=(node.quant.scale * random.choice([0.5, 0.9, 1.3]),)))

    return transform(graph, rebuild)


def calls(graph, inputs, setting):
    """Of a quantized graph. Each gets the values that `inputs` lead to, and then noise over each type's whole range."""
    with tempfile.TemporaryDirectory() as folder:
        target = setting.open(intermediates=folder)
        placement = place(graph, target)
        for part in (part for part in placement.partitions if part.delegated):
            payload = target.emit(part.graph, 0)
            sample = [np.ascontiguousarray(x) for x in evaluate(Graph(placement.graph.inputs, part.reads), inputs)]
            noise = [_noise(x) if node.quant else x for x, node in zip(sample, part.reads, strict=True)]
            yield Call(payload, part.graph, Path(folder, "partition0.tosa").read_bytes(), [sample, noise])


def _noise(like):
    limits = np.iinfo(like.dtype)
    return np.random.default_rng(0).integers(limits.min, limits.max, like.shape, like.dtype, endpoint=True)


def assert_faithful(graph, inputs, setting):
    found = list(calls(graph, inputs, setting))
    assert found and not [problem for call in found for problem in call.differences()], setting
    return found


def convolved(x, window, outputs=4, groups=1, scale=0.1):
    values = np.random.default_rng(0).integers(-2, 3, (outputs, x.shape[1] // groups, window.size, window.size))
    kernel = build.constant(values, quant=Quant(INT8, (scale,)))
    return Node(ops.Conv((window, window), groups), [x, kernel], x.quant)


def rescaled(x, factor=0.7):
    return build.quantize(x, replace(x.quant, scales=(x.quant.scale * factor,)))


def second_half(x, axis):
    return build.slice_axis(x, axis, x.shape[axis] // 2, x.shape[axis] // 2)


def quantized_case(dtype, shape, function):
    quant = Quant(INT8, (0.03,), 5) if dtype == INT8 else Quant(INT16, (1e-4,))
    x = build.placeholder("x", TensorType(shape, dtype, quant))
    return Graph((x,), (function(x),)), [quant.quantize(np.random.default_rng(0).normal(size=shape))]
