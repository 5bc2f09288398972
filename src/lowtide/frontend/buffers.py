"""The tensors that an exported program holds: constants, and the buffers that are state."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from lowtide.errors import UnsupportedError
from lowtide.frontend.aliasing import MutableTensor
from lowtide.frontend.packed import held_weight
from lowtide.frontend.tensors import to_numpy
from lowtide.frontend.writes import held_tensors
from lowtide.ir import Node, TensorType, build
from lowtide.ir.signature import STATE_PREFIX, StateTensor


class Held(NamedTuple):
    tensor: StateTensor
    first: Node  # its input
    last: Node  # its value as the call ends


class Holdings:
    """The program's parameters, buffers and constants. Those buffers that `state` names become inputs."""

    def __init__(self, exported: ExportedProgram, state: Collection[str]) -> None:
        stored = held_tensors(exported)
        specs = [spec for spec in exported.graph_signature.input_specs if spec.kind != InputKind.USER_INPUT]
        self._buffers = {spec.target for spec in specs if spec.kind == InputKind.BUFFER}
        self._values: dict[str, np.ndarray] = {}
        self._quantized: list[str] = []
        self._inputs: dict[str, Node] = {}
        self.tensors: dict[str, MutableTensor] = {}
        first_names: dict[int, str] = {}  # one tensor may have several
        for spec in sorted(specs, key=lambda spec: spec.kind != InputKind.BUFFER):
            if quantized := held_weight(stored.get(spec.target), spec.target):
                self.tensors[spec.target] = MutableTensor(quantized)
                self._quantized.append(spec.target)
                continue
            weight = _plain(stored.get(spec.target), spec.target or spec.arg.name)
            if (name := first_names.setdefault(id(weight), spec.target)) == spec.target:
                values = self._values[name] = to_numpy(weight)
                if name in state and name in self._buffers:
                    self._inputs[name] = build.placeholder(STATE_PREFIX + name, TensorType(values.shape, values.dtype))
                self.tensors[name] = MutableTensor(self._inputs.get(name) or build.constant(values))
            self.tensors[spec.target] = self.tensors[name]

    def written(self) -> set[str]:
        names = [name for name in (*self._values, *self._quantized) if self.tensors[name].is_written]
        for name in names:
            if name not in self._buffers or name in self._quantized:
                raise UnsupportedError(
                    f"the model changes {name!r}, and only buffers keep their values from one call to the next. Call "
                    "model.eval() if the model is in training mode, or hold the tensor with register_buffer"
                )
            self._require_own_memory(name)
        return set(names)

    def _require_own_memory(self, name: str) -> None:
        values = self._values[name]
        if any(size > 1 and stride == 0 for size, stride in zip(values.shape, values.strides, strict=True)):
            raise UnsupportedError(f"the model writes its buffer {name!r}, which is an expanded view: clone() it")
        for other, theirs in self._values.items():
            if other != name and np.shares_memory(values, theirs):
                raise UnsupportedError(
                    f"the model writes its buffer {name!r}, which shares memory with {other!r}. Keep one buffer, and "
                    "take its views in forward"
                )

    def state(self) -> Iterator[Held]:
        for name, node in self._inputs.items():
            if (last := self.tensors[name].read()).type != node.type:
                raise UnsupportedError(
                    f"the model turns its buffer {name!r} from {node.type} into {last.type}. State keeps its type: "
                    "make the buffer as large as it gets, and write into it"
                )
            yield Held(StateTensor(name, self._values[name], is_written=last is not node), node, last)


def _plain(weight: object, name: str) -> torch.Tensor:
    is_plain = type(weight) in (torch.Tensor, torch.nn.Parameter)
    if not (is_plain and isinstance(weight, torch.Tensor) and weight.layout == torch.strided):
        raise UnsupportedError(f"the model holds {name!r}, which is not a plain dense tensor")
    if weight.is_meta:
        raise UnsupportedError(f"{name!r} is on the meta device and has no values: load the weights first")
    return weight
