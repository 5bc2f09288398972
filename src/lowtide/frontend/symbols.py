"""The sizes that a program's dynamic axes may take: their bounds, and the conditions that tracing relied on."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

from lowtide.errors import UnsupportedError
from lowtide.ir import dims
from lowtide.ir.dims import Dim

_LARGEST_BOUND = 2**31
_LONGEST_SCAN = 1 << 20
_SIZE = re.compile(r"L((?:\[[^\]]*\])+)\.size\(\)\[(\d+)\]")
_FUNCTIONS: dict[type | str, Callable[..., Any]] = {
    ast.Add: np.add, ast.Sub: np.subtract, ast.Mult: np.multiply, ast.Div: np.divide, ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod, ast.Pow: np.float_power, ast.USub: np.negative, ast.Not: np.logical_not, ast.And: np.logical_and,
    ast.Or: np.logical_or, ast.BitAnd: np.bitwise_and, ast.BitOr: np.bitwise_or, ast.Eq: np.equal,
    ast.NotEq: np.not_equal, ast.Lt: np.less, ast.LtE: np.less_equal, ast.Gt: np.greater, ast.GtE: np.greater_equal,
    "max": np.maximum, "min": np.minimum, "trunc": np.trunc, "floor": np.floor, "ceil": np.ceil, "round": np.rint,
    "abs": np.abs, "sqrt": np.sqrt, "float": np.float64,
}  # fmt: skip


def declare_symbols(exported: ExportedProgram, inputs: Mapping[str, torch.Tensor]) -> dict[Any, Dim]:
    """A dimension for each of PyTorch's symbols in the inputs' shapes.

    A guard on one symbol narrows it, to multiples if need be, and the runtime checks that like any bound. Any other
    condition must hold throughout the bounds.
    """
    axes: dict[Any, tuple[str, int, Any]] = {}
    for label, tensor in inputs.items():
        for axis, size in enumerate(tensor.shape):
            for symbol in () if isinstance(size, int) else size.node.expr.free_symbols:
                axes.setdefault(symbol, (label, axis, size.node.shape_env))
    if not axes:
        return {}
    guards = list(_guards(exported, inputs))
    declared = {}
    for symbol, (label, axis, environment) in axes.items():
        bounds = exported.range_constraints.get(symbol) or environment.var_to_range[symbol]
        if not bounds.upper.is_Integer or bounds.upper > _LARGEST_BOUND:
            raise UnsupportedError(
                f"axis {axis} of input {label!r} is dynamic without an upper bound. Give it one in dynamic_shapes, "
                'such as torch.export.Dim("size", min=1, max=64)'
            )
        own = [guard for guard in guards if _names(guard) == {symbol.name}]
        sizes = _narrowed(range(max(int(bounds.lower), 1), int(bounds.upper) + 1), symbol.name, own)
        declared[symbol] = _dimension(f"{label}_dim{axis}", sizes)
    names = {symbol.name: f"{label}.shape[{axis}]" for symbol, (label, axis, _) in axes.items()}
    for condition in [*guards, *_assertions(exported)]:
        if _names(condition) <= names.keys():
            _require(condition, {symbol.name: dim for symbol, dim in declared.items()}, names)
    return declared


def _python(size: Any) -> str:
    from torch.utils._sympy.printers import PythonPrinter

    return f"({size if isinstance(size, int) else PythonPrinter().doprint(size.node.expr)})"


def _guards(exported: ExportedProgram, inputs: Mapping[str, torch.Tensor]) -> Iterator[ast.expr]:
    def size(match: re.Match[str]) -> str:
        path = [key.strip("'\"") for key in match[1][1:-1].split("][")]
        # The name of a `**kwargs` parameter is no part of a label.
        tensor = inputs.get("_".join(path), inputs.get("_".join(path[1:])))
        return match[0] if tensor is None else _python(tensor.shape[int(match[2])])

    for code in exported._guards_code:
        if ".stride()" not in code and ".storage_offset()" not in code:
            yield ast.parse(_SIZE.sub(size, code), mode="eval").body


def _assertions(exported: ExportedProgram) -> Iterator[ast.expr]:
    for call in exported.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default):
        if isinstance(call.args[0], torch.fx.Node):
            yield ast.parse(_python(call.args[0].meta["val"]), mode="eval").body


def _names(condition: ast.expr) -> set[str]:
    return set(re.findall(r"\b[a-z]+\d+\b", ast.unparse(condition)))


def _evaluate(node: ast.expr, values: Mapping[str, np.ndarray]) -> Any:
    function: Any
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name) if name in values:
            return values[name]
        # PyTorch traces as if no size were 1, for the sake of strides and broadcasting, but the graph holds for 1 too.
        case ast.Compare(_, [ast.NotEq()], [ast.Constant(1)]):
            return True
        case ast.Compare(ast.BinOp(op=ast.FloorDiv()), [ast.NotEq()], [ast.Constant(0)]):  # a window's outputs, less 1
            return True
        case ast.Compare(size, [ast.GtE()], [ast.Constant(2)]) | ast.Compare(size, [ast.Gt()], [ast.Constant(1)]):
            return _evaluate(size, values) >= 1
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            function, operands = type(op), [left, right]
        case ast.UnaryOp(op, operand):
            function, operands = type(op), [operand]
        case ast.BoolOp(op, operands):
            function = type(op)
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name), operands):
            function = name.rpartition("sym_")[2]
        case _:
            function = None
    if function not in _FUNCTIONS:
        raise UnsupportedError(
            f"the export depends on {ast.unparse(node)}, which cannot be checked: make that size static"
        )
    arguments = [_evaluate(operand, values) for operand in operands]
    with np.errstate(all="ignore"):
        return _FUNCTIONS[function](*arguments) if len(arguments) == 1 else reduce(_FUNCTIONS[function], arguments)


def _holds(condition: ast.expr, values: Mapping[str, np.ndarray]) -> np.ndarray:
    """Where the condition is true. Sizes of 1 are exempt, as they are in PyTorch."""
    return reduce(np.logical_or, (values[name] == 1 for name in _names(condition)), _evaluate(condition, values))


def _narrowed(sizes: range, name: str, guards: list[ast.expr]) -> range:
    """The sizes that satisfy the guards, if they are evenly spaced."""
    if not guards or len(sizes) > _LONGEST_SCAN:
        return sizes
    valid = np.arange(max(sizes.start, 2), sizes.stop)
    for guard in guards:
        valid = valid[_holds(guard, {name: valid})]
    steps = np.unique(np.diff(valid)).tolist() or [1]
    if len(valid) == 0 or len(steps) > 1:
        return sizes
    return range(sizes.start if valid[0] == 2 and steps == [1] else int(valid[0]), int(valid[-1]) + 1, steps[0])


def _dimension(name: str, sizes: range) -> Dim:
    if len(sizes) == 1:
        return sizes[0]
    return dims.Symbol(name, sizes[0] // sizes.step, sizes[-1] // sizes.step) * sizes.step + sizes[0] % sizes.step


def _require(condition: ast.expr, declared: Mapping[str, Dim], names: Mapping[str, str]) -> None:
    values = {
        name: np.asarray(getattr(declared[name], "samples", declared[name])) for name in sorted(_names(condition))
    }
    holds, *sizes = np.broadcast_arrays(np.atleast_1d(_holds(condition, values)), *values.values())
    if not holds.all():
        text = re.sub(r"\b[a-z]+\d+\b", lambda match: names[match[0]], ast.unparse(condition))
        example = " and ".join(
            f"{names[name]} is {size[holds.argmin()]}" for name, size in zip(values, sizes, strict=True)
        )
        raise UnsupportedError(
            f"the model was traced for {text[:200]}, which is false where {example}. Narrow the bounds in "
            'dynamic_shapes, or derive the size, as in 4 * torch.export.Dim("size", max=16)'
        )
