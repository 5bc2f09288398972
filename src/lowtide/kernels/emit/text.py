"""A finished kernel."""

from __future__ import annotations

from typing import NamedTuple

from lowtide.ir.dims import Dim
from lowtide.kernels.place.views import View
from lowtide.kernels.ssa.builder import name_of


class KernelText(NamedTuple):
    """A function's text, what it needs declared, and the views and sizes that a call gives it."""

    body: str
    declarations: set[str]
    operands: list[View]
    sizes: list[Dim]

    @property
    def name(self) -> str:
        return name_of(self.body)
