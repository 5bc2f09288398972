"""Whole networks through the public interface, against PyTorch."""

import numpy as np
import pytest
import torch
from support.kernels import PROCESSORS
from support.networks import CONVOLUTIONAL, network
from support.oracle import arrays, assert_results_match, pytorch_results

import lowtide
from lowtide.kernels.processor import host_processor
from lowtide.runtime.cpu import CpuModel
from lowtide.runtime.cpu.payloads import read_cpu_method

SAMPLE = {"shufflenet_v2_x0_5": 96, "regnet_y_400mf": 64, "timm:test_vit": None, "timm:test_convnext": None}
SAMPLE |= {"lraspp_mobilenet_v3_large": 96, "r3d_18": 32, "audio": None}


@pytest.mark.parametrize(("name", "size"), [*((name, 224) for name in CONVOLUTIONAL), *SAMPLE.items()])
def test_matches_pytorch(name, size):
    model, inputs = network(name, size=size)
    file, expected = lowtide.compile(model, inputs).to_bytes(), pytorch_results(model, inputs)
    assert_results_match(lowtide.load(file).run(*inputs), expected, 1e-4)
    for processor in set(PROCESSORS.values()) - {host_processor()} if name in CONVOLUTIONAL else ():
        assert_results_match(
            CpuModel(read_cpu_method(file).payload, processor=processor).run(*arrays(inputs)), expected, 1e-4
        )


def test_a_pretrained_text_encoder_serves_any_length():
    model, inputs = network("sentence-transformers/all-MiniLM-L6-v2", batch=2, size=12)
    shape = {0: torch.export.Dim("batch", min=1, max=8), 1: torch.export.Dim("length", min=2, max=256)}
    program = lowtide.compile(model, inputs, dynamic_shapes=(shape, shape))
    for batch, length in ((1, 5), (3, 40)):
        tokens, mask = torch.randint(1000, 9000, (batch, length)), torch.ones(batch, length, dtype=torch.int64)
        mask[0, -2:] = 0
        assert_results_match([program(tokens, mask)], pytorch_results(model, (tokens, mask)), 1e-4)
    with pytest.raises(lowtide.LowtideError, match="out of range"):
        program(np.full((1, 5), 10**6), np.ones((1, 5), np.int64))
    with pytest.raises(lowtide.LowtideError, match="from 2 to 256"):
        program(np.ones((1, 257), np.int64), np.ones((1, 257), np.int64))


def test_one_file_serves_any_image_size():
    model, inputs = network("squeezenet1_1", batch=2, size=80)
    sizes = {0: torch.export.Dim("n", max=4), **{at: torch.export.Dim(f"size{at}", min=48, max=300) for at in (2, 3)}}
    program = lowtide.load(lowtide.compile(model, inputs, dynamic_shapes=(sizes,)).to_bytes())
    for shape in ((1, 3, 49, 131), (3, 3, 96, 64), (1, 3, 49, 131)):
        x = torch.randn(shape)
        assert_results_match([program(x)], pytorch_results(model, (x,)), 1e-4)
