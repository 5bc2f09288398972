"""The TOSA that Vela compiles for each family. It has no fallback of its own."""

from __future__ import annotations

from dataclasses import replace

from lowtide.ir.types import INT8, INT16, INT32
from lowtide.targets.tosa.support import INTEGER_DTYPES, POOL_LIMITS, Support

U85 = Support("an Ethos-U85", INTEGER_DTYPES)
U55 = Support(
    "an Ethos-U55",
    (INT8, INT16, INT32),
    replace(POOL_LIMITS, max_size=256, max_area=1 << 16, max_stride=3, max_padded_average=8, batched_average=False),
)
