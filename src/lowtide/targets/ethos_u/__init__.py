"""Arm's Ethos-U55, U65 and U85, through TOSA and Vela."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import partial

from lowtide.errors import LowtideError, VendorError
from lowtide.formats.vela import in_order_of_places, write_stream
from lowtide.ir import Graph
from lowtide.ir.rewrite import rewrite
from lowtide.passes.frames import convert_pixels_first, shift_whole_rows
from lowtide.runtime.arm.ethos_u import SIMULATED
from lowtide.runtime.arm.npu import MissingWaitError
from lowtide.targets.base import Payload, Target
from lowtide.targets.ethos_u import check, limits, vela
from lowtide.targets.ethos_u.convolutions import prepare_convolutions, space_to_depth, subsample_convolution
from lowtide.targets.ethos_u.sums import arrange_sums
from lowtide.targets.ethos_u.workarounds import copy_shared_masks
from lowtide.targets.tosa.common import Folder, Keep, tosa_target
from lowtide.targets.tosa.roots import widen_sums_of_powers
from lowtide.targets.tosa.serialize import places_of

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
    settings = vela.Settings(
        name, system_config or system, memory_mode or memory, vela.config_path(config), optimise, arena_cache_size
    )
    support = limits.U85 if family == "u85" else limits.U55
    flags = [*(vela.FOR_LINUX if linux else ()), *([] if intermediates is None else [vela.TABULATE_LAYERS])]
    compile = partial(_payload, settings, flags)
    shared = tosa_target(name, support, compile, intermediates, _RULES, _finish)
    constraints = (
        shared.constraints if family == "u85" else replace(shared.constraints, needs_8_bits=limits.u55_needs_8_bits)
    )
    return replace(
        shared,
        constraints=constraints,
        prepare=lambda graph: prepare_convolutions(widen_sums_of_powers(convert_pixels_first(graph, quantizes=True))),
        note=SIMULATED,
    )


def _finish(graph: Graph) -> Graph:
    return copy_shared_masks(arrange_sums(rewrite(graph, [shift_whole_rows])))


def _payload(settings: vela.Settings, flags: list[str], tosa: bytearray, graph: Graph, keep: Keep) -> Payload:
    try:
        return _checked_payload(settings, flags, tosa, graph, keep)
    except VendorError as error:
        if not isinstance(error.__cause__, MissingWaitError):
            raise
    # Vela loses track of what the second image of a batch of two reads, and may fetch weights over it too soon.
    return _checked_payload(settings, [*flags, vela.READ_WEIGHTS_IN_PLACE], tosa, graph, keep)


def _checked_payload(settings: vela.Settings, flags: list[str], tosa: bytearray, graph: Graph, keep: Keep) -> Payload:
    compiled = vela.compile_tosa(tosa, settings, flags)
    for ending, data in compiled.files.items():
        keep(ending, data)
    stream, order = in_order_of_places(compiled.stream) if compiled.stream.is_for_linux else (compiled.stream, [])
    specs = {key: getattr(settings, key).encode() for key in ("accelerator_config", "system_config", "memory_mode")}
    places = places_of(tosa, [step.operator for step in compiled.steps])
    steps = [(graph.nodes[at].origin, it.cycles, it.sram_bytes) for at, it in zip(places, compiled.steps, strict=True)]
    payload = Payload(
        "EthosUBackend", write_stream(stream), specs, estimates=compiled.estimates, order=order, steps=steps
    )
    check.require_faithful(payload, bytes(tosa), graph)
    return payload
