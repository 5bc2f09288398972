"""Rules that express an operator through simpler ones. A target lists those that it needs.

A rule that takes a limit is bound to the target's with `functools.partial`.
"""

from lowtide.ir.fourier import fourier_as_products
from lowtide.passes.decompose.arithmetic import (
    division_as_reciprocal,
    exact_near_zero,
    expand_activation,
    expand_division,
    expand_exact_division,
    expand_power,
    expand_prelu,
    normalize_by_parts,
    softmax_by_parts,
)
from lowtide.passes.decompose.boxes import roi_align_by_lookups
from lowtide.passes.decompose.foreign import expand_foreign
from lowtide.passes.decompose.movement import (
    broadcast_as_concat,
    halve_transpose,
    narrow_concat,
    pad_as_concat,
    resize_by_axis,
    take_as_product,
    take_as_slices,
    unit_step_slices,
)
from lowtide.passes.decompose.products import (
    conv1d_as_2d,
    conv3d_as_2d,
    linear_as_matmul,
    matmul_as_batch,
    split_groups,
)
from lowtide.passes.decompose.quantized import through_float
from lowtide.passes.decompose.ranks import lower_axis_rank, lower_elementwise_rank, lower_transpose_rank
from lowtide.passes.decompose.sequences import cumulation_as_masked_sum, cumulation_by_doubling, stable_by_two_sorts

__all__ = [
    "broadcast_as_concat", "conv1d_as_2d", "conv3d_as_2d", "cumulation_as_masked_sum", "cumulation_by_doubling",
    "division_as_reciprocal", "exact_near_zero", "expand_activation", "expand_division", "expand_exact_division",
    "expand_foreign", "expand_power", "expand_prelu", "fourier_as_products", "halve_transpose", "linear_as_matmul",
    "lower_axis_rank", "lower_elementwise_rank", "lower_transpose_rank", "matmul_as_batch", "narrow_concat",
    "normalize_by_parts", "pad_as_concat", "resize_by_axis", "roi_align_by_lookups", "softmax_by_parts", "split_groups",
    "stable_by_two_sorts", "take_as_product", "take_as_slices", "through_float", "unit_step_slices",
]  # fmt: skip
