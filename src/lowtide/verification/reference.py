"""Running PyTorch on flat arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from lowtide.errors import LowtideError
from lowtide.frontend.program import traced_arguments
from lowtide.frontend.quiet import first_line
from lowtide.frontend.tensors import to_numpy, to_torch


def tensors_of(nest: Any) -> list[np.ndarray]:
    """Dense copies of the tensors in nested arguments or results."""
    leaves = (to_numpy(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in pytree.tree_leaves(nest))
    return [np.array(leaf, order="C") for leaf in leaves if isinstance(leaf, np.ndarray)]


def _like(tensor: torch.Tensor, traced: torch.Tensor) -> torch.Tensor:
    return torch.view_as_complex(tensor) if traced.is_complex() else tensor


def run_pytorch(exported: Any, arrays: Sequence[np.ndarray], module: Any = None) -> list[np.ndarray]:
    """The results of the exported program, or of the `module` that it came from."""
    tensors = map(to_torch, arrays)
    leaves = [_like(next(tensors), it) if isinstance(it, torch.Tensor) else it for it in traced_arguments(exported)]
    args, kwargs = pytree.tree_unflatten(leaves, exported.call_spec.in_spec)
    module = exported.module(check_guards=False) if module is None else module
    try:
        with torch.no_grad():
            return tensors_of(module(*args, **kwargs))
    except (RuntimeError, IndexError) as error:
        raise LowtideError(f"there is nothing to compare with, since PyTorch fails: {first_line(error)}") from error
