import numpy as np
import pytest
import torch
import torch.ao.quantization.fx._decomposed
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import XNNPACKQuantizer, get_symmetric_quantization_config
from support.oracle import arrays, graph_of, pytorch_results
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import lowtide
from lowtide.ir.evaluate import evaluate
from lowtide.ir.types import INT8

decomposed = torch.ops.quantized_decomposed


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2))
        self.branch = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.ReLU6())
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))

    def forward(self, x):
        x = self.stem(x)
        return self.head(torch.cat([x + self.branch(x), x], 1))


@pytest.fixture(scope="module", params=[True, False], ids=["per channel", "per tensor"])
def exported(request):
    torch.manual_seed(0)
    inputs = (torch.randn(1, 3, 12, 12),)
    quantizer = XNNPACKQuantizer().set_global(get_symmetric_quantization_config(is_per_channel=request.param))
    observed = prepare_pt2e(torch.export.export(Network().eval(), inputs).module(check_guards=False), quantizer)
    observed(*inputs)
    return torch.export.export(convert_pt2e(observed, fold_quantize=request.param), inputs)


def test_everything_between_the_boundaries_is_integer(exported):
    graph = graph_of(exported, None)
    assert all(node.dtype == INT8 and node.quant for node in graph.operations[:-1])


@pytest.mark.parametrize("target", ["cpu", "xnnpack", "openvino", "ethos-u55-128"])
def test_it_compiles_with_its_own_scales(exported, target, tmp_path):
    torch.export.save(exported, tmp_path / "model.pt2")
    program = lowtide.compile(tmp_path / "model.pt2", target=target)
    report, (inputs, _) = program.report.to_dict(), exported.example_inputs
    assert (report["precision"], len(report["partitions"]), report["fallbacks"]) == ("int8", 1, [])
    step = graph_of(exported, None).operations[-2].quant.scale
    np.testing.assert_allclose(program(*inputs), pytorch_results(exported.module(), inputs)[0], atol=2.01 * step)


def test_it_cannot_be_quantized_again(exported):
    with pytest.raises(lowtide.LowtideError, match="quantized already"):
        lowtide.compile(exported, calibration=[exported.example_inputs[0]])


def rounded(x, scale, zero_point, low, high, dtype):
    arguments = (scale, zero_point, low, high, dtype)
    return decomposed.dequantize_per_tensor(decomposed.quantize_per_tensor(x, *arguments), *arguments)


class ByHand(nn.Module):
    def __init__(self, limits, weight_zeros):
        super().__init__()
        self.limits = limits
        self.register_buffer("weight", torch.randint(-100, 100, (5, 8), dtype=torch.int8))
        self.register_buffer("bias", torch.randint(-999, 999, (5,), dtype=torch.int32))
        self.register_buffer("scales", torch.rand(5) / 100)
        self.register_buffer("zeros", torch.tensor(weight_zeros))

    def forward(self, x):
        weight = decomposed.dequantize_per_channel(self.weight, self.scales, self.zeros, 0, -127, 127, torch.int8)
        bias = decomposed.dequantize_per_tensor(self.bias, 1e-3, 0, -(2**31), 2**31 - 1, torch.int32)
        y = nn.functional.linear(rounded(x, 0.02, *self.limits), weight, bias)
        return rounded(y, 0.03, *self.limits), decomposed.quantize_per_tensor(x, 0.02, *self.limits)


@pytest.mark.parametrize("weight_zeros", [[0] * 5, [1, 2, 3, 4, 5]])
@pytest.mark.parametrize(
    "limits",
    [
        (120, 0, 255, torch.uint8),
        (60, 0, 127, torch.uint8),
        (0, -127, 127, torch.int8),
        (0, -32767, 32767, torch.int16),
    ],
)
def test_unsigned_narrow_and_wide_activations(limits, weight_zeros):
    torch.manual_seed(0)
    model, inputs = ByHand(limits, weight_zeros).eval(), (torch.randn(20, 8) * 2,)
    graph = graph_of(model, inputs)
    (actual, integers), expected = evaluate(graph, arrays(inputs)), pytorch_results(model, inputs)
    np.testing.assert_allclose(actual, expected[0], atol=0.031)
    assert integers.dtype == expected[1].dtype
    np.testing.assert_array_equal(np.maximum(integers, limits[1]), expected[1])
    assert integers.min() >= limits[1] - 1
    (layer,) = (node for node in graph.operations if node.op.name == "linear")
    assert bool(layer.quant) == (not any(weight_zeros))
