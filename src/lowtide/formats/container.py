"""The outside of a `.pte` file: ExecuTorch's headers, Lowtide's seal, and the aligned segments."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import xxhash

from lowtide.errors import FormatError
from lowtide.ir.memory import align
from lowtide.ir.pieces import Pieces

IDENTIFIER = b"ET12"
FORMAT_VERSION = 3  # files of every earlier version are read too
ALIGNMENT = 128

Blob: TypeAlias = bytes | bytearray | memoryview | np.ndarray | Pieces


class _Header(NamedTuple):
    root: int  # the flatbuffer's own first eight bytes
    identifier: bytes
    extension: bytes  # ExecuTorch's extended header
    extension_size: int
    flatbuffer_size: int
    segments_start: int
    segments_size: int
    seal: bytes  # Lowtide's part, which no offset points at
    version: int
    file_size: int
    checksum: bytes


_HEADER = struct.Struct("<I4s4sIQQQ4sIQ16s")
HEADER_SIZE = _HEADER.size
_CHECKSUM = slice(HEADER_SIZE - 16, HEADER_SIZE)
_SEAL = b"LOWT"
_EXTENSION, _EXTENSION_SIZE = b"eh00", 32


def blob_size(blob: Blob) -> int:
    return blob.nbytes if isinstance(blob, np.ndarray) else len(blob)


def as_array(blob: bytes | bytearray | memoryview | np.ndarray) -> np.ndarray:
    return blob if isinstance(blob, np.ndarray) else np.frombuffer(blob, np.uint8)


def place(blobs: Sequence[Blob]) -> tuple[list[int], int]:
    """Aligned offsets for blobs that follow one another, and where the last one ends."""
    offsets, end = [], 0
    for blob in blobs:
        offsets.append(align(end, ALIGNMENT))
        end = offsets[-1] + blob_size(blob)
    return offsets, end


def allocate(size: int) -> memoryview:
    """Zeroed memory that is as aligned as a file's segments."""
    block = np.zeros(size + ALIGNMENT, np.uint8)
    start = -block.ctypes.data % ALIGNMENT
    return block[start : start + size].data


def pack(flatbuffer: bytearray, blobs: Sequence[Blob]) -> memoryview:
    """The whole file. Each blob is copied once, to where `place` puts it; an array may have any strides."""
    offsets, segments_size = place(blobs)
    flatbuffer_size = len(flatbuffer) + HEADER_SIZE - 8
    start = align(flatbuffer_size, ALIGNMENT)
    file = allocate(start + segments_size)
    root = int.from_bytes(flatbuffer[:4], "little") + HEADER_SIZE - 8
    extension = (_EXTENSION, _EXTENSION_SIZE, flatbuffer_size, start, segments_size)
    _HEADER.pack_into(file, 0, root, IDENTIFIER, *extension, _SEAL, FORMAT_VERSION, len(file), b"")
    file[HEADER_SIZE:flatbuffer_size] = flatbuffer[8:]
    for offset, blob in zip(offsets, blobs, strict=True):
        pieces = blob if isinstance(blob, Pieces) else Pieces([(0, as_array(blob))], blob_size(blob))
        pieces.move_to(file[start + offset :])
    reseal(file)
    return file.toreadonly()


def _checksum(file: memoryview, rest: Iterable[memoryview] | None = None) -> bytes:
    state = xxhash.xxh3_128(file[: _CHECKSUM.start])
    for part in [file[HEADER_SIZE:]] if rest is None else rest:
        state.update(part)
    return state.digest()


def reseal(file: memoryview) -> None:
    file[_CHECKSUM] = _checksum(file)


def stated_checksum(file: memoryview) -> str:
    return file[_CHECKSUM].hex()


def _header(head: bytes | memoryview) -> _Header:
    return _Header(*_HEADER.unpack(bytes(head[:HEADER_SIZE]).ljust(HEADER_SIZE, b"\0")))


def is_program(head: bytes | memoryview) -> bool:
    """From a file's first `HEADER_SIZE` bytes."""
    return _header(head).identifier == IDENTIFIER


def is_foreign(head: bytes | memoryview) -> bool:
    """Whether it is a program without Lowtide's seal."""
    return is_program(head) and len(head) >= HEADER_SIZE and _header(head).seal != _SEAL


def unpack_foreign(file: memoryview) -> tuple[memoryview, memoryview]:
    """As `unpack` does. ExecuTorch leaves out the extended header where there is no segment."""
    header = _header(file)
    if header.extension != _EXTENSION:
        return file, file[:0]
    if len(file) < header.flatbuffer_size:
        raise FormatError(f"the file is truncated: it has {len(file):,} bytes, which is not even its program")
    return file[: header.flatbuffer_size], file[header.segments_start or len(file) :]


def format_version(file: memoryview) -> int:
    return _header(file).version


def check_header(head: bytes | memoryview, file_size: int) -> _Header:
    """Refuse, from its first `HEADER_SIZE` bytes, a file that is not a whole one of Lowtide's."""
    header = _header(head)
    if header.identifier != IDENTIFIER and file_size >= 8:
        if header.identifier.startswith(b"ET") and header.identifier[2:].isdigit():
            found = header.identifier.decode()
            raise FormatError(f"the file has .pte format version {found}, and this Lowtide reads ET12: upgrade Lowtide")
        hint = " (it is a zip archive, as a .pt2 is)" if head[:2] == b"PK" else ""
        raise FormatError(f"the file is not a .pte program{hint}: `lowtide compile` writes one")
    if file_size < HEADER_SIZE:
        raise FormatError(f"the file is truncated: it has only {file_size} bytes")
    if header.seal != _SEAL:
        raise FormatError(
            "the file is a .pte that Lowtide did not write, or its header is damaged: compile the model with Lowtide. "
            "Only the commands inspect, run, bench and verify take ExecuTorch's own files"
        )
    if not 1 <= header.version <= FORMAT_VERSION:
        raise FormatError(
            f"the file has format version {header.version}, and this Lowtide reads up to {FORMAT_VERSION}: "
            "upgrade Lowtide if a newer one wrote it; otherwise it is damaged"
        )
    if file_size != header.file_size:
        problem = "truncated" if file_size < header.file_size else "damaged"
        raise FormatError(f"the file is {problem}: it has {file_size:,} bytes, and should have {header.file_size:,}")
    return header


def verify(file: memoryview, rest: Iterable[memoryview] | None = None) -> None:
    """`rest` gives all that follows the header, if `file` does not hold it."""
    if check_header(file, len(file)).checksum != _checksum(file, rest):
        raise FormatError("the file is damaged: its checksum does not match. Copy or compile it again")


def unpack(file: memoryview) -> tuple[memoryview, memoryview]:
    """The flatbuffer, and the part that holds the segments."""
    header = check_header(file, len(file))
    in_order = header.flatbuffer_size <= header.segments_start == len(file) - header.segments_size
    is_extended = (header.extension, header.extension_size) == (_EXTENSION, _EXTENSION_SIZE)
    if not (in_order and is_extended) or header.segments_start % ALIGNMENT:
        raise FormatError("the file is damaged: its header does not describe it")
    return file[: header.flatbuffer_size], file[header.segments_start :]
