"""The code of the stages that read packed weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lowtide.kernels.emit.kernel import Kernel
from lowtide.kernels.emit.packed.lookups import emit_packed_lookup
from lowtide.kernels.emit.packed.products import emit_packed_product
from lowtide.kernels.emit.packed.records import emit_records
from lowtide.kernels.plan.packed.records import RecordsPlan
from lowtide.kernels.plan.packed.stages import PackedLookupPlan, PackedProductPlan

PACKED_EMITTERS: dict[type, Callable[[Kernel, Any], None]] = {
    PackedLookupPlan: emit_packed_lookup,
    PackedProductPlan: emit_packed_product,
    RecordsPlan: emit_records,
}
