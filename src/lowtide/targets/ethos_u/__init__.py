"""Arm's Ethos-U55, U65 and U85, through TOSA and Vela."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import partial

from lowtide.errors import FormatError, VendorError
from lowtide.formats.vela import write_stream
from lowtide.ir import Graph
from lowtide.runtime.arm.ethos_u import SIMULATED
from lowtide.runtime.arm.npu import MissingWaitError
from lowtide.targets.base import Payload, Target
from lowtide.targets.ethos_u import check, limits, vela
from lowtide.targets.ethos_u.convolutions import prepare_convolutions, space_to_depth, subsample_convolution
from lowtide.targets.ethos_u.sums import arrange_sums
from lowtide.targets.ethos_u.workarounds import copy_shared_masks
from lowtide.targets.tosa.common import Folder, Keep, tosa_target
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
    intermediates: Folder = None,
) -> Target:
    family = name.split("-")[1]
    system, memory = _DEFAULTS[family]
    settings = vela.Settings(
        name, system_config or system, memory_mode or memory, vela.config_path(config), optimise, arena_cache_size
    )
    support = limits.U85 if family == "u85" else limits.U55
    compile = partial(_payload, settings, [] if intermediates is None else [vela.ESTIMATE_LAYERS])
    shared = tosa_target(
        name, support, compile, intermediates, _RULES, lambda graph: copy_shared_masks(arrange_sums(graph))
    )
    constraints = (
        shared.constraints if family == "u85" else replace(shared.constraints, needs_8_bits=limits.u55_needs_8_bits)
    )
    return replace(
        shared,
        constraints=constraints,
        prepare=lambda graph: prepare_convolutions(widen_sums_of_powers(graph)),
        note=SIMULATED,
    )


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
    try:
        compiled.stream.require_suits([node.type for node in graph.inputs], [node.type for node in graph.outputs])
    except FormatError as error:
        raise VendorError(f"Vela's output is unusable: {error}") from error
    specs = {key: getattr(settings, key).encode() for key in ("accelerator_config", "system_config", "memory_mode")}
    payload = Payload("EthosUBackend", write_stream(compiled.stream), specs, estimates=compiled.estimates)
    check.require_faithful(payload, bytes(tosa), graph)
    return payload
