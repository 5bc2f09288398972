"""Tracing takes every dynamic size to be at least 2, and leaves no guard where that decided something.

It decides the model's own branches, and what `squeeze` removes. So the graph is tried at the sizes where it is false.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from lowtide.errors import UnsupportedError
from lowtide.frontend import conditions, trials
from lowtide.frontend.blocks import calls_of
from lowtide.frontend.conditions import Point, parse, source
from lowtide.frontend.origins import origin_of, source_line
from lowtide.frontend.program import labelled_inputs, traced_arguments
from lowtide.frontend.snapshots import has_values, preserved
from lowtide.frontend.symbols import LARGER_MINIMUM, declare_symbols, is_zero_in_bounds
from lowtide.frontend.writes import held_tensors, large_weights

_GAINS = (1, -8)  # both signs, and values that a clamp would limit
_DECISIONS = (
    (torch.SymBool, "__bool__"), (torch.SymBool, "__int__"), (torch.SymInt, "__bool__"), (torch.SymFloat, "__bool__"),
)  # fmt: skip
_aten = torch.ops.aten
_SQUEEZES = [
    getattr(packet, overload)
    for packet in (_aten.squeeze, _aten.squeeze_, _aten.squeeze_copy)
    for overload in ("default", "dim", "dims")
]


@contextmanager
def recording_branches() -> Iterator[dict[str, str]]:
    """Each condition on sizes that code outside PyTorch relies on, as Python, with the line that asked about it."""
    asked: list[tuple[Any, bool, str]] = []
    assumed: dict[str, str] = {}
    originals = {(kind, name): getattr(kind, name) for kind, name in _DECISIONS}

    def recorded(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def decide(value: Any) -> Any:
            answer, caller = original(value), sys._getframe(1)
            if caller.f_globals.get("__name__", "").partition(".")[0] != "torch":
                asked.append((value, bool(answer), source_line([(caller.f_code.co_filename, caller.f_lineno)])))
            return answer

        return decide

    try:
        for (kind, name), original in originals.items():
            setattr(kind, name, recorded(original))
        yield assumed
    finally:
        for (kind, name), original in originals.items():
            setattr(kind, name, original)
    for value, answer, line in asked:  # only now, since tracing merges symbols as it goes
        truth = source(value) if isinstance(value, torch.SymBool) else f"{source(value)} != 0"
        assumed.setdefault(truth if answer else f"not ({truth})", f"the branch at {line}")


def check_small_sizes(exported: ExportedProgram, model: torch.nn.Module | None, assumed: dict[str, str]) -> None:
    """Without the model its branches are unknown, and the exported graph stands in for it."""
    assumed = dict(_squeezes(exported)) | assumed
    stored = held_tensors(exported).values()
    if not assumed or not all(map(has_values, stored)):
        return
    symbols = declare_symbols(exported, labelled_inputs(exported))
    doubts = {
        tuple(point.items()): (condition, cause)
        for condition, cause in ((parse(text), cause) for text, cause in assumed.items())
        if symbols.cover(condition)
        for point in conditions.small_failures(condition, symbols.allowed)
    }
    may_be_zero = [it for it in symbols.dims if model is not None and is_zero_in_bounds(exported, it)]
    if not doubts and not may_be_zero:
        return
    compiled, reference = _graph_function(exported, keeps_axes=True), model
    if reference is None:
        reference = _graph_function(exported, keeps_axes=False)
    with nullcontext(lambda: None) if model is None else preserved(model, large_weights(exported)) as reset:

        def agree_at(point: Point) -> bool:
            example = _arguments(exported, point)
            tried = (example, *(trials.varied(example, gain) for gain in _GAINS))
            return all(_matches(compiled, reference, arguments, reset) for arguments in tried)

        for symbol in may_be_zero:  # a test for 0 is taken to be false even before it is recorded
            if not agree_at(conditions.typical(symbols.allowed) | {symbol.name: 0}):
                bounds = exported.range_constraints[symbol]
                exported.range_constraints[symbol] = type(bounds)(1, bounds.upper)
        for point, (condition, cause) in doubts.items():
            if not agree_at(dict(point)):
                raise UnsupportedError(
                    f"{cause} was traced for {symbols.spell(condition)}, and the model gives another result where "
                    f"{symbols.locate(condition, dict(point))}. {LARGER_MINIMUM}"
                )


def _matches(compiled: Any, reference: Any, arguments: Any, reset: Callable[[], None]) -> bool:
    try:
        expected = trials.run(reference, *arguments)
    except Exception:  # The model rejects these arguments, so it has no result to differ from.
        return True
    finally:
        reset()
    try:
        return trials.agree(expected, trials.run(compiled, *arguments))
    except (RuntimeError, IndexError, ValueError):
        return False


def _squeezed_axes(call: fx.Node) -> dict[int, Any]:
    """The size of each axis that the call would remove if that size were 1."""
    shape = call.args[0].meta["val"].shape
    axes = pytree.tree_leaves(call.args[1:]) if len(call.args) > 1 else range(len(shape))
    return {axis: shape[axis] for axis in axes if shape}


def _squeezes(exported: ExportedProgram) -> Iterator[tuple[str, str]]:
    for call in calls_of(exported.graph_module, *_SQUEEZES):
        for size in _squeezed_axes(call).values():
            if not isinstance(size, int):
                yield f"{source(size)} != 1", str(origin_of(call, str(call.target)))


def _graph_function(exported: ExportedProgram, keeps_axes: bool) -> Callable[..., Any]:
    """The graph without its assertions. With `keeps_axes` no dynamic axis is squeezed, as in a compiled program."""
    module = copy.deepcopy(exported.graph_module)
    for call in list(calls_of(module, _aten._assert_scalar.default, _aten._assert_tensor_metadata.default)):
        call.graph.erase_node(call)
    for call in list(calls_of(module, *_SQUEEZES)) if keeps_axes else ():
        ones = [axis for axis, size in _squeezed_axes(call).items() if source(size) == source(1)]
        call.target, call.args = call.target.overloadpacket.dims, (call.args[0], ones)
    for block in module.modules():
        if isinstance(block, fx.GraphModule):
            block.recompile()
    stored, signature, safe = held_tensors(exported), exported.graph_signature, set(map(id, large_weights(exported)))

    def function(*args: Any, **kwargs: Any) -> list[Any]:
        given = iter(pytree.tree_leaves((args, kwargs)))
        copies = {id(it): it if id(it) in safe else it.detach().clone() for it in stored.values()}
        inputs = [
            next(given) if spec.kind == InputKind.USER_INPUT else copies[id(stored[spec.target])]
            for spec in signature.input_specs
        ]
        results = zip(signature.output_specs, module(*inputs), strict=True)
        return [result for spec, result in results if spec.kind == OutputKind.USER_OUTPUT]

    return function


def _arguments(exported: ExportedProgram, point: Point) -> Any:
    """The example, cut or repeated to these sizes. A program that was saved without one gets zeros."""

    def resized(traced: Any, example: Any) -> Any:
        if not isinstance(traced, torch.Tensor):
            return traced
        shape = [int(conditions.evaluate(parse(source(size)), point)) for size in traced.shape]
        if not has_values(example) or example.numel() == 0:
            return torch.zeros(shape, dtype=traced.dtype)
        for axis, size in enumerate(shape):
            example = example.detach().index_select(axis, torch.arange(size) % example.shape[axis])
        return example

    traced, examples = traced_arguments(exported), pytree.tree_leaves(exported.example_inputs)
    examples = examples if len(examples) == len(traced) else [None] * len(traced)
    return pytree.tree_unflatten(list(map(resized, traced, examples)), exported.call_spec.in_spec)
