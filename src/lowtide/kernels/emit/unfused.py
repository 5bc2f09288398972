"""The emitters of the stages that `plan/unfused.py` leads to."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lowtide.kernels.emit.boxes import emit_roi_align, emit_suppress
from lowtide.kernels.emit.cumulation import emit_cumulate
from lowtide.kernels.emit.kernel import Kernel
from lowtide.kernels.emit.selection import emit_true_positions
from lowtide.kernels.emit.sorting import emit_sort
from lowtide.kernels.emit.spectra import emit_butterflies
from lowtide.kernels.emit.updates import emit_put
from lowtide.kernels.plan.boxes import RoiAlignPlan, SuppressPlan
from lowtide.kernels.plan.sequences import CumulatePlan, SortPlan, TruePositionsPlan
from lowtide.kernels.plan.spectra import ButterfliesPlan
from lowtide.kernels.plan.updates import PutPlan

UNFUSED_EMITTERS: dict[type, Callable[[Kernel, Any], None]] = {
    ButterfliesPlan: emit_butterflies,
    CumulatePlan: emit_cumulate,
    PutPlan: emit_put,
    RoiAlignPlan: emit_roi_align,
    SortPlan: emit_sort,
    SuppressPlan: emit_suppress,
    TruePositionsPlan: emit_true_positions,
}
