"""Vela's commands on the simulator, against the TOSA that they were made from."""

from dataclasses import replace

import numpy as np
import pytest
from support import npu
from support.arm import U55, U85, Lowered
from support.npu import assert_faithful, convolved, quantized_case, rescaled, second_half
from support.random_graphs import random_graph
from support.random_layers import random_layers

from lowtide.errors import InputError, VendorError
from lowtide.ir import Graph, Node, Quant, Sliding, TensorType, build, ops
from lowtide.ir.types import FLOAT32, INT8, INT16, INT32
from lowtide.targets import ethos_u
from lowtide.targets.ethos_u import vela, workarounds


@pytest.mark.parametrize("family", npu.MACS)
def test_random_layers_give_the_integers_of_the_reference_model(family):
    for seed, setting in enumerate(npu.settings(family)[:16]):
        graph, inputs = random_layers(seed)
        assert_faithful(npu.jostled(npu.quantized(graph, inputs, setting), seed), inputs, setting)


def joined(x, y, axis):
    return build.concat([x, y], axis, x.quant)


def normalized(x):
    return Node(ops.Normalize((x.rank - 1,), 1e-5), [x], x.quant)


def row_maxima(x):
    return build.reduce("max", x, [x.rank - 1], x.quant)


def widened_maxima(x):
    centred = build.quantize(x, replace(x.quant, zero_point=0))
    pooled = build.pool("max", centred, dict.fromkeys((2, 3), Sliding(2)), quant=centred.quant)
    return convolved(build.quantize(pooled, Quant(INT16, (x.quant.scale / 100,))), Sliding(1))


# Vela 5.2 compiles each of these wrongly as it stands: the target, the input, and the graph.
FAULTS = {
    "padding after a slice": (
        U55,
        INT8,
        (2, 4, 8, 8),
        lambda x: convolved(second_half(convolved(x, Sliding(1)), 2), Sliding(3, pad=(1, 1))),
    ),
    "windows in padding": (U85, INT8, (1, 4, 2, 4), lambda x: convolved(x, Sliding(2, dilation=3, pad=(1, 2)))),
    "long padding": (
        U85,
        INT8,
        (1, 2, 1, 300),
        lambda x: build.pool("max", x, {3: Sliding(290, pad=(145, 145))}, quant=x.quant),
    ),
    "slice with a fifth axis": (
        U85,
        INT8,
        (1, 3, 4, 10),
        lambda x: build.pad(build.reshape(second_half(x, 2), (1, 1, 3, 2, 10)), {2: (0, 1)}),
    ),
    "reduction of a slice": (U85, INT16, (2, 4, 6, 3), lambda x: row_maxima(second_half(x, 2))),
    "pad of a reduction": (U55, INT16, (1, 8, 18, 7), lambda x: build.pad(row_maxima(x), {2: (2, 1)})),
    "rescale between joins": (U85, INT8, (2, 5, 3), lambda x: build.pad(rescaled(joined(x, x, 0)), {2: (2, 1)})),
    "32-bit rescale into a join": (U55, INT8, (4, 32), lambda x: joined(x, normalized(x), 0)),
    "32-bit rescale of a slice": (
        U55,
        INT8,
        (4, 32),
        lambda x: build.binary("add", second_half(x, 0), build.slice_axis(x, 0, 0, 2), x.quant),
    ),
    "number before five axes": (U55, INT8, (2, 3, 4, 5, 2), normalized),
    "search in bricks": (
        U85,
        INT16,
        (2, 1, 44, 14),
        lambda x: Node(ops.ArgReduce("max", 3), [convolved(x, Sliding(3), 1)]),
    ),
    "search of a transpose": (U85, INT16, (1, 17, 32, 1), lambda x: Node(ops.ArgReduce("max", 1), [rescaled(x)])),
    "pad of a multiplier": (
        U55,
        INT8,
        (1, 4, 3, 3),
        lambda x: build.pad(convolved(convolved(x, Sliding(1)), Sliding(1), 8, 4), {3: (0, 1)}),
    ),
    "widened maxima": (U85, INT8, (1, 4, 6, 6), widened_maxima),
    "scale of 48-bit sums": (U85, INT16, (1, 4, 5, 5), lambda x: rescaled(convolved(x, Sliding(1), scale=1.0))),
}


def setting_for(target, dtype):
    return npu.Setting(
        target, "Shared_Sram" if target == U55 else "Dedicated_Sram_384KB", "int8" if dtype == INT8 else "a16w8"
    )


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_in_vela_is_avoided_and_would_be_refused(name, monkeypatch):
    target, dtype, shape, function = FAULTS[name]
    case = (*quantized_case(dtype, shape, function), setting_for(target, dtype))
    assert_faithful(*case)
    for family in ("for_u55", "for_u85"):
        monkeypatch.setattr(workarounds, family, lambda tensor: tensor)
    with pytest.raises(VendorError, match="Vela's commands are faulty"):
        assert_faithful(*case)


@pytest.mark.parametrize(
    ("shape", "function"),
    [
        ((1, 130, 5, 5), lambda x: convolved(x, Sliding(1, 4), 130, 130)),
        (
            (2, 2, 20, 20),
            lambda x: build.pool("average", x, dict.fromkeys((2, 3), Sliding(13, pad=(6, 6))), quant=x.quant),
        ),
    ],
    ids=["depthwise stride", "padded average"],
)
def test_what_vela_gets_wrong_for_a_u85_alone_is_rewritten(shape, function):
    assert_faithful(*quantized_case(INT16, shape, function), setting_for("ethos-u85-128", INT16))


