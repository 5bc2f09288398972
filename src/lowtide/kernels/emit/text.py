"""A finished kernel."""

from __future__ import annotations

from typing import NamedTuple

from lowtide.ir.dims import Dim
from lowtide.kernels.place.views import View


class KernelText(NamedTuple):
    """A function's text, what it needs declared, and the views and sizes that a call gives it."""

    body: str
    declarations: set[str]
    operands: list[View]
    sizes: list[Dim]
