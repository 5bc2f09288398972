"""The judge of quantized results, and what `compile` does with its verdict."""

import json

import numpy as np
import pytest
import torch
from support.oracle import arrays, graph_of, pytorch_results
from support.quantizing import Function, draws, ill_scaled
from torch import nn

import lowtide
from lowtide.errors import AccuracyError, LowtideError
from lowtide.quantize.accuracy import Judgement
from lowtide.verification.compare import signal_to_noise
from lowtide.verification.layers import format_layers
from lowtide.verification.subject import Subject


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def judged(model, batches, spoil):
    judgement = Judgement(graph_of(model.eval(), batches[0]))
    for inputs in batches:
        expected = pytorch_results(model, inputs)
        judgement.add(arrays(inputs), list(map(spoil, expected)), expected)
    return judgement.snr


def to_8_bits(values):
    step = np.ptp(values) / 255
    return np.rint(values / step) * step


@pytest.mark.parametrize(
    "join",
    [
        lambda boxes, scores: torch.cat([boxes, scores], 1),
        lambda boxes, scores: torch.cat([boxes, scores], 1).transpose(1, 2).flatten(),
        lambda boxes, scores: torch.cat([boxes, scores[:, :1]], 1).clamp(min=0) * 2,
        lambda boxes, scores: torch.stack([boxes, scores], -1),
    ],
)
def test_large_parts_do_not_hide_small_ones(join):
    model = Function(lambda layer, x: join(layer(x).sigmoid() * 640, layer(-x).sigmoid()), nn.Conv1d(8, 40, 1))
    assert judged(model, draws(1, (1, 8, 50)), to_8_bits) < 0
    assert judged(model, draws(1, (1, 8, 50)), lambda y: y * 1.001) > 40


def test_nor_do_the_large_channels_of_one_layer():
    model = nn.Linear(8, 4)
    model.weight.data[0] *= 1e4
    assert judged(model, draws(10, (1, 8)), to_8_bits) < 30
    assert judged(model, draws(1, (20, 8)), to_8_bits) < 1


def test_nor_does_the_fill_of_a_mask():
    model = Function(lambda layer, x: layer(x).masked_fill(x > 0, -1e9), nn.Linear(8, 8))
    assert judged(model, draws(1, (20, 8)), to_8_bits) < 1


def test_nor_does_an_offset():
    assert judged(Function(lambda x: x + 1000), draws(1, (2000,)), lambda y: np.full_like(y, 1000)) < 31
    assert judged(Function(lambda x: x + 1000), draws(1, (1,)), lambda y: y + 1) > 59


@pytest.mark.parametrize("samples", [1, 2, 10])
@pytest.mark.parametrize(
    "finish", [lambda y: y, lambda y: (y * 8).softmax(1), lambda y: (y * 9 - 9).sigmoid(), lambda y: (y - 1).relu()]
)
@pytest.mark.parametrize("variation", [1, 1e-3])
def test_values_that_are_small_by_chance_raise_no_alarm(finish, samples, variation):
    model = Function(lambda layer, x: finish(layer(x * variation + 1)), nn.Linear(8, 1000))
    assert judged(model, draws(samples, (1, 8)), to_8_bits) > 20


def test_a_few_dead_channels_raise_no_alarm():
    model = nn.Linear(8, 100, bias=False)
    model.weight.data[:2] *= 1e-5
    assert judged(model, draws(1, (50, 8)), to_8_bits) > 30


@pytest.mark.parametrize(("count", "wrong", "passes"), [(1, 1, False), (8, 1, True), (8, 4, False), (1000, 130, False)])
def test_indices_are_judged_by_the_share_that_differ(count, wrong, passes):
    snr = judged(Function(lambda x: x.argmax(1)), draws(1, (count, 5)), lambda y: y + (np.arange(count) < wrong))
    assert (snr >= 10) == passes


def compiled(model, batches, target="cpu", **options):
    return lowtide.compile(
        model.eval(), batches[0], target, "int8", batches, quantization=lowtide.Quantization(**options)
    )


@pytest.mark.parametrize("target", ["cpu", "xnnpack", "openvino", "tosa"])
def test_the_report_says_what_new_data_gets(target):
    model, batches = ill_scaled(), draws(40, (1, 4, 8, 8))
    program = lowtide.load(compiled(model, batches[:32], target).to_bytes())
    accuracy = json.loads(json.dumps(program.report.to_dict(), allow_nan=False))["accuracy"]
    assert (accuracy["samples"], accuracy["held_out"]) == (5, True)
    ours = np.stack([program(*inputs) for inputs in batches[32:]])
    true = np.stack([pytorch_results(model, inputs)[0] for inputs in batches[32:]])
    assert signal_to_noise(ours - true.mean(), true - true.mean()) == pytest.approx(accuracy["snr_db"], abs=3)
    assert accuracy["snr_db"] > 20
    assert f"Accuracy: {accuracy['snr_db']:.1f} dB against float, on 5 held-out samples" in program.report.summary()


