"""The walk over an exported graph that calls an importer for each operator."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import fx

from lowtide.errors import GraphError, InputError, LowtideError, UnsupportedError
from lowtide.frontend import fallback
from lowtide.frontend.aliasing import Tensor, View
from lowtide.frontend.aten import Declined, Operator, TrainingMode, describe
from lowtide.frontend.origins import origin_of
from lowtide.frontend.sizes import DATA_DEPENDENT, Sizes
from lowtide.frontend.tensors import to_numpy
from lowtide.ir import Node, Origin, build, originating

# Blocks that only switch a mode around a subgraph, and the subgraph's position among their arguments.
_MODE_BLOCKS = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}
_UNKNOWN = object()  # stands for a result that a refused operator left without a type


class _Call(NamedTuple):
    """One call of an ATen operator, with its arguments decoded."""

    node: fx.Node
    origin: Origin
    op: Operator
    args: list[Any]
    kwargs: dict[str, Any]
    expected: Any  # the type or types that PyTorch gives the result, or None if they depend on values


@dataclass
class Interpreter:
    """It carries on past an operator that it cannot import, so that all of them can be reported at once."""

    sizes: Sizes
    within: Origin | None = None  # the operator whose decomposition is being imported
    refused: list[tuple[Origin, str]] = field(default_factory=list)
    foreign: list[Origin] = field(default_factory=list)
    _values: dict[fx.Node, Any] = field(default_factory=dict)

    def run(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        remaining = iter(inputs)
        for node in module.graph.nodes:
            if node.op == "placeholder":
                self._values[node] = next(remaining)
            elif node.op == "get_attr":
                attribute = operator.attrgetter(node.target)(module)
                is_tensor = isinstance(attribute, torch.Tensor)
                self._values[node] = Tensor(build.constant(to_numpy(attribute))) if is_tensor else attribute
            elif node.op != "output":
                origin = self.within or origin_of(node, _name(node.target))
                with originating(origin):
                    self._values[node] = self._attempt(node, origin)
        return self._looked_up(module.graph.output_node().args[0])

    def _looked_up(self, argument: Any) -> Any:
        return _mapped(argument, fx.Node, self._values.__getitem__)

    def _attempt(self, node: fx.Node, origin: Origin) -> Any:
        try:
            if not (self.refused and any(self._values[source] is _UNKNOWN for source in node.all_input_nodes)):
                return self._evaluate(node, origin)
            if _lacks_importer(node):
                self.foreign.append(origin)
        except TrainingMode:
            raise LowtideError(
                f"the model is in training mode, which changes the result of {origin}. "
                "Call model.eval() before compiling or exporting it"
            ) from None
        except (UnsupportedError, GraphError, InputError) as error:
            self.refused.append((origin, str(error)))
        example = node.meta.get("val")
        with suppress(UnsupportedError):
            if isinstance(example, torch.Tensor | list | tuple):
                return _mapped(example, torch.Tensor, lambda fake: Tensor(build.placeholder("", self.sizes.type(fake))))
        return _UNKNOWN

    def _evaluate(self, node: fx.Node, origin: Origin) -> Any:
        example, args = node.meta.get("val"), self._looked_up(node.args)
        if node.target is operator.getitem:
            return args[0][args[1]]
        if isinstance(example, torch.SymInt):
            return self.sizes.dim(example.node.expr)
        if isinstance(example, torch.SymFloat):
            return Tensor(self.sizes.number(example.node.expr))
        if isinstance(example, torch.SymBool | int | float):
            return example
        if isinstance(node.target, torch._ops.OpOverload):
            op = describe(node.target)
            return None if op.ignored else self._call(node, origin, op, args)
        if origin.operator not in _MODE_BLOCKS:
            raise UnsupportedError("control flow and other higher-order operators are not supported")
        if origin.operator == "wrap_with_autocast" and args[2]:
            raise UnsupportedError("autocast is not supported: convert the model's dtype instead")
        block, *inputs = args[_MODE_BLOCKS[origin.operator] :]
        return self.run(block, inputs)

    def _call(self, node: fx.Node, origin: Origin, op: Operator, args: list[Any]) -> Any:
        example = node.meta.get("val")
        is_open = isinstance(example, torch.Tensor) and not self.sizes.are_known(example)
        kwargs = {name: _read(self._looked_up(value)) for name, value in node.kwargs.items()}
        expected = None if is_open else _mapped(example, torch.Tensor, self.sizes.type)
        call = _Call(node, origin, op, _read(args), kwargs, expected)
        result = _conformed(self._import(call), expected)
        if is_open:
            self.sizes.learn(example, result.shape)
        if op.in_place:
            args[0].write(result)
            return args[0]
        if not op.may_alias:
            return _mapped(result, Node, Tensor)
        if isinstance(result, Node):
            return _view(call, args[0], result)
        return [_view(call, args[0], part, index) for index, part in enumerate(result)]

    def _import(self, call: _Call) -> Any:
        op = call.op
        if op.importer and not (op.importer.takes_result and call.expected is None):
            with suppress(Declined):
                return op.importer(call.args, call.kwargs, call.expected)
        if op.random:
            raise UnsupportedError("it draws random numbers. If the model is in training mode, call model.eval()")
        if op.mutates:
            raise UnsupportedError("it writes into its arguments")
        if "as_strided" in str(op.target) and not _is_dense(call.node.args[0].meta["val"]):
            raise UnsupportedError("it depends on how its argument lies in memory: pass it a contiguous clone()")
        if (constants := fallback.fold(op.target, call.args, call.kwargs)) is not None:
            return constants
        if call.expected is None:
            raise UnsupportedError(DATA_DEPENDENT)
        if decomposition := fallback.decompose(call.node, op.target):
            module, sources = decomposition
            trial = Interpreter(self.sizes, call.origin)
            result = trial.run(module, _mapped(_read(self._looked_up(sources)), Node, Tensor))
            # A stock kernel for the whole is better than one for a part, where there can be one.
            if not trial.refused and (not trial.foreign or fallback.is_composite(op.target)):
                self.foreign += trial.foreign
                return _read(result)
        result = fallback.foreign(op.target, call.args, call.kwargs, call.expected)
        self.foreign.append(call.origin)
        return result


def _mapped(value: Any, kind: type, function: Any) -> Any:
    """`value` with `function` applied to each instance of `kind` in it. Sequences become lists."""
    if isinstance(value, list | tuple):
        return [_mapped(item, kind, function) for item in value]
    return function(value) if isinstance(value, kind) else value


def _read(value: Any) -> Any:
    return _mapped(value, Tensor, Tensor.read)


@cache
def _name(target: Any) -> str:
    return str(target) if isinstance(target, torch._ops.OpOverload) else getattr(target, "__name__", str(target))


def _is_dense(example: torch.Tensor) -> bool:
    return bool(example.is_contiguous() and example.storage_offset() == 0)


def _lacks_importer(node: fx.Node) -> bool:
    if not isinstance(node.target, torch._ops.OpOverload) or isinstance(node.meta.get("val"), torch.SymInt | None):
        return False
    op = describe(node.target)
    return not (op.importer or op.ignored or fallback.decomposition_of(op.target))


def _conformed(result: Any, expected: Any) -> Any:
    """The result in the dtype that PyTorch gives it."""
    if isinstance(result, list | tuple):
        return [_conformed(item, type) for item, type in zip(result, expected or [None] * len(result), strict=True)]
    if not isinstance(result, Node) or expected is None or result.quant:
        return result
    if result.shape != expected.shape and expected.is_static and result.type.is_static:
        raise UnsupportedError(f"its result should be {expected}, not {result.type}")
    return build.cast(result, expected.dtype)


def _view(call: _Call, base: Tensor, node: Node, index: int | None = None) -> Tensor:
    def derive(whole: Node) -> Node:
        if call.op.importer:
            with suppress(Declined):
                derived = call.op.importer([whole, *call.args[1:]], call.kwargs, call.expected)
                return derived if index is None else derived[index]
        raise UnsupportedError(f"memory that {call.op.target} shares is written in place: clone() its result")

    return Tensor(node, View(base, call.args[0], derive, partial(_shares_memory, call)))


def _shares_memory(call: _Call) -> bool:
    """Whether the call's result is a view of its first argument. Strides decide, so PyTorch is asked."""
    args, kwargs = fx.map_arg((call.node.args, call.node.kwargs), lambda source: source.meta["val"])
    with args[0].fake_mode:
        result = call.op.target(*args, **kwargs)
    return bool(torch._C._is_alias_of(args[0], result if isinstance(result, torch.Tensor) else result[0]))
