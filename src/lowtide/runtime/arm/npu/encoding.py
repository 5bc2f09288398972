"""What the bits of each command mean.

A command has a 16-bit code and a 16-bit parameter. A long one has 32 more bits, which count here as bits 16 to 47.
Only the modes that the simulator models are listed, so any other is an error when the stream is read.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from lowtide.runtime.arm.npu.faults import require

LONG = 0x4000
OPERATION = "operation"


class Bits(NamedTuple):
    low: int
    width: int
    meanings: Mapping[int, Any] | None = None
    plus: int = 0
    signed: bool = False

    @property
    def mask(self) -> int:
        return ((1 << self.width) - 1) << self.low

    def read(self, name: str, bits: int) -> Any:
        value = (bits & self.mask) >> self.low
        if self.meanings is not None:
            require(value in self.meanings, f"mode {value} of {name} is unknown")
            return self.meanings[value]
        return (as_signed(value, self.width) if self.signed else value) + self.plus


class Address:
    """40 bits, of which the parameter holds the highest 8. A stride may be negative."""

    mask = 0xFFFF_FFFF_00FF

    def read(self, name: str, bits: int) -> int:
        return as_signed((bits & 0xFF) << 32 | bits >> 16, 40)


Layout = Mapping[str, Bits | Address]


def as_signed(value: Any, width: int) -> Any:
    """The low bits of an integer, or of an array of them, in two's complement."""
    half = 1 << (width - 1)
    return ((value + half) & (2 * half - 1)) - half


def _modes(low: int, width: int, *meanings: Any) -> Bits:
    return Bits(low, width, dict(enumerate(meanings)))


def _operation(name: str, **fields: Bits) -> Layout:
    return {OPERATION: _modes(0, 0, name), **fields}


_ADDRESS = Address()
_SHORT, _COUNT, _WORD, _REGION = Bits(0, 16), Bits(0, 16, plus=1), Bits(16, 32), Bits(0, 3)
_MAPS = {"ifm": 0x00, "ofm": 0x10, "ifm2": 0x80}  # the input, output and second input feature maps
_ARITHMETIC = {0: "mul", 1: "add", 2: "sub", 3: "min", 4: "max", 6: "abs", 7: "clz", 8: "shr", 9: "shl"}
_LOGIC = {11: "div", 16: "eq", 17: "ne", 18: "ge", 19: "gt", 33: "and", 34: "or", 35: "xor", 36: "not", 42: "and_not"}
_POOLS = ("max", "average", "channel_sum")
_U55_ROUNDING = _modes(14, 2, "double", "to_zero", "natural")


def _placement(name: str, first: int) -> dict[int, Layout]:
    return {
        (0x118 if name == "ofm" else 0x109 + first): {f"{name}.zero_point": _SHORT},
        0x10A + first: {f"{name}.left_width": _COUNT},
        0x10B + first: {f"{name}.left_height": _COUNT},
        0x10C + first: {f"{name}.right_height": _COUNT},
        0x10F + first: {f"{name}.region": _REGION},
        **{LONG + first + tile: {f"{name}.base{tile}": _ADDRESS} for tile in range(4)},
        **{LONG + first + 4 + index: {f"{name}.stride_{axis}": _ADDRESS} for index, axis in enumerate("xyc")},
    }


def _precision(name: str, **more: Bits) -> Layout:
    size = _modes(1 if name == "ofm" else 2, 2, 1, 2, 4, 8)
    fields = {"signed": Bits(0, 1), "size": size, "in_bricks": Bits(6, 2, {0: False, 1: True}), **more}
    return {f"{name}.{field}": bits for field, bits in fields.items()}


def _stream(name: str, code: int) -> dict[int, Layout]:
    return {LONG + code: {f"{name}.base": _ADDRESS}, LONG + code + 1: {f"{name}.length": _WORD}}


def _dma_region(name: str, **more: Bits) -> Layout:
    return {f"dma.{name}.region": _REGION, f"dma.{name}.internal": Bits(8, 1), **more}


