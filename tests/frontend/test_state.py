"""State outside a model's buffers is refused, caches are not, and compiling leaves the model as it was."""

import collections
import itertools
import pickle
import random
import types

import numpy as np
import pytest
import timm
import torch
from support.oracle import assert_graph_matches, graph_of
from torch import nn

from lowtide.errors import LowtideError, UnsupportedError

INPUTS = (torch.zeros(3),)


class Keeper(nn.Module):
    def __init__(self, kept, body):
        super().__init__()
        self.weight, self.kept, self.body = nn.Parameter(torch.arange(1.0, 4)), kept, body

    def forward(self, x):
        scope = {"self": self, "x": x, "y": x * self.weight, "torch": torch}
        exec(self.body, scope)
        return scope["y"]


class Slotted:
    __slots__ = ("count",)

    def __init__(self):
        self.count = 0


def contents(model):
    def plain(value):
        if isinstance(value, dict | types.SimpleNamespace):
            return {key: plain(item) for key, item in getattr(value, "__dict__", value).items()}
        if isinstance(value, list | collections.deque):
            return [plain(item) for item in value]
        return repr(value) if isinstance(value, torch.Tensor) else pickle.dumps(value)

    return id(model.kept), plain(model.kept), list(vars(model)), len(model._forward_hooks)


@pytest.mark.parametrize(
    ("kept", "body"),
    [
        (torch.zeros(3), "y = self.kept = self.kept + x"),
        (torch.zeros(3), "y = self.kept.add_(x) * 1"),
        ([torch.zeros(3)], "self.kept[0] = y = self.kept[0] + x"),
        ([torch.zeros(3)], "y = self.kept[0].add_(x) * 1"),
        ([], "self.kept.append(x); y = sum(self.kept)"),
        ({}, "y = y + self.kept.get('last', 0); self.kept['last'] = x"),
        (None, "y = y if self.kept is None else y - self.kept; self.kept = x"),
        (None, "self.kept = x if self.kept is None else self.kept; y = y - self.kept"),
        (0, "self.kept += 1; y = y * self.kept"),
        (0, "self.kept += 1; y = y * (2 if self.kept > 1000 else 1)"),
        (True, "y = y * (2 if self.kept else 1); self.kept = False"),
        (collections.deque([torch.zeros(3)] * 9, 9), "y = self.kept[0] + y; self.kept.append(x)"),
        (types.SimpleNamespace(step=0), "self.kept.step += 1; y = y + self.kept.step"),
        (Slotted(), "self.kept.count += 1; y = y + self.kept.count"),
        (np.zeros(1), "self.kept += 1; y = y + float(self.kept[0])"),
        (random.Random(0), "y = y + self.kept.random()"),
        (np.random.default_rng(0), "y = y + float(self.kept.normal())"),
        (itertools.count(), "y = y + next(self.kept)"),
        (torch.zeros(()), "self.kept = torch.maximum(self.kept, x.abs().max()); y = y / (self.kept + 1)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_state_is_refused_by_name(kept, body):
    model = nn.Sequential(Keeper(kept, body)).eval()
    before = contents(model[0])
    with pytest.raises(UnsupportedError, match=r"'0\.kept.*[Pp]ass the state in"):
        graph_of(model, INPUTS)
    skipped = isinstance(kept, itertools.count)  # an iterator is replaced by its copy
    assert contents(model[0])[skipped:] == before[skipped:]


def test_state_in_a_closure_or_a_class_is_refused():
    calls = 0

    class InClosure(nn.Module):
        def forward(self, x):
            nonlocal calls
            calls += 1
            return x * calls

    class InClass(nn.Module):
        total = 0

        def forward(self, x):
            InClass.total += 1
            return x * self.total

    for model, name in ((InClosure(), "'calls'"), (InClass(), "'InClass.total'")):
        with pytest.raises(UnsupportedError, match=name):
            graph_of(model, INPUTS)
    assert (calls, InClass.total) == (0, 0)


@pytest.mark.parametrize(
    ("kept", "body"),
    [
        (None, "self.kept = self.weight.exp() if self.kept is None else self.kept; y = y + self.kept"),
        ({}, "y = y + self.kept.setdefault(x.shape[0], torch.arange(x.shape[0]))"),
        (None, "self.kept = y"),
        (None, "self.fresh = y; y = self.fresh * 2"),
        ([], "self.kept.clear(); self.kept.append(y); y = self.kept[0] + 1"),
        (0, "self.kept += 1"),
        ([], "self.kept.append(y)"),
        (torch.zeros(3), "self.kept = 0.9 * self.kept + 0.1 * y"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_cache_or_a_log_is_accepted(kept, body):
    model = Keeper(kept, body).eval()
    before = contents(model)
    graph = graph_of(model, INPUTS)
    assert contents(model) == before
    for _ in range(2):
        assert_graph_matches(graph, model, (torch.randn(3),))


@torch.no_grad()
def test_attention_that_caches_its_biases_is_accepted():
    model = timm.models.levit.Attention(16, 4, 2, resolution=3)
    model.eval()
    inputs = (torch.randn(1, 9, 16),)
    graph = graph_of(model, inputs)
    assert model.attention_bias_cache == {}
    assert_graph_matches(graph, model, inputs)


def test_a_model_that_fails_is_left_as_it_was():
    model = Keeper([torch.zeros(3)], "self.kept[0].add_(1); self.kept.append(x); y = x.numpy()")
    before = contents(model)
    with pytest.raises(LowtideError, match="NumPy"):
        graph_of(model, INPUTS)
    assert contents(model) == before


@pytest.mark.parametrize("functional", [False, True])
@pytest.mark.parametrize("is_read", [False, True])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_buffer_that_counts_calls_is_state_only_if_it_is_read(is_read, functional):
    model = Keeper(None, "self.batches.add_(1)" + "; y[0].add_(self.batches)" * is_read)
    model.register_buffer("batches", torch.tensor(0))
    exported = torch.export.export(model, INPUTS)
    exported = exported.run_decompositions({}) if functional else exported
    graph = graph_of(exported, None)
    assert len(graph.inputs) == len(graph.outputs) == 1 + is_read
    if not is_read:
        assert_graph_matches(graph, model, (torch.randn(3),))
