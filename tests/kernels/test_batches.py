"""A program that is compiled in several object files, and weights that are packed in several pieces."""

import numpy as np
import pytest
from support.graphs import Builder
from support.oracle import assert_results_match

from lowtide.ir.evaluate import evaluate
from lowtide.kernels.plan import packing
from lowtide.kernels.processor import host_processor
from lowtide.runtime.cpu import batches
from lowtide.runtime.cpu.executable import Executable
from lowtide.runtime.cpu.image import Image


def network():
    builder = Builder(3)
    x = builder.input(1, 40, 20, 20)
    for channels, size in ((40, 3), (40, 3), (75, 1), (40, 3), (40, 3)):
        x = builder.same_conv(x, channels, size)
    return builder.finish(x)


@pytest.mark.parametrize("threads", [1, 3])
def test_each_kernel_in_an_object_of_its_own(monkeypatch, threads):
    monkeypatch.setattr(batches, "_MOST_CHARACTERS", 1)
    graph, inputs = network()
    image = Image.build(graph, host_processor(), threads)
    assert len(image.objects) > 4
    assert_results_match(Executable(image).run(*inputs), evaluate(graph, inputs))


def test_packed_weights_do_not_depend_on_the_size_of_a_piece(monkeypatch):
    graph, _ = network()
    whole = Image.build(graph, host_processor(), 1).weights.view("f")
    monkeypatch.setattr(packing, "_PIECE_VALUES", 1)
    np.testing.assert_allclose(Image.build(graph, host_processor(), 1).weights.view("f"), whole, rtol=1e-5, atol=1e-6)
