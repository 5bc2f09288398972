"""What saves an Ethos-U cycles, by Vela's estimates."""

import numpy as np
import pytest
import torch
from support import npu
from support.arm import U55, U85
from support.npu import assert_faithful, convolved, quantized_case, rescaled, second_half
from support.quantizing import Function, draws
from torch import nn

import lowtide
from lowtide.errors import LowtideError, VendorError
from lowtide.ir import Node, Quant, Sliding, build, ops
from lowtide.ir.types import FLOAT32, INT8, INT16
from lowtide.targets import get_target
from lowtide.targets.ethos_u import check, payload
from lowtide.verification.compare import signal_to_noise


def compiled(target, dtype, shape, function):
    """The one call, which gives the integers of its TOSA."""
    (call,) = assert_faithful(*quantized_case(dtype, shape, function), npu.Setting(target, "Sram_Only", "int8"))
    return call


def shallow(x, outputs=24):
    """With a scale and a bias for each output, and a table after it."""
    random = np.random.default_rng(outputs)
    quant = Quant(INT8, tuple(random.uniform(0.001, 0.003, outputs)), axis=0)
    kernel = build.constant(random.integers(-127, 128, (outputs, x.shape[1], 1, 1)), quant=quant)
    bias = build.constant(random.normal(size=outputs), FLOAT32)
    return build.unary("tanh", Node(ops.Conv((Sliding(1),) * 2), [x, kernel, bias], x.quant), quant=x.quant)


def around_a_layer(function):
    return lambda x: convolved(function(convolved(x, Sliding(1), 32)), Sliding(1), 32)


def gated(x):
    wide = Quant(INT16, (2e-4,))
    return build.binary("mul", x, Node(ops.Conv((Sliding(1),) * 2), convolved(x, Sliding(1), 32).inputs, wide), wide)


ALTERNATIVES = {
    "shallow layer": (U85, INT8, (1, 32, 32, 32), lambda x: convolved(shallow(x, 32), Sliding(3), 16)),
    "narrowing": (U55, INT16, (1, 32, 16, 16), around_a_layer(lambda x: build.quantize(x, Quant(INT8, (0.02,), -7)))),
    "rescale": (U85, INT8, (1, 32, 16, 16), around_a_layer(rescaled)),
    "mixed product": (U55, INT8, (1, 32, 16, 16), around_a_layer(gated)),
}


@pytest.mark.parametrize("name", ALTERNATIVES)
def test_another_form_is_quicker_and_gives_the_same_integers(name, monkeypatch):
    calls = []
    for least in (np.inf, 0):
        monkeypatch.setattr(payload, "LEAST_CYCLES", least)
        calls.append(compiled(*ALTERNATIVES[name]))
    plain, chosen = calls
    assert chosen.payload.estimates["cycles"] < plain.payload.estimates["cycles"] and chosen.tosa != plain.tosa
    for sample in plain.samples:
        np.testing.assert_equal(chosen.open()(*sample), plain.open()(*sample))


def test_a_form_that_is_slower_or_faulty_is_not_chosen(monkeypatch):
    small = ("ethos-u55-32", *ALTERNATIVES["rescale"][1:])  # its elementwise unit is slower than its pooling one
    cases = [small, ALTERNATIVES["rescale"]]
    plain = [compiled(*case).payload.data for case in cases]
    monkeypatch.setattr(payload, "LEAST_CYCLES", 0)
    assert compiled(*small).payload.data == plain[0]

    def accept_only_plain(candidate, *_):
        if candidate.data != plain[1]:
            raise VendorError("faulty")

    monkeypatch.setattr(check, "require_faithful", accept_only_plain)
    assert compiled(*cases[1]).payload.data == plain[1]


@pytest.mark.parametrize("dtype", [INT8, INT16])
def test_an_addition_before_a_slice_is_not_copied(dtype):
    def layers(x):
        y = convolved(x, Sliding(1), 16)
        z = Node(ops.Conv((Sliding(1),) * 2), convolved(y, Sliding(1), 16).inputs, rescaled(y).quant)
        return convolved(build.binary("add", y, z, x.quant), Sliding(1, 2), 16)

    steps = compiled(U55, dtype, (1, 16, 8, 8), layers).payload.steps
    assert len(steps) == 6  # three layers, the addition, and a transpose at either end


@pytest.mark.parametrize("target", [U55, U85])
def test_a_slice_of_five_axes_takes_few_commands(target):
    assert len(compiled(target, INT8, (1, 50, 2, 3, 16), lambda x: second_half(x, 2)).payload.steps) <= 2


@pytest.fixture(scope="module")
def classifier():
    """Its second layer uses each weight once, and its first 256 times."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(4), nn.Flatten(), nn.Linear(512, 200)
    )
    batches = draws(32, (1, 16, 16, 16))
    return torch.export.export(model.eval(), batches[0]), batches


def economized(classifier, memory_mode="Shared_Sram", **options):
    """Vela's estimates, and the decibels on other inputs."""
    exported, batches = classifier
    quantization = lowtide.Quantization(**options)
    program = lowtide.compile(
        exported, None, U55, None, batches[8:], quantization=quantization, memory_mode=memory_mode
    )
    ours, true = ([run(*batch) for batch in batches[:8]] for run in (program, exported.module().requires_grad_(False)))
    return program.report.to_dict()["estimates"], signal_to_noise(np.stack(ours), np.stack(true))


def test_spare_accuracy_buys_cycles_and_flash_where_a_layer_waits(classifier):
    plain, best = economized(classifier)
    for options in ({"enough_snr": 28}, {"enough_snr": 5, "min_snr": 28, "per_channel": False, "repair": False}):
        thrifty, snr = economized(classifier, **options)
        assert 27 < snr < 31 < best
        assert all(thrifty[key] < 0.8 * plain[key] for key in ("cycles", "flash_bytes"))
    assert economized(classifier, "Sram_Only", enough_snr=28)[1] > best - 1


def test_the_weights_memory_comes_from_velas_configuration(tmp_path):
    def bits(target, products, **options):
        return get_target(target, **options).constraints.arriving_bits(products)

    assert bits(U55, 64) == 4 and bits(U55, 1) == 1  # a byte in each cycle, and 8 weights decoded
    assert bits(U55, 64, memory_mode="Sram_Only") == 32
    assert bits("ethos-u65-256", 256) == 30  # its mode inherits the port
    config = tmp_path / "board.ini"
    config.write_text("[System_Config.Board]\nsram_clock_scale=slow\n[Memory_Mode.Own]\ninherit=Memory_Mode.Own\n")
    with pytest.raises(LowtideError, match="cannot read the Vela configuration"):
        bits(U55, 1, config=config, system_config="Board", memory_mode="Own")
    with pytest.raises(LowtideError, match="enough_snr"):
        lowtide.Quantization(enough_snr="20")


def test_a_layer_writes_16_bits_for_an_addition_that_has_them():
    torch.manual_seed(0)
    layers = nn.Linear(16, 16), nn.Linear(16, 16)
    model = Function(lambda first, second, x, y: x + first(y) + second(y) - x, *layers)
    batches = [(x * 50, y) for x, y in draws(17, (8, 16), (8, 16))]
    program = lowtide.compile(model.eval(), batches[0], U55, calibration=batches)
    assert "layers.1" in {it["module"] for it in program.report.to_dict()["accuracy"]["widened"]}
