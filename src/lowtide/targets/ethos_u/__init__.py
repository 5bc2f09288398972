"""Arm's Ethos-U55, U65 and U85, through TOSA and Vela."""

from __future__ import annotations

import os
from dataclasses import replace

from lowtide.errors import LowtideError
from lowtide.ir import Graph
from lowtide.ir.rewrite import rewrite
from lowtide.passes.frames import convert_pixels_first, shift_whole_rows
from lowtide.runtime.arm.ethos_u import SIMULATED
from lowtide.targets.base import Target
from lowtide.targets.ethos_u import limits, vela
from lowtide.targets.ethos_u.alternatives import pixels_as_channels, rescale_as_product
from lowtide.targets.ethos_u.convolutions import prepare_convolutions, space_to_depth, subsample_convolution
from lowtide.targets.ethos_u.payload import Compiler
from lowtide.targets.ethos_u.settings import Settings, config_path
from lowtide.targets.ethos_u.slices import merge_sliced_axes
from lowtide.targets.ethos_u.sums import arrange_sums
from lowtide.targets.ethos_u.workarounds import copy_shared_masks, fence_shared_reshapes
from lowtide.targets.tosa.common import Folder, tosa_target
from lowtide.targets.tosa.roots import widen_sums_of_powers

# The system configuration and the memory mode of each family's reference platform.
_DEFAULTS = {
    "u55": ("Ethos_U55_High_End_Embedded", "Shared_Sram"),
    "u65": ("Ethos_U65_High_End", "Dedicated_Sram_384KB"),
    "u85": ("Ethos_U85_SYS_DRAM_Mid", "Sram_Only"),
}
_RULES = (space_to_depth, subsample_convolution)


def target(
    name: str,
    precision: str,
    *,
    system_config: str | None = None,
    memory_mode: str | None = None,
    config: str | os.PathLike[str] | None = None,
    optimise: str = "Performance",
    arena_cache_size: int | None = None,
    linux: bool = False,
    intermediates: Folder = None,
) -> Target:
    family = name.split("-")[1]
    if linux and family != "u85":
        raise LowtideError(f"ExecuTorch's backend for Linux drives only an Ethos-U85, not the {name}")
    system, memory = _DEFAULTS[family]
    settings = Settings(
        name, system_config or system, memory_mode or memory, config_path(config), optimise, arena_cache_size
    )
    support = limits.U85 if family == "u85" else limits.U55
    flags = (*(vela.FOR_LINUX if linux else ()), *([] if intermediates is None else [vela.TABULATE_LAYERS]))
    alternatives = (rescale_as_product, pixels_as_channels) if family == "u85" else (rescale_as_product,)
    compile = Compiler(settings, flags, support.tune, alternatives if optimise == "Performance" else ())
    shared = tosa_target(name, support, compile, intermediates, _RULES, _finish)
    constraints = replace(shared.constraints, arriving_bits=settings.arriving_bits)
    return replace(
        shared,
        constraints=constraints if family == "u85" else replace(constraints, needs_8_bits=limits.u55_needs_8_bits),
        prepare=lambda graph: prepare_convolutions(widen_sums_of_powers(convert_pixels_first(graph, quantizes=True))),
        note=SIMULATED,
    )


def _finish(graph: Graph) -> Graph:
    graph = arrange_sums(rewrite(graph, [shift_whole_rows, merge_sliced_axes]))
    return copy_shared_masks(fence_shared_reshapes(graph))
