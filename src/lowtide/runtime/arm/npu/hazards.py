"""Results that would depend on timing.

The simulator finishes each operation before the next. An NPU works block by block, and its DMA runs beside its other
operations until a command waits. So these accesses must not meet: an operation's output and its own inputs, unless each
element takes its own place; and a transfer and an operation that may both be under way, unless both only read.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from lowtide.runtime.arm.npu.faults import MissingWaitError, require
from lowtide.runtime.arm.npu.hardware import Npu
from lowtide.runtime.arm.npu.memory import Region, Span

_OPERATIONS_UNDER_WAY = 2


class Access(NamedTuple):
    region: Region
    span: Span
    writes: bool


class Hazards:
    def __init__(self, npu: Npu) -> None:
        self._transfers: deque[list[Access]] = deque(maxlen=npu.transfers_under_way)
        self._operations: deque[list[Access]] = deque(maxlen=_OPERATIONS_UNDER_WAY)
        self._current: list[Access] = []

    def note(self, region: Region, span: Span, writes: bool = False) -> None:
        if region.written is not None:
            self._current.append(Access(region, span, writes))

    def end_transfer(self) -> None:
        self._require_finished(self._operations, "an operation")
        self._transfers.append(self._current)
        self._current = []

    def end_operation(self) -> None:
        """A chain of operations counts as one."""
        self._require_finished(self._transfers, "a transfer")
        outputs = [access for access in self._current if access.writes]
        in_place = [_places(access.span) for access in outputs]
        inputs = [access for access in self._current if not access.writes and _places(access.span) not in in_place]
        require(not _meet(outputs, inputs), "its output overwrites an input that it may still need")
        self._operations.append(self._current)
        self._current = []

    def _require_finished(self, under_way: Iterable[list[Access]], kind: str) -> None:
        if any(_meet(self._current, other) for other in under_way):
            raise MissingWaitError(f"it does not wait for {kind}")

    def wait(self, for_transfers: bool, pending: int) -> None:
        queue = self._transfers if for_transfers else self._operations
        while len(queue) > pending:
            queue.popleft()


def _places(span: Span) -> tuple[object, ...]:
    return span.base, [(size, stride) for size, stride in zip(span.shape, span.strides, strict=True) if size > 1]


def _meet(these: Iterable[Access], those: list[Access]) -> bool:
    return any(
        a.region is b.region
        and (a.writes or b.writes)
        and np.shares_memory(a.region.view(a.span), b.region.view(b.span))
        for a in these
        for b in those
    )
