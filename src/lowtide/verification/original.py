"""The model that a program is compared with."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, TypeAlias

import numpy as np

from lowtide import compiler
from lowtide.datasets import Call, DataSet
from lowtide.errors import LowtideError
from lowtide.ir import TensorType, ops
from lowtide.ir.sizes import sizes_of
from lowtide.quantize.channels import Channels
from lowtide.quantize.parts import label
from lowtide.runtime.inputs import checked_inputs
from lowtide.runtime.model import Model
from lowtide.targets.base import Target
from lowtide.verification.boundary import Boundary, boundary_between
from lowtide.verification.buffers import StatefulReference
from lowtide.verification.scores import Scores
from lowtide.verification.verdicts import OutputJudge, Standard, Verdict

_LONGEST_TURN, _TURN_BYTES = 32, 1 << 25  # in calls, and in their inputs and outputs

_Result: TypeAlias = tuple[Call, list[np.ndarray], list[np.ndarray]]  # the program's outputs, then PyTorch's


class Original:
    """`original` is its graph as imported, and `pytorch` runs the model itself."""

    def __init__(self, exported: Any, target: Target | None) -> None:
        self.exported = exported
        self.original, self.signature = compiler.import_model(exported, target)
        self.reset()

    def reset(self) -> None:
        """Start from the state that the model was exported with."""
        self.pytorch = StatefulReference(self.exported, self.signature)

    @property
    def inputs(self) -> dict[str, TensorType]:
        return compiler.input_types(self.original, self.signature)

    @property
    def _state(self) -> list[np.ndarray]:
        return [tensor.initial for tensor in self.signature.state]

    def checked(self, values: Sequence[Any]) -> list[np.ndarray]:
        """Raises `InputError` unless the model takes these."""
        return checked_inputs(values, [ops.Input(*entry) for entry in self.inputs.items()])

    def boundary_with(self, program: Model, channels_last: bool) -> Boundary:
        counts = (len(program.inputs), len(program.outputs))
        if counts != (own := (len(self.signature.input_names), len(self.signature.output_names))):
            raise LowtideError(
                "the program was not compiled from this model: "
                "it has {} inputs and {} outputs, and the model has {} and {}".format(*counts, *own)
            )
        return boundary_between(self.original, [*program.inputs.values()], [*program.outputs.values()], channels_last)

    def compare(
        self, program: Model, boundary: Boundary, data: DataSet, standard: Standard, scores: Scores
    ) -> list[Verdict]:
        """Calls follow one another. A lone one is made twice if there is state, to show what the first time stored."""
        verdicts = self._judged(self._results(program, boundary, data), standard, scores)
        if self.signature.written and data.length == 1:
            later = self._judged(self._results(program, boundary, data), standard, None)
            verdicts += [replace(verdict, name=f"{verdict.name}, called again") for verdict in later]
        return verdicts

    def _results(self, program: Model, boundary: Boundary, data: DataSet) -> Iterator[_Result]:
        """Each side makes several calls in a row, since its idle threads spin for a while as the other works."""
        calls, length = iter(data), 1
        while turn := list(islice(calls, length)):
            inputs = [self.checked(call.arrays) for call in turn]
            ours = [boundary.restored(program.run(*boundary.stored(arrays))) for arrays in inputs]
            yield from zip(turn, ours, list(map(self.pytorch, inputs)), strict=True)
            length = min(_LONGEST_TURN, 1 + _TURN_BYTES // (1 + sum(it.nbytes for it in (*inputs[-1], *ours[-1]))))

    def _judged(self, results: Iterable[_Result], standard: Standard, scores: Scores | None) -> list[Verdict]:
        graph, names = self.original, self.signature.output_names
        labels = label(graph, graph.outputs[: len(names)], Channels(graph))
        judges = [OutputJudge(name, own, standard) for name, own in zip(names, labels, strict=True)]
        for call, ours, theirs in results:
            sizes = sizes_of(graph, [*call.arrays, *self._state])
            for judge, actual, expected in zip(judges, ours, theirs, strict=True):
                judge.add(str(call), actual, expected, sizes)
            if scores:
                scores.add(call, ours, theirs)
        return [judge.verdict() for judge in judges]
