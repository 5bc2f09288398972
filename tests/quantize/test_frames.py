"""A camera's uint8 frame as the input, with its normalization inside the model."""

from functools import partial, reduce
from random import Random

import numpy as np
import pytest
import torch
from support.oracle import graph_of
from support.quantizing import Function
from support.stock import calls_of, run_on_stock_runtime
from torch import nn

import lowtide
from lowtide.ir.evaluate import evaluate
from lowtide.quantize.frames import fold_normalization
from lowtide.verification.compare import signal_to_noise

MEAN, STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
PLANES = (3, 1, 1)


def first(x):
    return x.permute(0, 3, 1, 2)


FORMS = {
    "permuted first": lambda x: (first(x).float() / 255 - MEAN.view(PLANES)) / STD.view(PLANES),
    "permuted last": lambda x: first((x / 255 - MEAN) / STD),
    "about zero": lambda x: first(x.to(torch.float32) / 127.5 - 1),
    "inverted": lambda x: 1 - first(x).float().mul(1 / 255),
    "from BGR": lambda x: (first(x.flip(3)) - 255 * MEAN.view(PLANES)) / 58,
    "to BGR": lambda x: first((x / 255 - MEAN) / STD)[:, [2, 1, 0]],
    "cropped": lambda x: first(x[:, 1:-1, 2:] / 255 - MEAN),
    "flipped to BGR": lambda x: first((x / 255 - MEAN) / STD).flip(1),
    "along the width": lambda x: first(x / 255 - MEAN)[..., :3].transpose(1, 3),
}


def camera(form, padding=1):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 8, 3, 2, padding), nn.ReLU(), nn.Conv2d(8, 6, 1))
    return Function(lambda network, x: network(FORMS[form](x)), network).eval()


def frames(count, brightest=255):
    return torch.randint(brightest + 1, (count, 10, 12, 3), dtype=torch.uint8)


@pytest.mark.parametrize("form", FORMS)
def test_folding_the_normalization_changes_no_result(form):
    for padding in (0, 1):
        model, x = camera(form, padding), frames(1)
        graph = fold_normalization(graph_of(model, (x,)))
        np.testing.assert_allclose(evaluate(graph, [x.numpy()])[0], model(x).detach(), atol=1e-5)
        if form not in ("to BGR", "along the width"):  # their shifts no longer lie along the channels
            assert sum(node.op.name == "binary" for node in graph.operations) == padding


@pytest.mark.parametrize("seed", range(4))
def test_folding_follows_the_channels_through_any_moves(seed):
    random = Random(seed)
    steps = [
        *(partial(torch.flip, dims=[axis]) for axis in (1, 2, 3)),
        *(partial(torch.roll, shifts=1, dims=axis) for axis in (1, 3)),
        *(partial(torch.transpose, dim0=axis, dim1=3) for axis in (1, 2)),
        lambda x: x[:, [1, 2, 0]],
        lambda x: x.flatten(2).flip(2).view(x.shape),
        lambda x: x - MEAN,
        lambda x: x / STD.view(PLANES),
        lambda x: MEAN.view(PLANES) - x,
    ]
    chains = [random.choices(steps, k=4) for _ in range(10)]

    def branches(layer, x):
        return [layer(reduce(lambda y, step: step(y), chain, x / 255)[:, 1:]) for chain in chains]

    model, x = Function(branches, nn.Conv2d(2, 4, 3, padding=seed % 2)).eval(), frames(1)[:, :3, :3].clone()
    for ours, theirs in zip(evaluate(fold_normalization(graph_of(model, (x,))), [x.numpy()]), model(x), strict=True):
        np.testing.assert_allclose(ours, theirs.detach(), atol=1e-4)


@pytest.mark.parametrize(
    ("form", "target", "precision"),
    [
        *((form, target, "int8") for form in list(FORMS)[:7] for target in ("xnnpack", "ethos-u55-128")),
        *(("permuted first", target, "int8") for target in ("ethos-u85-256", "vgf", "cpu")),
        ("permuted last", "ethos-u65-256", "a16w8"),
    ],
)
def test_a_frame_needs_no_host_kernel(form, target, precision):
    model, x = camera(form), frames(1)
    options = lowtide.Quantization(integer_io=True, channels_last_io=True)
    program = lowtide.compile(model, (x,), target, precision, [frames(4)], quantization=options)
    (source,), (result,) = program.inputs.values(), program.outputs.values()
    assert (source.shape, source.dtype, len(calls_of(program))) == ((1, 10, 12, 3), np.uint8, 1)
    stored = run_on_stock_runtime(program, [x])[0] if target == "xnnpack" else program(x)
    assert signal_to_noise(result.quant.dequantize(stored).transpose(0, 3, 1, 2), model(x).detach().numpy()) > 30


@pytest.mark.parametrize(("target", "precision"), [("xnnpack", "float"), ("ethos-u55-128", "int8")])
def test_a_grey_frame_may_be_shifted_into_three_colours(target, precision):
    torch.manual_seed(0)
    model = Function(lambda layer, x: layer(first(x - 255 * MEAN)), nn.Conv2d(3, 8, 3, padding=1)).eval()
    x = frames(1)[..., :1].clone()
    program = lowtide.compile(model, (x,), target, precision, [x] if precision == "int8" else None)
    assert signal_to_noise(program(x), model(x).detach().numpy()) > 30


@pytest.mark.parametrize(
    ("target", "dtype"), [("xnnpack", torch.uint8), ("tosa", torch.uint8), ("openvino", torch.int32)]
)
def test_a_border_of_integers_has_no_fraction(target, dtype):
    model = Function(lambda x: nn.functional.pad(x, (1, 0), value=127.5) / 2)
    x = torch.tensor([[2, 4]], dtype=dtype)
    np.testing.assert_array_equal(lowtide.compile(model, (x,), target)(x), [[63.5, 1, 2]])


@pytest.mark.parametrize("target", ["xnnpack", "tosa"])
def test_a_float_model_takes_a_frame_too(target):
    model, x = camera("permuted first"), frames(1)
    program = lowtide.compile(model, (x,), target)
    assert len(calls_of(program)) == 1
    np.testing.assert_allclose(program(x), model(x).detach(), atol=1e-5)


def test_each_level_keeps_its_step_however_dark_the_calibration():
    program = lowtide.compile(camera("about zero", 0), (frames(1),), "tosa", "int8", [frames(4, brightest=99)])
    assert program.report.to_dict()["graph"][1]["type"].endswith("(scale 1, zero -128)")


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("is_last", [False, True])
def test_channels_last_io_transposes_only_what_has_its_channels_first(channels, is_last):
    layer, x = nn.Conv2d(channels, 5, 3, padding=1), torch.rand(1, channels, 6, 8)
    model = Function(lambda layer, x: layer(first(x)).permute(0, 2, 3, 1), layer) if is_last else layer
    given = (x.permute(0, 2, 3, 1).contiguous() if is_last else x,)
    options = lowtide.Quantization(channels_last_io=True)
    program = lowtide.compile(model.eval(), given, "cpu", "int8", [given], quantization=options)
    expected = layer(x).permute(0, 2, 3, 1).detach().numpy()
    assert signal_to_noise(program(x.permute(0, 2, 3, 1)), expected) > 30
