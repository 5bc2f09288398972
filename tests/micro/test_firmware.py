"""Cortex-M objects, linked into firmware and run under QEMU, against the IR's evaluator."""

import itertools
import re

import numpy as np
import pytest
from support.firmware import Case, run_cases
from support.micro_graphs import LAYERS, Maker, comparison, masked_softmax, matmul, network, steep_function

from lowtide.c_export.firmware import firmware_object
from lowtide.c_export.interface import Interface, Method
from lowtide.errors import LowtideError, UnsupportedError
from lowtide.ir import Graph, Node, Sliding, TensorType, build, ops
from lowtide.ir.evaluate import evaluate
from lowtide.ir.graph import Origin, originating
from lowtide.ir.types import FLOAT32, INT8, INT16, INT32, UINT8, Quant
from lowtide.ir.windows import Adaptive
from lowtide.kernels.abi import Fault
from lowtide.micro.machine.cores import Core

M55, M4 = Core("cortex-m55"), Core("cortex-m4")
INSTRUCTION_SETS = pytest.mark.parametrize("core", [M55, M4], ids=str)


def case_of(make, *outputs, **options):
    graph = make.graph(*outputs)
    return Case(graph, [[make.values[node] for node in graph.inputs]], **options)


def built(graph, limit=None):
    return firmware_object(Interface("net", {"net": Method(graph)}), M55, limit)


def assert_close(node, found, expected, label):
    """A value near a tie may round the other way, and a 16-bit table is good to two steps."""
    errors = np.abs(found - expected.astype(np.float64))
    allowed = {1: 1, 2: 3}[node.dtype.itemsize] if node.quant else 2e-4 * np.abs(expected).max() * node.type.is_float
    assert errors.max() <= allowed, label
    if node.dtype == INT8 and errors.size > 200 and not isinstance(node.op, ops.Pool):
        assert errors.mean() < 0.15, label


def assert_match(folder, cases, core):
    results = run_cases(folder, cases, core)
    for number, (case, result) in enumerate(zip(cases, results, strict=True)):
        expected = evaluate(case.graph, case.calls[0])
        for node, found, wanted in zip(case.graph.outputs, result.outputs[0], expected, strict=True):
            assert_close(node, found, wanted, f"case {number}")
        assert result.statuses == [0]
        assert result.stack_bytes <= result.firmware.linked.stack_bytes <= result.stack_bytes + 200
    return results


@pytest.mark.parametrize(
    ("core", "seeds"),
    [
        (M55, range(80)),
        (M4, range(80, 140)),
        (Core("cortex-m55", has_hard_floats=False), range(140, 160)),
        (Core("cortex-m4", has_hard_floats=False), range(160, 180)),
        (Core("cortex-m7"), range(180, 190)),
        (Core("cortex-m33"), range(190, 200)),
        (Core("cortex-m85"), range(200, 211)),
    ],
    ids=str,
)
def test_random_layers(core, seeds, tmp_path):
    makers = [Maker(seed) for seed in seeds]
    cases = [case_of(make, LAYERS[seed % len(LAYERS)](make)) for seed, make in zip(seeds, makers, strict=True)]
    assert_match(tmp_path, cases, core)


