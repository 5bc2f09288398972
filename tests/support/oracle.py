"""Comparing the evaluator with PyTorch."""

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from lowtide import frontend
from lowtide.frontend.tensors import to_numpy
from lowtide.ir.evaluate import evaluate
from lowtide.ir.types import FLOATS
from lowtide.passes.simplify import simplify

TOLERANCES = {"float64": 1e-9, "float32": 1e-5, "float16": 4e-3, "bfloat16": 3e-2}


def graph_of(model, inputs, dynamic_shapes=None):
    """The model's simplified graph."""
    return simplify(frontend.import_program(frontend.capture(model, inputs, dynamic_shapes)).graph)


def arrays(tensors):
    """The tensors of a nest, as dense arrays."""
    return [to_numpy(leaf).copy() for leaf in tree_leaves(tensors) if isinstance(leaf, torch.Tensor)]


def pytorch_results(model, inputs):
    with torch.no_grad():
        return arrays(model(*(tensor.clone() for tensor in inputs)))


def assert_results_match(actual, expected, tolerance=None):
    """Floats agree to a fraction of the largest finite value; all else, NaN and infinities included, is equal."""
    assert [(a.shape, a.dtype) for a in actual] == [(e.shape, e.dtype) for e in expected]
    for ours, theirs in zip(actual, expected, strict=True):
        if theirs.dtype in FLOATS:
            fraction = tolerance or TOLERANCES[theirs.dtype.name]
            ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
            largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=1e-2)
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=fraction * largest)
        else:
            np.testing.assert_array_equal(ours, theirs)


def assert_graph_matches(graph, model, inputs, tolerance=None):
    assert_results_match(evaluate(graph, arrays(inputs)), pytorch_results(model, inputs), tolerance)