@pytest.mark.parametrize("target", ["ethos-u55-32", "ethos-u55-256", "ethos-u65-512", U85])
def test_a_16_bit_table_is_exact_for_every_input(target):
    graph, _ = quantized_case(INT16, (256, 256), lambda x: build.unary("sqrt", x, quant=x.quant))
    every_input = np.arange(-(1 << 15), 1 << 15, dtype=INT16).reshape(256, 256)
    assert_faithful(graph, [every_input], npu.Setting(target, "Shared_Sram", "a16w8"))


def test_an_index_out_of_range_is_an_input_error():
    graph, inputs = quantized_case(INT8, (3, 8), rescaled)
    indices = build.placeholder("indices", TensorType((2,), INT32))
    graph = Graph((*graph.inputs, indices), (Node(ops.Take(0), [*graph.inputs, indices], graph.inputs[0].quant),))
    (call,) = npu.calls(graph, [*inputs, np.array([2, 0], INT32)], setting_for(U85, INT8))
    assert not list(call.differences())
    with pytest.raises(InputError, match="index 3 is out of range"):
        call.open()(*(np.array([1, 3], INT32) if x.dtype == INT32 else x for x in call.samples[0]))


@pytest.mark.parametrize("target", [U55, U85])
def test_maxima_of_rows_use_every_channel(target):
    x = build.placeholder("x", TensorType((3, 50, 97), FLOAT32))
    graph, inputs = Graph((x,), (row_maxima(x),)), [np.random.default_rng(0).normal(size=x.shape).astype(FLOAT32)]
    lowered = Lowered(graph, inputs, f"{target}:int8")
    lowered.assert_within(steps=1)
    assert lowered.estimates["cycles"] < 2 * inputs[0].size  # with one channel, a cell takes about 4


def test_weights_are_not_fetched_over_what_a_batch_of_two_still_reads(monkeypatch):
    def layers(x):
        return convolved(convolved(x, Sliding(1, 2), 16), Sliding(3, 2), 16, 16)

    case = (*quantized_case(INT16, (2, 1, 37, 7), layers), npu.Setting(U55, "Shared_Sram", "a16w8", "Size"))
    assert_faithful(*case)
    monkeypatch.setattr(vela, "READ_WEIGHTS_IN_PLACE", vela.TABULATE_LAYERS)
    with pytest.raises(VendorError, match="does not wait for an operation"):
        assert_faithful(*case)


@pytest.mark.parametrize(("shape", "order"), [((2, 20000, 4), (1, 2, 0)), ((4, 20000, 2), (2, 0, 1))])
def test_a_long_transpose_takes_few_commands(shape, order):
    case = quantized_case(INT8, shape, lambda x: build.transpose(x, order))
    (call,) = npu.calls(*case, setting_for(U55, INT8))
    assert len(call.payload.data) < 2000
    np.testing.assert_array_equal(call.open()(*case[1])[0], case[1][0].transpose(order))


def test_a_step_that_vela_names_no_source_for_is_counted():
    case = quantized_case(INT8, (3, 5, 8), lambda x: Node(ops.ArgReduce("max", 1), [x]))
    (call,) = assert_faithful(*case, setting_for(U55, INT8))
    assert sum(cycles for _, cycles, _ in call.payload.steps) == call.payload.estimates["cycles"]


def test_a_mask_that_is_an_output_still_selects():
    graph, inputs = quantized_case(INT8, (4, 20), rescaled)
    (x,), (y,) = graph.inputs, graph.outputs
    mask = build.binary("gt", x, y)
    assert_faithful(Graph((x,), (mask, build.where(mask, x, y, x.quant))), inputs, setting_for(U85, INT8))


def test_a_rescale_is_shared_through_a_reshape():
    graph, inputs = quantized_case(INT16, (2, 6, 6, 1), lambda x: Node(ops.Softmax(3), [x], x.quant))
    y = build.reshape(graph.outputs[0], (2, 1, 6, 6))
    assert_faithful(Graph(graph.inputs, (build.binary("mul", y, y, y.quant),)), inputs, setting_for(U55, INT16))


def test_a_u85_shares_a_rescale_through_a_reshape(monkeypatch):
    graph, inputs = random_graph(701268, steps=6)  # it squares a softmax in another shape
    setting = setting_for(U85, INT16)
    case = (npu.quantized(graph, inputs, setting), inputs, setting)
    assert_faithful(*case)
    monkeypatch.setattr(ethos_u, "fence_shared_reshapes", lambda graph: graph)
    with pytest.raises(VendorError, match="Vela's commands are faulty"):
        assert_faithful(*case)


def test_an_output_that_vela_gives_no_place_is_refused():
    graph, inputs = random_layers(701852)
    setting = npu.Setting("ethos-u85-2048", "Sram_Only", "int8", linux=True)
    graph = npu.quantized(graph, inputs, setting)
    assert_faithful(graph, inputs, replace(setting, linux=False))
    with pytest.raises(VendorError, match="no place in memory"):
        assert_faithful(graph, inputs, setting)


def test_layers_that_differ_only_in_their_bias_are_refused():
    def layers(x):
        kernel = build.constant(np.arange(16).reshape(4, 4), quant=Quant(INT8, (0.01,)))
        a, b = (Node(ops.Linear(), [x, kernel, build.constant(np.full(4, bias), FLOAT32)], x.quant) for bias in (1, -1))
        return build.binary("sub", a, b, x.quant)

    with pytest.raises(VendorError, match="other results than their TOSA"):
        assert_faithful(*quantized_case(INT8, (5, 4), layers), setting_for(U55, INT8))
