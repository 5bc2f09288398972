"""The stream of named blocks that ExecuTorch's Ethos-U runtime reads."""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from lowtide.errors import FormatError
from lowtide.ir.memory import align

_ALIGNMENT = 16
_HEADER = struct.Struct("<16sI12x")  # a name and the data's size; the zeros say that the data follows inline
_COUNT = struct.Struct("<I")
_TENSOR = struct.Struct("<9i")
_BLOCKS = ("vela_bin_stream", "cmd_data", "weight_data", "scratch_size", "inputs", "outputs", "vela_end_stream")
_BARE_METAL, _LINUX = b"COP1", b"COP2"  # how the commands for each driver start

SCRATCH_REGION, INPUT_REGION, OUTPUT_REGION = 1, 3, 4  # the last two exist only under Linux


class StreamTensor(NamedTuple):
    """Where the runtime puts an input, or finds an output."""

    shape: tuple[int, ...]  # always six axes
    element_size: int
    offset: int
    region: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.element_size

    @property
    def end(self) -> int:
        return self.offset + self.nbytes


@dataclass(frozen=True)
class Stream:
    commands: bytes | memoryview
    weights: bytes | memoryview
    scratch_size: int
    inputs: tuple[StreamTensor, ...]
    outputs: tuple[StreamTensor, ...]

    @property
    def is_for_linux(self) -> bool:
        return self.commands[: len(_LINUX)] == _LINUX

    def require_suits(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """The runtime copies by position, so each tensor must match its argument's `nbytes` and `dtype`."""
        for tensors, arguments, region in ((self.inputs, inputs, INPUT_REGION), (self.outputs, outputs, OUTPUT_REGION)):
            sizes = [(tensor.nbytes, tensor.element_size) for tensor in tensors]
            is_placed = _lie_in_turn(tensors, region) if self.is_for_linux else all(map(self._is_in_scratch, tensors))
            if not is_placed or sizes != [(argument.nbytes, argument.dtype.itemsize) for argument in arguments]:
                raise FormatError("the Ethos-U command stream's tensors do not match the delegate's arguments")

    def _is_in_scratch(self, tensor: StreamTensor) -> bool:
        return tensor.region == SCRATCH_REGION and 0 <= tensor.offset <= tensor.end <= self.scratch_size


def _lie_in_turn(tensors: Sequence[StreamTensor], region: int) -> bool:
    """The Linux driver is given a buffer for each tensor, and none of their offsets."""
    offsets = itertools.accumulate((align(tensor.nbytes, _ALIGNMENT) for tensor in tensors), initial=0)
    return all((it.region, it.offset) == (region, offset) for it, offset in zip(tensors, offsets, strict=False))


def in_order_of_places(stream: Stream) -> tuple[Stream, list[int]]:
    """With its inputs and its outputs listed as they lie in memory, and where each stood among them all before."""
    tensors, count = (*stream.inputs, *stream.outputs), len(stream.inputs)
    order = sorted(range(len(tensors)), key=lambda place: (place >= count, tensors[place].offset))
    moved = tuple(tensors[place] for place in order)
    return replace(stream, inputs=moved[:count], outputs=moved[count:]), order


def _pack_tensors(tensors: Sequence[StreamTensor]) -> bytes:
    return _COUNT.pack(len(tensors)) + b"".join(_TENSOR.pack(*tensor.shape, *tensor[1:]) for tensor in tensors)


def write_stream(stream: Stream) -> bytes:
    tensors = map(_pack_tensors, (stream.inputs, stream.outputs))
    contents = (b"", stream.commands, stream.weights, _COUNT.pack(stream.scratch_size), *tensors, b"")
    parts: list[bytes | memoryview] = []
    for name, data in zip(_BLOCKS, contents, strict=True):
        parts += [_HEADER.pack(name.encode(), len(data)), data, bytes(-len(data) % _ALIGNMENT)]
    return b"".join(parts)


def _unpack_tensors(data: memoryview) -> tuple[StreamTensor, ...]:
    tensors = tuple(StreamTensor(row[:6], *row[6:]) for row in _TENSOR.iter_unpack(data[_COUNT.size :]))
    if _COUNT.unpack_from(data) != (len(tensors),):
        raise ValueError("a count of tensors is wrong")
    return tensors


def read_stream(data: memoryview) -> Stream:
    try:
        blocks, position = [], 0
        for expected in _BLOCKS:
            name, size = _HEADER.unpack_from(data, position)
            if name.rstrip(b"\0") != expected.encode():
                raise ValueError(f"the block {expected} is missing")
            position += _HEADER.size
            blocks.append(data[position : position + size])
            position += size + -size % _ALIGNMENT
        _, commands, weights, scratch, inputs, outputs, _ = blocks
        if position != len(data) or commands[:4] not in (_BARE_METAL, _LINUX):
            raise ValueError("its length or its command format is wrong")
        return Stream(commands, weights, _COUNT.unpack(scratch)[0], _unpack_tensors(inputs), _unpack_tensors(outputs))
    except (struct.error, ValueError) as error:
        raise FormatError(f"the file is damaged: its Ethos-U payload does not parse ({error})") from error
