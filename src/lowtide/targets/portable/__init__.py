"""The `portable` target: the stock runtime's own kernels. It is also where the other targets fall back."""

from __future__ import annotations

from lowtide.passes.long_sums import stage_long_sums
from lowtide.targets.base import Target
from lowtide.targets.portable.support import RULES, check

__all__ = ["RULES", "check", "target"]


def target(name: str, precision: str) -> Target:
    return Target(name, check, None, RULES, dynamic=True, falls_back=False, prepare=stage_long_sums)