_SHARED: dict[int, Layout] = {
    0x000: _operation("stop", mask=_SHORT),
    0x003: _operation("depthwise"),
    0x010: _operation("dma"),
    0x011: _operation("dma_wait", pending=Bits(0, 2)),
    0x012: _operation("kernel_wait", pending=Bits(0, 2)),
    **{0x100 + index: {f"pad.{side}": Bits(0, 8)} for index, side in enumerate(("top", "left", "right", "bottom"))},
    0x104: {"ifm.depth": _COUNT},
    0x107: {"upscale": _modes(0, 2, None, "nearest", "zeros")},
    **{0x111 + index: {f"ofm.{axis}": _COUNT} for index, axis in enumerate(("width", "height", "depth"))},
    **{0x115 + index: {f"block.{axis}": _COUNT} for index, axis in enumerate(("width", "height", "depth"))},
    0x120: {"kernel.width": _COUNT},
    0x121: {"kernel.height": _COUNT},
    0x122: {
        "kernel.stride_x_low": Bits(0, 1),
        "kernel.stride_y_low": Bits(1, 1),
        "kernel.cells_first": Bits(2, 1),
        "kernel.dilation_x": Bits(3, 1, plus=1),
        "kernel.dilation_y": Bits(4, 1, plus=1),
        "kernel.stride_x_high": Bits(6, 1),
        "kernel.stride_y_high": Bits(9, 1),
    },
    0x126: {"clip.low": _SHORT},
    0x127: {"clip.high": _SHORT},
    0x128: {"weights.region": _REGION},
    0x129: {"scales.region": _REGION},
    0x12F: {"block.dependency": Bits(0, 3)},
    **_stream("weights0", 0x20),
    **_stream("weights1", 0x90),
    **_stream("scales0", 0x22),
    LONG + 0x30: {"dma.source.base": _ADDRESS},
    LONG + 0x31: {"dma.target.base": _ADDRESS},
    LONG + 0x32: {"dma.length": _ADDRESS},
    **{code: layout for name, first in _MAPS.items() for code, layout in _placement(name, first).items()},
}

U55: dict[int, Layout] = _SHARED | {
    0x002: _operation("convolution"),
    0x005: _operation("pool", function=_modes(0, 3, *_POOLS)),
    0x006: _operation("elementwise", function=Bits(0, 6, _ARITHMETIC)),
    0x105: _precision("ifm", scaled_operand=_modes(8, 2, None, 0, 1), rounding=_U55_ROUNDING),
    0x10D: {"banks.ifm_end": Bits(0, 6)},
    0x114: _precision("ofm", has_one_scale=Bits(8, 1), rounding=_U55_ROUNDING),
    0x123: {"cores": Bits(0, 1, plus=1)},
    0x124: {"accumulator.bits": _modes(0, 2, 32, 40)},
    0x125: {
        "table.number": Bits(0, 5, {0: None} | {16 + number: number for number in range(8)}),
        "clip.size": Bits(12, 3, {0: None, 3: 1, 5: 2}),
    },
    0x12D: {"banks.accumulators": Bits(0, 6)},
    0x130: _dma_region("source"),
    0x131: _dma_region("target"),
    0x180: {"ifm2.broadcast": Bits(0, 3), "ifm2.is_first": Bits(6, 1), "ifm2.is_scalar": Bits(7, 1)},
    0x181: {"scalar": _SHORT},
    0x185: _precision("ifm2"),
    0x18D: {"banks.ifm2_start": Bits(0, 6)},
    LONG + 0x24: {"ofm.shift": Bits(0, 6), "ofm.scale": _WORD},
    LONG + 0x25: {"operand0.shift": Bits(0, 6), "operand0.scale": _WORD},
    LONG + 0x26: {"operand1.scale": Bits(16, 16)},
    **_stream("scales1", 0x92),
}

# What a U55 or U65 always does, where a U85 has a register.
U55_FIXED = {
    **{f"{name}.storage": "memory" for name in _MAPS},
    **dict.fromkeys(("ifm.broadcast", "ifm.is_scalar", "ofm.rounding_bit", "accumulator.is_held"), 0),
    **dict.fromkeys(("weights.from_ifm2", "weights.are_fast", "weights.are_sparse"), 0),
    **dict.fromkeys(("dma.source.indexed", "dma.target.indexed"), 0),
    "dma.rank": 1,
    "ofm.order": (0, 1, 2),
    "ofm.reversed": None,
    "accumulator.start": "zero",
}

