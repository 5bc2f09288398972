"""Whole networks on the stock runtime, with static and dynamic batches."""

import pytest
import torch
from support.networks import network
from support.oracle import assert_results_match, pytorch_results
from support.stock import Function, calls_of, run_on_stock_runtime
from torch import nn
from torch.export import Dim

import lowtide
from lowtide import compiler
from lowtide.errors import InputError, UnsupportedError
from lowtide.ir import ops
from lowtide.targets import get_target
from lowtide.targets.placement import place


@pytest.mark.parametrize(
    ("name", "shuffles"),
    [("squeezenet1_1", 0), ("mobilenet_v3_small", 0), ("mnasnet0_5", 0), ("shufflenet_v2_x0_5", 16)],
)
def test_a_network_is_one_delegate_that_transposes_only_its_input_and_its_shuffles(name, shuffles):
    model, inputs = network(name, size=64)
    exported, expected = compiler.export(model, inputs), pytorch_results(model, inputs)
    for target, backend in (("xnnpack", "XnnpackBackend"), ("openvino", "OpenvinoBackend")):
        program = lowtide.compile(exported, target=target)
        assert calls_of(program) == [backend]
        assert_results_match(run_on_stock_runtime(program, inputs), expected, tolerance=1e-4)
    (part,) = place(compiler.import_model(exported)[0], get_target("xnnpack")).partitions
    assert sum(isinstance(node.op, ops.Transpose) for node in part.graph.operations) == 1 + shuffles


def _dense_block(x):
    features = [x]
    for _ in range(7):
        features.append(torch.cat(features, 1).mean(1, keepdim=True).tanh() * 2)
    return torch.cat(features, 1)


def test_a_dense_block_joins_two_tensors_at_a_time():
    inputs = (torch.randn(1, 2, 3, 3),)
    program = lowtide.compile(Function(_dense_block), inputs, "xnnpack")
    assert_results_match(program.run(*inputs), pytorch_results(_dense_block, inputs))
    assert {len(node["inputs"]) for node in program.report.to_dict()["graph"] if node["op"] == "concat"} == {2}


def _classifier(middle):
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), middle, nn.Flatten(), nn.LazyLinear(5), nn.Softmax(1)]
    model = nn.Sequential(*layers).eval()
    model(torch.zeros(2, 3, 10, 10))
    return model


MIDDLES = {
    "counted average": nn.AvgPool2d(3, 2, 1),
    "uneven bins": nn.AdaptiveMaxPool2d(3),
    "mean": Function(lambda x: x * x.mean([2, 3], keepdim=True).sigmoid()),
    "mean of channels": Function(lambda x: x.mean(1)),
    "shuffle": Function(lambda x: torch.cat(x.chunk(2, 1)[::-1], 1).unflatten(1, (2, 4)).transpose(1, 2).flatten(1, 2)),
    "three axes": Function(lambda x: torch.max_pool3d(x[:, None], 2)),
    "resize": Function(lambda x: nn.functional.interpolate(x, (5, 11), mode="bilinear")[..., ::2]),
    "fallback": Function(lambda x: x.cumsum(0).flatten(0, 1).tril().reshape(x.shape).topk(2).values),
}


@pytest.mark.parametrize("name", MIDDLES)
def test_one_file_serves_every_batch_within_bounds(name):
    model = _classifier(MIDDLES[name])
    exported = compiler.export(model, (torch.randn(2, 3, 10, 10),), ({0: Dim("batch", min=1, max=6)},))
    for target in ("xnnpack", "portable"):
        program = lowtide.compile(exported, target=target)
        assert (calls_of(program) == ["XnnpackBackend"]) == (target == "xnnpack" and name != "fallback")
        for batch in (3, 1, 6, 2):
            x = torch.randn(batch, 3, 10, 10)
            assert_results_match(program.run(x), pytorch_results(model, (x,)))
        with pytest.raises(InputError, match="from 1 to 6"):
            program(torch.randn(7, 3, 10, 10))


def test_an_int8_file_serves_every_batch_too():
    model, x = _classifier(nn.AvgPool2d(2)), torch.randn(4, 3, 10, 10)
    shapes = ({0: Dim("batch", min=1, max=4)},)
    program = lowtide.compile(model, (x,), "xnnpack", "int8", [(x,)], shapes)
    assert calls_of(program) == ["XnnpackBackend"]
    assert_results_match(program.run(x[:3]), pytorch_results(model, (x[:3],)), tolerance=0.05)


def test_a_static_target_refuses_dynamic_shapes_with_the_remedy():
    with pytest.raises(UnsupportedError, match=r"needs static shapes.*without dynamic_shapes"):
        lowtide.compile(nn.ReLU().eval(), (torch.randn(2, 3),), "tosa", dynamic_shapes=({0: Dim("n", max=4)},))
