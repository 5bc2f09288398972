"""Buffers that a model writes keep their values from one call to the next, on every target."""

import os
import threading

import numpy as np
import pytest
import torch
from support.oracle import assert_results_match, pytorch_results
from support.stateful import Stateful, assert_streams_match
from torch import nn

import lowtide
from lowtide.errors import AccuracyError, InputError, StateError

RUNTIMES = ["cpu", "xnnpack", "openvino"]  # generated code, the stock runtime, and call by call


def running_total():
    return Stateful("m.total.add_(x); y = m.total * 2", total=torch.arange(3.0))


def draws(*shape, count=3):
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(shape, generator=generator),) for _ in range(count)]


class StreamingLstm(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.convolution, self.lstm, self.head = nn.Conv1d(2, 4, 3), nn.LSTM(4, 8, batch_first=True), nn.Linear(8, 1)
        self.register_buffer("history", torch.zeros(1, 2, 2))
        self.register_buffer("h", torch.full((1, 1, 8), 0.5))
        self.register_buffer("c", torch.zeros(1, 1, 8), persistent=False)

    def forward(self, chunk):
        joined = torch.cat([self.history, chunk], -1)
        self.history = joined[..., -2:]
        features, (self.h, c) = self.lstm(self.convolution(joined).transpose(1, 2), (self.h, self.c))
        self.c.copy_(c)
        return self.head(features)


@pytest.mark.parametrize("target", ["cpu", "portable", "xnnpack", "openvino", "tosa"])
def test_a_streaming_lstm(target):
    program = assert_streams_match(StreamingLstm().eval(), draws(1, 2, 3), target)
    assert list(program.inputs) == ["chunk"] and list(program.outputs) == ["output"]
    assert not program.report.to_dict()["fallbacks"]


WRITES = [
    "m.a[1:] += x[1:]; y = x + m.a",
    "y = m.a.clone(); m.a.copy_(x)",
    "y = m.a.add_(x)",
    "y = m.a * x; m.a = x",
    "y = m.a * x; m.a, m.b = m.b, m.a",
    "y = m.a - m.b; m.b.copy_(m.a); m.a.copy_(x)",
    "y = m.a + x; m.a.zero_()",
    "m.a += x; m.b.copy_(m.a); y = m.a, m.b",
    "y = m.a + x; m.a.reshape(3, 1).mul_(2)",
    "y = m.a + x; torch.einsum('i->i', m.a).mul_(2)",
    "y = m.a + x + m.b.flip(0).mul_(2) + m.b.double().mul_(2).float()[:0].sum()",
    "m.count += 1; y = x * m.count",
    "y = torch.where(m.flag, x, -x); m.flag.logical_not_()",
    "m.a.copy_(m.a.roll(1)); y = m.a + x",
    "with torch.no_grad():\n m.a.lerp_(x, 0.25)\ny = x - m.a",
]


@pytest.mark.parametrize("body", WRITES)
def test_ways_to_write_a_buffer(body):
    buffers = {"a": torch.arange(3.0), "b": -torch.ones(3), "count": torch.tensor(5), "flag": torch.tensor(True)}
    model = Stateful(body, **buffers)
    for target in ("cpu", "xnnpack"):
        assert_streams_match(model, draws(3), target)


def test_state_of_every_form_of_model():
    model = StreamingLstm().eval()
    exported = torch.export.export(model, draws(1, 2, 3)[0])
    for form in (exported, exported.run_decompositions()):
        assert_streams_match(model, draws(1, 2, 3), "cpu", compiled=form)


@pytest.mark.parametrize("target", ["cpu", "xnnpack"])
def test_a_cache_with_a_dynamic_length(target):
    model = Stateful("m.cache.index_copy_(1, at, x); y = m.cache.sum(1)", "x, at", cache=torch.zeros(2, 6, 3))
    calls = [(torch.randn(2, len(at), 3), torch.tensor(at)) for at in ([0, 1, 2], [3], [5, 1])]
    length = torch.export.Dim("length", min=1, max=4)
    assert_streams_match(model, calls, target, dynamic_shapes=(({1: length}, {0: length}),))


@pytest.mark.parametrize("target", RUNTIMES)
def test_reset_and_clone(target):
    x, model = np.ones(3, np.float32), lowtide.compile(running_total(), (torch.ones(3),), target)

    def calls_made(model):
        return (model(x)[0] / 2).item()

    unused = model.clone()
    first = model(x)
    other = model.clone()
    assert [calls_made(it) for it in (model, model, other, model, unused)] == [2, 3, 2, 4, 1]
    assert [calls_made(it) for it in (other.clone(), other)] == [3, 3]
    model.reset()
    assert [calls_made(it) for it in (other, model)] == [4, 1]
    other.reset()
    np.testing.assert_array_equal(other(x), first)


@pytest.mark.parametrize("target", ["cpu", "portable"])
def test_calls_take_turns(target):
    model = lowtide.compile(running_total(), (torch.ones(3),), target)
    models, seen = [model, model, model.clone(), model], [[], [], [], []]
    threads = [
        threading.Thread(target=lambda it, out: out.extend(it(np.ones(3, "f"))[0] / 2 for _ in range(50)), args=pair)
        for pair in zip(models, seen, strict=True)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(seen[0] + seen[1] + seen[3]) == list(range(1, 151)) and seen[2] == list(range(1, 51))


@pytest.mark.parametrize("target", ["cpu", "portable"])
def test_a_forked_child_goes_on_from_its_parents_state(target):
    x, model = np.ones(3, np.float32), lowtide.compile(running_total(), (torch.ones(3),), target)
    model(x)
    if not (child := os.fork()):
        os._exit(int(model(x)[0] + model(x)[0]))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 4 + 6 and model(x)[0] == 4


@pytest.mark.parametrize("target", ["cpu", "portable"])
def test_a_failed_call_keeps_the_state_or_asks_for_a_reset(target):
    model = Stateful("m.cache.index_copy_(0, at, x); y = m.cache.sum()", "x, at", cache=torch.ones(4))
    x = torch.full((1,), 5.0)
    program = lowtide.compile(model, (x, torch.tensor([0])), target)
    assert program(x, torch.tensor([0])) == 8
    with pytest.raises(InputError, match="shape"):
        program(x, torch.tensor([0, 1]))
    assert program(x, torch.tensor([1])) == 12
    whole = program.clone()
    with pytest.raises(InputError, match=r"out of range.*reset\(\)"):
        program(x, torch.tensor([4]))
    with pytest.raises(StateError, match=r"reset\(\)"):
        program(x, torch.tensor([2]))
    program.reset()
    assert program(x, torch.tensor([2])) == 8 and whole(x, torch.tensor([2])) == 16


def test_the_stock_runtime_loads_the_initial_values():
    from executorch.runtime import Runtime

    model = StreamingLstm().eval()
    calls = draws(1, 2, 3)
    file = lowtide.compile(model, calls[0], "xnnpack").to_bytes()
    method = Runtime.get().load_program(file).load_method("forward")
    for call in calls:
        assert_results_match([it.numpy() for it in method.execute(call)], pytorch_results(model, call))


def test_zeros_and_unread_state_take_no_room():
    body = "m.cache[:3] += x; m.log.copy_(x.sum()); y = m.cache[:3] + 0"
    model = Stateful(body, cache=torch.zeros(1 << 18), log=torch.ones(1 << 18))
    assert len(assert_streams_match(model, draws(3), "cpu").to_bytes()) < 1 << 14


def test_state_that_cannot_be_kept_is_refused():
    shared = torch.zeros(6)
    refused = {
        "turns its buffer 'a'": Stateful("m.a = y = torch.cat([m.a, x])", a=torch.zeros(3)),
        "shares memory with 'b'": Stateful("m.a += x; y = m.b + 1", a=shared[:3], b=shared),
        "register_buffer": Stateful("y = m.a.add_(x) * 1", a=torch.zeros(3)),
    }
    del refused["register_buffer"].a
    refused["register_buffer"].a = torch.zeros(3)
    for message, model in refused.items():
        with pytest.raises(lowtide.LowtideError, match=message):
            lowtide.compile(model, (torch.ones(3),))


@pytest.mark.parametrize(("target", "integer_io"), [("cpu", False), ("xnnpack", True)])
def test_quantizing_follows_the_state_from_call_to_call(target, integer_io):
    model, calls = StreamingLstm().eval(), draws(1, 2, 3, count=40)
    options = lowtide.Quantization(integer_io=integer_io)
    program = lowtide.compile(model, calls[0], target, "int8", calls[:24], quantization=options)
    (given,), (taken,) = ([type.quant for type in types.values()] for types in (program.inputs, program.outputs))
    ours = np.array([program(given.quantize(x.numpy()) if given else x) for (x,) in calls])
    ours, theirs = taken.dequantize(ours) if taken else ours, np.array([pytorch_results(model, it)[0] for it in calls])
    assert np.square(ours - theirs).mean() < theirs.var() / 30
    assert list(program.report.to_dict()["accuracy"]["outputs"]) == ["output"]


def test_errors_that_build_up_in_the_state_are_noticed():
    model = Stateful("m.total.copy_(m.layer(torch.cat([m.total, x]))); y = m.total + 0", total=torch.zeros(1))
    model.layer = nn.Linear(2, 1, bias=False).requires_grad_(False)
    model.layer.weight.copy_(torch.tensor([[1.0, 0.003]]))
    calls = [(torch.ones(1) + it / 1000,) for it in range(200)]
    options = lowtide.Quantization(repair=False, min_snr=20)
    with pytest.raises(AccuracyError, match="build up in its state"):
        lowtide.compile(model, calls[0], "cpu", "int8", calls, quantization=options)
