"""Arm's pipelines: lists of tester stages, which a test may edit by their ids before it runs them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic, Self, TypeAlias, TypeVar

from lowtide.errors import HarnessError
from lowtide.testing.executorch import common
from lowtide.testing.executorch.arguments import refuse_unknown
from lowtide.testing.executorch.common import CompileSpec
from lowtide.testing.executorch.quantizers import PLAIN, QuantizationConfig, Quantize
from lowtide.testing.executorch.testers import ArmTester
from lowtide.testing.operators import DELEGATE_CALL

Inputs = TypeVar("Inputs")
Names: TypeAlias = str | Sequence[str] | None

_QUANTIZATION = "torch.ops.quantized_decomposed"


@dataclass
class _Stage:
    id: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _Pipeline(Generic[Inputs]):
    """Checks that `aten_ops` are exported, and that one delegate takes all of `exir_ops`."""

    def __init__(
        self,
        module: Any,
        test_data: Inputs,
        spec: CompileSpec,
        aten_ops: Names,
        exir_ops: Names,
        lower_at_once: bool = True,
        dynamic_shapes: Any = None,
    ) -> None:
        self.test_data = test_data
        self.tester = tester = ArmTester(module, test_data, spec, dynamic_shapes=dynamic_shapes)
        self._stages: list[_Stage] = []
        self.add_stage(tester.export).add_stage(tester.check, aten_ops or [], suffix="aten")
        if lower_at_once:
            self.add_stage(tester.to_edge_transform_and_lower)
        else:
            self.add_stage(tester.to_edge).add_stage(tester.check, exir_ops or [], suffix="exir")
            self.add_stage(tester.partition)
        self.add_stage(tester.check_not, exir_ops or [], suffix="exir")
        self.add_stage(tester.check_count, {DELEGATE_CALL: 1}, suffix="exir").add_stage(tester.to_executorch)

    def add_stage(self, func: Callable[..., Any], *args: Any, pos: int = -1, suffix: str = "", **kwargs: Any) -> Self:
        """The stage's id is its function's name, with `.suffix` or, when it is not the first, its number."""
        earlier = sum(stage.id.partition(".")[0] == func.__name__ for stage in self._stages)
        stage = _Stage(f"{func.__name__}.{suffix or earlier}".removesuffix(".0"), func, args, kwargs)
        self._stages.insert(pos if pos >= 0 else len(self._stages) + pos + 1, stage)
        return self

    def add_stage_after(self, stage_id: str, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Self:
        return self.add_stage(func, *args, pos=self.find_pos(stage_id) + 1, **kwargs)

    def has_stage(self, stage_id: str) -> bool:
        return any(stage.id == stage_id for stage in self._stages)

    def find_pos(self, stage_id: str) -> int:
        ids = [stage.id for stage in self._stages]
        if stage_id not in ids:
            raise HarnessError(f"the pipeline has no stage {stage_id!r}: it has {', '.join(ids)}")
        return ids.index(stage_id)

    def pop_stage(self, identifier: int | str) -> _Stage:
        return self._stages.pop(identifier if isinstance(identifier, int) else self.find_pos(identifier))

    def change_args(self, stage_id: str, *args: Any, **kwargs: Any) -> Self:
        stage = self._stages[self.find_pos(stage_id)]
        stage.args, stage.kwargs = args, kwargs
        return self

    def run(self) -> None:
        for stage in self._stages:
            stage.function(*stage.args, **stage.kwargs)

    def _quantize(self, symmetric: bool = False, per_channel: bool = True) -> None:
        options = replace(PLAIN, per_channel=per_channel, symmetric=symmetric)
        self.quantizer = Quantize(quantization_config=QuantizationConfig(options=options))
        self.add_stage(self.tester.quantize, self.quantizer, pos=0)
        self._stages.insert(1, _Stage("check.quant_nodes", self._check_quantized, (), {}))
        lowering = "partition" if self.has_stage("partition") else "to_edge_transform_and_lower"
        self.add_stage_after(lowering, self.tester.check_not, [_QUANTIZATION], suffix="quant_nodes")

    def _check_quantized(self) -> None:
        if any(node.type.is_float for node in self.tester.graph.inputs):
            self.tester.check([_QUANTIZATION])

    def _compare(self, wanted: bool, atol: float | None, rtol: float | None, qtol: float) -> None:
        if wanted:
            self.add_stage(self.tester.serialize)
            self.add_stage(self.tester.run_method_and_compare_outputs, atol=atol, rtol=rtol, qtol=qtol)


def _tosa(version: str | None, profile: str, extensions: Sequence[str] | None) -> str:
    return "+".join([f"TOSA-{version or '1.0'}", profile, *(extensions or ())])


class TosaPipelineFP(_Pipeline[Inputs]):
    def __init__(
        self,
        module: Any,
        test_data: Inputs,
        aten_op: Names,
        exir_op: Names = None,
        run_on_tosa_ref_model: bool = True,
        use_to_edge_transform_and_lower: bool = True,
        custom_path: str | None = None,
        *,
        atol: float | None = None,
        rtol: float | None = None,
        qtol: float = 0,
        dynamic_shapes: Any = None,
        tosa_version: str | None = "1.0",
        tosa_extensions: Sequence[str] | None = None,
        **options: Any,
    ) -> None:
        refuse_unknown(options)
        spec = common.get_tosa_compile_spec(_tosa(tosa_version, "FP", tosa_extensions), custom_path)
        super().__init__(module, test_data, spec, aten_op, exir_op, use_to_edge_transform_and_lower, dynamic_shapes)
        self.add_stage_after("export", self.tester.check_not, [_QUANTIZATION], suffix="quant_nodes")
        self._compare(run_on_tosa_ref_model, atol, rtol, qtol)


class TosaPipelineINT(_Pipeline[Inputs]):
    def __init__(
        self,
        module: Any,
        test_data: Inputs,
        aten_op: Names,
        exir_op: Names = None,
        run_on_tosa_ref_model: bool = True,
        symmetric_io_quantization: bool = False,
        per_channel_quantization: bool = True,
        use_to_edge_transform_and_lower: bool = True,
        custom_path: str | None = None,
        *,
        atol: float | None = None,
        rtol: float | None = None,
        qtol: float = 1,
        frobenius_threshold: float | None = None,
        cosine_threshold: float | None = None,
        dynamic_shapes: Any = None,
        tosa_version: str | None = "1.0",
        tosa_extensions: Sequence[str] | None = None,
        **options: Any,
    ) -> None:
        refuse_unknown(options)
        spec = common.get_tosa_compile_spec(_tosa(tosa_version, "INT", tosa_extensions), custom_path)
        super().__init__(module, test_data, spec, aten_op, exir_op, use_to_edge_transform_and_lower, dynamic_shapes)
        self._quantize(symmetric_io_quantization, per_channel_quantization)
        self._compare(run_on_tosa_ref_model, atol, rtol, qtol)
        if frobenius_threshold is not None or cosine_threshold is not None:
            self.add_stage(self.tester.check_similarity, frobenius_threshold, cosine_threshold)


class _EthosUPipeline(_Pipeline[Inputs]):
    """Compiles through Vela. The command stream runs on Lowtide's simulator, in place of Arm's."""

    get_spec: ClassVar[Any]

    def __init__(
        self,
        module: Any,
        test_data: Inputs,
        aten_ops: Names,
        exir_ops: Names = None,
        run_on_fvp: bool = True,
        symmetric_io_quantization: bool = False,
        per_channel_quantization: bool = True,
        a16w8_quantization: bool = False,
        use_to_edge_transform_and_lower: bool = True,
        custom_path: str | None = None,
        *,
        atol: float | None = None,
        rtol: float | None = None,
        qtol: float = 1,
        **options: Any,
    ) -> None:
        refuse_unknown(options)
        spec = type(self).get_spec(custom_path=custom_path)
        spec = replace(spec, precision="a16w8" if a16w8_quantization else "int8")
        super().__init__(module, test_data, spec, aten_ops, exir_ops, use_to_edge_transform_and_lower)
        self._quantize(symmetric_io_quantization, per_channel_quantization)
        self._compare(run_on_fvp, atol, rtol, qtol)


class EthosU55PipelineINT(_EthosUPipeline[Inputs]):
    get_spec = common.get_u55_compile_spec


class EthosU65PipelineINT(_EthosUPipeline[Inputs]):
    get_spec = common.get_u65_compile_spec


class EthosU85PipelineINT(_EthosUPipeline[Inputs]):
    get_spec = common.get_u85_compile_spec


class VgfPipeline(_Pipeline[Inputs]):
    def __init__(
        self,
        module: Any,
        test_data: Inputs,
        aten_op: Names,
        exir_op: Names = None,
        run_on_vulkan_runtime: bool = True,
        vgf_compiler_flags: str | None = "",
        quantize: bool = True,
        symmetric_io_quantization: bool = False,
        per_channel_quantization: bool = True,
        use_to_edge_transform_and_lower: bool = True,
        custom_path: str | None = None,
        *,
        atol: float | None = None,
        rtol: float | None = None,
        qtol: float = 1,
        dynamic_shapes: Any = None,
        tosa_version: str | None = None,
        tosa_extensions: Sequence[str] | None = None,
        tosa_spec: Any = None,
        n_expected_delegates: int = 1,
        **options: Any,
    ) -> None:
        refuse_unknown(options)
        tosa_spec = tosa_spec or "+".join([tosa_version or "TOSA-1.0+FP+INT", *(tosa_extensions or ())])
        spec = common.get_vgf_compile_spec(tosa_spec, vgf_compiler_flags, custom_path)
        super().__init__(module, test_data, spec, aten_op, exir_op, use_to_edge_transform_and_lower, dynamic_shapes)
        self.change_args("check_count.exir", {DELEGATE_CALL: n_expected_delegates})
        if quantize:
            self._quantize(symmetric_io_quantization, per_channel_quantization)
        self._compare(run_on_vulkan_runtime, atol, rtol, qtol)


class OpNotSupportedPipeline(_Pipeline[Inputs]):
    """Checks what stays outside the delegates. Lowtide refuses little, unless it is run with `--no-rewrites`."""

    def __init__(
        self,
        module: Any,
        test_data: Inputs,
        non_delegated_ops: Mapping[str, int],
        n_expected_delegates: int = 0,
        custom_path: str | None = None,
        quantize: bool = False,
        u55_subset: bool = False,
        tosa_version: str | None = "1.0",
        tosa_extensions: Sequence[str] | None = None,
        **options: Any,
    ) -> None:
        refuse_unknown(options)
        extensions = [*(tosa_extensions or ()), *(["u55"] if u55_subset else [])]
        spec = common.get_tosa_compile_spec(_tosa(tosa_version, "INT" if quantize else "FP", extensions), custom_path)
        super().__init__(module, test_data, spec, None, None)
        if quantize:
            self._quantize()
            self.pop_stage("check_not.quant_nodes")
        self.change_args("check_count.exir", {DELEGATE_CALL: n_expected_delegates, **non_delegated_ops})
        self.pop_stage("to_executorch")
