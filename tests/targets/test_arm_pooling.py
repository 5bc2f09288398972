from functools import cache

import pytest
import torch
import torch.nn.functional as F
from support.arm import INTEGER_FLOWS, U55, U85, Lowered
from support.oracle import arrays, graph_of, pytorch_results
from support.pooling import HARD_CASES, pooling_cases
from support.stock import Function

import lowtide

CASES = [*HARD_CASES, *pooling_cases(80, seed=4)]


@cache
def imported(index):
    model, inputs = CASES[index].build()
    return graph_of(model, inputs), arrays(inputs), pytorch_results(model, inputs)


def check_cases(flow, wanted):
    chosen = [index for index, case in enumerate(CASES) if wanted(case)]
    assert chosen
    for index in chosen:
        graph, inputs, expected = imported(index)
        try:
            lowered = Lowered(graph, inputs, flow)
            assert lowered.is_one_delegate or (CASES[index].has_indices and flow.startswith(("ethos-u55", "ethos-u65")))
            # Quantizing makes ties, which move indices.
            lowered.assert_within(None if CASES[index].has_indices and "float" not in flow else expected)
        except (AssertionError, lowtide.LowtideError) as error:
            error.add_note(str(CASES[index]))
            raise


def is_plain(case):
    """Within 3 steps of PyTorch when quantized: no weights to round, and no root to magnify a 16-bit step."""
    return case.is_finite and case.dtype == "float32" and not any(word in str(case) for word in ("Conv", "LPPool"))


def test_float_tosa_runs_the_whole_family():
    check_cases("tosa:float", lambda case: True)


QUANTIZED_FLOWS = [*INTEGER_FLOWS, "ethos-u65-256:int8"]


@pytest.mark.parametrize("flow", QUANTIZED_FLOWS)
def test_quantized_pools_are_one_delegate_within_three_steps(flow):
    """Each flow takes all of the hard cases, and a third of the random ones."""
    share = CASES[len(HARD_CASES) + QUANTIZED_FLOWS.index(flow) % 3 :: 3]
    check_cases(flow, lambda case: is_plain(case) and case in (*HARD_CASES, *share))


@pytest.mark.parametrize("flow", ["vgf:float", "vgf:int8"])
def test_vgf_runs_rewritten_pools(flow):
    check_cases(flow, lambda case: case.name in ("uncounted overhang", "dilated, then ReLU", "three axes"))


LARGE = {
    "stride 4": (lambda x: F.max_pool2d(x, 1, 4), (1, 10, 10, 10)),
    "1x257": (lambda x: F.max_pool2d(x, (1, 257), 1), (1, 4, 5, 300)),
    "800x90": (lambda x: F.max_pool2d(x, (800, 90), 1), (1, 1, 850, 100)),
    "800x90 average": (lambda x: F.avg_pool2d(x, (800, 90), 1), (1, 1, 850, 100)),
    "long padded average": (lambda x: F.avg_pool2d(x, 13, 1, 6, count_include_pad=False), (2, 2, 20, 20)),
    "long signal": (lambda x: F.max_pool1d(x, 4), (1, 2, 160000)),
    "many images": (lambda x: F.avg_pool2d(x, 2), (70, 1000, 2, 4)),
    "prime count of cells": (lambda x: x.mean(1), (1, 100003, 2)),
    "wide transposes": (lambda x: F.max_pool2d(x, 2), (4, 3, 260, 260)),
    "mean of a large image": (lambda x: x.mean((2, 3)), (1, 16, 112, 112)),
}


@pytest.mark.parametrize("name", LARGE)
def test_pools_past_the_limits_of_an_ethos_u(name):
    function, shape = LARGE[name]
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    graph = graph_of(Function(function), (x,))
    for flow in (f"{U55}:int8", f"{U55}:a16w8", f"{U85}:int8"):
        lowered = Lowered(graph, arrays(x), flow)
        assert lowered.is_one_delegate
        lowered.assert_within(arrays(function(x)))


def test_an_l2_pool_keeps_small_windows_in_int8():
    x = torch.randn(1, 4, 16, 16, generator=torch.Generator().manual_seed(0))
    model = torch.nn.LPPool2d(2, 2).eval()
    lowered = Lowered(graph_of(model, (x,)), arrays(x), f"{U55}:int8")
    assert lowered.is_one_delegate
    lowered.assert_within(arrays(model(x)), steps=1.5)


def test_without_rewrites_a_pool_falls_back_with_its_limit():
    x = torch.randn(1, 4, 16, 16)
    program = lowtide.compile(torch.nn.MaxPool2d(2, 4).eval(), (x,), U55, calibration=[(x,)], rewrites=False)
    assert "a pool's stride is at most 3, and this one is 4" in str(program.report)
