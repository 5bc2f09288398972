"""The `portable` target: the stock runtime's own kernels. It is also where the other targets fall back."""

from __future__ import annotations

from lowtide.passes.long_sums import stage_long_sums
from lowtide.targets.base import Target
from lowtide.targets.portable.sampling import KEPT
from lowtide.targets.portable.support import RULES, check
from lowtide.targets.portable.weights import share_transposed_weights

__all__ = ["RULES", "check", "target"]


def target(name: str, precision: str) -> Target:
    return Target(
        name,
        check,
        None,
        RULES,
        finish=share_transposed_weights,
        prepare=stage_long_sums,
        dynamic=True,
        falls_back=False,
        kept=KEPT,
    )
