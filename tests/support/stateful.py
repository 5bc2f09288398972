"""Small models with state, and comparing them with PyTorch call after call."""

import copy

import torch
from support.oracle import assert_results_match, pytorch_results

import lowtide


class Stateful(torch.nn.Module):
    """`body` computes `y` from the module `m` and the arguments."""

    def __init__(self, body, arguments="x", **buffers):
        super().__init__()
        self.body, self.arguments = body, arguments.split(", ")
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)

    def forward(self, *inputs):
        scope = {"m": self, "torch": torch, "y": None, **dict(zip(self.arguments, inputs, strict=False))}
        exec(self.body, scope)
        return scope["y"]


def assert_streams_match(model, calls, target, compiled=None, **options):
    """The model itself is left as it was. Returns the program."""
    reference, before = copy.deepcopy(model), copy.deepcopy(dict(model.named_buffers()))
    program = lowtide.compile(compiled or model, calls[0], target, **options)
    torch.testing.assert_close(dict(model.named_buffers()), before, rtol=0, atol=0)
    loaded = lowtide.load(program.to_bytes())
    results = [loaded.run(*call) for call in calls]
    for call, actual in zip(calls, results, strict=True):
        assert_results_match(actual, pytorch_results(reference, call))
    return program
