"""The values that a model keeps from one call to the next."""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lowtide.errors import FormatError, LowtideError, StateError
from lowtide.forking import delaying_fork
from lowtide.formats import container, pte
from lowtide.ir.signature import Signature
from lowtide.runtime.delegate import Runner

# A tensor of this name holds the mark once the state that methods share has its initial values.
FILLED = "lowtide.filled"
FILLED_MARK = np.array(0x4C4F57_54494445, np.int64)

_REMEDY = "may have left the model's state half written: call reset() before the next call"


def is_zero(values: np.ndarray) -> bool:
    """Whether every bit is, which is not so for -0.0."""
    return not values.view(f"u{values.itemsize}").any()


def _own_copy(values: np.ndarray) -> np.ndarray:
    """Aligned for any kernel. Zeros take no memory until they are written."""
    array: np.ndarray = np.ndarray(values.shape, values.dtype, container.allocate(values.nbytes + pte.SLACK))
    is_one_value = not any(values.strides)
    if not (is_one_value and is_zero(values.flat[:1])):
        array[...] = values
    return array


@dataclass
class _Turns:
    lock: threading.Lock = field(default_factory=threading.Lock)
    last_caller: weakref.ref[State] | None = None

    def __reduce__(self) -> tuple[type[_Turns], tuple[()]]:
        return _Turns, ()


class State:
    """A runner takes these arrays after its inputs, and gives the next ones after its outputs, maybe in their place.

    With `lends_memory`, those that it gives are its own memory, which its next call overwrites, even a clone's.
    """

    def __init__(self, initial: Mapping[str, np.ndarray], lends_memory: bool) -> None:
        self._initial, self._lends_memory = initial, lends_memory
        self._turns = _Turns()
        self._arrays: dict[str, np.ndarray] = {}  # one that is absent has its initial values
        self._is_whole = True

    @delaying_fork()
    def reset(self) -> None:
        with self._turns.lock:
            self._arrays, self._is_whole = {}, True

    @delaying_fork()
    def clone(self) -> State:
        with self._turns.lock:
            other = State(self._initial, self._lends_memory)
            other._arrays, other._is_whole = self._arrays, self._is_whole
            other._take_copies()
        if self._lends_memory:
            other._turns = self._turns
        return other

    def __deepcopy__(self, memo: object) -> State:
        return self.clone()

    def __getstate__(self) -> dict[str, Any]:
        """Initial zeros stay a single value."""
        initial = {name: (it if any(it.strides) else it.flat[:1], it.shape) for name, it in self._initial.items()}
        return vars(self.clone()) | {"_initial": initial}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields)
        self._initial = {
            name: values.reshape(shape) if values.size == math.prod(shape) else np.broadcast_to(values, shape)
            for name, (values, shape) in fields["_initial"].items()
        }
        self._take_copies()

    def _take_copies(self) -> None:
        self._arrays = {name: _own_copy(array) for name, array in self._arrays.items()}

    @delaying_fork()
    def call(self, runner: Runner, signature: Signature, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The method's own outputs."""
        with self._turns.lock:
            if not self._is_whole:
                raise StateError(f"an earlier call failed, and {_REMEDY}")
            self._claim_memory()
            state = [self._array(tensor.name) for tensor in signature.state]
            written, count = signature.written, len(signature.output_names)
            self._is_whole = not written
            try:
                results = runner(*inputs, *state)
            except LowtideError as error:
                error.args = (f"{error}. This {_REMEDY}",) if written else error.args
                raise
            updates = results[count:]
            if [(x.shape, x.dtype) for x in updates] != [(it.initial.shape, it.initial.dtype) for it in written]:
                raise FormatError("the file is damaged: its program gives other state than its manifest states")
            self._arrays.update(zip((tensor.name for tensor in written), updates, strict=True))
            self._is_whole = True
            return results[:count]

    def _array(self, name: str) -> np.ndarray:
        if name not in self._arrays:
            self._arrays[name] = _own_copy(self._initial[name])
        return self._arrays[name]

    def _claim_memory(self) -> None:
        last = self._turns.last_caller() if self._turns.last_caller else None
        if last is not self:
            if last is not None:
                last._take_copies()
            self._turns.last_caller = weakref.ref(self)
