"""From a stream's bytes to weights, in the order in which the NPU consumes them."""

from __future__ import annotations

import importlib.util

import numpy as np

from lowtide.errors import VendorError
from lowtide.runtime import worker
from lowtide.runtime.arm.npu.encoding import as_signed
from lowtide.runtime.arm.npu.faults import require

FAST_BLOCK_BYTES = 32  # the header is one block, and the weights are padded to whole ones
_IS_RAW, _HAS_FEW_VALUES = 1, 2
_OFFSET_BYTE, _PALETTE_BIT, _PALETTE_SIZE, _ENTRY_BITS = 13, 112, 16, 9


def decode_standard(streams: list[bytes]) -> list[np.ndarray]:
    if not importlib.util.find_spec("ethosu"):
        raise VendorError("simulating an Ethos-U needs Vela's weight decoder: pip install 'lowtide[ethos-u]'")
    return worker.call("Vela's weight decoder", _decode_standard, streams)  # it exits on a damaged stream


def _decode_standard(streams: list[bytes]) -> list[np.ndarray]:
    from ethosu import mlw_codec

    return [np.array(mlw_codec.decode(bytearray(stream)) if stream else [], np.int16) for stream in streams]


def decode_fast(stream: bytes) -> np.ndarray:
    """The U85's other format: plain bytes, or indices of 2 or 4 bits into a palette. It includes the padding."""
    require(len(stream) > FAST_BLOCK_BYTES, "a stream of weights is too short")
    header, body = (
        int.from_bytes(stream[:FAST_BLOCK_BYTES], "little"),
        np.frombuffer(stream, np.uint8)[FAST_BLOCK_BYTES:],
    )
    if header & _IS_RAW:
        return body.view(np.int8).astype(np.int16) - as_signed(stream[_OFFSET_BYTE], 8)
    entries = [
        header >> (_PALETTE_BIT + index * _ENTRY_BITS) & ((1 << _ENTRY_BITS) - 1) for index in range(_PALETTE_SIZE)
    ]
    palette = np.array([-(entry >> 1) if entry & 1 else entry >> 1 for entry in entries], np.int16)
    bits = 2 if header & _HAS_FEW_VALUES else 4
    return palette[body[:, None] >> np.arange(0, 8, bits, dtype=np.uint8) & ((1 << bits) - 1)].ravel()
