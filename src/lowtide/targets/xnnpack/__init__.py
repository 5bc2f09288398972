"""The `xnnpack` target: ExecuTorch's XNNPACK delegate, whose payload Lowtide writes directly."""

from __future__ import annotations

from lowtide.quantize.options import Constraints
from lowtide.targets.base import Target
from lowtide.targets.portable import sampling
from lowtide.targets.xnnpack import transposed
from lowtide.targets.xnnpack.dynamic import check_view
from lowtide.targets.xnnpack.nodes import emit
from lowtide.targets.xnnpack.rules import RULES
from lowtide.targets.xnnpack.support import check
from lowtide.targets.xnnpack.tuning import finish, layout, prepare
from lowtide.targets.xnnpack.writer import fits_one_call


def target(name: str, precision: str) -> Target:
    return Target(
        name,
        check,
        emit,
        RULES,
        layout,
        finish,
        Constraints(rounds_rows=True, plain_blocks=True),
        prepare=prepare,
        fits=fits_one_call,
        leaves_to_host=check_view,
        kept=sampling.KEPT | transposed.KEPT,
        dynamic=True,
    )
