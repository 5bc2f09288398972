"""Saying why `torch.export` failed, and whether the model itself is at fault."""

from __future__ import annotations

import traceback
from typing import Any

import torch

from lowtide.frontend import trials
from lowtide.frontend.origins import source_line
from lowtide.frontend.quiet import first_line
from lowtide.frontend.snapshots import preserved

# What PyTorch's message holds, and the remedy.
_REMEDIES = {
    "numpy": "Compute with tensors in place of NumPy arrays",
    "data pointer": "Compute with PyTorch's operators in place of reading a tensor's memory",
    "fake tensor in the exported": "Use detach() in place of .data, and keep no tensor from an earlier trace",
    "inference tensor": "Build the model and its inputs outside torch.inference_mode()",
    "in output": "Return tensors, or tuples, lists and dictionaries of them (for Transformers, use_cache=False)",
    "input type": "Pass tensors and numbers, or tuples, lists and dictionaries of them",
    "dynamic_shapes": "Give dynamic_shapes one entry for each argument, nested as the arguments are",
}
_TIGHTER_BOUNDS = "Raise their min in dynamic_shapes, or give them as torch.export.Dim.DYNAMIC(max=...)"


def explain(error: Exception, model: torch.nn.Module, example: Any, is_dynamic: bool) -> str:
    if any(layer.training and getattr(layer, "track_running_stats", False) for layer in model.modules()):
        return "the model is in training mode. Call model.eval() before compiling it"
    if any(map(torch.nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
        return "the model has lazy layers, whose sizes are not known yet. Call it once before compiling it"
    if _is_out_of_memory(error):
        return f"tracing the model ran out of memory{_place(error)}: {first_line(error)}"
    if "Expected op to be" in str(error):  # from PyTorch's solver
        return f"torch.export cannot solve the conditions on the dynamic sizes: {first_line(error)}. {_TIGHTER_BOUNDS}"
    failed, text = f"torch.export cannot trace the model{_place(error)}", str(error)
    if "data-dependent" in text or type(error).__name__.startswith(("DataDependent", "DynamicOutputShape")):
        remedy = "Use torch.where, torch.cond or torch.while_loop, or state what holds with torch._check"
        return f"{failed}: its control flow or a size depends on a tensor's values. {remedy}"
    if "Constraints violated" in text or "0/1 specialized" in text:
        details = [line.strip(" -") for line in text.splitlines() if line.startswith("  - ")] or [first_line(error)]
        return (
            f"{failed} with these dynamic_shapes: {details[0][:300]} "
            "(a dynamic axis needs a size of at least 2 in the example, and a model that accepts any size)"
        )
    if (own := _own_failure(model, example)) is not None:
        return f"model(*example_inputs) fails{_place(own)}, also without compiling: {first_line(own)}"
    rewrite = "Rewrite that step with tensor operators"
    general = f"{rewrite}, or make fewer axes dynamic" if is_dynamic else rewrite
    remedy = next((remedy for words, remedy in _REMEDIES.items() if words in text), general)
    return f"{failed}: {first_line(error).partition('. ')[0].rstrip('.')}. {remedy}"


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)


def _own_failure(model: torch.nn.Module, example: Any) -> Exception | None:
    try:
        with preserved(model):
            trials.run(model, *example)
    except Exception as error:  # The model may raise anything.
        return None if _is_out_of_memory(error) else error
    return None


def _place(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    line = source_line((frame.filename, frame.lineno) for frame in frames if frame.name == "forward")
    return line and f" at {line}"