_STORAGE = Bits(14, 2, {0: "memory", 2: "chain", 3: None})
_ORDERS = {0: (0, 1, 2), 1: (1, 0, 2), 2: (0, 2, 1), 3: (1, 2, 0), 6: (2, 0, 1), 7: (2, 1, 0)}
_TABLE_SIZES = {0: None, 4: (1, 1), 5: (1, 2), 7: (1, 4), 8: (2, 2), 9: (2, 4)}  # of an index and of a result


def _scale(name: str, rounding: Bits) -> Layout:
    fields = {"shift": Bits(0, 6), "rounding_bit": Bits(6, 5), "rounding": rounding, "scale": Bits(16, 31)}
    return {f"{name}.{field}": bits for field, bits in fields.items()}


def _resize_axis(axis: str, index: int) -> dict[int, Layout]:
    steps = {"whole": Bits(0, 4), "block_whole": Bits(4, 11), "part": Bits(16, 11), "block_part": Bits(32, 11)}
    return {
        0x12A + index: {f"resize.{axis}.parts": Bits(0, 11, plus=1)},
        0x12C + index: {f"resize.{axis}.offset": Bits(0, 12, signed=True)},
        LONG + 0x96 + index: {f"resize.{axis}.{field}": bits for field, bits in steps.items()},
    }


U85: dict[int, Layout] = _SHARED | {
    0x002: {**_operation("convolution"), "weights.from_ifm2": Bits(0, 1)},
    0x005: _operation("pool", function=_modes(0, 3, *_POOLS, "sum", "none", "min", "argmax_x", "argmax_y")),
    0x006: _operation("elementwise", function=Bits(0, 6, _ARITHMETIC | _LOGIC)),
    0x007: _operation("resize", function=Bits(0, 2, {0: "bilinear", 2: "nearest"})),
    0x105: _precision("ifm", storage=_STORAGE),
    0x108: {"ifm.broadcast": Bits(0, 3), "ifm.is_scalar": Bits(3, 1)},
    0x114: _precision(
        "ofm",
        has_one_scale=Bits(8, 1),
        reversed=_modes(9, 2, None, 0, 1, 2),
        order=Bits(11, 3, _ORDERS),
        storage=_STORAGE,
    ),
    0x124: {
        "accumulator.bits": _modes(0, 2, 32, 48),
        "accumulator.start": _modes(4, 2, "zero", "held", "ifm2"),
        "accumulator.is_held": Bits(6, 1),
        "block.pixels_at_once": _modes(8, 3, 1, 2, 4, 4, 8, 16),
    },
    0x125: {"table.sizes": Bits(0, 5, _TABLE_SIZES), "table.number": Bits(5, 3), "clip.is_off": Bits(12, 1)},
    0x12E: {"weights.are_fast": Bits(0, 1), "weights.are_sparse": Bits(4, 1)},
    0x130: _dma_region("source", **{"dma.rank": _modes(9, 2, 1, 2, 3), "dma.source.indexed": Bits(11, 1)}),
    0x131: _dma_region("target", **{"dma.target.indexed": Bits(11, 1)}),
    0x132: {"dma.rows": _SHORT},
    0x133: {"dma.planes": _SHORT},
    0x134: {"dma.indices.region": _REGION},
    0x180: {"ifm2.broadcast": Bits(0, 3), "ifm2.is_scalar": Bits(3, 1)},
    0x185: _precision("ifm2", storage=_STORAGE),
    LONG + 0x24: _scale("ofm", Bits(13, 3, {0: "double", 1: "natural", 4: "to_zero", 5: "down"})),
    LONG + 0x25: _scale("ifm", _modes(13, 1, "double", "natural")),
    LONG + 0x26: _scale("ifm2", _modes(13, 1, "double", "natural")),
    LONG + 0x27: {"scalar": _WORD},
    LONG + 0x33: {"dma.source.row_stride": _ADDRESS},
    LONG + 0x34: {"dma.source.plane_stride": _ADDRESS},
    LONG + 0x35: {"dma.target.row_stride": _ADDRESS},
    LONG + 0x36: {"dma.target.plane_stride": _ADDRESS},
    LONG + 0x37: {"dma.indices.base": _ADDRESS},
    LONG + 0x38: {"dma.indices.highest": Bits(16, 31)},
    LONG + 0x39: {"dma.indices.plane_gap": _ADDRESS},
    **_stream("weights2", 0x92),
    **_stream("weights3", 0x94),
    **_resize_axis("x", 0),
    **_resize_axis("y", 1),
}
