"""Complex tensors, and the table of the importers that take or give them.

The IR has only real numbers. A complex tensor is a node with a last axis of 2, as `torch.view_as_real` gives it.
Importers see it as a `Complex`, and work on its two parts, which are interleaved only where something needs that.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.utils import _pytree as pytree

from lowtide.frontend.aten.operands import floating, with_axis, without_axes
from lowtide.frontend.aten.table import IMPORTERS, Declined, Function, Importer, Operator, operator_key
from lowtide.ir import Node, TensorType, build, ops


@dataclass(frozen=True)
class Complex:
    pairs: Node

    @staticmethod
    def of(real: Node, imag: Node) -> Complex:
        imag = build.cast(imag, real.type.real.dtype)
        shape = build.binary("add", real, imag).shape
        halves = [with_axis(build.broadcast(part, shape), len(shape)) for part in (real, imag)]
        return Complex(build.concat(halves, len(shape)))

    @property
    def shape(self) -> Any:
        return self.pairs.shape[:-1]

    @property
    def is_joined(self) -> bool:
        return self.pairs.op == ops.Concat(self.pairs.rank - 1)

    @cached_property
    def parts(self) -> tuple[Node, Node]:
        axis = self.pairs.rank - 1
        halves = self.pairs.inputs if self.is_joined else [build.slice_axis(self.pairs, axis, at, 1) for at in (0, 1)]
        return without_axes(halves[0], [axis]), without_axes(halves[1], [axis])


def parts_of(value: Any) -> tuple[Any, Any]:
    """The real and imaginary parts of a tensor, a number or a list of them."""
    if isinstance(value, Complex):
        return value.parts
    if isinstance(value, Node):
        return floating(value), build.broadcast(build.scalar(0, floating(value)), value.shape)
    if isinstance(value, list):
        return tuple(map(list, zip(*map(parts_of, value), strict=True)))  # type: ignore[return-value]
    return (value.real, value.imag) if isinstance(value, complex) else (value, value and 0)


_COMPLEX_IMPORTERS: dict[str, Callable[..., Any]] = {}

# Real importers that treat both parts alike, with the positions of the arguments that have parts. A name stands for
# every operator of its importer.
_BY_PARTS = {
    (0,): "clone reshape expand permute transpose numpy_T movedim.int slice narrow.default select unbind split "
    "diagonal cat stack repeat repeat_interleave.self_int flip roll unfold index.Tensor index_select gather embedding "
    "neg sum mean cumsum triu tril to scalar_tensor reflection_pad1d replication_pad1d",
    (0, 1): "add sub rsub slice_scatter select_scatter",
    (0, 2): "masked_fill index_put constant_pad_nd",
    (0, 3): "pad index_copy index_add index_fill scatter_add",
    (1,): "copy",
    (1, 2): "where.self",
    (2,): "new_full",
}


def imports_complex(*names: str) -> Callable[[Function], Function]:
    """As `imports`, for calls with a complex argument or result.

    `result` has no axis for the parts. An importer with a keyword-only `gives_complex` is told whether that is complex.
    """

    def register(function: Function) -> Function:
        _COMPLEX_IMPORTERS.update(dict.fromkeys(map(operator_key, names), function))
        return function

    return register


def _is_complex(value: Any) -> bool:
    value = value.meta.get("val") if isinstance(value, fx.Node) else value
    if isinstance(value, list | tuple):
        return any(map(_is_complex, value))
    return value.is_complex() if isinstance(value, torch.Tensor) else isinstance(value, complex)


def has_complex(call: fx.Node) -> bool:
    return _is_complex([call, *call.args, *call.kwargs.values()])


def with_complex_results(exported: ExportedProgram, results: Sequence[Any]) -> Iterator[Any]:
    """The model's own results, each as a `Complex` if it is one."""
    sources = zip(exported.graph_signature.output_specs, exported.graph.output_node().args[0], strict=True)
    return map(_marked, (source for spec, source in sources if spec.kind == OutputKind.USER_OUTPUT), results)


def _marked(source: Any, value: Any) -> Any:
    if isinstance(source, list | tuple):
        return list(map(_marked, source, value))
    return Complex(value) if isinstance(value, Node) and _is_complex(source) else value


def with_complex_importer(call: fx.Node, op: Operator) -> Operator:
    """The operator as this call needs it."""
    if not has_complex(call):
        return op
    function = _COMPLEX_IMPORTERS.get(str(getattr(op.target, "overloadpacket", op.target)))
    if function is None and op.importer:
        for positions, names in _BY_PARTS.items():
            if any(IMPORTERS[operator_key(name)].function is op.importer.function for name in names.split()):
                function = partial(_by_parts, op, positions)
    return replace(op, importer=function and Importer(partial(_on_pairs, function, call), True, stepwise=True))


def _on_pairs(function: Callable[..., Any], call: fx.Node, *args: Any, result: Any, **kwargs: Any) -> Any:
    kwargs = {name: _marked(call.kwargs[name], value) for name, value in kwargs.items()}
    if gives_complex := _is_complex(call):
        result = pytree.tree_map_only(TensorType, lambda it: it.with_shape(it.shape[:-1]), result)
    extras = {"result": result, "gives_complex": gives_complex}
    kwargs |= {name: value for name, value in extras.items() if name in inspect.signature(function).parameters}
    return pytree.tree_map_only(Complex, lambda it: it.pairs, function(*_marked(call.args, args), **kwargs))


def _by_parts(
    op: Operator, positions: Sequence[int], *args: Any, result: Any, gives_complex: bool, **kwargs: Any
) -> Any:
    def run(operands: Mapping[int, Any]) -> Any:
        assert op.importer
        return op.importer([operands.get(at, value) for at, value in enumerate(args)], kwargs, result)

    if any(isinstance(value, Complex | complex) for value in kwargs.values()):
        raise Declined
    if not gives_complex and result.dtype.kind == "b":
        raise Declined
    first = args[0]
    if op.may_alias and gives_complex and positions == (0,) and isinstance(first, Complex) and not first.is_joined:
        probe = build.placeholder("", first.pairs.type.with_shape(first.shape))
        with suppress(Declined):
            return pytree.tree_map(partial(_viewed_alike, first.pairs, probe), run({0: probe}))
    split = {at: parts_of(args[at]) for at in positions if at < len(args)}
    real, imag = (run({at: parts[side] for at, parts in split.items()}) for side in (0, 1))
    return pytree.tree_map(Complex.of, real, imag) if gives_complex else real


def _viewed_alike(pairs: Node, probe: Node, view: Node) -> Node:
    """The view of `pairs` that `view` is of `probe`. It keeps both parts together, so a write can go through it."""
    if view is probe:
        return pairs
    if not isinstance(view.op, ops.Reshape | ops.Transpose | ops.Slice):
        raise Declined
    x = _viewed_alike(pairs, probe, view.inputs[0])
    match view.op:
        case ops.Transpose(order):
            return build.transpose(x, (*order, len(order)))
        case ops.Slice(starts, sizes, steps):
            return build.apply(ops.Slice((*starts, 0), (*sizes, 2), (*steps, 1)), x)
    return build.reshape(x, (*view.shape, 2))
