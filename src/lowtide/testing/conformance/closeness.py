"""Whether a float program is right on one of PyTorch's samples, by standards like those of PyTorch's own tests."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from lowtide.frontend.tensors import TORCH_DTYPES, to_numpy
from lowtide.ir.types import FLOATS
from lowtide.quantize.accuracy import errors
from lowtide.testing.cases.samples import Sample, catalogue
from lowtide.verification.compare import ROUNDING, Comparison, largest
from lowtide.verification.reference import tensors_of

# Each element may be off by `ROUNDING` of itself, and by what PyTorch allows its own compiler near zero:
_ATOL = 1.5e-5
# A sum that cancels keeps the rounding of its terms. As a fraction of the result's largest value:
_CANCELLED = 16 * float(np.finfo(np.float32).eps)
# Where PyTorch rounds more than once, as in a 16-bit loss, a program may be this many times as far from float64.
_TIMES_PYTORCHS_ERROR = 4
# These leave open which of equal values their indices name: that result's position, and the `dim` argument's.
_ANY_OF_TIES = {"topk": (1, 2), "kthvalue": (1, 2), "mode": (1, 1), "sort": (1, 1), "argsort": (0, 1)}


def problems(sample: Sample, actual: Sequence[np.ndarray]) -> Iterator[str]:
    results = _results(sample)
    if isinstance(results, int | float) and len(actual) == 1:  # a program gives the number of `item()` as a tensor
        results = np.array(results, actual[0].dtype)
    expected = tensors_of(results)
    if len(actual) != len(expected):
        yield f"it has {len(actual)} outputs, and PyTorch {len(expected)}"
        return
    entry = catalogue()[sample.name]
    # Such as `empty`, whose memory was never written. Its shape and dtype still count.
    is_unspecified = getattr(entry, "has_nondeterministic_output", False)
    # PyTorch's own implementations of these round at different steps, so each may be a rounding of its terms away.
    is_recurrent = issubclass(getattr(entry, "module_cls", object), torch.nn.RNNBase | torch.nn.RNNCellBase)
    for index, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        exact = partial(_in_float64, sample, index, wanted)
        slack = np.inf if is_unspecified else _rounding(wanted) * largest(wanted) if is_recurrent else 0
        comparison = compared(got, wanted, exact, slack)
        if not comparison.matches and not (comparison.same_type and _names_ties(sample, index, got, wanted)):
            yield f"output {index}: {comparison.mismatch()}"


def _names_ties(sample: Sample, output: int, actual: np.ndarray, expected: np.ndarray) -> bool:
    """Whether the results are indices that PyTorch leaves open, are distinct, and lead to the same values."""
    _, args, kwargs, _ = sample.invocation
    indices_at, dim_at = _ANY_OF_TIES.get(sample.name, (None, 0))
    if output != indices_at or kwargs.get("stable"):
        return False
    x, axis = to_numpy(args[0]).astype(np.float64), kwargs.get("dim", [*args[dim_at:], -1][0])
    if actual.ndim < x.ndim:
        actual, expected = np.expand_dims(actual, axis), np.expand_dims(expected, axis)
    if not ((actual >= 0) & (actual < x.shape[axis])).all() or not np.diff(np.sort(actual, axis), axis=axis).all():
        return False
    return np.array_equal(np.take_along_axis(x, actual, axis), np.take_along_axis(x, expected, axis), equal_nan=True)


def compared(actual: np.ndarray, expected: np.ndarray, exact: Callable[[], np.ndarray], slack: float = 0) -> Comparison:
    """`exact` gives the result in float64. It is asked only about floats that differ."""
    comparison = Comparison(actual, expected, _tolerance(expected) + slack)
    if comparison.matches or not comparison.same_type or expected.dtype not in FLOATS:
        return comparison
    return _against_float64(actual, expected, exact())


def _results(sample: Sample, dtype: torch.dtype | None = None) -> Any:
    model, inputs = sample.build()
    if dtype:
        model.leaves = pytree.tree_map_only(torch.dtype, lambda it: dtype if it.is_floating_point else it, model.leaves)
        model, inputs = model.to(dtype), tuple(x.to(dtype) if x.is_floating_point() else x for x in inputs)
    with torch.no_grad():
        return model(*inputs)


def _in_float64(sample: Sample, index: int, expected: np.ndarray) -> np.ndarray:
    try:
        results = [leaf for leaf in pytree.tree_leaves(_results(sample, torch.float64)) if torch.is_tensor(leaf)]
    except (RuntimeError, TypeError):  # it has no float64 form
        return expected
    return results[index].detach().double().numpy()


def _rounding(values: np.ndarray) -> float:
    return float(torch.finfo(TORCH_DTYPES[values.dtype]).eps)


def _tolerance(expected: np.ndarray) -> np.ndarray | float:
    if expected.dtype not in FLOATS:
        return 0
    magnitudes = np.nan_to_num(np.abs(expected.astype(np.float64)), posinf=0)
    return _ATOL + _CANCELLED * largest(expected) + ROUNDING[expected.dtype.name] * magnitudes


def _against_float64(actual: np.ndarray, expected: np.ndarray, exact: np.ndarray) -> Comparison:
    own_errors = errors(expected, exact)
    rounds_midway = (own_errors > _ATOL + _rounding(expected) * np.abs(exact)).any()
    allowance = _TIMES_PYTORCHS_ERROR * largest(own_errors) if rounds_midway else 0
    with np.errstate(over="ignore"):
        rounded = exact.astype(expected.dtype)
    nearest = np.where(errors(actual, rounded) < errors(actual, expected), rounded, expected)
    return Comparison(actual, nearest, _tolerance(nearest) + allowance)
