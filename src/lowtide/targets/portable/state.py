"""State as ExecuTorch's mutable buffers: tensors in an arena of their own, which a method overwrites as it ends.

The runtime sets a buffer's initial values whenever it loads a method, which may be after another method has run. So
the buffers that methods share have none, and the first call of any method fills them.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from lowtide.formats import container, pte
from lowtide.ir import Graph, TensorType, build
from lowtide.ir.signature import Signature
from lowtide.ir.types import BOOL
from lowtide.runtime.state import FILLED, FILLED_MARK, is_zero
from lowtide.targets.portable.plan import Plan, Slot


class StateArena:
    """Where each piece of state lies, which is the same for all methods.

    Without `is_stock` the file leaves the initial values to Lowtide's own runtime, which finds them in the manifest.
    """

    def __init__(self, signatures: Sequence[Signature], is_stock: bool) -> None:
        tensors = [tensor for signature in signatures for tensor in signature.state]
        self._is_stock = is_stock
        self._initial = {tensor.name: tensor.initial for tensor in tensors}
        self._shared = [name for name, users in Counter(it.name for it in tensors).items() if users > 1 and is_stock]
        if self._shared:
            self._initial[FILLED] = FILLED_MARK
        offsets, end = container.place(list(self._initial.values()))
        self._offsets = dict(zip(self._initial, offsets, strict=True))
        self.size = end + pte.SLACK if tensors else 0

    def enter(self, plan: Plan, graph: Graph, signature: Signature) -> list[Slot]:
        """Give the graph's state inputs their places. Returns those that it writes."""
        filled = [*self._shared, FILLED] if self._shared and signature.state else []
        names = dict.fromkeys([*(tensor.name for tensor in signature.state), *filled])
        slots = {name: self._declare(plan, name, is_loaded=self._is_stock and name not in filled) for name in names}
        if filled:
            is_empty = plan.call("ne.Scalar_out", slots[FILLED], FILLED_MARK.item(), out=TensorType((), BOOL))
            with plan.only_if(is_empty):
                for name in filled:
                    values = self._initial[name]
                    plan.copy(build.constant(np.zeros((), values.dtype) if is_zero(values) else values), slots[name])
        for node, tensor in zip(graph.inputs[len(signature.input_names) :], signature.state, strict=True):
            plan.slots[node] = slots[tensor.name]
        return [slots[tensor.name] for tensor in signature.written]

    def _declare(self, plan: Plan, name: str, is_loaded: bool) -> Slot:
        values = self._initial[name]
        type = TensorType(values.shape, values.dtype)
        return plan.add_state(name, type, self._offsets[name], values if is_loaded else None)