@INSTRUCTION_SETS
def test_layers_at_their_limits(core, tmp_path):
    def deep(make):  # sums of more than 32 bits
        return make.layer(ops.Linear(), make.input(3, 4001), 5, 4001)

    def long_filter(make):
        return make.conv(make.input(1, 9, 50), 9, 9, (Sliding(31, pad=(15, 15)),))

    def large_filter(make):
        return make.conv(make.input(1, 3, 12, 12), 3, 3, (Sliding(11, pad=(5, 5)),) * 2)

    def only_padding(make):
        return make.conv(make.input(1, 4, 2, 2), 9, 1, (Sliding(1, pad=(2, 2)),) * 2)

    def unsigned(make):
        x = make.given(make.random.integers(0, 256, (1, 5, 6, 7)).astype(UINT8), Quant(UINT8, (0.02,), 100))
        return make.conv(x, 11)

    def large_mean(make):
        return build.reduce("mean", make.input(1, 2, 300, 300), [2, 3])

    def float_linear(make):
        weight, bias = (build.constant(make.random.normal(size=shape), FLOAT32) for shape in ((5, 7), (5,)))
        return Node(ops.Linear(), [make.input(7), weight, bias])

    def normalized(make):  # the squares of sums, whose bound is far above their values
        return Node(ops.Normalize((1,), 1e-5), [deep(make)])

    def guarded_division(make):
        x = make.input(4, 9)
        peaks = build.clamp(build.reduce("max", build.clamp(x, 1e3, quant=Quant(INT8, (1e6,))), [1]), 1e-3)
        return build.binary("div", x, peaks)

    cases = []
    for layer in (
        guarded_division,
        normalized,
        deep,
        long_filter,
        large_filter,
        only_padding,
        unsigned,
        large_mean,
        float_linear,
    ):
        for dtype in (INT8, INT16):
            make = Maker(len(cases), dtype)
            cases.append(case_of(make, make.quantized(layer(make))))
    assert_match(tmp_path, cases, core)


@INSTRUCTION_SETS
def test_a_workspace_limit_changes_no_result(core, tmp_path):
    cases = []
    for seed in range(2):
        make = Maker(seed, (INT8, INT16)[seed])
        output = network(make, 61)
        roomy = case_of(make, output, workspace_limit=1 << 20)
        with pytest.raises(LowtideError, match="the least is") as refusal:
            firmware_object(Interface("net", {"net": Method(roomy.graph)}), core, 100)
        least = int(re.search(r"least is (\d+)", str(refusal.value))[1])
        cases += [roomy, Case(roomy.graph, roomy.calls, least)]
    results = run_cases(tmp_path, cases, core)
    for case, roomy, tight in zip(cases[1::2], results[::2], results[1::2], strict=True):
        assert tight.firmware.workspace_bytes <= case.workspace_limit < roomy.firmware.workspace_bytes / 2
        np.testing.assert_array_equal(tight.outputs[0][0], roomy.outputs[0][0])
        (expected,) = evaluate(case.graph, case.calls[0])
        assert np.corrcoef(tight.outputs[0][0].ravel(), expected.ravel())[0, 1] > 0.999
        assert not tight.firmware.float_layers


@INSTRUCTION_SETS
def test_ties_of_a_mean_do_not_all_round_up(core, tmp_path):
    make, quant = Maker(0), Quant(INT8, (0.25,), -3)
    x = make.given(make.random.integers(-128, 128, (1, 6, 6, 9)).astype(INT8), quant)
    graph = Graph((x,), (build.pool("average", x, {1: Sliding(2), 2: Sliding(2)}, quant=quant),))
    (result,) = run_cases(tmp_path, [Case(graph, [[make.values[x]]])], core)
    np.testing.assert_array_equal(result.outputs[0][0], make.value(graph.outputs[0]))


@INSTRUCTION_SETS
def test_an_adaptive_mean_is_a_nearest_step(core, tmp_path):
    """Bins of six or twelve cells have exact ties, which floats and fixed point may round differently."""
    make, quant = Maker(0), Quant(INT8, (0.03,), 5)
    x = make.given(make.random.integers(-128, 128, (1, 13, 19, 24)).astype(INT8), quant)
    windows = {1: Adaptive(5), 2: Adaptive(7)}
    graph = Graph((x,), (build.pool("average", x, windows, quant=quant),))
    (result,) = run_cases(tmp_path, [Case(graph, [[make.values[x]]])], core)
    exact = make.value(build.pool("average", make.given(make.values[x].astype(FLOAT32)), windows))
    assert np.abs(result.outputs[0][0] - exact).max() == pytest.approx(0.5, abs=1e-4)


