"""Getting an `ExportedProgram` from whatever the user calls a model."""

from __future__ import annotations

import os
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from lowtide.errors import LowtideError
from lowtide.frontend.archive import load_archive
from lowtide.frontend.origins import source_line
from lowtide.frontend.quiet import first_line, quietly
from lowtide.frontend.tensors import to_torch


def capture(
    model: Any,
    example_inputs: Any = None,
    dynamic_shapes: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
) -> ExportedProgram:
    """`model` is an `nn.Module`, an `ExportedProgram` or the path of a `.pt2` file."""
    if isinstance(model, ExportedProgram | str | os.PathLike):
        if dynamic_shapes is not None:
            raise LowtideError("the model is exported already, so pass dynamic_shapes to torch.export.export instead")
        return model if isinstance(model, ExportedProgram) else load_archive(Path(model))
    if isinstance(model, torch.jit.ScriptModule):
        raise LowtideError("the model is TorchScript: compile the nn.Module that it was made from")
    if not isinstance(model, torch.nn.Module):
        remedy = ". Load a state_dict into its model first" if isinstance(model, Mapping) else ""
        raise LowtideError(
            f"the model must be an nn.Module, an ExportedProgram or a .pt2 file, not a {type(model).__name__}{remedy}"
        )
    if example_inputs is None and not example_kwargs:
        raise LowtideError("an nn.Module needs example inputs: lowtide.compile(model, (x,))")
    args = tuple(example_inputs or ()) if isinstance(example_inputs, tuple | list | None) else (example_inputs,)
    args, kwargs = _distinct_tensors((args, dict(example_kwargs or {})))
    with quietly():
        try:
            return _export(model, args, kwargs, dynamic_shapes)
        except Exception as error:
            raise LowtideError(_explanation(error, model)) from error


def _distinct_tensors(examples: Any) -> Any:
    """Given one tensor twice, `torch.export` would read only one of the two inputs."""
    seen: set[int] = set()

    def distinct(example: Any) -> Any:
        if isinstance(example, np.ndarray):
            return to_torch(example)
        is_repeat = id(example) in seen
        seen.add(id(example))
        return example.detach().clone() if is_repeat else example

    return pytree.tree_map_only((np.ndarray, torch.Tensor), distinct, examples)


class _AnyLengthMaxPool(TorchFunctionMode):  # type: ignore[misc]
    """Tracing `max_pool1d` fixes its input's length. Tracing the form with indices does not."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.nn.functional.max_pool1d, torch.max_pool1d):
            return torch.nn.functional.max_pool1d_with_indices(*args, **kwargs or {})[0]
        return function(*args, **kwargs or {})


def _export(model: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any) -> ExportedProgram:
    if dynamic_shapes is None:
        return torch.export.export(model, args, kwargs)

    def export(**options: bool) -> ExportedProgram:
        with _AnyLengthMaxPool():
            return torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes, **options)

    try:
        exported = export()
    except torch._dynamo.exc.UserError as error:
        if "Constraints violated" not in str(error):
            raise
        # PyTorch cannot prove even some conditions that always hold, such as those of `ceil_mode`. This keeps them
        # as assertions, and the importer tries them on the sizes within the bounds.
        try:
            exported = export(prefer_deferred_runtime_asserts_over_guards=True)
        except torch._dynamo.exc.UserError:
            raise error from None
    # `Dim.DYNAMIC` and `Dim.AUTO` record a minimum of 1 as 2.
    dims = [getattr(dim, "root", dim) for dim in pytree.tree_leaves(dynamic_shapes)]
    if not any(getattr(dim, "min", None) == 2 for dim in dims):
        for symbol, bounds in exported.range_constraints.items():
            if symbol.is_Symbol and bounds.lower == 2:
                exported.range_constraints[symbol] = type(bounds)(1, bounds.upper)
    return exported


def _explanation(error: Exception, model: torch.nn.Module) -> str:
    if any(layer.training and getattr(layer, "track_running_stats", False) for layer in model.modules()):
        return "the model is in training mode. Call model.eval() before compiling it"
    frames = traceback.extract_tb(error.__traceback__)
    place = source_line((frame.filename, frame.lineno) for frame in frames if frame.name == "forward")
    failed = f"torch.export cannot trace the model{place and f' at {place}'}"
    text = str(error)
    if "data-dependent" in text or "DataDependent" in type(error).__name__:
        return f"{failed}: its control flow or a size depends on a tensor's values. Use torch.where, or a fixed size"
    if "Constraints violated" in text or "0/1 specialized" in text:
        details = [line.strip(" -") for line in text.splitlines() if line.startswith("  - ")] or [first_line(error)]
        return (
            f"{failed} with these dynamic_shapes: {details[0][:300]} "
            "(a dynamic axis needs a size of at least 2 in the example, and a model that accepts any size)"
        )
    return f"{failed}: {first_line(error)} (check that model(*example_inputs) runs)"
