"""Getting an `ExportedProgram` from whatever the user calls a model."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from lowtide.errors import LowtideError
from lowtide.frontend.archive import load_archive
from lowtide.frontend.batched_nms import batched_nms_as_operator
from lowtide.frontend.branches import check_small_sizes, recording_branches
from lowtide.frontend.failures import explain
from lowtide.frontend.packed import PlainInt4Layers
from lowtide.frontend.quiet import quietly
from lowtide.frontend.recurrence import whole_recurrent_layers
from lowtide.frontend.state import refuse_state, watching
from lowtide.frontend.tensors import to_torch
from lowtide.frontend.writes import large_weights, written_constants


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
        exported = model if isinstance(model, ExportedProgram) else load_archive(Path(model))
        with quietly():
            check_small_sizes(exported, None, {})
        return exported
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
            with batched_nms_as_operator(), whole_recurrent_layers(), PlainInt4Layers():
                exported, changed, assumed = _export(model, args, kwargs, dynamic_shapes)
        except Exception as error:
            raise LowtideError(explain(error, model, (args, kwargs), dynamic_shapes is not None)) from error
        if changed := changed or written_constants(exported):
            refuse_state(model, (args, kwargs), changed, large_weights(exported))
        check_small_sizes(exported, model, assumed)
    return exported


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


class _Trace(NamedTuple):
    exported: ExportedProgram
    changed: list[str]  # what `forward` changed in the model
    assumed: dict[str, str]  # the conditions on sizes that its branches relied on


def _export(model: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any) -> _Trace:
    if dynamic_shapes is None:
        with watching(model) as changed:
            return _Trace(torch.export.export(model, args, kwargs), changed, {})

    def export(**options: bool) -> _Trace:
        with watching(model) as changed, recording_branches() as assumed, _AnyLengthMaxPool():
            exported = torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes, **options)
        return _Trace(exported, changed, assumed)

    try:
        trace = export()
    except torch._dynamo.exc.UserError as error:
        if "Constraints violated" not in str(error):
            raise
        # PyTorch cannot prove even some conditions that always hold, such as those of `ceil_mode`. This keeps them
        # as assertions, and the importer checks them for the sizes within the bounds.
        try:
            trace = export(prefer_deferred_runtime_asserts_over_guards=True)
        except torch._dynamo.exc.UserError:
            raise error from None
    ranges = trace.exported.range_constraints
    # `Dim.DYNAMIC` and `Dim.AUTO` record a minimum of 1 as 2.
    dims = [getattr(dim, "root", dim) for dim in pytree.tree_leaves(dynamic_shapes)]
    if not any(getattr(dim, "min", None) == 2 for dim in dims):
        for symbol, bounds in ranges.items():
            if symbol.is_Symbol and bounds.lower == 2:
                ranges[symbol] = type(bounds)(1, bounds.upper)
    return trace
