"""The U85's resize."""

from __future__ import annotations

import numpy as np

from lowtide.runtime.arm.npu import feature_maps, output
from lowtide.runtime.arm.npu.rounding import scaled_as
from lowtide.runtime.arm.npu.state import State

_FRACTION_BITS = 16  # that a result has before the output's shift


def resize(state: State) -> None:
    """The kernel's registers hold the input's size. A bilinear result is not divided by the weights' sum."""
    values = feature_maps.read(state, "ifm", (state["kernel.height"], state["kernel.width"], state["ofm.depth"]))
    for axis, name in enumerate("yx"):
        parts, whole, part, offset = (state[f"resize.{name}.{key}"] for key in ("parts", "whole", "part", "offset"))
        cells, fractions = np.divmod(np.arange(state.output_shape[axis]) * (whole * parts + part) + offset, parts)
        if state["function"] == "nearest":
            values = values.take(cells + (2 * fractions >= parts), axis, mode="clip")
        else:
            before, after = (values.take(cells + step, axis, mode="clip") for step in (0, 1))
            values = before * parts + (after - before) * fractions.reshape(-1, *[1] * (2 - axis))
    output.store(state, scaled_as(state, "ofm", values << _FRACTION_BITS))
