"""Models that torchao or dynamic PT2E has quantized keep their integers."""

import numpy as np
import pytest
import torch
import torch.ao.quantization.fx._decomposed
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import XNNPACKQuantizer, get_symmetric_quantization_config
from support.oracle import graph_of, pytorch_results
from torch import nn
from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig
from torchao.quantization import (
    Float8WeightOnlyConfig,
    Int4Tensor,
    Int8DynamicActivationInt8WeightConfig,
    Int8DynamicActivationIntxWeightConfig,
    Int8WeightOnlyConfig,
    IntxWeightOnlyConfig,
    MappingType,
    PerAxis,
    PerGroup,
    PerTensor,
    quantize_,
)
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import lowtide
from lowtide.ir import ops
from lowtide.ir.evaluate import evaluate
from lowtide.verification.compare import signal_to_noise

decomposed = torch.ops.quantized_decomposed
ASYMMETRIC = MappingType.ASYMMETRIC
EXACT, ROUNDED = 100, 33  # decibels. Activations are rounded in finer blocks than PyTorch's
TOKENS = (torch.randint(200, (2, 9), generator=torch.Generator().manual_seed(0)),)

# Each with its bits, and whether it rounds activations.
CONFIGS = {
    "int8": (Int8WeightOnlyConfig(), 8, False),
    "int8 groups": (Int8WeightOnlyConfig(granularity=PerGroup(32)), 8, False),
    "int8 dynamic": (Int8DynamicActivationInt8WeightConfig(), 8, True),
    "int8 dynamic asymmetric": (Int8DynamicActivationInt8WeightConfig(act_mapping_type=ASYMMETRIC), 8, True),
    "int8 dynamic tensor": (Int8DynamicActivationInt8WeightConfig(granularity=PerTensor()), 8, True),
    "int4": (IntxWeightOnlyConfig(torch.int4, PerGroup(16)), 4, False),
    "int3 asymmetric": (IntxWeightOnlyConfig(torch.int3, PerGroup(64), ASYMMETRIC), 4, False),
    "int6 rows": (IntxWeightOnlyConfig(torch.int6, PerAxis(0)), 8, False),
    "int4 dynamic": (Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32)), 4, True),
    "int4 dynamic asymmetric": (Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(64), ASYMMETRIC), 4, True),
}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(200, 64), nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 200, bias=False)).eval()


def quantized(name, dtype=torch.float32):
    config, bits, _ = CONFIGS[name]
    model = network().to(dtype)
    quantize_(model, config)
    table = IntxWeightOnlyConfig(torch.int4, PerGroup(32)) if bits == 4 else Int8WeightOnlyConfig()
    quantize_(model, table, lambda layer, _: isinstance(layer, nn.Embedding))
    return model


def assert_packed(graph, bits, rounds, lookups=1):
    layers = [node.op for node in graph.operations if isinstance(node.op, ops.PackedLinear)]
    assert [(op.bits, bool(op.rounding)) for op in layers] == [(bits, rounds)] * 2
    assert sum(isinstance(node.op, ops.PackedTake) for node in graph.operations) == lookups


def agreement(graph, model):
    return signal_to_noise(evaluate(graph, [TOKENS[0].numpy()])[0], pytorch_results(model, TOKENS)[0])


@pytest.mark.parametrize("name", CONFIGS)
def test_each_configuration_stays_packed(name):
    model, (_, bits, rounds) = quantized(name), CONFIGS[name]
    graph = graph_of(model, TOKENS)
    assert_packed(graph, bits, rounds)
    assert not any(isinstance(node.op, ops.Reduce) for node in graph.operations)
    assert agreement(graph, model) > (ROUNDED if rounds else EXACT)


@pytest.mark.parametrize("name", ["int8 dynamic", "int4 dynamic asymmetric"])
def test_so_it_does_when_decomposed_and_then_activations_are_rounded_as_written(name):
    model = quantized(name)
    graph = graph_of(torch.export.export(model, TOKENS).run_decompositions(), None)
    assert_packed(graph, CONFIGS[name][1], rounds=False)
    assert agreement(graph, model) > 60


