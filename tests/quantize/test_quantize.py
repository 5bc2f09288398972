import numpy as np
import pytest
import torch
from support.oracle import arrays, graph_of, pytorch_results
from support.quantizing import Function
from support.random_graphs import random_graph
from torch import nn

import lowtide
from lowtide import compiler
from lowtide.errors import CalibrationError
from lowtide.frontend.foreign import torch_runner
from lowtide.frontend.simulation import Simulation
from lowtide.ir import Graph, Node, TensorType, build, ops
from lowtide.ir.evaluate import evaluate
from lowtide.ir.types import FLOAT32, INT8, INT16
from lowtide.quantize import Constraints, Quantization, Scheme, quantize
from lowtide.targets import get_target
from lowtide.verification.compare import signal_to_noise

NPU = Constraints(integer_only=True)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def quantized(model, batches, precision="int8", constraints=NPU, **options):
    graph = graph_of(model.eval(), batches[0])
    return quantize(graph, batches, Simulation, Scheme(precision, Quantization(**options), constraints))[0]


def quality(graph, model, inputs):
    return signal_to_noise(torch_runner(graph)(*arrays(inputs))[0], pytorch_results(model, inputs)[0])


def kinds(graph):
    return [node.op.name for node in graph.operations]


def images(count, dtype=torch.float32):
    return [(torch.randn(1, 4, 8, 8).to(dtype),) for _ in range(count)]


def network():
    def forward(stem, branch, norm, head, x):
        x = stem(x).relu()
        x = torch.cat([(x + branch(x)).relu(), nn.functional.max_pool2d(x, 3, 1, 1)], 1)
        return head(norm(x).relu().mean((2, 3)))

    layers = nn.Conv2d(4, 8, 3), nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.BatchNorm2d(16), nn.Linear(16, 50)
    layers[2].running_var.uniform_(0.1, 2), layers[2].running_mean.normal_()
    return Function(forward, *layers)


@pytest.mark.parametrize("constraints", [NPU, Constraints()], ids=["npu", "cpu"])
def test_a_network_converts_only_at_its_boundary(constraints):
    model, batches = network(), images(8)
    graph = quantized(model, batches, constraints=constraints)
    assert kinds(graph) == [
        "cast", "conv", "conv", "binary", "pool", "concat", "conv", "reduce", "reshape", "linear", "cast",
    ]  # fmt: skip
    assert all(x.quant == node.quant for node in graph.operations if node.op.selects for x in node.inputs)
    assert quality(graph, model, images(1)[0]) > 35


@pytest.mark.parametrize(
    ("precision", "options"), [("int8", {"per_channel": False}), ("int8", {"symmetric": True}), ("a16w8", {})]
)
def test_options(precision, options):
    model, batches = network(), images(4)
    graph = quantized(model, batches, precision, **options)
    activations = [node.quant for node in graph.operations if node.quant]
    weights = [node.quant for node in graph.nodes if node.quant and node.is_constant]
    assert {quant.dtype for quant in activations} == {INT16 if precision == "a16w8" else INT8}
    assert {(quant.dtype, quant.zero_point) for quant in weights} == {(INT8, 0)}
    assert {quant.axis for quant in weights} == {None if "per_channel" in options else 0}
    assert all(quant.zero_point == 0 for quant in activations) == ("per_channel" not in options)
    assert quality(graph, model, batches[0]) > 30


def smooth_images(count):
    """Neighbouring pixels are alike, as in photographs."""
    return [(nn.functional.interpolate(torch.rand(1, 40, 4, 4), 12, mode="bilinear"),) for _ in range(count)]


@pytest.mark.parametrize(("samples", "gain"), [(16, 8), (1, 3)])
@pytest.mark.parametrize("groups", [1, 2, 40])
def test_compensated_rounding_beats_plain_rounding_on_new_data(samples, gain, groups):
    model, batches, (unseen,) = nn.Conv2d(40, 40, 3, padding=1, groups=groups), smooth_images(samples), smooth_images(1)
    plain, compensated = (
        quality(quantized(model, batches, "a16w8", rounding=rounding, repair=False), model, unseen)
        for rounding in ("nearest", "compensated")
    )
    assert compensated > plain + (gain if groups < 40 else 1)


def test_one_unrelated_sample_does_not_harm_the_weights():
    model, batches = nn.Linear(300, 200), [(torch.randn(1, 300),)]
    errors = []
    for rounding in ("nearest", "compensated"):
        (layer,) = (n for n in quantized(model, batches, rounding=rounding).operations if n.op == ops.Linear())
        weight = layer.inputs[1]
        errors.append(signal_to_noise(weight.quant.dequantize(weight.data), model.weight.detach().numpy()))
    assert errors[1] > errors[0] - 0.2


@pytest.mark.parametrize("precision", ["int8", "a16w8"])
@pytest.mark.parametrize("value", [0.0, 1.0, 1e-20, -1e6])
def test_constant_data(value, precision):
    model, inputs = network(), (torch.full((1, 4, 8, 8), value),)
    assert quality(quantized(model, [inputs], precision), model, inputs) > 30


