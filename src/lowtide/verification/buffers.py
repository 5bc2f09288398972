"""PyTorch's side of a comparison with a model that has state."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from lowtide.frontend.snapshots import keep_buffers
from lowtide.frontend.tensors import to_numpy, to_torch
from lowtide.ir.signature import Signature
from lowtide.verification.reference import run_pytorch


class StatefulReference:
    """Each call goes on from the state that the last one left. The model's own buffers stay as they are."""

    def __init__(self, exported: Any, signature: Signature) -> None:
        self._exported = exported
        self._state = {tensor.name: tensor.initial.copy() for tensor in signature.state}

    @cached_property
    def _module(self) -> Any:
        return self._exported.module(check_guards=False)

    def __call__(self, arrays: Sequence[np.ndarray], module: Any = None) -> list[np.ndarray]:
        module = self._module if module is None else module
        if not self._state:
            return run_pytorch(self._exported, arrays, module)
        restore = keep_buffers(module)
        try:
            for name, values in self._state.items():
                buffer = module.get_buffer(name).detach()
                (torch.view_as_real(buffer) if buffer.is_complex() else buffer).copy_(to_torch(values))
            results = run_pytorch(self._exported, arrays, module)
            self._state = {name: to_numpy(module.get_buffer(name)).copy() for name in self._state}
        finally:
            restore()
        return results
