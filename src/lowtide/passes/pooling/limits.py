"""What a target's pooling and reduction operators can do."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Literal

UNLIMITED = sys.maxsize


@dataclass(frozen=True)
class PoolLimits:
    """The defaults describe a plain 2-d pool: any size, stride and padding, which an average never counts.

    A pool within the limits reads N, C, spatial... and has windows on spatial axes only, none of them without cells.
    A quantized maximum keeps its input's quantization.
    """

    spatial_ranks: tuple[int, ...] = (2,)
    channels_last: bool = True  # the layout in memory, so that rewrites reshape without forcing transposes
    max_size: int = UNLIMITED
    max_area: int = UNLIMITED
    max_stride: int = UNLIMITED
    max_padded_average: int = UNLIMITED  # the longest window of an average that has padding
    max_length: int = UNLIMITED  # of any axis but the batch
    torch_padding: bool = False  # only the padding that PyTorch's arguments can spell: see `torch_arguments`
    dilated_max: bool = False
    counted_padding: bool = False  # an average can count its padding on all axes: see `counts_padding`
    divisor: bool = False
    batched_average: bool = True
    adaptive: tuple[str, ...] = ()  # the kinds of pool that take uneven bins
    indices: bool = False  # `PoolIndices` runs wherever the maximum of the same windows does
    quantized_average: Literal["none", "same scale", "any scale"] = "any scale"

    reductions: tuple[str, ...] = ("sum", "mean", "max", "min", "prod")
    max_reduction: int = UNLIMITED  # the most quantized cells in one sum
