"""Getting an `ExportedProgram` from whatever the user calls a model."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from lowtide.errors import LowtideError
from lowtide.frontend.tensors import to_torch


def capture(
    model: Any,
    example_inputs: Any = None,
    dynamic_shapes: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
) -> ExportedProgram:
    """`model` is an `nn.Module`, an `ExportedProgram` or the path of a `.pt2` file."""
    if isinstance(model, ExportedProgram):
        return model
    if isinstance(model, str | os.PathLike):
        return torch.export.load(Path(model))
    if example_inputs is None and not example_kwargs:
        raise LowtideError("an nn.Module needs example inputs: lowtide.compile(model, (x,))")
    args = tuple(example_inputs or ()) if isinstance(example_inputs, tuple | list | None) else (example_inputs,)
    args, kwargs = pytree.tree_map_only(np.ndarray, to_torch, (args, dict(example_kwargs or {})))
    return torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes)
