"""Moving a graph to the axis orders that a target needs."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from lowtide.ir.graph import Node
from lowtide.ir.ops import Order

Layout: TypeAlias = Callable[[Node], Order | None]
