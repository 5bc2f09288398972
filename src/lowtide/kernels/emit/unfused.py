"""The emitters of the stages that `plan/unfused.py` leads to."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lowtide.kernels.emit.kernel import Kernel
from lowtide.kernels.emit.updates import emit_put
from lowtide.kernels.plan.updates import PutPlan

UNFUSED_EMITTERS: dict[type, Callable[[Kernel, Any], None]] = {
    PutPlan: emit_put,
}
