"""Pickling and copying a model, as `multiprocessing` does."""

import copy
import multiprocessing
import operator
import pickle

import numpy as np
import pytest
import torch
from support.stateful import Stateful
from torch import nn

import lowtide
from lowtide.runtime import loaded

X = np.ones(3, np.float32)


def counter(target):
    """`add` and `read` share a total, which starts at 0, 1, 2. A large buffer of zeros lies beside it."""
    buffers = {"total": torch.arange(3.0), "zeros": torch.zeros(100_000)}
    models = {
        "add": Stateful("m.total.add_(x); m.zeros.mul_(2)", **buffers),
        "read": Stateful("y = m.total * x", **buffers),
    }
    return lowtide.compile(models, dict.fromkeys(models, (torch.ones(3),)), target)


@pytest.mark.parametrize("target", ["cpu", "xnnpack"])
def test_a_pickle_and_a_deep_copy_take_the_state_along(target):
    model = counter(target)
    assert len(pickle.dumps(model)) < len(model.to_bytes()) + 2000
    model.methods["add"](X)
    for duplicate in (copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))):
        methods, other = duplicate((model.methods, model.clone()))
        methods["add"](X)
        assert methods["read"](X).tolist() == [2, 3, 4]
        assert other.methods["read"](X).tolist() == model.methods["read"](X).tolist() == [1, 2, 3]
        methods["add"].reset()
        assert methods["read"](X).tolist() == [0, 1, 2]
        assert other.to_bytes() == model.to_bytes()
    copy.copy(model).reset()
    assert model.methods["read"](X).tolist() == [0, 1, 2]


@pytest.mark.parametrize("is_large", [False, True])
def test_a_pickle_does_not_need_the_file(is_large, tmp_path, monkeypatch):
    monkeypatch.setattr(loaded, "_SMALL", 0 if is_large else 1 << 20)
    program = lowtide.compile(nn.Linear(3, 2).eval(), (torch.ones(3),))
    program.save(path := tmp_path / "model.pte")
    models = [lowtide.load(it, threads=1) for it in (path, program.to_bytes(), bytearray(program.to_bytes()))]
    path.unlink()
    for model in models:
        np.testing.assert_array_equal(model(X), pickle.loads(pickle.dumps(model))(X))
    program.save(path)
    model = lowtide.load(path)
    path.write_bytes(b"")
    if is_large:
        with pytest.raises(lowtide.LowtideError, match="written over"):
            pickle.dumps(model)
    else:
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(model))(X), program(X))


def test_a_model_goes_to_a_spawned_process():
    model = lowtide.load(lowtide.compile(nn.Linear(3, 2).eval(), (torch.ones(3),)).to_bytes())
    expected = model(X)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        np.testing.assert_array_equal(pool.apply(operator.call, (model, X)), expected)
