"""Fusion, placement, layouts and the sharing of work, against the oracle."""

import numpy as np
import pytest
from support.graphs import node_by_node, quantized, random_network
from support.kernels import PROCESSORS, assert_kernels_match_oracle, run_kernels

from lowtide.ir import Graph, TensorType, build
from lowtide.ir.evaluate import evaluate, evaluate_node, real_values
from lowtide.ir.types import BFLOAT16, FLOAT16, FLOAT32
from lowtide.kernels.emit import formulas
from lowtide.kernels.plan.groups import plan_stages

NEAR_TIE = 1e-3  # of a step: far more than float32 rounding moves a value


def processor_for(seed):
    return list(PROCESSORS.values())[seed // 5 % len(PROCESSORS)]


@pytest.mark.parametrize("seed", range(150))
def test_float(seed):
    graph, inputs = random_network(seed, layers=1 + seed % 5, largest=24 if seed % 3 else 64)
    assert_kernels_match_oracle(graph, inputs, processor_for(seed), threads=1 + seed % 4, tolerance=3e-5)


@pytest.mark.parametrize("seed", range(200, 260))
def test_each_quantized_node_is_within_a_step(seed):
    graph, inputs = random_network(seed, layers=2, largest=20)
    graph = quantized(graph, inputs, "int8" if seed % 4 else "a16w8")
    assert_kernels_match_oracle(*node_by_node(graph, inputs), processor_for(seed), tolerance=1e-4)


def with_ties_moved(graph, inputs, nudge):
    """The oracle's outputs if each computed value were `nudge` steps larger before it is rounded."""
    values = dict(zip(graph.inputs, inputs, strict=True))
    for node in (node for node in graph.nodes if node not in values):
        stored = [values[source] for source in node.inputs]
        if node.quant and not node.is_constant:
            reals = map(real_values, stored, (source.type for source in node.inputs))
            values[node] = node.quant.quantize(node.op.evaluate(*reals) + nudge * node.quant.scale)
        else:
            values[node] = evaluate_node(node, stored)
    return [values[node] for node in graph.outputs]


@pytest.mark.parametrize("seed", range(300, 330))
def test_fused_int8_differs_from_the_oracle_only_by_ties(seed, monkeypatch):
    """No element is further off, and no more are off, than rounding the near ties either way can explain."""
    # A coarse SiLU or GELU may be a sixteenth of a step off by design, and test_bytes.py holds it to that.
    monkeypatch.setattr(formulas, "tabulated", lambda *_, **__: None)
    graph, inputs = random_network(seed, layers=3, largest=40)
    graph = quantized(graph, inputs)
    actual = run_kernels(graph, inputs, processor_for(seed), 3)
    moved = [with_ties_moved(graph, inputs, nudge) for nudge in (-NEAR_TIE, NEAR_TIE)]
    for ours, exact, *others in zip(actual, evaluate(graph, inputs), *moved, strict=True):
        noise = 0 if exact.dtype == np.int8 else 1e-5 * np.abs(exact).max()
        error = np.abs(ours.astype(np.float64) - exact)
        explained = np.abs(np.array(others, np.float64) - exact).max(0)
        assert error.max() <= explained.max() + noise
        assert (error > noise).sum() <= (explained > noise).sum()


@pytest.mark.parametrize("seed", range(400, 430))
def test_a_widened_input_is_read_in_place(seed):
    graph, inputs = random_network(seed, layers=2, largest=20)
    dtype = (FLOAT16, BFLOAT16)[seed % 2]
    narrow = [build.placeholder(f"x{at}", TensorType(x.shape, dtype)) for at, x in enumerate(graph.inputs)]
    nodes = {x: build.cast(source, FLOAT32) for x, source in zip(graph.inputs, narrow, strict=True)}
    for node in graph.operations:
        nodes[node] = node.with_inputs([nodes.get(it, it) for it in node.inputs])
    widened = Graph(tuple(narrow), tuple(nodes[node] for node in graph.outputs))
    assert_kernels_match_oracle(widened, [x.astype(dtype) for x in inputs], processor_for(seed), tolerance=3e-5)


def test_widening_before_a_reduction_takes_no_pass_of_its_own():
    x = build.placeholder("x", TensorType((9, 70), FLOAT16))
    graph = Graph((x,), (build.reduce("sum", build.cast(x, FLOAT32), [1]),))
    assert [stage.name for stage in plan_stages(graph, PROCESSORS["host"])] == ["sum"]


def test_the_number_of_threads_does_not_change_a_bit():
    graph, inputs = random_network(18, layers=6, largest=64)
    alone, shared = (run_kernels(graph, inputs, threads=threads) for threads in (1, 5))
    assert [array.tobytes() for array in alone] == [array.tobytes() for array in shared]
