"""The walk over an exported graph that calls an importer for each operator."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.utils import _pytree as pytree

from lowtide.errors import GraphError, InputError, LowtideError, UnsupportedError
from lowtide.frontend import fallback, flow, items, writes
from lowtide.frontend.aliasing import Alias, MutableTensor
from lowtide.frontend.aten import Declined, Operator, TrainingMode, describe, has_complex, with_complex_importer
from lowtide.frontend.aten.table import Importer
from lowtide.frontend.blocks import all_calls
from lowtide.frontend.counted import Counted
from lowtide.frontend.items import Item
from lowtide.frontend.origins import origin_of
from lowtide.frontend.sizes import DATA_DEPENDENT, Sizes
from lowtide.frontend.tensors import dense_dtype, to_numpy
from lowtide.ir import Node, Origin, build, ops, originating
from lowtide.ir.graph import Kept

# Blocks that only switch a mode around a subgraph, and the subgraph's position among their arguments.
_MODE_BLOCKS = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}
_VIEW_OPS = (ops.Reshape, ops.Transpose, ops.Slice, ops.Broadcast, ops.Constant, ops.Foreign)
_LATE_SETTING = "it takes a setting that is not known until the call: use tensor arithmetic, torch.where or torch.cond"
_UNKNOWN = object()  # stands for a result that a refused operator left without a type


class _Call(NamedTuple):
    """One call of an ATen operator, with its arguments decoded."""

    node: fx.Node
    origin: Origin
    op: Operator
    values: dict[fx.Node, Any]  # of its arguments, at the time of the call
    expected: Any  # the type or types that PyTorch gives the result, or None if they depend on values

    def decoded(self) -> tuple[list[Any], dict[str, Any]]:
        args = _mapped(self.node.args, fx.Node, self.values.__getitem__)
        return args, {name: _mapped(item, fx.Node, self.values.__getitem__) for name, item in self.node.kwargs.items()}


@dataclass
class Interpreter:
    """It carries on past an operator that it cannot import, so that all of them can be reported at once."""

    sizes: Sizes
    kept: Kept
    within: Origin | None = None  # the operator whose decomposition is being imported
    refused: list[tuple[Origin, str]] = field(default_factory=list)
    foreign: list[Origin] = field(default_factory=list)
    _values: dict[fx.Node, Any] = field(default_factory=dict)
    _writes: bool = False  # whether any call works in place, without which it does not matter what shares memory

    def run(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        self._writes |= any(map(writes.is_write, all_calls(module)))
        remaining = iter(inputs)
        for node in module.graph.nodes:
            if node.op == "placeholder":
                self._values[node] = next(remaining)
            elif node.op == "get_attr":
                attribute = operator.attrgetter(node.target)(module)
                is_tensor = isinstance(attribute, torch.Tensor)
                self._values[node] = MutableTensor(build.constant(to_numpy(attribute))) if is_tensor else attribute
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
                "Call model.eval() before compiling or exporting it, or after PT2E, move_exported_model_to_eval(model)"
            ) from None
        except (UnsupportedError, GraphError, InputError) as error:
            self.refused.append((origin, str(error)))
        example = node.meta.get("val")
        with suppress(UnsupportedError):
            if isinstance(example, torch.Tensor | list | tuple):
                return _mapped(
                    example, torch.Tensor, lambda fake: MutableTensor(build.placeholder("", self.sizes.type(fake)))
                )
        return _UNKNOWN

    def _evaluate(self, node: fx.Node, origin: Origin) -> Any:
        example, args = node.meta.get("val"), self._looked_up(node.args)
        if node.target is operator.getitem:
            return args[0][args[1]]
        if isinstance(node.target, type) and issubclass(node.target, tuple):  # a decomposition's named results
            return args
        if isinstance(example, items.SYMBOLIC):
            return self._number(node, args, example)
        if isinstance(example, int | float):
            return example
        if isinstance(node.target, torch._ops.OpOverload):
            op = describe(node.target)
            return None if op.ignored else self._call(node, origin, with_complex_importer(node, op), args)
        if origin.operator in flow.CONTROL_FLOW:
            return flow.import_flow(origin.operator, self._run_body, args, example)
        if origin.operator not in _MODE_BLOCKS:
            raise UnsupportedError("of the higher-order operators, only cond, while_loop, scan and map are supported")
        if origin.operator == "wrap_with_autocast" and args[2]:
            raise UnsupportedError("autocast is not supported: convert the model's dtype instead")
        block, *inputs = args[_MODE_BLOCKS[origin.operator] :]
        return self.run(block, inputs)

    def _number(self, node: fx.Node, args: list[Any], example: Any) -> Any:
        if node.target in items.READS:
            item = Item.of(args[0].read(), example)
            self.sizes.note_item(example, item.node)
            return item
        if _is_only_asserted(node):
            return None
        if isinstance(example, torch.SymBool) or any(isinstance(it, Item) for it in pytree.tree_leaves(args)):
            return items.computed(node.target, args, example)
        if isinstance(example, torch.SymInt):
            return self.sizes.dim(example.node.expr)
        return MutableTensor(self.sizes.number(example.node.expr))

    def _run_body(self, block: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        counts, refused = len(self.sizes.counts), len(self.refused)
        results = self.run(block, inputs)
        if len(self.refused) > refused:
            raise UnsupportedError("it holds the operators above")
        if len(self.sizes.counts) > counts:
            raise UnsupportedError("a size inside it depends on values: work that size out before it, or use a mask")
        return results

    def _argument(self, node: fx.Node, op: Operator, source: fx.Node) -> Any:
        value = self._values[source]
        if not isinstance(value, Item):
            return _read(value)
        if op.target in items.INDEXING or not items.is_size(node.target, node, source):
            return value.node
        if not isinstance(value.example, torch.SymInt):
            raise UnsupportedError(_LATE_SETTING)
        return self.sizes.dim(value.example.node.expr)

    def _call(self, node: fx.Node, origin: Origin, op: Operator, args: list[Any]) -> Any:
        example = node.meta.get("val")
        values = {source: self._argument(node, op, source) for source in node.all_input_nodes}
        if op.target in items.INDEXING and any(isinstance(it, Item) for it in args):
            op = replace(op, importer=Importer(partial(items.INDEXING[op.target], self.sizes, example), False, True))
        fakes = [it for it in (example if isinstance(example, list | tuple) else [example]) if torch.is_tensor(it)]
        is_open = not all(map(self.sizes.are_known, fakes))
        call = _Call(node, origin, op, values, None if is_open else _mapped(example, torch.Tensor, self.sizes.type))
        try:
            result = self._result(call)
        except TypeError:  # an importer that wants a Python number is given a node
            if not any(isinstance(self._values[source], Item) for source in values):
                raise
            raise UnsupportedError(_LATE_SETTING) from None
        for fake, part in zip(fakes, result if isinstance(result, list) else [result], strict=True) if is_open else ():
            self.sizes.learn(fake, part.shape)
        if op.in_place:
            args[0].write(result)
            return args[0]
        return self._tensors(call, result)

    def _tensors(self, call: _Call, result: Any) -> Any:
        """The results, each tied to the argument whose memory it may share."""
        parts = result if isinstance(result, list) else [result]
        bases = cache(partial(writes.shared_arguments, call.node, call.op.target))
        if call.op.may_alias:  # Most views are never written, so PyTorch is asked only when one is.
            sources = [call.node.args[0]] * len(parts)
        elif self._writes and _may_hide_a_view(call, parts):
            sources = bases()
        else:
            return _mapped(result, Node, MutableTensor)

        def tensor(index: int) -> Any:
            if not isinstance(base := self._values.get(source := sources[index]), MutableTensor):
                return _mapped(parts[index], Node, MutableTensor)
            derive = partial(self._derived, call, source, index)
            return MutableTensor(
                parts[index], Alias(base, call.values[source], derive, lambda: bases()[index] is source)
            )

        return list(map(tensor, range(len(parts)))) if isinstance(result, list) else tensor(0)

    def _derived(self, call: _Call, source: fx.Node, index: int, whole: Node) -> Node:
        """One of the call's results, for another value of one argument."""
        again = call._replace(values=call.values | {source: whole})
        result = self._result(again)
        derived: Node = result[index] if isinstance(result, list) else result
        return derived

    def _result(self, call: _Call) -> Any:
        return _conformed(self._cut(self._import(call), call.node.meta.get("val")), call.expected)

    def _cut(self, result: Any, example: Any) -> Any:
        """The result, with each padded tensor cut to its count."""
        if isinstance(result, list | tuple):
            return list(map(self._cut, result, example))
        if not isinstance(result, Counted):
            return result
        size = self.sizes.counted(example.shape[result.axis], result.count, result.padded.shape[result.axis])
        return build.cast(build.slice_axis(result.padded, result.axis, 0, size), dense_dtype(example))

    def _import(self, call: _Call) -> Any:
        op, (args, kwargs) = call.op, call.decoded()
        if "as_strided" in str(op.target) and not _is_dense(call.node.args[0].meta["val"]):
            raise UnsupportedError("it depends on how its argument lies in memory: pass it a contiguous clone()")
        if (suits := self.kept.get(str(op.target))) and call.expected is not None:
            with suppress(UnsupportedError):  # it takes a dynamic size
                if suits(whole := fallback.foreign(op.target, args, kwargs, call.expected)):
                    return whole
        if op.importer and not (op.importer.takes_result and call.expected is None):
            with suppress(Declined):
                return op.importer(args, kwargs, call.expected)
        if op.random:
            raise UnsupportedError("it draws random numbers. If the model is in training mode, call model.eval()")
        if op.mutates:
            raise UnsupportedError("it writes into its arguments")
        if not has_complex(call.node) and (constants := fallback.fold(op.target, args, kwargs)) is not None:
            return constants
        if call.expected is None:
            raise UnsupportedError(DATA_DEPENDENT)
        if decomposition := fallback.decompose(call.node, op.target):
            module, sources = decomposition
            trial = Interpreter(self.sizes, self.kept, call.origin)
            result = trial.run(module, _mapped([call.values[source] for source in sources], Node, MutableTensor))
            # A stock kernel for the whole is better than one for a part, where there can be one.
            if not trial.refused and (not trial.foreign or fallback.is_composite(op.target)):
                self.foreign += trial.foreign
                return _read(result)
        if has_complex(call.node):
            raise UnsupportedError("it has no form for complex tensors: compute with their .real and .imag")
        result = fallback.foreign(op.target, args, kwargs, call.expected)
        self.foreign.append(call.origin)
        return result


