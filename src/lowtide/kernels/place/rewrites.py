"""The rules that leave only what the kernels implement."""

from __future__ import annotations

from lowtide.ir import Graph
from lowtide.ir.fourier import fourier_as_products
from lowtide.ir.rewrite import rewrite
from lowtide.ir.rules.degenerate import fold_without_data, pool_without_windows
from lowtide.ir.rules.products import (
    channels_first_conv,
    constant_matmul_as_linear,
    drop_taps_in_padding,
    separate_computed_bias,
)
from lowtide.ir.rules.resizing import resize_by_lookups


def reduce_to_kernels(graph: Graph) -> Graph:
    rules = [
        fourier_as_products,
        separate_computed_bias,
        fold_without_data,
        channels_first_conv,
        drop_taps_in_padding,
        constant_matmul_as_linear,
        resize_by_lookups,
        pool_without_windows,
    ]
    return rewrite(graph, rules)
