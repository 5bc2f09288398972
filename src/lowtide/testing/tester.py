"""The compiler's stages, one at a time, with assertions in between."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, Literal, Self

import numpy as np
import torch

from lowtide import compiler
from lowtide.errors import HarnessError
from lowtide.frontend import import_program
from lowtide.program import Program
from lowtide.quantize import Quantization
from lowtide.runtime.model import Model
from lowtide.runtime.reading import read_file
from lowtide.targets import FLOAT_PRECISIONS, get_target
from lowtide.targets.placement import place
from lowtide.testing import operators
from lowtide.testing.flows import Flow
from lowtide.testing.operators import DELEGATE_CALL, Operators, parse_name
from lowtide.testing.outputs import Judge, Tolerance
from lowtide.testing.session import SESSION
from lowtide.verification.reference import tensors_of
from lowtide.verification.subject import Subject

SESSION.reseed()  # for the tensors that a test file makes as it is imported

_NEXT_STAGES = {
    "the start": ("quantize", "export"),
    "quantize": ("export",),
    "export": ("to_edge", "to_edge_transform_and_lower"),
    "to_edge": ("partition",),
    "partition": ("to_executorch",),
    "to_edge_transform_and_lower": ("to_executorch",),
    "to_executorch": ("serialize", "run_method_and_compare_outputs"),
    "serialize": ("run_method_and_compare_outputs",),
}


class Tester:
    """Each stage returns the tester. A failed check raises `AssertionError`, and a misuse `HarnessError`.

    `target` is a name, `TARGET:PRECISION` or a `Flow`. The other arguments are those of `lowtide.compile`, but
    `calibration` defaults to the example inputs, and a module is put in evaluation mode while it runs.
    """

    __test__ = False
    least_tolerance = 0.0

    def __init__(
        self,
        module: Any,
        example_inputs: Any = None,
        target: str | Flow = "cpu",
        precision: str | None = None,
        *,
        calibration: Iterable[Any] | None = None,
        quantization: Quantization | None = None,
        dynamic_shapes: Any = None,
        example_kwargs: dict[str, Any] | None = None,
        rewrites: bool | None = None,
        **options: Any,
    ) -> None:
        self.target, _, named_precision = str(target).partition(":")
        if named_precision and precision not in (None, named_precision):
            raise HarnessError(f"flow {target} contradicts precision={precision!r}")
        self.precision = precision or named_precision or None
        get_target(self.target, self.precision, **options)
        self.module, self.example_inputs, self.example_kwargs = module, example_inputs, example_kwargs
        self.calibration, self.quantization, self.dynamic_shapes = calibration, quantization, dynamic_shapes
        self.rewrites = SESSION.rewrites if rewrites is None else rewrites
        self.options = options
        self.stage = "the start"
        self.seed = torch.initial_seed()
        self.exported: Any = None
        self._operators: Callable[[], Operators] | None = None
        self._program: Program | None = None

    @property
    def program(self) -> Program:
        """The compiled program, with its report."""
        if self._program is None:
            raise HarnessError(f"there is no program after {self.stage}: call to_executorch first")
        return self._program

    def quantize(self, calibration: Iterable[Any] | None = None, quantization: Quantization | None = None) -> Self:
        """To int8, unless the tester has a precision. With a quantized flow, `export` does this by itself."""
        with self._entering("quantize"):
            if self.precision in FLOAT_PRECISIONS:
                raise HarnessError(f"this tester's precision is {self.precision}, so it cannot quantize")
            self.precision = self.precision or "int8"
            self.calibration = self.calibration if calibration is None else calibration
            self.quantization = quantization or self.quantization
            self._import()
        return self

    def export(self) -> Self:
        is_imported = self.stage == "quantize"
        with self._entering("export"):
            if not is_imported:
                self._import()
        return self

    def to_edge(self) -> Self:
        """From here on, a call counts only if Lowtide's graph has an operation for it."""

        def imported() -> Operators:
            # Before simplifying, as ExecuTorch's edge graph is from before its backends fuse anything.
            labels = {node.origin.label for node in import_program(self.exported).graph.operations}
            calls = operators.model_calls(self.exported, labels)
            return Operators(operators.as_edge(calls) + self._added_quantization())

        with self._entering("to_edge"):
            self._operators = cache(imported)
        return self

    def partition(self) -> Self:
        with self._entering("partition"):
            self._place()
        return self

    def to_edge_transform_and_lower(self) -> Self:
        with self._entering("to_edge_transform_and_lower"):
            self._place()
        return self

    def to_executorch(self) -> Self:
        with self._entering("to_executorch"):
            self._emitted = compiler.emit(
                self.placement, self._subject.signature, self._subject.precision, self._subject.accuracy
            )
            self._program = compiler.serialize(self._emitted)
            self._model: Model = self._program
        return self

    def serialize(self) -> Self:
        """From here on, the program is run from the bytes of its file."""
        with self._entering("serialize"):
            self._model = Model(read_file(self.program.to_bytes()))
        return self

    def check(self, names: Any) -> Self:
        """Each of these operators is in the current graph, outside any delegate."""
        return self._check(dict.fromkeys(_listed(names), "at least 1"), lambda count, _: count > 0)

    def check_not(self, names: Any) -> Self:
        return self.check_count(dict.fromkeys(_listed(names), 0))

    def check_count(self, counts: Mapping[Any, int]) -> Self:
        return self._check(counts, lambda count, wanted: count == wanted)

    def run_method_and_compare_outputs(
        self,
        *,
        inputs: Any = None,
        num_runs: int = 1,
        atol: float | None = None,
        rtol: float | None = None,
        qtol: float | None = None,
        reference: Literal["quantized", "float"] = "quantized",
    ) -> Self:
        """Run on `inputs`, or the example inputs. Each further run shuffles their elements, and keeps any state.

        A float program is compared with PyTorch. A quantized one is compared with the exact result of its quantized
        graph, and that graph in turn with PyTorch; with `reference="float"`, it is compared with PyTorch directly.
        """
        self._require("run_method_and_compare_outputs")
        if num_runs < 1:
            raise HarnessError(f"num_runs is {num_runs}, so nothing would run")
        if reference not in ("quantized", "float"):
            raise HarnessError(f"reference is {reference!r}: choose 'quantized' or 'float'")
        arrays = self._subject.checked(self._examples if inputs is None else tensors_of(inputs))
        judge = Judge(self._subject, Tolerance(atol, rtol, qtol, self.least_tolerance), reference)
        random = np.random.default_rng(self.seed)
        self._model.reset()
        self._subject.reset()
        for run in range(num_runs):
            is_calibration = self.calibration is None and all(map(np.array_equal, arrays, self._examples))
            if problems := list(judge.problems(arrays, *self._outputs(arrays), is_calibration=is_calibration)):
                session = "" if SESSION.seed is None else f", from --lowtide-seed {SESSION.seed}"
                heading = f"{self.target}:{self.precision} is wrong on run {run + 1} (seed {self.seed}{session})"
                raise AssertionError("\n".join([heading, *problems, self.program.report.summary()]))
            arrays = [random.permutation(array.ravel()).reshape(array.shape) for array in arrays]
        return self

    def _require(self, stage: str) -> None:
        if stage not in _NEXT_STAGES[self.stage]:
            raise HarnessError(f"{stage} cannot follow {self.stage}: call {' or '.join(_NEXT_STAGES[self.stage])}")

    @contextmanager
    def _entering(self, stage: str) -> Iterator[None]:
        self._require(stage)
        yield
        self.stage = stage

    @contextmanager
    def _evaluating(self) -> Iterator[Any]:
        """The module, if the model is one. Its own `train` is passed over, since an exported module's raises."""
        is_module = isinstance(self.module, torch.nn.Module)
        training = [module for module in self.module.modules() if module.training] if is_module else []
        try:
            for module in training:
                module.training = False
            yield self.module if is_module else None
        finally:
            for module in training:
                module.training = True

    def _import(self) -> None:
        with self._evaluating():
            model = self.exported or self.module
            self.exported = compiler.export(model, self.example_inputs, self.dynamic_shapes, self.example_kwargs)
        self._subject = subject = Subject(self.exported, self.target, self.precision, self.options)
        given = (self.example_inputs, self.example_kwargs)
        self._examples = tensors_of(given) or tensors_of(self.exported.example_inputs)
        self.precision = subject.precision
        lacks_calibration = subject.quantizes and self.calibration is None
        subject.quantize([self._examples] if lacks_calibration else self.calibration, self.quantization)
        if subject.accuracy:
            subject.accuracy.require_usable()
        self.graph = subject.graph
        calls = operators.as_exported(operators.model_calls(self.exported))
        self._operators = lambda: Operators(calls + self._added_quantization())

    def _added_quantization(self) -> Counter[str]:
        return operators.quantization_calls(self.graph.nodes if self._subject.quantizes else ())

    def _place(self) -> None:
        self.placement = placement = place(self.graph, self._subject.target, self.rewrites)
        on_host = [node for part in placement.partitions if not part.delegated for node in part.members]
        boundary = [node for node in on_host if self._subject.target.emit and node not in placement.fallbacks]
        left = set(on_host).difference(boundary)
        calls = operators.model_calls(self.exported, {node.origin.label for node in left})
        delegates = Counter(DELEGATE_CALL for part in placement.partitions if part.delegated)
        self._operators = cache(
            lambda: Operators(
                delegates + (operators.as_edge(calls) | operators.conversion_calls(left)),
                operators.conversion_calls(boundary),
            )
        )

    def _check(self, wanted: Mapping[Any, Any], holds: Callable[[int, Any], bool]) -> Self:
        names = {name: parse_name(name) for name in wanted}
        if self._operators is None:
            raise HarnessError("there is no graph to check yet: call export first")
        present = self._operators()
        counts = {name: present.count(parsed) for name, parsed in names.items()}
        wrong = [f"  {name}: {n}, expected {wanted[name]}" for name, n in counts.items() if not holds(n, wanted[name])]
        if wrong:
            fallbacks = self.placement.fallbacks if hasattr(self, "placement") else {}
            reasons = dict.fromkeys(f"{node.origin} is not delegated: {why}" for node, why in fallbacks.items())
            raise AssertionError("\n".join([f"after {self.stage}, the graph has {present}", *wrong, *reasons]))
        return self

    def _outputs(self, arrays: Sequence[np.ndarray]) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """The program's, and PyTorch's."""
        with self._evaluating() as module:
            return self._subject.run(self._model.run, arrays), self._subject.pytorch(arrays, module)


def _listed(names: Any) -> list[Any]:
    return list(names) if isinstance(names, list | tuple | set | frozenset) else [names]
