"""The walk over an exported graph that calls an importer for each operator."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from torch import fx

from lowtide.errors import GraphError, LowtideError, UnsupportedError
from lowtide.frontend import fallback
from lowtide.frontend.aliasing import Tensor, View
from lowtide.frontend.aten import Declined, Operator, TrainingMode, describe
from lowtide.frontend.origins import origin_of
from lowtide.frontend.sizes import Sizes
from lowtide.frontend.tensors import to_numpy
from lowtide.ir import Node, Origin, TensorType, build, originating

# Blocks that only switch a mode around a subgraph, and the subgraph's position among their arguments.
_MODE_BLOCKS = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}
_UNKNOWN = object()  # stands for a value that a refused operator should have given


@dataclass
class Interpreter:
    """It carries on past an operator that it cannot import, so that all of them can be reported at once."""

    sizes: Sizes
    refused: list[tuple[Origin, str]] = field(default_factory=list)
    foreign: list[Origin] = field(default_factory=list)

    def run(self, module: fx.GraphModule, inputs: Sequence[Any], within: Origin | None = None) -> Any:
        """The module's results. `within` is the operator that the module is the decomposition of."""
        values: dict[fx.Node, Any] = {}
        remaining = iter(inputs)
        for call in module.graph.nodes:
            if call.op == "placeholder":
                values[call] = next(remaining)
            elif call.op == "get_attr":
                attribute = operator.attrgetter(call.target)(module)
                is_tensor = isinstance(attribute, torch.Tensor)
                values[call] = Tensor(build.constant(to_numpy(attribute))) if is_tensor else attribute
            elif call.op == "output":
                return _mapped(call.args[0], fx.Node, values.__getitem__)
            else:
                origin = within or origin_of(call, _name(call.target))
                with originating(origin):
                    values[call] = self._attempt(call, origin, values)
        raise AssertionError("an exported graph ends with its output")

    def _attempt(self, call: fx.Node, origin: Origin, values: dict[fx.Node, Any]) -> Any:
        try:
            if not any(values[source] is _UNKNOWN for source in call.all_input_nodes):
                return self._call(call, origin, values)
        except TrainingMode:
            raise LowtideError(
                f"the model is in training mode, which changes the result of {origin}. "
                "Call model.eval() before compiling or exporting it"
            ) from None
        except (UnsupportedError, GraphError) as error:
            self.refused.append((origin, str(error)))
        try:
            types = self._type(call.meta.get("val"))
        except UnsupportedError:
            return _UNKNOWN
        return _mapped(types, TensorType, lambda type: Tensor(build.placeholder("refused", type))) or _UNKNOWN

    def _call(self, call: fx.Node, origin: Origin, values: dict[fx.Node, Any]) -> Any:
        example = call.meta.get("val")
        args = _mapped(call.args, fx.Node, values.__getitem__)
        if call.target is operator.getitem:
            return args[0][args[1]]
        if isinstance(example, torch.SymInt):
            return self.sizes.dim(example.node.expr)
        if isinstance(example, torch.SymFloat):
            return Tensor(self.sizes.number(example.node.expr))
        if isinstance(example, torch.SymBool | int | float):
            return example
        if origin.operator in _MODE_BLOCKS:
            block, *inputs = args[_MODE_BLOCKS[origin.operator] :]
            if origin.operator == "wrap_with_autocast" and args[2]:
                raise UnsupportedError("autocast is not supported: convert the model's dtype instead")
            return self.run(block, inputs)
        if not isinstance(call.target, torch._ops.OpOverload):
            raise UnsupportedError("control flow and other higher-order operators are not supported")

        op = describe(call.target)
        if op.ignored:
            return None
        operands = _mapped(args, Tensor, Tensor.read)
        options = {name: _read(_mapped(value, fx.Node, values.__getitem__)) for name, value in call.kwargs.items()}
        expected = self._type(example)
        result = _conformed(self._import(call, origin, op, operands, options, expected, values), expected)
        if op.in_place:
            args[0].write(result)
            return args[0]
        if not op.may_alias:
            return _mapped(result, Node, Tensor)

        def view(node: Node, index: int | None = None) -> Tensor:
            def derive(base: Node) -> Node:
                if op.importer is None:
                    raise UnsupportedError(f"it uses memory that is shared through {op.target} and written in place")
                derived = op.importer([base, *operands[1:]], options, expected)
                return derived if index is None else derived[index]

            return Tensor(node, View(args[0], operands[0], derive, cache(partial(_shares_memory, call))))

        return view(result) if isinstance(result, Node) else [view(node, index) for index, node in enumerate(result)]

    def _import(
        self,
        call: fx.Node,
        origin: Origin,
        op: Operator,
        operands: Sequence[Any],
        options: dict[str, Any],
        expected: Any,
        values: dict[fx.Node, Any],
    ) -> Any:
        if op.importer:
            try:
                return op.importer(operands, options, expected)
            except Declined:
                pass
        if op.random:
            raise UnsupportedError("it draws random numbers: is the model in training mode? Call model.eval()")
        if op.mutates:
            raise UnsupportedError("it writes into its arguments")
        if (constants := fallback.fold(op.target, operands, options)) is not None:
            return constants
        if decomposition := fallback.decompose(call, op.target):
            module, sources = decomposition
            trial = Interpreter(self.sizes)
            inputs = [_mapped(_read(values[source]), Node, Tensor) for source in sources]
            result = trial.run(module, inputs, origin)
            if not trial.refused and (not trial.foreign or fallback.is_composite(op.target)):
                self.foreign += trial.foreign
                return _read(result)
        result = fallback.foreign(op.target, operands, options, expected)
        self.foreign.append(origin)
        return result

    def _type(self, example: Any) -> Any:
        return _mapped(example, torch.Tensor, self.sizes.type)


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


def _conformed(result: Any, expected: Any) -> Any:
    """The result in the dtype that PyTorch gives it."""
    if isinstance(result, list | tuple):
        return [_conformed(item, type) for item, type in zip(result, expected or [None] * len(result), strict=True)]
    if not isinstance(result, Node) or expected is None or result.quant:
        return result
    if expected.is_static and result.type.is_static and result.shape != expected.shape:
        raise UnsupportedError(f"its result should be {expected}, not {result.type}")
    return build.cast(result, expected.dtype)


def _shares_memory(call: fx.Node) -> bool:
    """Whether the call's result is a view of its first argument. Strides decide, so PyTorch is asked."""
    args, kwargs = fx.map_arg((call.args, call.kwargs), lambda source: source.meta["val"])
    with args[0].fake_mode:
        result = call.target(*args, **kwargs)
    return bool(torch._C._is_alias_of(args[0], result if isinstance(result, torch.Tensor) else result[0]))
