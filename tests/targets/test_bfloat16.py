"""`precision="bfloat16"` on the cpu target."""

import numpy as np
import pytest
import torch
from support.graphs import Builder, random_network
from support.kernels import assert_kernels_match_oracle, run_kernels
from support.microkernels import XEON_WITH_AMX, expanded
from support.oracle import graph_of
from torch import nn

import lowtide
from lowtide.c_export.processors import named_processor
from lowtide.ir import build
from lowtide.kernels.plan.groups import plan_stages
from lowtide.passes.precision import weights_in_bfloat16

ZEN = named_processor("x86_64-linux-gnu", "znver4")
OTHERS = [
    ZEN,
    XEON_WITH_AMX,
    named_processor("aarch64-linux-gnu", "neoverse-v2"),
    named_processor("x86_64-linux-gnu", "haswell"),
]


def test_the_file_is_half_as_large_and_the_result_is_near_pytorchs():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(1000, 64), nn.Conv1d(20, 96, 3), nn.GELU(), nn.Linear(62, 400)).eval()
    tokens = torch.randint(1000, (2, 20))
    whole, half = (lowtide.compile(model, (tokens,), precision=it).to_bytes() for it in ("float", "bfloat16"))
    assert len(half) < 0.55 * len(whole)
    result, expected = lowtide.load(half)(tokens.numpy()), model(tokens).detach().numpy()
    assert result.dtype == np.float32
    np.testing.assert_allclose(result, expected, rtol=0, atol=0.01 * np.abs(expected).max())


def test_another_target_names_the_one_that_has_it():
    with pytest.raises(lowtide.LowtideError, match=r"has no precision 'bfloat16'.*cpu"):
        lowtide.compile(nn.Linear(2, 2), (torch.ones(2),), target="xnnpack", precision="bfloat16")


@pytest.mark.parametrize("seed", range(16))
def test_a_random_network_is_near_the_oracle(seed):
    graph, inputs = random_network(seed, layers=4, largest=20)
    processor = expanded(OTHERS[seed % len(OTHERS)]) if seed % 3 else None
    assert_kernels_match_oracle(weights_in_bfloat16(graph), inputs, processor, tolerance=2e-2)


def test_a_tensor_that_more_than_products_read_keeps_its_precision():
    builder = Builder(0)
    x = build.binary("add", builder.input(1, 64, 8, 8), 1000.0)
    joined = build.concat([x, build.clamp(x, 0)], 1)
    graph, inputs = builder.finish(builder.same_conv(joined, 64, 1), build.binary("sub", x, 1000.0))
    _, centred = run_kernels(weights_in_bfloat16(graph), inputs, expanded(ZEN))
    np.testing.assert_allclose(centred, inputs[0], atol=1e-4)


def test_winograds_products_in_bfloat16_are_nearly_as_exact_as_direct_ones():
    builder, processor = Builder(0), expanded(ZEN)
    graph, inputs = builder.finish(builder.same_conv(build.clamp(builder.input(1, 192, 16, 16), 0), 192, 3))
    graph = weights_in_bfloat16(graph)
    assert any(stage.name.startswith("winograd F(2x2)") for stage in plan_stages(graph, processor))
    assert_kernels_match_oracle(graph, inputs, processor, tolerance=6e-3)


class Mixer(nn.Module):
    """Products that read the results of kernels of other kinds."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 256)

    def forward(self, x):
        heads = x.unflatten(2, (2, 32)).transpose(1, 2)
        attended = nn.functional.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(2)
        updated = x.index_copy(1, torch.tensor([3]), x[:, :1])
        results = attended, updated, x.cumsum(1), x.sort(2).values, x.softmax(2), nn.functional.layer_norm(x, (64,))
        return [self.layer(result) for result in results]


def test_any_kernel_may_come_before_a_product():
    model, inputs = Mixer().eval(), (torch.randn(1, 48, 64),)
    graph = weights_in_bfloat16(graph_of(model, inputs))
    assert_kernels_match_oracle(graph, [inputs[0].numpy()], expanded(ZEN), tolerance=1e-2)
