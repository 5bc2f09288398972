"""Tracing torchvision's `batched_nms`, which branches on the number of boxes and loops over their groups."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import CodeType, FunctionType
from typing import Any

import torch


@cache
def _define_operator(function: Any) -> tuple[Any, CodeType]:
    """Its library, which must be kept, and the function's own code, which the operator runs outside a trace."""
    library = torch.library.Library("lowtide", "FRAGMENT")
    library.define("batched_nms(Tensor boxes, Tensor scores, Tensor groups, float threshold) -> Tensor")
    library.impl("batched_nms", FunctionType(function.__code__, function.__globals__), "CPU")

    def fake(boxes: torch.Tensor, *_: Any) -> torch.Tensor:
        return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)

    torch.library.register_fake("lowtide::batched_nms", fake, lib=library)
    return library, function.__code__


def _traced(boxes: Any, scores: Any, idxs: Any, iou_threshold: float) -> Any:
    """It runs among torchvision's globals, so it names only `torch`."""
    return torch.ops.lowtide.batched_nms(boxes, scores, idxs, iou_threshold)


@contextmanager
def batched_nms_as_operator() -> Iterator[None]:
    """A model may hold the function under any name, so its code is exchanged, and not the module's attribute."""
    module = sys.modules.get("torchvision.ops.boxes")
    if module is None:
        yield
        return
    function = module.batched_nms
    _, code = _define_operator(function)
    function.__code__ = _traced.__code__
    try:
        yield
    finally:
        function.__code__ = code