def _mapped(value: Any, kind: type, function: Any) -> Any:
    """`value` with `function` applied to each instance of `kind` in it. Sequences become lists."""
    if isinstance(value, list | tuple):
        return [_mapped(item, kind, function) for item in value]
    return function(value) if isinstance(value, kind) else value


def _read(value: Any) -> Any:
    return _mapped(value, MutableTensor, MutableTensor.read)


@cache
def _name(target: Any) -> str:
    return str(target) if isinstance(target, torch._ops.OpOverload) else getattr(target, "__name__", str(target))


def _is_only_asserted(node: fx.Node) -> bool:
    """The importer proves such conditions, or generated code checks them as it indexes."""
    return all(
        _is_only_asserted(user)
        if isinstance(user.meta.get("val"), items.SYMBOLIC)
        else isinstance(user.target, torch._ops.OpOverload) and describe(user.target).ignored
        for user in node.users
    )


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


def _may_hide_a_view(call: _Call, results: list[Any]) -> bool:
    """An operator that is made of others, such as `einsum`, may return a view though its schema does not say so."""
    target, arguments = call.op.target, list(call.values.values())
    if call.expected is None or not (fallback.is_composite(target) or "unsafe" in str(target)):
        return False
    return any(isinstance(node, Node) and (isinstance(node.op, _VIEW_OPS) or node in arguments) for node in results)
