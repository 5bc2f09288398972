"""From the bytes that the driver is given to operations, each with the registers that change before it."""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from lowtide.runtime.arm.npu import encoding
from lowtide.runtime.arm.npu.faults import StreamError, require
from lowtide.runtime.arm.npu.hardware import Npu

_WORD_BYTES = 4
_CONFIGURE, _RUN, _SKIP = 1, 2, 5  # what a word ahead of the commands asks of the driver
# COP2, version 1.0, has a header, one entry for the commands, and in that entry Vela's notes on them.
_COP2 = struct.Struct("<4sIQ III 4sII III Q")
_COP2_VERSION, _COMMANDS_ENTRY = 1, 1
_HEADER_BYTES, _ENTRY_START, _NOTES_START = 16, 24, 28


class Step(NamedTuple):
    offset: int  # of the operation's command, in bytes, as Vela's listing counts them
    settings: dict[str, Any]


def read_commands(data: bytes | memoryview) -> tuple[Npu, list[Step]]:
    kind = bytes(data[:_WORD_BYTES])
    require(kind in (b"COP1", b"COP2") and len(data) % _WORD_BYTES == 0, "the commands are neither COP1 nor COP2")
    words = struct.unpack(f"<{len(data) // _WORD_BYTES}I", data)
    npu, start = _cop1_header(words) if kind == b"COP1" else _cop2_header(data)
    return npu, list(_steps(npu, words[start:]))


def _cop1_header(words: tuple[int, ...]) -> tuple[Npu, int]:
    """What the bare-metal driver reads: the NPU, and the word at which the commands start."""
    npu, position = None, 1
    while position < len(words):
        action, position = words[position], position + 1
        if action & 0xFF == _CONFIGURE and position < len(words):
            npu, position = Npu.from_config(words[position]), position + 2  # the second word is a version
        elif action & 0xFF == _RUN and npu:
            length = (action & 0xFF00) << 8 | action >> 16
            require(position + length == len(words), "the commands have another length than their header states")
            return npu, position
        else:
            require(action == _SKIP, f"the driver action {action:#010x} is unknown or out of place")
    raise StreamError("there are no commands")


def _cop2_header(data: bytes | memoryview) -> tuple[Npu, int]:
    """What the Linux driver reads, likewise."""
    require(len(data) >= _COP2.size, "there are no commands")
    _, version, length, entry, entry_length, notes_length, author, _, _, config, *_ = _COP2.unpack_from(data)
    require((version, entry, author) == (_COP2_VERSION, _COMMANDS_ENTRY, b"VEUM"), "the COP2 header is unknown")
    require(
        _HEADER_BYTES + length == _ENTRY_START + entry_length == len(data),
        "the commands have another length than their header states",
    )
    return Npu.from_config(config), (_NOTES_START + notes_length) // _WORD_BYTES


def _steps(npu: Npu, words: tuple[int, ...]) -> Iterator[Step]:
    decode = functools.cache(functools.partial(_decode, encoding.U85 if npu.is_u85 else encoding.U55))
    settings: dict[str, Any] = {} if npu.is_u85 else dict(encoding.U55_FIXED)
    numbered = enumerate(words)
    for position, word in numbered:
        extra = next(numbered, (0, 0))[1] if word & encoding.LONG else 0
        settings |= decode(word & 0xFFFF, word >> 16 | extra << 16)
        if settings.get(encoding.OPERATION) == "stop":
            return
        if encoding.OPERATION in settings:
            yield Step(position * _WORD_BYTES, settings)
            settings = {}
    raise StreamError("the commands end without a stop")


def _decode(layouts: dict[int, encoding.Layout], code: int, bits: int) -> dict[str, Any]:
    require(code in layouts, f"the command {code:#06x} is unknown")
    unexplained = bits
    for field in layouts[code].values():
        unexplained &= ~field.mask
    require(not unexplained, f"the bits {unexplained:#x} of the command {code:#06x} are unknown")
    return {name: field.read(name, bits) for name, field in layouts[code].items()}