@INSTRUCTION_SETS
def test_lines_at_their_limits(core, tmp_path):
    """Rows that are constant, that vary by one step far from zero, and that span the whole range."""
    cases = []
    for dtype, length, scale in itertools.product((INT8, INT16), (2, 1003), (1e-4, 40.0)):
        make, (low, high) = Maker(length, dtype), Quant(dtype, ()).limits
        rows = [np.full(length, high), high - (np.arange(length) == 1), make.random.choice([low, high], length)]
        x = make.given(np.array([*rows, make.random.integers(low, high, length)], dtype), Quant(dtype, (scale,), 3))
        lines = ops.Normalize((1,), 1e-5), ops.Normalize((1,), 1e-12), ops.Softmax(1), ops.Softmax(1, log=True)
        cases.append(case_of(make, *(make.quantized(Node(op, [x])) for op in lines)))
    assert not any(result.firmware.float_layers for result in assert_match(tmp_path, cases, core))


def test_a_mask_does_not_swamp_the_scores(tmp_path):
    make = Maker(0, INT8)
    scores = build.binary("add", make.input(4, 9), build.constant(np.triu(np.full((4, 9), -1e7), 3), FLOAT32))
    assert_match(tmp_path, [case_of(make, Node(ops.Softmax(1), [scores]))], M4)


def test_small_probabilities_last_until_their_logarithm_or_their_order(tmp_path):
    cases = []
    for op in (ops.Softmax(1), ops.Unary("sigmoid")):
        make, stored = Maker(0, INT8), np.array([[120, -100, -60, -80], [110, -90, -70, -120]], INT8)
        x = make.given(stored, Quant(INT8, (0.3,)))
        mean, running = build.reduce("mean", Node(op, [x]), [0]), Node(ops.Cumulate("add", 0), [Node(op, [x])])
        order = Node(ops.ArgSort(1, 4, True), [Node(op, [x])])
        cases += [case_of(make, it) for it in (build.unary("log", mean), build.unary("log", running), order)]
    assert_match(tmp_path, cases, M4)


def test_a_log_softmax_is_as_fine_as_its_result_however_wide_its_scores(tmp_path):
    make = Maker(0, INT8)
    x = make.given(np.array([[127, 127, 127, -94], [127, 127, -94, -94]], INT8), Quant(INT8, (4e6,), 127))
    assert_match(tmp_path, [case_of(make, Node(ops.Softmax(1, log=True), [x], Quant(INT8, (0.05,), 127)))], M4)


def test_the_default_workspace_is_within_the_live_activations():
    make = Maker(0, INT8)
    x = make.input(1, 3, 30, 20)
    for _ in range(4):
        x = make.quantized(make.conv(x, 24, 1, (Sliding(3, pad=(1, 1)),) * 2))
    assert built(make.graph(x)).workspace_bytes <= 2 * x.type.nbytes < built(make.graph(x), 1 << 20).workspace_bytes


@pytest.mark.parametrize("cpu", ["cortex-m4", "cortex-m7", "cortex-m33", "cortex-m55", "cortex-m85"])
@pytest.mark.parametrize("has_hard_floats", [False, True])
def test_no_optional_float_instruction_is_used(cpu, has_hard_floats):
    """A core may lack doubles and Helium's floats, and with the soft ABI any float unit."""
    make, core = Maker(0), Core(cpu, has_hard_floats)
    x = make.given(np.ones(16, FLOAT32))
    interface = Interface("net", {"net": Method(make.graph(build.binary("pow", x, build.unary("tanh", x))))})
    assembly = firmware_object(interface, core).linked.assembly
    assert not re.search(r"\.f64|\.f16|\.f32\tq", assembly)
    assert bool(re.search(r"\tv(?!mov)\S*\.f32", assembly)) == has_hard_floats  # Helium alone has the move


