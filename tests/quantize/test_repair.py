"""Equalizing, widening and what must stay exact, on the real targets."""

import warnings

import numpy as np
import pytest
import torch
from support.graphs import random_network
from support.oracle import pytorch_results
from support.quantizing import Function, draws, ill_scaled
from torch import nn
from torch.nn import functional

import lowtide
from lowtide.frontend.simulation import Simulation
from lowtide.ir.evaluate import evaluate
from lowtide.quantize import Constraints, Scheme, trial
from lowtide.quantize.precondition import precondition
from lowtide.quantize.regions import find_regions
from lowtide.verification.compare import signal_to_noise

TARGETS = ["cpu", "xnnpack", "openvino", "tosa", "ethos-u55-128", "vgf"]
ONE_OF_EACH_KIND = ["cpu", "xnnpack", "ethos-u85-256"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore", category=lowtide.errors.LowtideWarning):
        yield


def compiled(model, batches, target, **options):
    """The program, with its first result and PyTorch's on a batch that it was not calibrated on."""
    quantization = lowtide.Quantization(**options)
    program = lowtide.compile(model.eval(), batches[0], target, "int8", batches[1:], quantization=quantization)
    return program, program.run(*batches[0])[0], pytorch_results(model, batches[0])[0]


def quality(model, batches, target, **options):
    return signal_to_noise(*compiled(model, batches, target, **options)[1:])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("activation", [nn.ReLU, nn.SiLU, nn.Hardswish])
def test_channels_of_unlike_sizes(activation, target):
    model, batches = ill_scaled(activation), draws(17, (1, 4, 8, 8))
    assert quality(model, batches, "cpu", repair=False, min_snr=None) < 12
    program, ours, true = compiled(model, batches, target)
    assert signal_to_noise(ours, true) > 22
    report = program.report.to_dict()
    assert (len(report["partitions"]), report["fallbacks"]) == (1, [])
    if activation is nn.ReLU or target == "cpu":
        assert report["accuracy"]["widened"] == []


@pytest.mark.parametrize(
    "constraints",
    [Constraints(), Constraints(fuses=True), Constraints(integer_only=True)],
    ids=["uniform", "fusing", "npu"],
)
def test_any_gains_that_the_ties_allow_keep_the_function(constraints, monkeypatch):
    numbers = np.random.default_rng(0)

    def any_gains(component, sources):
        gains = np.minimum(numbers.uniform(0.5, 2, len(component.limits)), component.limits).astype(np.float32)
        gains[0] = 1
        return {node: gains[variables] for node, variables in component.variables.items()}

    monkeypatch.setattr(trial, "equalize", any_gains)
    monkeypatch.setattr(trial, "_WORTHWHILE", np.inf)
    equalized = 0
    for seed in range(50):
        graph, inputs = random_network(seed, layers=5, largest=10)
        scheme = Scheme("a16w8", constraints=constraints)
        laboratory = trial.Laboratory(find_regions(precondition(graph, scheme), scheme), [inputs], Simulation, scheme)
        conversion = laboratory.attempt(laboratory.plain, frozenset(laboratory.plain.graph.nodes)).conversion
        equalized += bool(conversion.gains)
        assert min(map(signal_to_noise, evaluate(conversion.graph, inputs), evaluate(graph, inputs))) > 27, seed
    assert equalized > 25


@pytest.mark.parametrize("target", ["cpu", "xnnpack"])
def test_a_float_gate_takes_up_the_gains_of_its_features(target):
    expand, gate, head = nn.Conv2d(4, 16, 1), nn.Conv2d(4, 16, 1), nn.Conv2d(16, 8, 1)
    sizes = torch.logspace(-1, 2, 16)
    expand.weight.data *= sizes[:, None, None, None]
    expand.bias.data *= sizes
    head.weight.data /= sizes[:, None, None]

    def excite(expand, gate, head, x):
        return head(expand(x).relu() * gate(x.mean((2, 3), keepdim=True)).exp())

    model, batches = Function(excite, expand, gate, head), draws(17, (1, 4, 16, 16))
    assert quality(model, batches, target, repair=False, min_snr=None) < 15
    program, ours, true = compiled(model, batches, target)
    assert signal_to_noise(ours, true) > 27
    assert program.report.to_dict()["accuracy"]["widened"] == []


@pytest.mark.parametrize("target", ONE_OF_EACH_KIND)
def test_unlike_ranges_joined_for_a_layer(target):
    large, small, head = nn.Conv1d(8, 8, 1), nn.Conv1d(8, 8, 1), nn.Conv1d(16, 8, 1)
    large.weight.data *= 500
    head.weight.data[:, :8] /= 500
    model = Function(lambda a, b, c, x: c(torch.cat([a(x), b(x)], 1).relu()), large, small, head)
    program, ours, true = compiled(model, draws(9, (1, 8, 30)), target)
    assert signal_to_noise(ours, true) > 28
    assert program.report.to_dict()["accuracy"]["widened"] == []


@pytest.mark.parametrize("target", TARGETS)
def test_a_detector_keeps_its_scores(target):
    def decode(boxes, scores, x):
        return torch.cat([boxes(x).sigmoid() * 640, (scores(x) * 4 - 4).sigmoid()], 1).transpose(1, 2)

    model = Function(decode, nn.Conv1d(8, 4, 1), nn.Conv1d(8, 20, 1))
    _, ours, true = compiled(model, draws(17, (1, 8, 100)), target)
    assert (true[..., 4:] > 0.5).sum() > 20
    assert np.abs(ours - true)[..., 4:].max() < 0.1
    assert np.abs(ours - true)[..., :4].max() < 12


READERS = {
    "maximum": lambda y: y.amax(1),
    "softmax": lambda y: y.softmax(1),
    "logsumexp": lambda y: y.logsumexp(1),
    "sigmoid": lambda y: y.sigmoid(),
}


@pytest.mark.parametrize("target", ONE_OF_EACH_KIND)
@pytest.mark.parametrize(("fill", "reader"), list(zip([-1e9, -300.0, -torch.inf, -1e4], READERS, strict=True)))
@pytest.mark.parametrize("calibration_masks", [True, False])
def test_any_mask_before_any_reader(fill, reader, target, calibration_masks):
    model = Function(lambda layer, x, keep: READERS[reader](layer(x).masked_fill(~keep, fill)), nn.Linear(8, 8))
    keep = (torch.arange(6) < 4)[:, None]
    batches = [(x, keep | (at > 0 and not calibration_masks)) for at, (x,) in enumerate(draws(9, (4, 6, 8)))]
    assert quality(model, batches, target) > 22


@pytest.mark.parametrize(("fill", "reader"), [(-3e3, "maximum"), (-1e3, "logsumexp")])
def test_a_fill_that_16_bits_barely_hold(fill, reader):
    model = Function(lambda layer, x, keep: READERS[reader](layer(x).masked_fill(~keep, fill)), nn.Linear(16, 24))
    batches = [(x, torch.rand(32, 24) < 0.7) for (x,) in draws(25, (32, 16))]
    _, ours, true = compiled(model, batches, "ethos-u55-128")
    assert signal_to_noise(ours - true.mean(), true - true.mean()) > 21


def test_a_constant_border_is_judged_by_its_size():
    model = Function(lambda layer, x: functional.pad(layer(x), (1, 1), value=0.7), nn.Conv2d(3, 8, 3))
    assert quality(model, draws(9, (1, 3, 8, 8)), "xnnpack", repair=False, min_snr=30) > 30


def test_pixels_between_plus_and_minus_one_are_not_rounded_at_random():
    model, levels = nn.Conv2d(1, 1, 1), torch.arange(256.0).reshape(1, 1, 16, 16) / 127.5 - 1
    program = lowtide.compile(model.eval(), (levels,), "cpu", "int8", [(levels,)] * 4)
    errors = (program(levels) - pytorch_results(model, (levels,))[0]).ravel() / model.weight.item() * 127.5
    assert np.count_nonzero(np.abs(np.diff(errors)) > 0.1) == 1  # at zero


@pytest.mark.parametrize("target", ONE_OF_EACH_KIND)
@pytest.mark.parametrize(
    "masked",
    [
        lambda y, keep: y + (1 - keep) * -1e4,
        lambda y, keep: y - (1 - keep) * 1e4,
        lambda y, keep: y * keep + (keep - 1) * 1e9,
        lambda y, keep: y + (keep + 1e-30).log(),
        lambda y, keep: y + (keep == 0) * -1e4,
    ],
)
def test_an_additive_mask_that_calibration_left_at_zero(masked, target):
    model = Function(lambda layer, x, keep: masked(layer(x), keep[None]).softmax(1), nn.Linear(8, 8))
    batches = [(x, ((torch.arange(8) < 5) | (at > 0)).float()) for at, (x,) in enumerate(draws(5, (16, 8)))]
    assert quality(model, batches, target) > 21


@pytest.mark.parametrize("target", ONE_OF_EACH_KIND)
@pytest.mark.parametrize("standardized", [True, False])
def test_sensors_with_offsets_and_units_of_their_own(standardized, target):
    mean, spread, layer = torch.tensor([101325, 21, 0.4, 1500]), torch.tensor([50, 3, 0.1, 200]), nn.Linear(4, 8)
    if not standardized:  # the layer has learnt to do it
        layer.weight.data /= spread
        layer.bias.data -= layer.weight.data @ mean
    model = Function(lambda layer, x: layer((x - mean) / spread if standardized else x), layer)
    assert quality(model, [(mean + spread * x,) for (x,) in draws(17, (16, 4))], target) > 20


def test_a_deep_residual_sum_is_as_accurate_without_floats():
    def residual(layers, x):
        for layer in layers:
            x = x + 0.2 * layer(x).relu()
        return x

    model = Function(residual, nn.ModuleList(nn.Conv2d(16, 16, 1) for _ in range(16)))
    batches = draws(13, (1, 16, 8, 8))
    assert quality(model, batches, "ethos-u55-128") > 29


@pytest.mark.parametrize("target", ONE_OF_EACH_KIND)
def test_phases(target):
    rates = torch.logspace(0, -3, 8)
    model = Function(lambda layer, t: layer((t * rates).sin()), nn.Linear(8, 8))
    assert quality(model, [(torch.rand(16, 1) * 1000,) for _ in range(5)], target) > 30


@pytest.mark.parametrize("target", ONE_OF_EACH_KIND)
def test_coordinates_and_class_ids_beside_scores(target):
    def peaks(heat):
        score, at = heat.max(1)
        return torch.stack([at.float() % 48, (at.float() / 48).floor(), score], 1)

    batches = [((torch.rand(4, 3072) / 2).scatter(1, torch.randint(3072, (4, 1)), 1.0),) for _ in range(5)]
    _, ours, true = compiled(Function(peaks), batches, target)
    np.testing.assert_array_equal(ours[:, :2], true[:, :2])


@pytest.mark.parametrize("target", ONE_OF_EACH_KIND)
def test_compared_values(target):
    model = Function(lambda ids, x: torch.where(ids == 301, x, -x))
    batches = [(torch.randint(299, 303, (64,)).float(), x) for (x,) in draws(20, (64,))]
    assert quality(model, batches, target) > 25


@pytest.mark.parametrize("target", ONE_OF_EACH_KIND)
def test_grid_sample_stays_inside_its_image(target):
    model = Function(
        lambda layer, x, grid: functional.grid_sample(layer(x), grid, align_corners=False), nn.Conv2d(2, 2, 1)
    )
    assert quality(model, draws(11, (1, 2, 20, 30), (1, 16, 16, 2)), target) > 25


@pytest.mark.parametrize("target", ["cpu", "xnnpack"])
def test_rows_of_unlike_sizes_and_an_outlying_channel(target):
    norm, layer = nn.LayerNorm(64), nn.Linear(64, 64, bias=False)
    norm.weight.data[0], layer.weight.data[:, 0] = 100, layer.weight.data[:, 0] / 100
    model = Function(lambda norm, layer, x, size: layer(norm(x) * size.exp()), norm, layer)
    batches = [(x, size * (5 if at == 0 else 0.1)) for at, (x, size) in enumerate(draws(9, (32, 64), (32, 1)))]
    _, ours, true = compiled(model, batches, target)
    assert min(map(signal_to_noise, ours, true)) > 25


@pytest.mark.parametrize("target", ["cpu", "xnnpack", "openvino", "tosa"])
@pytest.mark.parametrize("tie", ["shared", "equal"])
def test_an_embedding_table_has_8_bits_and_is_stored_once(tie, target):
    table, head = nn.Embedding(2000, 128), nn.Linear(128, 2000, bias=False)
    table.weight.data *= torch.logspace(-2, 0, 2000)[:, None]
    head.weight = table.weight if tie == "shared" else nn.Parameter(table.weight.detach().clone())
    model = nn.Sequential(table, nn.LayerNorm(128), head)
    program, ours, true = compiled(model, [(torch.randint(2000, (1, 12)),) for _ in range(5)], target)
    assert min(map(signal_to_noise, ours[0], true[0])) > 28
    assert len(program.to_bytes()) < table.weight.numel() * 1.3


@pytest.mark.parametrize("target", ONE_OF_EACH_KIND)
@pytest.mark.parametrize(("scale", "dtype"), [(255, torch.uint8), (32767, torch.int16), (640, torch.int64)])
def test_integers_that_are_amounts_may_be_a_little_off(scale, dtype, target):
    model = Function(lambda layer, x: (layer(x).sigmoid() * scale).to(dtype), nn.Conv2d(3, 3, 3))
    program, ours, true = compiled(model, draws(9, (1, 3, 12, 12)), target)
    assert signal_to_noise(ours, true) > 30
    assert dtype == torch.int64 or program.report.to_dict()["accuracy"]["widened"] == []


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("target", ["cpu", "openvino"])
def test_a_nan_that_is_not_selected_does_no_harm(target):
    model = Function(lambda layer, x: layer(torch.where(x > 0, x.sqrt(), 0.0)), nn.Linear(8, 8))
    assert quality(model, draws(9, (16, 8)), target) > 25


def test_a_window_of_only_padding_stays_on_the_accelerator():
    program, ours, true = compiled(nn.MaxPool2d(2, 3, 1, (1, 2)), draws(3, (1, 2, 4, 1)), "ethos-u55-128")
    assert np.isneginf(true).all()
    assert np.isfinite(ours).all()
    assert program.report.to_dict()["fallbacks"] == []


@pytest.mark.parametrize("target", ["ethos-u55-128", "tosa"])
def test_attention_over_many_tokens_with_8_bit_products(target):
    def attend(project, x):
        return functional.scaled_dot_product_attention(*project(x).chunk(3, -1))

    program, ours, true = compiled(Function(attend, nn.Linear(8, 24)), draws(7, (1, 1, 160, 8)), target)
    assert signal_to_noise(ours, true) > 27
    assert program.report.to_dict()["fallbacks"] == []


def test_a_16_bit_table_errs_to_neither_side():
    x = torch.randn(1, 4000)
    x[0, 0] = 80
    ours = lowtide.compile(nn.GELU().eval(), (x,), "tosa", "a16w8", [(x,)]).run(x)[0]
    assert abs((ours - functional.gelu(x).numpy()).mean()) < 5e-4


def test_a_16_bit_norm_of_small_rows_beside_an_outlier():
    x = torch.randn(1, 4, 192)
    x[0, 0, 0] = 1500
    model = nn.LayerNorm(192).eval()
    ours = lowtide.compile(model, (x,), "tosa", "a16w8", [(x,)]).run(x)[0]
    assert min(map(signal_to_noise, ours[0], pytorch_results(model, (x,))[0][0])) > 25


@pytest.mark.parametrize("target", ONE_OF_EACH_KIND)
def test_a_unit_that_calibration_never_switched_on(target):
    rare, head = nn.Linear(1, 4), nn.Linear(4, 4)
    rare.weight.data[:], rare.bias.data[:] = 4, -9
    model = Function(lambda rare, head, x: head(functional.silu(rare(x[:, :1]))) + x, rare, head)
    batches = [(x.clamp(max=2.1),) for (x,) in draws(40, (1, 4))]
    batches[0][0][0, 0], batches[1][0][0, 1] = 2.8, 3
    assert quality(model, batches, target) > 22


@pytest.mark.parametrize("target", ["ethos-u55-128", "ethos-u85-256"])
def test_a_table_has_a_scale_for_each_row_without_floats(target):
    table = nn.Embedding(50, 32)
    table.weight.data[::2] *= 100
    model = nn.Sequential(table, nn.LayerNorm(32))
    assert quality(model, [(torch.randint(50, (1, 12)),) for _ in range(5)], target) > 28


@pytest.mark.parametrize(("layer", "shape"), [(nn.Conv2d, (2, 64, 5, 3)), (nn.Conv1d, (2, 64, 7))])
def test_a_pointwise_layer_keeps_8_bit_weights_beside_a_widened_tensor(layer, shape):
    model = Function(lambda layer, x, rest: torch.cat([layer(x), rest * 1e4], 1), layer(64, 512, 1))
    program, ours, true = compiled(model, draws(5, shape, shape), "xnnpack")
    assert signal_to_noise(ours[:, :512], true[:, :512]) > 30
    assert program.report.to_dict()["accuracy"]["widened"]
    assert len(program.to_bytes()) < 64 * 512 * 2


@pytest.mark.parametrize("target", ["cpu", "xnnpack"])
def test_a_large_layer_whose_rows_cannot_be_rounded(target):
    layer, offsets = nn.Linear(64, 512), torch.randn(64) * 300
    layer.bias.data -= layer.weight.data @ offsets
    assert quality(layer, [(x + offsets,) for (x,) in draws(9, (32, 64))], target) > 25
