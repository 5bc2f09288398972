"""Fusion, placement, layouts and the sharing of work, against the oracle."""

import numpy as np
import pytest
from support.graphs import node_by_node, quantized, random_network
from support.kernels import PROCESSORS, assert_kernels_match_oracle, run_kernels

from lowtide.ir.evaluate import evaluate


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


@pytest.mark.parametrize("seed", range(300, 330))
def test_fused_int8_differs_from_the_oracle_only_by_ties(seed):
    graph, inputs = random_network(seed, layers=3, largest=40)
    graph = quantized(graph, inputs)
    for ours, theirs in zip(run_kernels(graph, inputs, processor_for(seed), 3), evaluate(graph, inputs), strict=True):
        scale = 1 if theirs.dtype == np.int8 else np.abs(theirs).max() / 127
        assert np.abs(ours.astype(np.float64) - theirs).mean() <= 0.25 * scale


def test_the_number_of_threads_does_not_change_a_bit():
    graph, inputs = random_network(18, layers=6, largest=64)
    alone, shared = (run_kernels(graph, inputs, threads=threads) for threads in (1, 5))
    assert [array.tobytes() for array in alone] == [array.tobytes() for array in shared]