def test_state_lasts_from_call_to_call(tmp_path):
    make = Maker(0, INT8)
    x = make.input(1, 6)
    history = make.given(x.quant.quantize(make.random.normal(size=(4, 6))), x.quant)
    window = build.concat([build.slice_axis(history, 0, 1, 3), x], 0)
    graph = Graph((x, history), (make.quantized(make.layer(ops.Linear(), window, 3, 6)), window), state_pairs=1)
    calls = [[x.quant.quantize(make.random.normal(size=(1, 6)))] for _ in range(3)]
    (result,) = run_cases(tmp_path, [Case(graph, calls, state=[make.values[history]])], M55)
    state = make.values[history]
    for (given,), (found,) in zip(calls, result.outputs, strict=True):
        expected, state = evaluate(graph, [given, state])
        assert_close(graph.outputs[0], found, expected, "state")


def test_a_bad_index_is_a_fault_of_that_call(tmp_path):
    make = Maker(0, INT8)
    indices = make.given(np.zeros(2, INT32))
    graph = Graph((indices,), (Node(ops.Take(0), [build.constant(np.eye(3), FLOAT32), indices]),))
    calls = [[np.array(pair, INT32)] for pair in ((0, 3), (-1, 0), (2, 1))]
    (result,) = run_cases(tmp_path, [Case(graph, calls)], M4)
    assert result.statuses == [Fault.INDEX_OUT_OF_RANGE, Fault.INDEX_OUT_OF_RANGE, 0]
    np.testing.assert_array_equal(result.outputs[2][0], np.eye(3)[[2, 1]])


def test_unusual_floats_are_quantized_as_the_graph_says(tmp_path):
    make = Maker(0)
    x = make.given(np.array([np.nan, np.inf, -np.inf, 3e38, -3e38, -2e7, 2e7, 0.26, -0.0], FLOAT32))
    assert_match(tmp_path, [case_of(make, build.quantize(x, Quant(INT8, (0.1,), -9)))], M4)


@pytest.mark.parametrize("dtype", [INT8, INT16])
def test_integer_layers_need_no_floats(dtype):
    make = Maker(1, dtype)
    x = make.quantized(build.unary("hardswish", make.conv(make.input(1, 4, 9, 9), 8)))
    gate = make.quantized(build.unary("sigmoid", make.quantized(build.reduce("mean", x, [2, 3]))))
    x = make.quantized(Node(ops.Normalize((1,), 1e-5), [make.quantized(build.binary("mul", x, gate))]))
    others = [layer(make) for layer in (comparison, steep_function, masked_softmax, matmul) for _ in range(3)]
    graph = make.graph(make.quantized(Node(ops.Softmax(1), [x])), *(it for it in others if not it.type.is_float))
    firmware = built(graph)
    assert not firmware.float_layers
    assert not re.search(r"\bfloat\b", firmware.source)


def test_layers_in_floats_are_named():
    make = Maker(0)
    x = make.given(np.ones((2, 5), FLOAT32))
    with originating(Origin("aten.layer_norm.default", "norm")):
        graph = make.graph(Node(ops.Normalize((1,), 1e-5), [x]))
    assert "aten.layer_norm.default in norm" in str(built(graph))


def test_a_refusal_names_the_layer_and_the_remedy():
    make = Maker(0)
    x = make.given(np.ones((1, 2, 5, 5, 5), FLOAT32))
    with originating(Origin("aten.conv3d.default", "stem")):
        graph = make.graph(Node(ops.Conv((Sliding(1),) * 3), [x, build.constant(np.ones((3, 2, 1, 1, 1)), FLOAT32)]))
    with pytest.raises(UnsupportedError, match=r"conv3d.default in stem .* two spatial axes: split it"):
        built(graph)


@INSTRUCTION_SETS
def test_a_scalar_that_is_converted_as_it_is_copied(core, tmp_path):
    x = build.placeholder("x", TensorType((4,), INT8, Quant(INT8, (0.1,))))
    scalar = build.reshape(build.slice_axis(build.unary("tanh", x), 0, 1, 1), ())
    assert_match(tmp_path, [Case(Graph((x,), (scalar,)), [[np.array([3, -7, 20, 1], INT8)]])], core)
