"""The sizes that a program's dynamic axes may take: their bounds, and the conditions that tracing relied on."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, TensorArgument

from lowtide.errors import UnsupportedError
from lowtide.frontend import conditions
from lowtide.frontend.blocks import calls_of
from lowtide.frontend.conditions import Condition, Point, parse, source
from lowtide.frontend.origins import origin_of
from lowtide.ir.dims import Dim

_LARGEST_BOUND = 2**31
_SIZE = re.compile(r"L((?:\[[^\]]*\])+)\.size\(\)\[(\d+)\]")

LARGER_MINIMUM = "Raise that axis's min in dynamic_shapes, and compile the smaller size on its own"
_NARROWER_BOUNDS = 'Narrow the bounds in dynamic_shapes, or derive the size, as in 4 * torch.export.Dim("size", max=16)'


@dataclass
class Symbols:
    """PyTorch's symbols in the inputs' shapes."""

    dims: dict[Any, Dim] = field(default_factory=dict)
    allowed: dict[str, range] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)  # such as "x.shape[0]"

    def cover(self, condition: Condition) -> bool:
        return set(conditions.names(condition)) <= self.allowed.keys()

    def spell(self, condition: Condition) -> str:
        return conditions.SYMBOL.sub(lambda match: self.labels[match[0]], ast.unparse(condition))[:200]

    def locate(self, condition: Condition, point: Point) -> str:
        return " and ".join(f"{self.labels[name]} is {point[name]}" for name in conditions.names(condition))


def declare_symbols(exported: ExportedProgram, inputs: Mapping[str, torch.Tensor]) -> Symbols:
    """A guard on one symbol narrows it, to multiples if need be, and the runtime checks that like any bound.

    Any other condition must hold throughout the bounds.
    """
    axes: dict[Any, tuple[str, int, Any]] = {}
    for label, tensor in inputs.items():
        for axis, size in enumerate(tensor.shape):
            for symbol in () if isinstance(size, int) else size.node.expr.free_symbols:
                axes.setdefault(symbol, (label, axis, size.node.shape_env))
    symbols = Symbols()
    if not axes:
        return symbols
    guards = [_Lenient().visit(guard) for guard in _guards(exported, inputs)]
    for symbol, (label, axis, environment) in axes.items():
        bounds = exported.range_constraints.get(symbol) or environment.var_to_range[symbol]
        if not bounds.upper.is_Integer or bounds.upper > _LARGEST_BOUND:
            raise UnsupportedError(
                f"axis {axis} of input {label!r} is dynamic without an upper bound. Give it one in dynamic_shapes, "
                'such as torch.export.Dim("size", min=1, max=64)'
            )
        own = [guard for guard in guards if conditions.names(guard) == [symbol.name]]
        sizes = _narrowed(range(max(int(bounds.lower), 1), int(bounds.upper) + 1), symbol.name, own)
        symbols.dims[symbol] = conditions.dimension(f"{label}_dim{axis}", sizes)
        symbols.allowed[symbol.name], symbols.labels[symbol.name] = sizes, f"{label}.shape[{axis}]"
    for condition in filter(symbols.cover, [*guards, *map(_Lenient().visit, _assertions(exported))]):
        _require(condition, symbols)
    _require_whole_slices(exported, symbols)
    return symbols


def allow_empty(exported: ExportedProgram, inputs: Mapping[str, torch.Tensor], symbols: Symbols) -> set[Any]:
    """The symbols that may be 0 too: their bounds say so, and all that tracing relied on holds there."""
    candidates = [
        it for it in symbols.dims if symbols.allowed[it.name][:2] == range(1, 3) and is_zero_in_bounds(exported, it)
    ]
    if not candidates:
        return set()
    relied_on = [*map(_Lenient().visit, [*_guards(exported, inputs), *_assertions(exported)])]
    relied_on += map(parse, {_slice_size(call) for call in _slices(exported)})
    empty: set[Any] = set()
    allowed = dict(symbols.allowed)
    for symbol in candidates:
        if _holds_at_zero(filter(symbols.cover, relied_on), symbol.name, allowed):
            allowed[symbol.name] = range(allowed[symbol.name].stop)
            empty.add(symbol)
    return empty


def is_zero_in_bounds(exported: ExportedProgram, symbol: Any) -> bool:
    return symbol in exported.range_constraints and bool(exported.range_constraints[symbol].lower == 0)


def _holds_at_zero(relied_on: Iterable[Condition], name: str, allowed: Mapping[str, range]) -> bool:
    at_zero = {other: _without_one(sizes) for other, sizes in allowed.items()} | {name: range(1)}
    return all(conditions.judge(it, at_zero) is True for it in relied_on if name in conditions.names(it))


def _guards(exported: ExportedProgram, inputs: Mapping[str, torch.Tensor]) -> Iterator[Condition]:
    specs = [spec.arg for spec in exported.graph_signature.input_specs if spec.kind == InputKind.USER_INPUT]
    positions = [position for position, spec in enumerate(specs) if isinstance(spec, TensorArgument)]
    # This is how a strict export names its inputs.
    numbered = {f"flat_args_{at}": tensor for at, tensor in zip(positions, inputs.values(), strict=True)}

    def size(match: re.Match[str]) -> str:
        path = [key.strip("'\"") for key in match[1][1:-1].split("][")]
        # The name of a `**kwargs` parameter is no part of a label.
        tensor = {**inputs, **numbered}.get("_".join(path), inputs.get("_".join(path[1:])))
        return match[0] if tensor is None else source(tensor.shape[int(match[2])])

    for code in exported._guards_code:
        if ".stride()" not in code and ".storage_offset()" not in code:
            yield parse(_SIZE.sub(size, code))


def _assertions(exported: ExportedProgram) -> Iterator[Condition]:
    for call in calls_of(exported.graph_module, torch.ops.aten._assert_scalar.default):
        if isinstance(call.args[0], fx.Node):
            yield parse(source(call.args[0].meta["val"]))


class _Lenient(ast.NodeTransformer):
    """PyTorch traces as if no size were 1, for the sake of strides and broadcasting, but its operators take 1 too.

    Where the model itself asks about a size, `branches` checks the answer.
    """

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        match node:
            case ast.Compare(_, [ast.NotEq()], [ast.Constant(1)]):
                return ast.Constant(True)
            case ast.Compare(ast.BinOp(op=ast.FloorDiv()), [ast.NotEq()], [ast.Constant(0)]):  # a window's outputs - 1
                return ast.Constant(True)
            case ast.Compare(size, [ast.GtE()], [ast.Constant(2)]) | ast.Compare(size, [ast.Gt()], [ast.Constant(1)]):
                return ast.Compare(size, [ast.GtE()], [ast.Constant(1)])
        return node


def _without_one(sizes: range) -> range:
    """Sizes of 1 are exempt from guards, as they are in PyTorch."""
    return sizes[1:] if sizes[0] == 1 and len(sizes) > 1 else sizes


def _narrowed(sizes: range, name: str, guards: list[Condition]) -> range:
    """The sizes that satisfy the guards, if they are evenly spaced."""
    if not guards or len(sizes) > conditions.LONGEST_SCAN:
        return sizes
    valid = np.arange(max(sizes.start, 2), sizes.stop)
    for guard in guards:
        valid = valid[conditions.evaluate(guard, {name: valid})]
    steps = np.unique(np.diff(valid)).tolist() or [1]
    if len(valid) == 0 or len(steps) > 1:
        return sizes
    return range(sizes.start if valid[0] == 2 and steps == [1] else int(valid[0]), int(valid[-1]) + 1, steps[0])


def _require(condition: Condition, symbols: Symbols) -> None:
    verdict = conditions.judge(condition, {name: _without_one(sizes) for name, sizes in symbols.allowed.items()})
    if verdict is not True:
        fault = f"is false where {symbols.locate(condition, verdict)}" if verdict else "has too many sizes to be proved"
        raise UnsupportedError(
            f"the model was traced for {symbols.spell(condition)}, which {fault}. {_NARROWER_BOUNDS}"
        )


def _require_whole_slices(exported: ExportedProgram, symbols: Symbols) -> None:
    """PyTorch takes `x[:2]` to have two rows, without a guard, and builds that size into all that follows."""
    for text, call in {_slice_size(call, unless_empty=True): call for call in _slices(exported)}.items():
        condition = parse(text)
        for point in conditions.small_failures(condition, symbols.allowed) if symbols.cover(condition) else ():
            raise UnsupportedError(
                f"{origin_of(call, str(call.target))} was traced for an axis that is long enough for the slice, "
                f"which it is not where {symbols.locate(condition, point)}. {LARGER_MINIMUM}"
            )


def _slices(exported: ExportedProgram) -> Iterator[fx.Node]:
    return calls_of(exported.graph_module, torch.ops.aten.slice.Tensor, torch.ops.aten.slice_copy.Tensor)


def _slice_size(call: fx.Node, *, unless_empty: bool = False) -> str:
    """The condition that the slice is as long as it was traced to be."""
    given = list(fx.map_arg(call.args, lambda node: node.meta["val"]))
    x, axis, start, end, step = given + [
        argument.default_value for argument in call.target._schema.arguments[len(given) :]
    ]
    length, step = source(x.shape[axis]), source(step)

    def clipped(index: Any) -> str:
        return f"min(max({source(index)} + ({source(index)} < 0) * {length}, 0), {length})"

    span = f"max({length if end is None else clipped(end)} - {0 if start is None else clipped(start)}, 0)"
    is_whole = f"({span} + {step} - 1) // {step} == {source(call.meta['val'].shape[axis])}"
    return f"{length} < 1 or {is_whole}" if unless_empty else is_whole
