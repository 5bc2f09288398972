"""FlatBuffers to and from dictionaries, driven by a description of each table. The reader trusts nothing."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import Any, TypeAlias

import flatbuffers
import numpy as np
from flatbuffers import number_types

from lowtide.errors import FormatError

Record: TypeAlias = dict[str, Any]

BOOL, I8, U8 = number_types.BoolFlags, number_types.Int8Flags, number_types.Uint8Flags
I16, I32, U32 = number_types.Int16Flags, number_types.Int32Flags, number_types.Uint32Flags
I64, U64 = number_types.Int64Flags, number_types.Uint64Flags
F32, F64 = number_types.Float32Flags, number_types.Float64Flags

_U16, _I32, _U32 = struct.Struct("<H"), struct.Struct("<i"), struct.Struct("<I")


@dataclass(frozen=True)
class Vector:
    item: Any


class Union:
    """A value is a pair: a member's name and its record. Members are given in the order of their tags."""

    def __init__(self, **members: Table | None) -> None:
        self.members = members
        self.tags = {name: tag for tag, name in enumerate(members, 1)}


class Table:
    """Fields in the order of their slots. Each is a number type, `str`, a `Vector`, a `Table` or a `Union`.

    `memoryview` stands for a vector of bytes that is read without a copy, and never written.
    None holds the slot of a field that Lowtide neither writes nor reads. A record may leave out any field; a number
    then reads as zero, a vector or string as empty, and anything else as None.
    """

    def __init__(self, /, **fields: Any) -> None:
        self.fields: dict[str, tuple[int, Any]] = {}
        self.slots = 0
        for name, kind in fields.items():
            self.slots += isinstance(kind, Union)  # the tag comes first
            if kind is not None:
                self.fields[name] = (self.slots, kind)
            self.slots += 1


def _is_number(kind: Any) -> bool:
    return isinstance(kind, type) and kind not in (str, memoryview)


def write(table: Table, record: Record, identifier: bytes | None) -> bytearray:
    builder = flatbuffers.Builder()
    builder.Finish(_write(builder, table, record), identifier)
    return builder.Output()


def _write(builder: flatbuffers.Builder, kind: Any, value: Any) -> int:
    if kind is str:
        return builder.CreateString(value)
    if isinstance(kind, Table):
        return _write_table(builder, kind, value)
    if isinstance(kind, Union):
        return _write(builder, kind.members[value[0]], value[1])
    if _is_number(kind.item):
        return builder.CreateNumpyVector(np.array(value, kind.item.packer_type.format))
    offsets = [_write(builder, kind.item, item) for item in value]
    builder.StartVector(4, len(offsets), 4)
    for offset in reversed(offsets):
        builder.PrependUOffsetTRelative(offset)
    return builder.EndVector()


def _write_table(builder: flatbuffers.Builder, table: Table, record: Record) -> int:
    fields = [(*table.fields[name], value) for name, value in record.items() if value is not None]
    offsets = {slot: _write(builder, kind, value) for slot, kind, value in fields if not _is_number(kind)}
    builder.StartObject(table.slots)
    for slot, kind, value in fields:
        if slot in offsets:
            builder.PrependUOffsetTRelativeSlot(slot, offsets[slot], 0)
        else:
            # A float is always written, so that -0.0 keeps its sign.
            builder.PrependSlot(kind, slot, value, None if kind.py_type is float else 0)
        if isinstance(kind, Union):
            builder.PrependUint8Slot(slot - 1, kind.tags[value[0]], 0)
    return builder.EndObject()


def read(table: Table, data: memoryview) -> Record:
    try:
        reader = _Reader(data)
        return reader.table(table, reader.follow(0))
    except (struct.error, ValueError) as error:
        raise FormatError(f"the file is damaged: its flatbuffer does not parse ({error})") from error


class _Reader:
    def __init__(self, data: memoryview) -> None:
        self.data = data
        # Offsets may share a target, so that a small file could unfold without end.
        self.budget = len(data)

    def number(self, packer: struct.Struct, position: int) -> Any:
        if position < 0:
            raise ValueError("an offset points before the start")
        return packer.unpack_from(self.data, position)[0]

    def follow(self, position: int) -> int:
        return position + self.number(_U32, position)

    def spend(self, size: int) -> None:
        self.budget -= size
        if self.budget < 0:
            raise ValueError("it describes more than it holds")

    def table(self, table: Table, start: int) -> Record:
        self.spend(4)
        vtable = start - self.number(_I32, start)
        slots = self.number(_U16, vtable) // 2 - 2

        def locate(slot: int) -> int:
            offset = self.number(_U16, vtable + 4 + 2 * slot) if slot < slots else 0
            return offset and start + offset

        record: Record = {}
        for name, (slot, kind) in table.fields.items():
            position = locate(slot)
            if _is_number(kind):
                record[name] = self.number(kind.packer_type, position) if position else kind.py_type()
            elif not position:
                record[name] = "" if kind is str else () if isinstance(kind, Vector) else None
            elif isinstance(kind, Union):
                record[name] = self.member(kind, locate(slot - 1), self.follow(position))
            else:
                record[name] = self.value(kind, self.follow(position))
        return record

    def member(self, union: Union, tag_position: int, start: int) -> tuple[str, Record]:
        tag = self.number(U8.packer_type, tag_position) if tag_position else 0
        for name, table in union.members.items():
            if table and union.tags[name] == tag:
                return name, self.table(table, start)
        raise ValueError(f"a union has the unknown member {tag}")

    def value(self, kind: Any, start: int) -> Any:
        if isinstance(kind, Table):
            return self.table(kind, start)
        count = self.number(_U32, start)
        if kind is memoryview:
            if len(view := self.data[start + 4 : start + 4 + count]) < count:
                raise ValueError("a vector runs past the end")
            return view
        if kind is str:
            self.spend(count)
            return struct.unpack_from(f"{count}s", self.data, start + 4)[0].decode()
        if _is_number(kind.item):
            self.spend(count * kind.item.bytewidth)
            return struct.unpack_from(f"<{count}{kind.item.packer_type.format[-1]}", self.data, start + 4)
        self.spend(count * 4)
        return tuple(self.value(kind.item, self.follow(start + 4 + 4 * index)) for index in range(count))
