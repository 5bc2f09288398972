"""Working out a dynamic size from the axes that a program can measure."""

from __future__ import annotations

from collections.abc import Collection

from lowtide.ir.dims import Dim, Expression, Symbol, Symbolic, bind, symbols_of


def solved(symbol: Symbolic, axes: Collection[Symbolic]) -> Expression | None:
    """The symbol as an expression over an axis that is a multiple of it, plus a constant. It is not simplified."""
    for axis in axes:
        if isinstance(symbol, Symbol) and symbols_of(axis) == [symbol]:
            offset = bind(axis, {symbol.name: 0})
            step = bind(axis, {symbol.name: 1}) - offset
            if step > 0 and axis == symbol * step + offset:
                return Expression("//", Expression("-", axis, offset) if offset else axis, step)
    return None


def unknown_symbols(dim: Dim, axes: Collection[Symbolic]) -> list[Symbolic]:
    """Those that the size needs, and that the axes do not give."""
    if isinstance(dim, int) or dim in axes:
        return []
    if isinstance(dim, Expression):
        return unknown_symbols(dim.left, axes) + unknown_symbols(dim.right, axes)
    return [] if solved(dim, axes) else [dim]
