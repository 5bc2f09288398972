"""Rewrites that get pools and reductions round a target's limits."""

from lowtide.passes.pooling.check import check_pooling
from lowtide.passes.pooling.geometry import TorchPool, counts_padding, spatial_windows, torch_arguments
from lowtide.passes.pooling.limits import UNLIMITED, PoolLimits
from lowtide.passes.pooling.rules import pooling_rules

__all__ = [
    "UNLIMITED", "PoolLimits", "TorchPool", "check_pooling", "counts_padding", "pooling_rules", "spatial_windows",
    "torch_arguments",
]  # fmt: skip