@pytest.mark.parametrize("target", ["cpu", "xnnpack"])
@pytest.mark.parametrize("name", ["int8", "int8 dynamic", "int4 dynamic"])
def test_the_module_compiles_for_any_length(name, target):
    model, shapes = quantized(name), ({1: torch.export.Dim("length", max=64)},)
    program = lowtide.compile(model, TOKENS, target, dynamic_shapes=shapes)
    report, tokens = program.report.to_dict(), TOKENS[0][:, :5]
    assert report["precision"] == f"w{CONFIGS[name][1]}" and report["memory"]["weight_bytes"] < 52_000
    assert signal_to_noise(program(tokens), pytorch_results(model, (tokens,))[0]) > ROUNDED


@pytest.mark.parametrize("name", ["int8", "int8 dynamic", "int4 dynamic"])
def test_a_bfloat16_model_stays_packed(name):
    model = quantized(name, torch.bfloat16)
    graph = graph_of(model, TOKENS)
    assert_packed(graph, *CONFIGS[name][1:])
    assert agreement(graph, model) > 30


@pytest.mark.parametrize("target", ["cpu", "xnnpack"])
@pytest.mark.parametrize(("dtype", "least"), [(torch.float32, EXACT), (torch.bfloat16, 40)])
def test_int4_weights_in_the_order_of_pytorchs_cpu_kernel(target, dtype, least):
    torch.manual_seed(0)
    model, x = nn.Linear(128, 80, dtype=dtype).eval(), torch.randn(2, 5, 128, dtype=dtype)
    quantize_(model, PrototypeInt4WeightOnlyConfig(group_size=32, set_inductor_config=False))
    program = lowtide.compile(model, (x,), target)
    assert program.report.to_dict()["memory"]["weight_bytes"] < 128 * 80
    assert signal_to_noise(program(x), pytorch_results(model, (x,))[0]) > least


def test_int4_weights_that_were_made_for_a_gpu():
    """Making them and running them both need one, so they are put together here."""
    torch.manual_seed(0)
    steps, scales, zeros = torch.randint(-8, 8, (24, 96), dtype=torch.int8), torch.rand(3, 24), torch.randn(3, 24)
    model, x, gains = nn.Linear(96, 24).eval(), torch.randn(5, 96), torch.rand(96)
    model.weight.data = (steps.view(24, 3, 32) * scales.T[..., None] + zeros.T[..., None]).flatten(1)
    (expected,) = pytorch_results(model, (x * gains,))
    weights = Int4Tensor(steps[:, 1::2] << 4 | steps[:, ::2] & 15, scales, zeros, [1, 32], steps.shape, gains)
    model.weight = nn.Parameter(weights, requires_grad=False)
    program = lowtide.compile(model, (x,))
    assert program.report.to_dict()["precision"] == "w4" and signal_to_noise(program(x), expected) > EXACT


def test_an_archive_of_unwrapped_weights_compiles(tmp_path):
    model = quantized("int4 dynamic")
    torch.export.save(torch.export.export(model, TOKENS).run_decompositions({}), tmp_path / "model.pt2")
    assert (
        signal_to_noise(lowtide.compile(tmp_path / "model.pt2")(*TOKENS), pytorch_results(model, TOKENS)[0]) > ROUNDED
    )


def test_a_tied_table_is_stored_once():
    model = nn.Sequential(nn.Embedding(200, 64), nn.Linear(64, 200, bias=False)).eval()
    model[1].weight = model[0].weight
    quantize_(model, CONFIGS["int4"][0], lambda layer, _: hasattr(layer, "weight"))
    assert lowtide.compile(model, TOKENS).report.to_dict()["memory"]["weight_bytes"] == 200 * (32 + 4 * 4)


