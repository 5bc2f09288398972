"""The case generator and the shrinker."""

import torch
from support.oracle import pytorch_results

from lowtide.testing.cases import Call, Case, Data, pooling_cases, shrink


def test_cases_depend_on_the_seed_alone():
    state = torch.random.get_rng_state()
    cases = pooling_cases(20, seed=3)
    assert cases == pooling_cases(30, seed=3)[:20] != pooling_cases(20, seed=4)
    assert torch.equal(cases[0].build()[1][0], cases[0].build()[1][0])
    assert torch.equal(state, torch.random.get_rng_state())


def test_cases_cover_the_family():
    words = {word for case in pooling_cases(600) for word in case.name.split()}
    layers = {f"{kind}Pool{rank}d" for kind in ("Max", "Avg", "LP", "AdaptiveMax", "AdaptiveAvg") for rank in (1, 2, 3)}
    options = {"padding", "dilation", "ceil_mode", "divisor_override", "return_indices"}
    assert words == layers | options | {"mean", "sum", "amax", "amin"}


def test_shrinking_keeps_only_what_the_failure_needs():
    def gives_three_columns(case):
        return case.steps[-1].function == "nn.MaxPool2d" and pytorch_results(*case.build())[0].shape[-1] >= 3

    pool = Call("nn.MaxPool2d", {"kernel_size": (3, 5), "stride": 2, "padding": 1, "ceil_mode": True})
    small = shrink(Case("pool", (Call("nn.ReLU"), pool), (Data((2, 8, 20, 21), "ties"),)), gives_three_columns)
    assert small == Case("pool", (Call("nn.MaxPool2d", {"kernel_size": (1, 1)}),), (Data((1, 1, 1, 3)),))
