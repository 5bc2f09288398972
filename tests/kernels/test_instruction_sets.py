"""An instruction set is one class. A toy one, which this machine can run, has to pass what the real ones do."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import pytest
from support.graphs import Builder, node_by_node, quantized, random_network
from support.kernels import assert_kernels_match_oracle, run_kernels
from support.sweep import ARCHITECTURES, processors

from lowtide.ir import Sliding, build
from lowtide.ir.types import INT8, INT16
from lowtide.kernels import processor as registry
from lowtide.kernels.machine.instruction_set import InstructionSet
from lowtide.kernels.machine.model import MachineModel
from lowtide.kernels.plan import layers
from lowtide.kernels.plan.winograd.transform import Tiling, Transform
from lowtide.kernels.processor import host_processor

HOST = host_processor().isa


def dot_of_pairs(total, left, right):
    def byte(pair, index):
        return (pair.convert("sext", "i32") << (24 - 8 * index)) >> 24

    return total + byte(left, 0) * byte(right, 0) + byte(left, 1) * byte(right, 1)


class Toy(InstructionSet):
    architectures, baseline = HOST.architectures, HOST.baseline
    name, lanes, registers = "toy", 2, 12

    def model(self, cpu):
        return MachineModel(nearest_cache=4 << 10, private_cache=16 << 10, arithmetic_rate=1)

    @cached_property
    def integer_microkernel(self):
        return replace(self.float_microkernel, left=INT8, right=INT8, depth=2, instruction=dot_of_pairs)


@pytest.fixture
def toy(monkeypatch):
    monkeypatch.setattr(registry, "INSTRUCTION_SETS", [Toy])
    processor = host_processor().without("")
    assert isinstance(processor.isa, Toy)
    return processor


@pytest.mark.parametrize("seed", range(24))
def test_a_toy_instruction_set_gives_the_oracles_results(toy, seed):
    graph, inputs = random_network(seed, layers=3, largest=16)
    if seed % 2:
        graph, inputs = node_by_node(quantized(graph, inputs), inputs)
    assert_kernels_match_oracle(graph, inputs, toy, threads=1 + seed % 3, tolerance=1e-4)


def test_few_registers_are_enough_for_a_depthwise_convolution(toy):
    toy.isa.lanes, toy.isa.registers = 4, 6
    builder = Builder(0)
    assert_kernels_match_oracle(*builder.finish(builder.same_conv(builder.input(1, 5, 6, 7), 5, 3, groups=5)), toy)


@pytest.mark.parametrize(("lanes", "left"), [(2, INT8), (4, INT16)])
def test_any_dot_product_of_four_terms_allows_a_depthwise_convolution(toy, lanes, left):
    toy.isa.lanes, toy.isa.registers = lanes, 32
    toy.isa.integer_microkernel = replace(toy.isa.float_microkernel, left=left, right=INT8, depth=4)
    builder = Builder(0)
    graph, inputs = builder.finish(builder.same_conv(builder.input(1, 12, 6, 7), 12, 3, groups=12))
    assert_kernels_match_oracle(*node_by_node(quantized(graph, inputs), inputs), toy, tolerance=1e-4)


def test_one_lane_is_enough_for_many_long_sums(toy):
    toy.isa.lanes = 1
    builder = Builder(0)
    assert_kernels_match_oracle(*builder.finish(build.reduce("sum", builder.input(33, 40), [1])), toy)


def test_the_guard_heeds_more_pixels_than_a_vector_has_lanes(toy, monkeypatch):
    """The upper pixels that it probes are large, and the lowest outputs' windows hold none of them."""
    monkeypatch.setattr(layers, "choose_tiling", lambda *_: Tiling(Transform(4, 3), Transform(4, 3)))
    builder = Builder(0)
    graph, (x,) = builder.finish(builder.conv(builder.input(1, 8, 6, 6), 8, [Sliding(3)] * 2))
    (expected,) = run_kernels(graph, [x], toy)
    x[:, :, :3] *= 1e6
    np.testing.assert_allclose(run_kernels(graph, [x], toy)[0][:, :, 3], expected[:, :, 3], atol=1e-4)


def microkernels():
    sets = [Toy(frozenset()), *(it.isa for architecture in ARCHITECTURES for it in processors(architecture))]
    return dict.fromkeys(it for isa in sets for it in (isa.float_microkernel, isa.integer_microkernel))


@pytest.mark.parametrize("microkernel", microkernels(), ids=lambda it: f"{it.lanes} lanes {it.depth} {it.right}")
def test_packing_keeps_each_weight_once_in_the_room_that_was_planned(microkernel):
    matrices = np.random.default_rng(0).integers(1, 100, (2, 15, 37))
    packed = microkernel.pack(matrices, run=5, block=2 * microkernel.lanes)
    assert packed.dtype == microkernel.right and packed.size == np.prod(microkernel.packed_shape(matrices.shape, 5))
    assert sorted(packed[packed != 0]) == sorted(matrices.flat)
    assert microkernel.fits(1, 1, evenly_spaced=False)
    assert not microkernel.fits(microkernel.registers, 1, evenly_spaced=True)