def test_dead_channels_and_large_biases_fit_fixed_point():
    model = nn.Linear(8, 4)
    with torch.no_grad():
        model.weight[0], model.weight[1], model.bias[:2] = 0, 1e-12, torch.tensor([0, 3.0])
    inputs = (torch.randn(5, 8),)
    graph = quantized(model, [inputs])
    (layer,) = (node for node in graph.operations if node.op == ops.Linear())
    x, weight, bias = layer.inputs
    products = x.quant.scale * np.array(weight.quant.scales)
    assert (np.abs(bias.data) / products < 2**31).all()
    assert (products / layer.quant.scale > 2.0**-31).all()
    assert quality(graph, model, inputs) > 35


def test_a_clamp_reaches_back_through_a_max_pool():
    graph = quantized(nn.Sequential(nn.Conv2d(4, 4, 3), nn.MaxPool2d(2), nn.ReLU()), images(2))
    assert kinds(graph) == ["cast", "conv", "pool", "cast"]
    assert graph.operations[1].quant.zero_point == -128


def test_a_clamp_of_a_shared_tensor_keeps_its_own_resolution():
    model, inputs = Function(lambda x: (x.clamp(0, 1), x + 1)), (torch.randn(1, 4, 8, 8) * 10,)
    assert quantized(model, [inputs]).outputs[0].inputs[0].quant.scale < 1 / 100


def test_a_norm_stays_in_float_where_there_is_a_float_unit():
    model, batches = nn.Sequential(nn.Conv2d(4, 4, 1), nn.LPPool2d(2, (1, 2))), images(1)
    graph = quantized(model, batches, constraints=Constraints())
    assert [node.op.name for node in graph.operations if node.quant] == ["cast", "conv"]
    assert quality(graph, model, batches[0]) > 35


def test_an_output_that_is_an_input_is_copied_in_integers():
    assert [node.dtype for node in quantized(nn.MaxPool2d(1), images(1)).operations] == [INT8, INT8, FLOAT32]


def test_a_product_gives_floats_to_a_float_reader_where_the_target_can():
    model, inputs = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8)), (torch.randn(5, 8),)
    graph = quantized(model, [inputs], constraints=Constraints(fuses=True))
    layers = [node for node in graph.operations if node.op == ops.Linear()]
    assert [(node.inputs[0].dtype, node.inputs[1].dtype, node.dtype) for node in layers] == [
        (INT8, INT8, FLOAT32),
        (INT8, INT8, FLOAT32),
    ]
    assert quality(graph, model, inputs) > 35


def test_the_steps_of_a_recurrent_network_share_their_weights():
    model, inputs = nn.LSTM(8, 8), (torch.randn(12, 2, 8),)
    graph = compiler.quantize_model(graph_of(model.eval(), inputs), get_target("cpu", "int8"), "int8", [inputs])[0]
    assert len({node.inputs[1] for node in graph.operations if node.op == ops.Linear()}) == 2
    assert quality(graph, model, inputs) > 25


@pytest.mark.parametrize("constraints", [NPU, Constraints(fuses=True)], ids=["npu", "cpu"])
@pytest.mark.parametrize("seed", range(20))
def test_random_graphs(seed, constraints):
    graph, inputs = random_graph(seed)
    result = quantize(graph, [inputs], Simulation, Scheme("a16w8", constraints=constraints))[0]
    assert [node.type for node in result.outputs] == [node.type for node in graph.outputs]
    assert min(map(signal_to_noise, evaluate(result, inputs), evaluate(graph, inputs))) > 25


def test_padding_with_minus_infinity_before_a_max_pool():
    model = Function(lambda x: nn.functional.max_pool2d(nn.functional.pad(x, (0, 1, 0, 1), value=-torch.inf), 3))
    batches = images(1)
    graph = quantized(model, batches)
    assert all(node.quant for node in graph.operations[:-1])
    assert quality(graph, model, batches[0]) > 35


@pytest.mark.parametrize("constraints", [NPU, Constraints()], ids=["npu", "cpu"])
@pytest.mark.parametrize("style", ["fill", "add", "attention"])
def test_masks_work_though_calibration_masked_nothing(style, constraints):
    def forward(embedding, projection, tokens, mask):
        x = projection(embedding(tokens))
        scores, keep = x @ x.transpose(1, 2) / 4, mask[:, None]
        if style == "attention":
            return nn.functional.scaled_dot_product_attention(x, x, x, keep > 0)
        masked = scores.masked_fill(keep == 0, -torch.inf) if style == "fill" else scores + (1.0 - keep) * -10000.0
        return masked.softmax(-1) @ x

    model, tokens = Function(forward, nn.Embedding(10, 16), nn.Linear(16, 16)), torch.arange(10)[None]
    graph = quantized(model, [(tokens, torch.ones_like(tokens))], constraints=constraints)
    assert all(node.quant for node in graph.operations if isinstance(node.op, ops.Linear))
    assert quality(graph, model, (tokens, (tokens < 4).long())) > 20


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_models_keep_their_dtype(dtype):
    model, batches = network().to(dtype), images(4, dtype)
    graph = quantized(model, batches)
    assert kinds(graph).count("cast") == 2
    assert f"torch.{graph.inputs[0].dtype}" == f"torch.{graph.outputs[0].dtype}" == str(dtype)
    assert quality(graph, model, batches[0]) > 30


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_integer_channels_last_inputs_and_outputs(dtype):
    model, batches = nn.Conv2d(4, 6, 3).to(dtype), images(2, dtype)
    options = lowtide.Quantization(integer_io=True, channels_last_io=True)
    program = lowtide.compile(model.eval(), batches[0], precision="int8", calibration=batches, quantization=options)
    (source,), (result,) = program.inputs.values(), program.outputs.values()
    assert (source.shape, source.dtype, result.shape, result.dtype) == ((1, 8, 8, 4), INT8, (1, 6, 6, 6), INT8)
    stored = program(source.quant.quantize(arrays(batches[0])[0].transpose(0, 2, 3, 1)))
    (expected,) = pytorch_results(model, batches[0])
    assert signal_to_noise(result.quant.dequantize(stored).transpose(0, 3, 1, 2), expected) > 30


