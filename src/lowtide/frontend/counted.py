"""Results whose length depends on a tensor's values."""

from __future__ import annotations

from dataclasses import dataclass

from lowtide.ir import Node


@dataclass(frozen=True)
class Counted:
    """What an importer returns for such a result: the first `count` cells of `padded` along `axis`."""

    padded: Node  # as long as the result can be
    count: Node  # an int64 tensor of one element
    axis: int = 0
