"""The NPU that a command stream was compiled for."""

from __future__ import annotations

from dataclasses import dataclass

from lowtide.runtime.arm.npu.faults import require

TABLE_BYTES = 2048
_BANK_BYTES = 1024
_FAMILIES = ("U55", "U65", "U85")
# For each MAC count, the cores of a U55 or U65, and the weight decoders of a U85.
_WEIGHT_STREAMS = {
    "U55": {32: 1, 64: 1, 128: 1, 256: 1},
    "U65": {256: 1, 512: 2},
    "U85": {128: 1, 256: 1, 512: 2, 1024: 4, 2048: 4},
}


@dataclass(frozen=True)
class Npu:
    family: str
    macs: int

    @classmethod
    def from_config(cls, word: int) -> Npu:
        product, macs = word >> 28, 1 << (word & 15)
        is_known = product < len(_FAMILIES) and macs in _WEIGHT_STREAMS[_FAMILIES[product]]
        require(is_known, f"no known NPU has the configuration {word:#010x}")
        return cls(_FAMILIES[product], macs)

    @property
    def is_u85(self) -> bool:
        return self.family == "U85"

    @property
    def weight_streams(self) -> int:
        return _WEIGHT_STREAMS[self.family][self.macs]

    @property
    def transfers_under_way(self) -> int:
        """How many its DMA takes on before the first has to finish."""
        return {"U55": 1, "U65": 2, "U85": 4}[self.family]

    @property
    def internal_bytes(self) -> int:
        """The memory inside the NPU that DMA can write. Its end holds the lookup tables."""
        return TABLE_BYTES if self.is_u85 else {32: 16, 64: 16, 128: 24}.get(self.macs, 48) * _BANK_BYTES

    @property
    def keeps_tables(self) -> bool:
        """The smallest NPUs lend the tables' memory to the accumulators of each operation that has no table."""
        return self.macs > 64