@pytest.mark.parametrize("count", [1, 4, 8])
def test_a_figure_from_very_few_samples_says_that_it_may_be_far_too_high(count):
    summary = compiled(nn.Conv2d(4, 4, 3), draws(count, (1, 4, 8, 8))).report.summary()
    assert ("new inputs can be 20 dB worse" in summary) == ("too few samples" in summary) == (count < 5)


def test_few_samples_are_all_calibrated_on_and_an_easy_model_is_not_widened():
    accuracy = compiled(nn.Conv2d(4, 4, 3), draws(3, (2, 4, 8, 8))).report.to_dict()["accuracy"]
    assert (accuracy["samples"], accuracy["held_out"], accuracy["widened"]) == (6, False, [])
    assert lowtide.compile(nn.ReLU().eval(), (torch.ones(1),)).report.to_dict()["accuracy"] is None


@pytest.mark.parametrize("place", range(4, 8))
def test_an_extreme_sample_is_never_held_out(place):
    model, batches = nn.Linear(8, 8), draws(30, (4, 8))
    batches[place] = (batches[place][0] * 5,)
    assert signal_to_noise(compiled(model, batches)(*batches[place]), pytorch_results(model, batches[place])[0]) > 30


def test_a_loader_may_reuse_its_buffer():
    model, batches = ill_scaled(), draws(24, (1, 4, 8, 8))
    buffer = np.empty((1, 4, 8, 8), np.float32)

    def loader():
        for (x,) in batches:
            buffer[...] = x.numpy()
            yield (buffer,)

    program = lowtide.compile(model, batches[0], precision="int8", calibration=loader())
    assert program.to_bytes() == compiled(model, batches).to_bytes()


def test_an_unusable_model_is_refused_with_its_layers_and_remedies():
    model = Function(lambda a, b, x: torch.cat([a(x) * 1e4, b(x)], 1), nn.Linear(8, 8), nn.Linear(8, 8))
    batches = draws(8, (16, 8))
    with pytest.raises(AccuracyError, match=r"(?s)output output has .* 10 dB is required.*aten.cat.*drop integer_io"):
        compiled(model, batches, integer_io=True)
    assert compiled(model, batches, integer_io=True, min_snr=None).report.to_dict()["accuracy"]["snr_db"] < 10
    assert compiled(model, batches).report.to_dict()["accuracy"]["snr_db"] > 30


def test_a_higher_floor_is_worked_for_and_then_enforced():
    model, batches = ill_scaled(), draws(24, (1, 4, 8, 8))
    program = compiled(model, batches, "xnnpack", min_snr=42)
    accuracy = program.report.to_dict()["accuracy"]
    assert accuracy["snr_db"] >= 42
    assert accuracy["widened"]
    for entry in accuracy["widened"]:
        assert all(entry["module"] in text for text in (program.report.summary(), program.report.to_html()))
    with pytest.raises(AccuracyError, match="at least 120 dB"):
        compiled(model, batches, min_snr=120)


@pytest.mark.parametrize("floor", ["10", float("nan")])
def test_a_floor_is_a_number(floor):
    with pytest.raises(LowtideError, match="min_snr"):
        lowtide.Quantization(min_snr=floor)


def test_an_integer_input_is_judged_as_every_reader_gets_it():
    model = Function(lambda layer, x: layer(x.relu()) + nn.functional.layer_norm(x, [16]), nn.Linear(16, 16))
    batches = draws(8, (4, 16))
    program = compiled(model, batches, integer_io=True)
    (source,) = program.inputs.values()
    ours = program(source.quant.quantize(batches[0][0].numpy()))
    assert signal_to_noise(ours, pytorch_results(model, batches[0])[0]) > 30


def test_near_ties_may_swap_places_in_a_ranking():
    def best(scores, boxes, x):
        values, places = scores(x).topk(30)
        return places, torch.stack([boxes(x).gather(1, places), values], -1)

    model = Function(best, nn.Linear(16, 1000), nn.Linear(16, 1000))
    assert compiled(model, draws(8, (1, 16)), "xnnpack").report.to_dict()["accuracy"]["snr_db"] > 20


def test_verify_compares_equalized_layers_in_their_true_values():
    model, batches = ill_scaled(), draws(9, (1, 4, 8, 8))
    subject = Subject(torch.export.export(model, batches[0]), "xnnpack", "int8", {})
    subject.quantize(batches, None)
    rows = subject.layer_errors(arrays(batches[0]), rewrites=True)
    assert subject.accuracy.gains
    assert len(rows) == 6
    assert min(row.signal_to_noise for row in rows) > 20
    assert not any(row.clipped for row in rows)


def test_an_input_beyond_its_calibrated_range_gets_the_blame():
    model, batches = nn.Conv2d(4, 4, 1).eval(), [(torch.rand(1, 4, 8, 8),) for _ in range(9)]
    subject = Subject(torch.export.export(model, batches[0]), "cpu", "int8", {})
    subject.quantize(batches, None)
    given, conv = rows = subject.layer_errors(arrays((batches[0][0] * 4,)), rewrites=True)
    assert given.clipped == pytest.approx(0.75, abs=0.1) and given.drop > 50 > 10 > conv.drop
    assert format_layers(rows).endswith("The most accuracy is lost at input input.")
