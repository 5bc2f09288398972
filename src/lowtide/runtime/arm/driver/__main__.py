"""The process that `ethosu_driver.c` starts. It serves calls on its standard input and output until that one ends.

A call is the number of regions, and then the commands and each region, each after its size. The reply is a status, and
after a zero the new contents of every region but the first. Numbers are `uint64_t`.
"""

from __future__ import annotations

import functools
import signal
import struct
import sys
from typing import BinaryIO

from lowtide.errors import LowtideError
from lowtide.runtime.arm.npu import Region, Simulator

_NUMBER = struct.Struct("=Q")
_simulator = functools.lru_cache(maxsize=64)(Simulator)


def _read_block(calls: BinaryIO) -> bytes:
    return calls.read(*_NUMBER.unpack(calls.read(_NUMBER.size)))


def _reply(commands: bytes, contents: list[bytes]) -> bytes:
    """A driver cannot tell which bytes the firmware has written, so all count as written."""
    regions = [
        (Region.filled if number else Region.constant)(f"memory of region {number}", data)
        for number, data in enumerate(contents)
    ]
    try:
        _simulator(commands).run(regions)
    except LowtideError as error:
        print(f"lowtide: {error}", file=sys.stderr)
        return _NUMBER.pack(1)
    return b"".join([_NUMBER.pack(0), *(region.data.tobytes() for region in regions[1:])])


def serve(calls: BinaryIO, replies: BinaryIO) -> None:
    while header := calls.read(_NUMBER.size):
        commands, *contents = (_read_block(calls) for _ in range(1 + _NUMBER.unpack(header)[0]))
        replies.write(_reply(commands, contents))
        replies.flush()


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C ends the firmware, and that ends this process
    serve(sys.stdin.buffer, sys.stdout.buffer)
