"""The w8 and w4 precisions, from a module to its results."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from support.oracle import graph_of, pytorch_results
from torch import nn

import lowtide
from lowtide.errors import AccuracyError, GraphError, LowtideError, LowtideWarning
from lowtide.frontend.simulation import Simulation
from lowtide.ir import Node, TensorType, build, ops
from lowtide.ir.blocks import in_blocks
from lowtide.ir.packed import PackedWeights
from lowtide.ir.types import BFLOAT16, FLOAT32, INT8, UINT8
from lowtide.quantize import Scheme
from lowtide.quantize.packing import Packer
from lowtide.quantize.packing.formats import BlockFormat
from lowtide.quantize.packing.rounding import round_matrix
from lowtide.verification.compare import signal_to_noise

SNR = {"w8": 34, "w4": 16}  # of a few layers with random weights


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def agreement(program, model, inputs):
    return signal_to_noise(program(*inputs), pytorch_results(model, inputs)[0])


def weight_bytes(program):
    return program.report.to_dict()["memory"]["weight_bytes"]


def packed_ops(model, inputs, precision):
    graph, _ = Packer().pack(graph_of(model.eval(), inputs), None, Simulation, Scheme(precision))
    return [node.op for node in graph.operations if isinstance(node.op, ops.Packed)]


def perceptron(*widths):
    layers = [it for pair in pairwise(widths) for it in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1]).eval()


class Tied(nn.Module):
    def __init__(self, vocabulary=300, layers=1):
        super().__init__()
        self.table, self.body = nn.Embedding(vocabulary, 64), perceptron(64, *[256] * layers, 64)

    def forward(self, tokens):
        return self.body(self.table(tokens)) @ self.table.weight.T


@pytest.mark.parametrize("precision", SNR)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_odd_layers_of_any_float_type_need_no_data(precision, dtype):
    model, inputs = perceptron(131, 250, 77).to(dtype), (torch.randn(3, 5, 131, dtype=dtype),)
    program = lowtide.load(lowtide.compile(model, inputs, precision=precision).to_bytes())
    assert (measured := agreement(program, model, inputs)) > SNR[precision]
    assert weight_bytes(program) * 8 < (131 + 77) * 250 * (int(precision[1]) + 0.8)
    accuracy = program.report.to_dict()["accuracy"]
    assert not accuracy if precision == "w8" else accuracy["snr_db"] == pytest.approx(measured, abs=2)


@pytest.mark.parametrize("precision", SNR)
def test_a_tied_table_is_stored_once_and_serves_any_length(precision):
    model, tokens = Tied().eval(), torch.randint(300, (2, 20))
    shapes = ({1: torch.export.Dim("length", max=64)},)
    program = lowtide.compile(model, (tokens,), precision=precision, dynamic_shapes=shapes)
    assert weight_bytes(program) * 8 < (300 + 512) * 64 * (int(precision[1]) + 1)
    for length in (1, 20):
        assert agreement(program, model, (tokens[:, :length],)) > SNR[precision]


def test_a_large_output_layer_keeps_8_bits_unless_it_is_most_of_the_model():
    tokens = (torch.arange(3),)
    assert [op.bits for op in packed_ops(Tied(4096, layers=3), tokens, "w4")] == [8, 4, 4, 4, 4, 8]
    assert [op.bits for op in packed_ops(Tied(4096), tokens, "w4")] == [4] * 4


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv1d(80, 40, 3, stride=2, padding=1), (2, 80, 21)),
        (lambda: nn.Conv2d(64, 48, 3, padding=(2, 0), dilation=2), (1, 64, 9, 11)),
        (lambda: nn.Conv2d(96, 32, 1, bias=False), (2, 96, 5, 5)),
        (lambda: nn.LSTM(48, 64), (20, 2, 48)),
    ],
)
def test_convolutions_and_recurrent_layers_are_packed(layer, shape):
    model, inputs = layer().eval(), (torch.randn(shape),)
    program = lowtide.compile(model, inputs, precision="w8")
    result, expected = program(*inputs), pytorch_results(model, inputs)[0]
    assert signal_to_noise(result[0] if isinstance(result, tuple) else result, expected) > SNR["w8"]
    assert weight_bytes(program) < 1.3 * sum(it.numel() for it in model.parameters())


class Fixed(nn.Module):
    """Constants that look like weights."""

    def __init__(self):
        super().__init__()
        self.register_buffer("transform", torch.randn(64, 48))
        self.register_buffer("filters", torch.rand(48, 32))
        self.register_buffer("mask", torch.full((32, 32), -torch.inf).triu(1))
        self.layer = nn.Linear(32, 32)

    def forward(self, frames, positions):
        spectrum = ((frames @ self.transform).square() @ self.filters).clamp(min=1e-10).log10()
        return (self.layer(spectrum) + self.mask[positions]).softmax(-1)


def test_a_spectrogram_and_a_mask_stay_exact():
    (op,) = packed_ops(Fixed(), (torch.randn(4, 64), torch.arange(4)), "w4")
    assert (type(op), op.depth) == (ops.PackedLinear, 32)


@pytest.mark.parametrize("target", ["cpu", "xnnpack"])
def test_outlying_activations_cost_little_at_8_bits(target):
    model, x = nn.Linear(256, 256, bias=False).eval(), torch.randn(40, 256)
    x[:, ::32] *= 30
    model.weight.data[:, ::32] /= 30
    program = lowtide.compile(model, (x,), target, "w8")
    assert agreement(program, model, (x,)) > 25


def test_without_data_the_accuracy_of_4_bits_is_estimated():
    model, tokens = Tied().eval(), (torch.zeros(2, 20, dtype=torch.long),)
    program = lowtide.compile(model, tokens, precision="w4")
    measured = agreement(program, model, (torch.randint(300, (2, 20)),))
    assert program.report.to_dict()["accuracy"]["snr_db"] == pytest.approx(measured, abs=1.5)
    assert program.report.to_dict()["accuracy"]["samples"] == 0


class Outlying(nn.Module):
    """A layer with a large weight in each block, on an input that is always zero."""

    def __init__(self, ending, weight=30):
        super().__init__()
        self.layer, self.ending = nn.Linear(128, 128, bias=False), ending
        self.layer.weight.data[:, ::32] *= weight
        self.register_buffer("gains", (torch.arange(128) % 32 > 0).float())
        self.register_buffer("kept", torch.zeros(16, 128))

    def forward(self, x):
        return self.ending(self, self.layer((x * self.gains).tanh()))


def keep(model, y):
    model.kept.copy_(y)


@pytest.mark.parametrize("ending", [lambda _, y: y, lambda _, y: y[y > 0]], ids=["plain", "selected"])
def test_a_model_that_4_bits_ruin_gets_a_warning_without_data(ending):
    with pytest.warns(LowtideWarning, match="on random inputs.*calibration data.*w8"):
        program = lowtide.compile(Outlying(ending), (torch.zeros(16, 128),), precision="w4")
    assert program.report.to_dict()["accuracy"]["snr_db"] < 10


def test_so_does_a_method_that_only_writes_state():
    methods = {"keep": Outlying(keep), "read": Outlying(lambda model, _: model.kept * 2)}
    with pytest.warns(LowtideWarning, match="kept"):
        lowtide.compile(methods, dict.fromkeys(methods, (torch.zeros(16, 128),)), precision="w4")


def test_random_inputs_show_which_weights_matter():
    model, inputs = Outlying(lambda _, y: y, 3), (torch.randn(16, 128),)
    options = (lowtide.Quantization(rounding=rounding, min_snr=None) for rounding in ("compensated", "nearest"))
    guided, blind = (lowtide.compile(model, inputs, precision="w4", quantization=it) for it in options)
    assert agreement(guided, model, inputs) > agreement(blind, model, inputs) + 0.3


@pytest.mark.parametrize("format", [BlockFormat(4, 32, INT8, 32), BlockFormat(8, 32, UINT8, 32)])
def test_searching_scales_beats_the_largest_weight_with_exact_scales(format):
    weights = np.random.default_rng(0).standard_t(8, (64, 512)).astype(FLOAT32)
    blocks, (low, high) = in_blocks(weights, 32), format.limits
    scales = np.take_along_axis(blocks, np.abs(blocks).argmax(-1)[..., None], -1) / low
    plain = np.rint(blocks / scales).clip(low, high) * scales
    assert signal_to_noise(round_matrix(weights, format).real(), weights) > signal_to_noise(plain, blocks) + 0.2


@pytest.mark.parametrize("dtype", [INT8, BFLOAT16])
def test_rows_of_any_size_are_rounded_alike(dtype):
    weights = np.random.default_rng(0).normal(size=(5, 64)) * [[1], [1e-20], [1e30], [0], [1]]
    weights[4, :32] = 0
    real = round_matrix(weights.astype(FLOAT32), BlockFormat(4, 32, dtype, 32)).real()
    assert min(signal_to_noise(real[row], weights[row]) for row in (0, 1, 2, 4)) > 16
    assert not real[weights == 0].any()


@pytest.mark.parametrize("precision", SNR)
def test_calibration_helps_and_is_reported(precision):
    model, mixing = perceptron(128, 128, 32), torch.randn(128, 128) * torch.logspace(0, -2, 128)[:, None]
    *data, inputs = [(torch.randn(64, 128) @ mixing,) for _ in range(17)]
    plain, calibrated = (lowtide.compile(model, inputs, precision=precision, calibration=it) for it in (None, data))
    measured, accuracy = agreement(calibrated, model, inputs), calibrated.report.to_dict()["accuracy"]
    assert measured > agreement(plain, model, inputs) + (3 if precision == "w4" else 0.5)
    assert accuracy["held_out"] and accuracy["snr_db"] == pytest.approx(measured, abs=2)


def test_methods_share_the_weights_that_one_of_them_calibrated():
    model, many, one = perceptron(256, 512, 256), (torch.randn(8, 256),), (torch.randn(1, 256),)
    methods, inputs = {"one": model, "many": model}, {"one": one, "many": many}
    program = lowtide.compile(methods, inputs, precision="w4", calibration={"many": [many]})
    assert len(program.to_bytes()) < 2 * 256 * 512 * 0.65


def test_options_and_refusals():
    model, inputs = perceptron(64, 64, 64), (torch.randn(4, 64),)

    def compile(target="cpu", calibration=None, **options):
        return lowtide.compile(model, inputs, target, "w4", calibration, quantization=lowtide.Quantization(**options))

    assert weight_bytes(compile(keep_float="2")) > 64 * 64 * 4
    with pytest.raises(AccuracyError, match=r"(?s)unusable in w4.*w8"):
        compile(calibration=[inputs], min_snr=60)
    with pytest.raises(LowtideError, match="integer_io would have no effect"):
        compile(integer_io=True)
    with pytest.raises(LowtideError, match=r"tosa.*w4"):
        compile("tosa")
    model[0].weight.data[3, 3] = torch.nan
    with pytest.raises(LowtideError, match=r"in 0 .*NaN.*keep_float"):
        compile()


@pytest.mark.parametrize("change", [{"bits": 8}, {"depth": 63}, {"block": 16}, {"rounding": 24}, {"has_units": False}])
def test_fields_that_do_not_suit_the_weights_are_refused(change):
    x = build.placeholder("x", TensorType((1, 64), FLOAT32))
    layer = PackedWeights(round_matrix(np.ones((8, 64), FLOAT32), BlockFormat(4, 32, INT8, 32))).linear(x, rounding=32)
    with pytest.raises(GraphError):
        Node(replace(layer.op, **change), layer.inputs)
