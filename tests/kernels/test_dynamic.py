"""One code serves every size within a graph's bounds."""

from dataclasses import replace
from functools import partial
from random import Random

import numpy as np
import pytest
from support import dynamic
from support.dynamic_graphs import calls_of, dynamic_graph
from support.graphs import Builder, quantized
from support.kernels import PROCESSORS, assert_matches_oracle, run_executable
from support.oracle import arrays, assert_results_match, pytorch_results

from lowtide.errors import InputError
from lowtide.ir import Graph, Node, Origin, Sliding, TensorType, build, ops
from lowtide.ir.dims import OPERATIONS, Symbol, bind, combine
from lowtide.ir.graph import originating
from lowtide.ir.rewrite import specialize
from lowtide.ir.serialize import decode_graph
from lowtide.ir.types import FLOAT32
from lowtide.kernels.generate import emit_schedule
from lowtide.kernels.place.sizes import with_usual_sizes
from lowtide.kernels.plan.groups import plan_stages
from lowtide.kernels.schedule.binding import Binding
from lowtide.kernels.schedule.scratch import Schedule
from lowtide.kernels.schedule.search import choose_steps
from lowtide.kernels.schedule.verify import verify_schedule
from lowtide.runtime.cpu import CpuModel
from lowtide.runtime.cpu.executable import Executable
from lowtide.runtime.cpu.image import Image
from lowtide.runtime.cpu.payloads import read_cpu_method


def assert_right_at_every_size(graph, seed, tolerance=3e-5):
    random = Random(seed)
    graph, processor = with_usual_sizes(graph), random.choice(list(PROCESSORS.values()))
    # With cheap calls and a small cache, small graphs are cut as large ones would be.
    model = replace(processor.model, private_cache=8 << 10, call_cycles=1, barrier_cycles=1, least_shared_cycles=0)
    threads = random.choice([1, 2, 3])
    steps = choose_steps(
        plan_stages(graph, processor), random.choice([model, model, processor.model]), threads, dynamic=True
    )
    schedule = Schedule.of(steps, threads)
    executable = Executable(Image.link(graph, emit_schedule(graph, schedule, processor), processor))
    for number, (sizes, inputs) in enumerate(calls_of(graph, seed, 3)):
        if number != 2:  # the largest takes long to prove
            verify_schedule(Binding(partial(bind, sizes=sizes)).schedule(schedule))
        assert_matches_oracle(run_executable(executable, inputs), specialize(graph, sizes), inputs, tolerance)


@pytest.mark.parametrize("seed", range(60))
def test_a_random_graph_is_right_at_every_size(seed):
    assert_right_at_every_size(dynamic_graph(seed), seed)


@pytest.mark.parametrize("seed", range(200, 216))
def test_a_quantized_graph_is_within_a_step_at_every_size(seed):
    """Each layer stands alone, so that a tie that is rounded otherwise cannot grow."""
    graph = dynamic_graph(seed)
    graph = quantized(graph, [*calls_of(graph, seed, 0)][-1][1], ["int8", "a16w8"][seed % 2])
    layers = [node for node in graph.operations if isinstance(node.op, ops.Conv | ops.Linear | ops.Pool)]
    sources = [build.placeholder(f"y{at}", node.inputs[0].type) for at, node in enumerate(layers)]
    computed = [[it for it in node.inputs[1:] if not it.is_constant] for node in layers]
    outputs = [
        node.with_inputs([source, *node.inputs[1:]])
        for node, source, others in zip(layers, sources, computed, strict=True)
        if not others
    ]
    assert_right_at_every_size(Graph((*graph.inputs, *sources), (*graph.inputs[:1], *outputs)), seed, 1e-3)


@pytest.mark.parametrize("name", [name for name in dynamic.CASES if name != "host in the middle"])
def test_a_model_needs_one_code_for_all_sizes(name):
    model, program = dynamic.compiled(name, "cpu")
    executable = Executable(
        Image.build(decode_graph(read_cpu_method(program.to_bytes()).payload), PROCESSORS["host"], 2)
    )
    for inputs in dynamic.calls(name):
        assert_results_match(run_executable(executable, arrays(inputs)), pytorch_results(model, inputs), 1e-4)


def test_threads_share_large_weights_in_a_call_of_few_rows():
    builder = Builder(0)
    x = build.placeholder("x", TensorType((1, 768, Symbol("length", 1, 512), 1), FLOAT32))
    graph = Graph((x,), (builder.same_conv(builder.same_conv(x, 3072, 1), 768, 1),))
    executable = Executable(Image.build(graph, PROCESSORS["host"], 2))
    assert not any("+" in step.kernels for step in executable.steps)
    for length in range(1, 14):
        inputs = [builder.normal(1, 768, length, 1)]
        assert_matches_oracle(run_executable(executable, inputs), specialize(graph, {"length": length}), inputs)


def test_sizes_that_a_layer_cannot_take_are_refused():
    x = build.placeholder("x", TensorType((Symbol("n", 0, 9), 4), FLOAT32))
    with originating(Origin("aten.slice")):
        model = CpuModel(Graph((x,), (build.clamp(Node(ops.Slice((2, 0), (1, 4), (1, 1)), [x]), 0),)))
    assert model.run(np.ones((3, 4), np.float32))[0].shape == (1, 4)
    for shape, problem in {
        (2, 4): "aten.slice would reach outside",
        (10, 4): "expected",
        (3, 5): "expected",
        (3,): "expected",
    }.items():
        with pytest.raises(InputError, match=problem):
            model.run(np.ones(shape, np.float32))


@pytest.mark.parametrize("seed", range(20))
def test_tapes_agree_with_python(seed):
    """The sizes of an output are worked out by generated code."""
    random, n, m = Random(seed), Symbol("n", 0, 40), Symbol("m", 1, 9)
    sizes = [n, m]
    for _ in range(8):
        operation, left = random.choice(list(OPERATIONS)), random.choice(sizes)
        right = random.choice([m, 3, -2] if operation in ("//", "%") else [*sizes[:4], 5, -7])
        sizes.append(combine(operation, left, right))
    x = build.placeholder("x", TensorType((n, m), FLOAT32))
    model = CpuModel(Graph((x,), tuple(build.apply(ops.Iota(size, 1)) for size in sizes)))
    for shape in ((0, 1), (40, 9), (random.randint(0, 40), random.randint(1, 9))):
        expected = [bind(size, dict(zip("nm", shape, strict=True))) for size in sizes]
        assert [result.item() for result in model.run(np.ones(shape, np.float32))] == expected


def test_a_layer_may_need_more_than_the_usual_size():
    builder, x = Builder(0), build.placeholder("x", TensorType((1, 8, Symbol("n", 1, 500), 40), FLOAT32))
    cropped = build.slice_axis(x, 2, 300, x.shape[2] - 300)
    weight, bias = (build.constant(builder.normal(*shape)) for shape in ((8, 8, 3, 3), (8,)))
    graph = Graph((x,), (Node(ops.Conv((Sliding(3, pad=(1, 1)),) * 2, 1), [cropped, weight, bias]),))
    inputs = [builder.normal(1, 8, 310, 40)]
    assert_matches_oracle(CpuModel(graph, 2).run(*inputs), specialize(graph, {"n": 310}), inputs, 1e-4)
