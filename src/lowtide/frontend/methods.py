"""Importing several programs as methods that share their state."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from torch.export import ExportedProgram

from lowtide.errors import UnsupportedError, naming_method
from lowtide.frontend.program import Imported, import_method
from lowtide.frontend.writes import held_tensors, likely_written
from lowtide.ir import TensorType
from lowtide.ir.graph import Kept
from lowtide.ir.signature import DEFAULT_METHOD
from lowtide.passes.state import without_idle_state


def import_program(exported: ExportedProgram, kept: Kept | None = None) -> Imported:
    """The graph's constants are read-only views of the program's weights: serialize the graph to keep them."""
    return import_methods({DEFAULT_METHOD: exported}, kept or {})[DEFAULT_METHOD]


def import_methods(
    methods: Mapping[str, ExportedProgram], kept: Kept, *, takes_empty: bool = False
) -> dict[str, Imported]:
    """A buffer that any of the methods writes is state in each that has a buffer of that name.

    With `takes_empty`, a dynamic size may be 0 wherever the model is known to allow that.
    """

    def attempt(state: set[str]) -> tuple[list[Imported], set[str]]:
        outcomes = []
        for name, exported in methods.items():
            with naming_method(name, methods):
                outcomes.append(import_method(exported, state, kept, takes_empty))
        return [imported for imported, _ in outcomes], {name for _, written in outcomes for name in written}

    guess = {name for exported in methods.values() for name in likely_written(exported)}
    imported, written = attempt(guess)
    if written != {tensor.name for method in imported for tensor in method.signature.state}:
        imported, _ = attempt(written)
    _require_one_name(methods, written)
    results = {name: Imported(*method) for name, method in zip(methods, without_idle_state(imported), strict=True)}
    for name, method in results.items():
        if not method.graph.outputs:
            with naming_method(name, methods):
                raise UnsupportedError("the model returns no tensor, and writes no state that a result depends on")
    _require_one_state(results)
    return results


def _require_one_state(methods: Mapping[str, Imported]) -> None:
    first: dict[str, tuple[str, np.ndarray]] = {}
    for name, method in methods.items():
        for tensor in method.signature.state:
            other, theirs = first.setdefault(tensor.name, (name, tensor.initial))
            types = [TensorType(values.shape, values.dtype) for values in (theirs, tensor.initial)]
            if types[0] != types[1] or (other != name and theirs.tobytes() != tensor.initial.tobytes()):
                problem = "other values" if types[0] == types[1] else "the types {} and {}".format(*types)
                raise UnsupportedError(
                    f"methods share state by the buffer's name, and {other!r} and {name!r} give {tensor.name!r} "
                    f"{problem}. Make them equal, or rename one"
                )


def _require_one_name(methods: Mapping[str, ExportedProgram], written: set[str]) -> None:
    """Otherwise a method would miss the writes that it sees in PyTorch."""
    first: dict[int, tuple[str, str]] = {}
    for method, exported in methods.items():
        held = held_tensors(exported)
        names = {id(held[name]): name for name in reversed([*exported.graph_signature.buffers, *held])}
        for tensor, name in names.items():
            other, theirs = first.setdefault(tensor, (method, name))
            if name != theirs and written & {name, theirs}:
                raise UnsupportedError(
                    f"methods share state by the buffer's name, and one tensor is {theirs!r} in {other!r} but {name!r} "
                    f"in {method!r}. Give it one name in both"
                )