def test_dynamic_batches_and_foreign_operators():
    model = Function(lambda layer, x: layer(layer(x).cumsum(1)), nn.Linear(6, 6)).eval()
    x = torch.randn(8, 6)
    assert quality(quantize(graph_of(model, (x[:2],)), [(x,)], Simulation, Scheme())[0], model, (x[:2],)) > 30
    shapes = ({0: torch.export.Dim("batch", min=1, max=4)},)
    layer = model.layers[0]
    program = lowtide.compile(layer, (x[:2],), precision="int8", calibration=[x[:1], x[1:]], dynamic_shapes=shapes)
    assert signal_to_noise(program(x[:3]), layer(x[:3]).detach().numpy()) > 30


def scaling_graph():
    x = build.placeholder("x", TensorType((1, 3, 4, 4), FLOAT32))
    return Graph((x,), (build.unary("sqrt", x),))


GOOD = np.ones((1, 3, 4, 4), np.float32)


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        (None, "needs calibration data"),
        ([], "is empty"),
        (iter(()), "is empty"),
        (np.ones((0, 3, 4, 4), np.float32), "is empty"),
        (5, "is a int"),
        (7, "is a int"),
        ([(GOOD,), (GOOD, torch.tensor([1]))], r"batch 1: it has 2 tensors, but the model takes 1 \(x\)"),
        ([(GOOD[..., :3],)], r"x has shape \[1, 3, 4, 3\], but the model takes float32\[1, 3, 4, 4\]"),
        ([(GOOD.transpose(0, 2, 3, 1),)], "looks channels-last"),
        ([(GOOD.astype(np.uint8),)], "x is uint8"),
        ([(GOOD,), (GOOD * np.nan,)], "batch 1: x holds NaN or infinity"),
        ([(GOOD * np.inf,)], "holds NaN or infinity"),
        ([(GOOD.astype(np.float64) * 1e300,)], "holds NaN or infinity"),
        ([(-GOOD,)], "gives NaN during calibration"),
    ],
)
def test_bad_calibration_data(batches, message):
    with pytest.raises(CalibrationError, match=message):
        quantize(scaling_graph(), batches, Simulation, Scheme(constraints=NPU))


@pytest.mark.parametrize(
    "arrange",
    [
        lambda x: x,
        lambda x: [x[:, None]],
        lambda x: {"x": x, "labels": np.arange(3)},
        lambda x: {"first": x[:1], "rest": x[1:]},
        lambda x: ([np.asfortranarray(row[None]).astype(">f8")] for row in x),
        lambda x: torch.utils.data.DataLoader(torch.from_numpy(x).requires_grad_(), batch_size=2),
    ],
)
def test_calibration_data_as_users_hold_it(arrange):
    samples = np.concatenate([GOOD, GOOD * 255, GOOD * 3])
    graph = quantize(scaling_graph(), arrange(samples), Simulation, Scheme(constraints=NPU))[0]
    assert graph.operations[0].quant.scale == 1


def test_calibration_streams_and_draws_no_bar_off_a_terminal(capfd):
    events = []

    def batches():
        for _ in range(3):
            events.append("read")
            yield (GOOD,)

    class Watched(Simulation):
        def run(self, *arguments):
            events.append("run")
            return super().run(*arguments)

    quantize(scaling_graph(), batches(), Watched, Scheme(constraints=NPU))
    assert events[:6] == ["read", "run"] * 3
    assert capfd.readouterr() == ("", "")


def test_a_long_chain_needs_no_recursion():
    y = x = build.placeholder("x", TensorType((1, 4), FLOAT32))
    for _ in range(600):  # of two nodes each, which is past Python's limit of 1,000 frames
        y = build.clamp(Node(ops.Linear(), [y, build.constant(np.eye(4), FLOAT32)]), 0)
    inputs = (np.float32([[1, 2, 3, 4]]),)
    graph = quantize(Graph((x,), (y,)), [inputs], Simulation, Scheme())[0]
    np.testing.assert_allclose(evaluate(graph, inputs)[0], inputs[0], atol=0.05)
