"""Collecting a program's values and calls, and placing its tensors in the arena."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeGuard, cast

import numpy as np

from lowtide.errors import UnsupportedError
from lowtide.formats import pte
from lowtide.formats.container import Blob
from lowtide.formats.pte_schema import SCALAR_TYPES
from lowtide.ir.dims import Dim, Expression, Symbolic, lower_bound
from lowtide.ir.graph import Graph, Node
from lowtide.ir.memory import Lifetime, plan_memory
from lowtide.ir.types import INT64, TensorType
from lowtide.passes.partition import Partition
from lowtide.runtime.delegate import STOCK_BACKENDS
from lowtide.runtime.host_calls import VIEW
from lowtide.targets.base import Payload
from lowtide.targets.sizes import solved

_SHARED_VIEW = "executorch_prim::et_view.default"
_SIZE_OPERATORS = {
    "+": "add",
    "-": "sub",
    "*": "mul",
    "//": "floordiv",
    "%": "mod",
    "min": "sym_min",
    "max": "sym_max",
}


@dataclass(frozen=True)
class Slot:
    """A tensor among the program's values."""

    index: int
    type: TensorType


@dataclass(frozen=True)
class Number:
    """A float among the program's values, which a call works out."""

    index: int


class OptionalTensors(tuple):
    """An argument of the schema type `Tensor?[]`."""


def _is_planned(value: pte.Value) -> TypeGuard[pte.TensorValue]:
    return isinstance(value, pte.TensorValue) and value.data is None and not value.state


