"""The testers of XNNPACK's and Arm's test files."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from lowtide.errors import HarnessError
from lowtide.targets import FLOAT_PRECISIONS
from lowtide.testing import tester
from lowtide.testing.executorch.arguments import refuse, refuse_unknown
from lowtide.testing.executorch.common import CompileSpec
from lowtide.testing.executorch.quantizers import Quantize


@dataclass(frozen=True)
class Export:
    dynamic_shapes: Any = None


class _Preset(tester.Tester):
    """ExecuTorch's stages take an object that configures its own passes. Only `Quantize` and `Export` mean anything."""

    least_tolerance = 1e-3

    def quantize(self, quantize_stage: Quantize | None = None) -> Self:  # type: ignore[override]
        refuse(quantize_stage=not isinstance(quantize_stage, Quantize | None))
        stage = quantize_stage or Quantize()
        if self.precision not in FLOAT_PRECISIONS:
            self.precision = stage.config.precision or self.precision
        return super().quantize(stage.calibration_samples, stage.config.options)

    def export(self, export_stage: Export | None = None) -> Self:
        refuse(export_stage=not isinstance(export_stage, Export | None))
        if export_stage and export_stage.dynamic_shapes not in (None, self.dynamic_shapes):
            if self.stage == "quantize":
                raise HarnessError("quantize has exported the model already: give dynamic_shapes to the tester")
            self.dynamic_shapes = export_stage.dynamic_shapes
        return super().export()

    def to_edge(self, to_edge_stage: Any = None, **options: Any) -> Self:
        refuse(to_edge_stage=to_edge_stage, **options)
        return super().to_edge()

    def partition(self, partition_stage: Any = None) -> Self:
        refuse(partition_stage=partition_stage)
        return super().partition()

    def to_edge_transform_and_lower(self, to_edge_and_transform_stage: Any = None, **options: Any) -> Self:
        refuse(to_edge_and_transform_stage=to_edge_and_transform_stage, **options)
        return super().to_edge_transform_and_lower()

    def to_executorch(self, to_executorch_stage: Any = None) -> Self:
        refuse(to_executorch_stage=to_executorch_stage)
        return super().to_executorch()

    def serialize(self, serialize_stage: Any = None, **options: Any) -> Self:
        refuse(serialize_stage=serialize_stage, **options)
        return super().serialize()

    def check_node_count(self, counts: Mapping[Any, int]) -> Self:
        return self.check_count(counts)

    def run_method_and_compare_outputs(  # type: ignore[override]
        self,
        stage: Any = None,
        inputs: Any = None,
        num_runs: int = 1,
        atol: float | None = None,
        rtol: float | None = None,
        qtol: float = 1,
        **options: Any,
    ) -> Self:
        refuse(stage=stage)
        refuse_unknown(options)
        return super().run_method_and_compare_outputs(inputs=inputs, num_runs=num_runs, atol=atol, rtol=rtol, qtol=qtol)


class Tester(_Preset):
    """For XNNPACK."""

    def __init__(self, module: Any, example_inputs: Any, dynamic_shapes: Any = None, **options: Any) -> None:
        refuse(**options)
        super().__init__(module, example_inputs, "xnnpack", dynamic_shapes=dynamic_shapes)


class ArmTester(_Preset):
    def __init__(
        self,
        model: Any,
        example_inputs: Any,
        compile_spec: CompileSpec,
        tosa_ref_model_path: str | None = None,
        dynamic_shapes: Any = None,
        **options: Any,
    ) -> None:
        refuse(tosa_ref_model_path=tosa_ref_model_path, **options)
        if not isinstance(compile_spec, CompileSpec):
            raise HarnessError("compile_spec must come from one of common's get_*_compile_spec functions")
        target, precision = compile_spec.target, compile_spec.precision
        super().__init__(
            model, example_inputs, target, precision, dynamic_shapes=dynamic_shapes, **compile_spec.options
        )

    def check_similarity(self, frobenius_threshold: float | None, cosine_threshold: float | None) -> Self:
        """Against the float model: the error's norm over the result's, and the cosine between the two results."""
        for pair in zip(*self._outputs(self._examples), strict=True):
            actual, exact = (values.astype(np.float64).ravel() for values in pair)
            size, error = np.linalg.norm(exact), np.linalg.norm(actual - exact)
            if frobenius_threshold is not None and not error <= frobenius_threshold * size:
                raise AssertionError(f"the error's norm is {error:.3g}, over {frobenius_threshold} of {size:.3g}")
            if cosine_threshold is not None and not actual @ exact >= cosine_threshold * size * np.linalg.norm(actual):
                raise AssertionError(f"the cosine with the float result is below {cosine_threshold}")
        return self