def dynamic_pt2e(model, inputs, *, per_channel=True):
    config = get_symmetric_quantization_config(is_per_channel=per_channel, is_dynamic=True)
    module = torch.export.export(model, inputs).module(check_guards=False)
    observed = prepare_pt2e(module, XNNPACKQuantizer().set_global(config))
    observed(*inputs)
    return torch.export.export(convert_pt2e(observed), inputs)


@pytest.mark.parametrize("per_channel", [True, False])
def test_dynamic_pt2e_stays_packed(per_channel):
    exported = dynamic_pt2e(network(), TOKENS, per_channel=per_channel)
    assert_packed(graph_of(exported, None), 8, True, lookups=0)
    assert signal_to_noise(lowtide.compile(exported)(*TOKENS), pytorch_results(exported.module(), TOKENS)[0]) > 30


def test_a_dynamic_convolution_keeps_pytorchs_arithmetic():
    inputs = (torch.randn(2, 4, 6, 6),)
    exported = dynamic_pt2e(nn.Sequential(nn.Conv2d(4, 8, 3)).eval(), inputs)
    assert signal_to_noise(lowtide.compile(exported)(*inputs), pytorch_results(exported.module(), inputs)[0]) > 60


class PerToken(nn.Module):
    """The operators that ExecuTorch's language models use."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(4)  # which gives ties
        self.register_buffer("table", torch.randint(-128, 128, (200, 64), dtype=torch.int8))
        self.register_buffer("nibbles", torch.randint(256, (200, 32), dtype=torch.uint8))
        self.register_buffer("weight", torch.randint(-8, 8, (200, 64), dtype=torch.int8))
        self.register_buffer("scales", torch.rand(200, 2))
        self.register_buffer("zeros", torch.randint(-2, 3, (200, 2)))

    def forward(self, tokens):
        x = decomposed.embedding_byte(self.table, self.scales, None, -128, 127, tokens)
        x = x + 16 * decomposed.embedding_4bit(self.nibbles, self.scales, None, -8, 7, tokens)
        chosen = decomposed.choose_qparams_per_token_asymmetric(x, torch.int8)
        steps = decomposed.quantize_per_token(x, *chosen, -128, 127, torch.int8)
        rounded = decomposed.dequantize_per_token(steps, *chosen, -128, 127, torch.int8, torch.float32)
        stored = self.weight, self.scales, self.zeros, -8, 7, torch.int8, 32, torch.float32
        return nn.functional.linear(rounded, decomposed.dequantize_per_channel_group(*stored)), rounded, x, chosen[0]


def test_the_operators_for_tokens_and_groups():
    import executorch.exir.passes._quant_patterns_and_replacements  # noqa: F401 (defines the embeddings)

    graph, expected = graph_of(model := PerToken(), TOKENS), pytorch_results(model, TOKENS)
    assert sum(isinstance(node.op, ops.Packed) for node in graph.operations) == 3
    product, rounded, x, scales = evaluate(graph, [TOKENS[0].numpy()])
    assert signal_to_noise(product, expected[0]) > ROUNDED
    # PyTorch divides in float64, so a value that is within float32's error of half a step may go either way.
    is_tie = np.abs(x / scales % 1 - 0.5) < 2e-5
    assert is_tie.mean() < 0.02 and (np.abs(rounded - expected[1]) / scales < is_tie + 1e-4).all()


def test_what_cannot_run_is_refused_with_a_remedy():
    with pytest.raises(lowtide.LowtideError, match=r"portable.*w8"):
        lowtide.compile(quantized("int8"), TOKENS, "portable")
    with pytest.raises(lowtide.LowtideError, match="quantized to w8 already"):
        lowtide.compile(quantized("int8"), TOKENS, precision="w4")
    quantize_(model := network(), Float8WeightOnlyConfig())
    with pytest.raises(lowtide.LowtideError, match=r"Float8Tensor.*IntxWeightOnlyConfig"):
        lowtide.compile(model, TOKENS)