class Plan:
    def __init__(self) -> None:
        self.values: list[pte.Value] = []
        self.calls: list[pte.Call] = []
        self.named_data: dict[str, Blob] = {}
        self.slots: dict[Node, Slot] = {}
        self._inputs: list[Slot] = []
        self._scalars: dict[str, int] = {}
        self._axes: dict[Symbolic, tuple[Slot, int]] = {}
        self._sizes: dict[Symbolic, int] = {}
        self._aliases: dict[int, int] = {}
        self._results: dict[tuple[str, tuple[int, ...]], list[Slot]] = {}

    def _add(self, value: pte.Value) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def tensor(self, type: TensorType, data: np.ndarray | None = None) -> Slot:
        return Slot(self._add(pte.TensorValue(type.dtype, type.max_sizes, not type.is_static, data=data)), type)

    def add_input(self, node: Node) -> None:
        slot = self.slots[node] = self.tensor(node.type)
        self._inputs.append(slot)
        self._axes.update((dim, (slot, axis)) for axis, dim in enumerate(node.shape) if isinstance(dim, Symbolic))

    def add_state(self, name: str, type: TensorType, offset: int, loaded: np.ndarray | None) -> Slot:
        """A tensor in the state's arena. Loading the method gives it the values `loaded`, if there are any."""
        return Slot(self._add(pte.TensorValue(type.dtype, type.sizes, offset=offset, data=loaded, state=name)), type)

    def slot(self, node: Node) -> Slot:
        if node not in self.slots:
            self.slots[node] = self.tensor(node.type, node.data)
        return self.slots[node]

    def _value(self, argument: Any) -> int:
        if isinstance(argument, Node):
            return self.slot(argument).index
        if isinstance(argument, Slot | Number):
            return argument.index
        if isinstance(argument, Symbolic):
            return self._size(argument)
        if isinstance(argument, np.dtype):
            return self._value(SCALAR_TYPES[argument])
        if isinstance(argument, np.generic):
            return self._value(argument.item())
        value = self._list(argument) if isinstance(argument, tuple | list) else argument
        if (key := repr(value)) not in self._scalars:
            self._scalars[key] = self._add(value)
        return self._scalars[key]

    def _list(self, items: Sequence[Any]) -> pte.List:
        if isinstance(items, OptionalTensors):
            return pte.List("OptionalTensorList", tuple(-1 if item is None else self._value(item) for item in items))
        if any(isinstance(item, float) for item in items):
            return pte.List("DoubleList", tuple(items))
        holds_tensors = any(isinstance(item, Node | Slot) for item in items)
        return pte.List("TensorList" if holds_tensors else "IntList", tuple(map(self._value, items)))

    def _size(self, dim: Symbolic) -> int:
        """An integer that the runtime works out from the inputs' shapes."""
        if dim not in self._sizes:
            operands: tuple[Any, ...]
            if dim in self._axes:
                operator, operands = "aten::sym_size.int", self._axes[dim]
            elif isinstance(dim, Expression) and dim.operation == "%" and lower_bound(dim.left) < 0:
                whole = Expression("*", Expression("//", dim.left, dim.right), dim.right)  # the runtime's % is C's
                operator, operands = "executorch_prim::sub.Scalar", (dim.left, whole)
            elif isinstance(dim, Expression):
                operator, operands = f"executorch_prim::{_SIZE_OPERATORS[dim.operation]}.Scalar", (dim.left, dim.right)
            elif expression := solved(dim, self._axes):
                return self._size(expression)
            else:
                raise UnsupportedError(f"no input has an axis of size {dim} itself: give one that Dim, not a multiple")
            values = tuple(map(self._value, operands))
            if dim not in self._sizes:  # it may equal a part of itself, as `(n + 2) - 1 + 1` does
                self._sizes[dim] = self._add(0)
                self.calls.append(pte.KernelCall(operator, (*values, self._sizes[dim])))
        return self._sizes[dim]

    def ratio(self, dividend: Dim, divisor: Dim) -> Number:
        result = Number(self._add(0.0))
        operands = map(self._value, (dividend, divisor, result))
        self.calls.append(pte.KernelCall("executorch_prim::truediv.Scalar", tuple(operands)))
        return result

    def kernel(self, operator: str, arguments: Sequence[Any], results: Sequence[TensorType]) -> list[Slot]:
        """Call an out variant. A call with several results is made once, however many nodes stand for them."""
        key = (operator, tuple(map(self._value, arguments)))
        if len(results) == 1 or key not in self._results:
            outs = self._results[key] = [self.tensor(type) for type in results]
            returned = self._value(outs if len(outs) > 1 else outs[0])
            self.calls.append(pte.KernelCall(operator, (*key[1], *(out.index for out in outs), returned)))
        return self._results[key]

    def call(self, operator: str, *arguments: Any, out: TensorType) -> Slot:
        """Call an ATen kernel with one result."""
        return self.kernel(f"aten::{operator}", arguments, [out])[0]

    def copy(self, source: Slot | Node, destination: Slot) -> None:
        """Overwrite a tensor of a static shape. The source may be broadcast."""
        self.write(pte.COPY, destination, source, False)

    def write(self, operator: str, destination: Slot, *arguments: Any) -> None:
        """Call an in-place variant."""
        self.calls.append(pte.KernelCall(operator, tuple(map(self._value, (destination, *arguments, destination)))))

    def assign(self, source: Node, destination: Slot) -> None:
        """Give a tensor the values of another, and its dynamic sizes."""
        arguments = (source, source.shape, destination, destination)
        self.calls.append(pte.KernelCall(VIEW, tuple(map(self._value, arguments))))

    @contextmanager
    def only_if(self, condition: Slot | bool) -> Iterator[None]:
        """The calls inside are skipped unless the condition holds, so later ones cannot reuse what they work out."""
        start, known = len(self.calls), (dict(self._sizes), dict(self._results))
        yield
        self.calls.insert(start, pte.Jump((self._value(condition),), len(self.calls) - start))
        self._sizes, self._results = known

    def delegate(self, payload: Payload, reads: Sequence[Node], writes: Sequence[Node]) -> None:
        for node in writes:
            is_sized = payload.resizes_outputs or node.type.is_static
            self.slots[node] = self.tensor(node.type) if is_sized else self._sized(node.type)
        sizes = [self.call("full.out", [1], size, out=TensorType((1,), INT64)) for size in payload.sizes]
        slots = [*map(self.slot, (*reads, *payload.constants)), *sizes, *map(self.slot, writes)]
        slots = [slots[place] for place in payload.order] or slots
        if not payload.takes_scalars:
            slots = list(map(self._in_arena, slots))
        args = tuple(slot.index for slot in slots)
        specs = dict(payload.specs)
        if not payload.takes_scalars and not all(slot.type.rank for slot in slots):
            specs[pte.SCALARS_SPEC] = " ".join(map(str, args)).encode()
            args = tuple(map(self._as_vector, slots))
        assert not isinstance(payload.data, Graph)
        self.calls.append(pte.DelegateCall(payload.backend, payload.data, specs, args))
        self.named_data.update(payload.named_data)

    def _sized(self, type: TensorType) -> Slot:
        return self.kernel(pte.SET_SIZES, [type.shape, None], [type])[0]

    def _in_arena(self, slot: Slot) -> Slot:
        """Only there can a vector share a scalar's place."""
        stays = slot.type.rank or _is_planned(self.values[slot.index])
        return slot if stays else self.call("view_copy.out", slot, (), out=slot.type)

    def _as_vector(self, slot: Slot) -> int:
        if slot.type.rank:
            return slot.index
        alias = self.tensor(slot.type.with_shape((1,))).index
        self._aliases[alias] = slot.index
        return alias

    def inline(self, part: Partition, call_kernels: Callable[[Plan, Node], Slot]) -> None:
        self.slots.update(zip(part.graph.inputs, map(self.slot, part.reads), strict=True))
        for node in part.graph.operations:
            self.slots[node] = call_kernels(self, node)
        self.slots.update(zip(part.writes, map(self.slot, part.graph.outputs), strict=True))

    def _share_views(self, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        """A view takes its source's place in the arena. Inputs and outputs stay apart, and so does the state."""
        views = [call for call in self.calls if isinstance(call, pte.KernelCall) and call.operator == VIEW]
        writers, exposed = Counter(call.args[-1] for call in views), {*inputs, *outputs}
        shared: dict[int, pte.Call] = {}
        for call in views:
            source, shape, _, result = call.args
            root = self._aliases.get(source, source)
            if _is_planned(self.values[root]) and writers[result] == 1 and not {root, result} <= exposed:
                self._aliases[result], shared[id(call)] = root, pte.KernelCall(_SHARED_VIEW, (source, shape, result))
                exposed |= {root} if result in exposed else set()
        self.calls = [shared.get(id(call), call) for call in self.calls]

    def finish(self, outputs: Sequence[Node]) -> pte.StoredProgram:
        input_indices = tuple(slot.index for slot in self._inputs)
        output_indices = tuple(self.slots[node].index for node in outputs)
        if all(call.backend in STOCK_BACKENDS for call in self.calls if isinstance(call, pte.DelegateCall)):
            self._share_views(input_indices, output_indices)
        spans: dict[int, tuple[int, int]] = {}
        for step, used in enumerate([input_indices, *(call.args for call in self.calls), output_indices]):
            for index in (self._aliases.get(index, index) for index in pte.with_members(self.values, used)):
                spans[index] = (spans.get(index, (step,))[0], step)
        planned = {i: value.nbytes for i in spans if _is_planned(value := self.values[i])}
        for alias, index in self._aliases.items():  # a view's bounds may be looser than its source's
            planned[index] = max(planned[index], cast(pte.TensorValue, self.values[alias]).nbytes)
        offsets, size = plan_memory([Lifetime(nbytes, *spans[index]) for index, nbytes in planned.items()])
        places = dict(zip(planned, offsets, strict=True))
        places |= {alias: places[index] for alias, index in self._aliases.items()}
        values = [
            replace(value, offset=places.get(index, 0)) if _is_planned(value) else value
            for index, value in enumerate(self.values)
        ]
        return pte.StoredProgram(values, input_indices, output_indices, self.calls, size + pte.SLACK, self.named_data)
