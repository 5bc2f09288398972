"""Tracing a recurrent layer in one go.

PyTorch works out such a layer's shapes by tracing each of its steps. That is slow for a thousand steps, and fixes
their number.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.proxy_tensor import get_proxy_mode

_aten = torch.ops.aten
_LAYERS = (_aten.lstm.input, _aten.gru.input, _aten.rnn_tanh.input, _aten.rnn_relu.input)
_lock = threading.RLock()  # so that what is put back is PyTorch's own


def _shapes_only(stepwise: Callable[..., Any], x: torch.Tensor, initial: Any, *rest: Any) -> Any:
    if not is_fake(x) or get_proxy_mode():  # then the steps themselves are wanted
        return stepwise(x, initial, *rest)
    *_, bidirectional, batch_first = rest
    state = [initial] if isinstance(initial, torch.Tensor) else initial
    steps, batch = (x.shape[1], x.shape[0]) if batch_first else x.shape[:2]
    outputs = x.new_empty(steps, batch, state[0].shape[2] * (1 + bidirectional))
    return outputs.transpose(0, 1) if batch_first else outputs, *(x.new_empty(part.shape) for part in state)


def _install(layer: Any, kernels: dict[Any, Any]) -> None:
    layer.py_kernels.update(kernels)
    layer._dispatch_cache.clear()


@contextmanager
def whole_recurrent_layers() -> Iterator[None]:
    with _lock:
        originals = {layer: dict(layer.py_kernels) for layer in _LAYERS}
        try:
            for layer, kernels in originals.items():
                _install(layer, {key: partial(_shapes_only, kernel) for key, kernel in kernels.items()})
            yield
        finally:
            for layer, kernels in originals.items():
                _install(layer, kernels)
