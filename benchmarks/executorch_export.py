"""ExecuTorch's own compiler, as its documentation uses it: from an `ExportedProgram` to the bytes of a `.pte`."""

from __future__ import annotations

import contextlib
import io
import logging
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)


def _backend(target: str, intermediates: str | None = None) -> tuple[Any, Any]:
    """The partitioner and the int8 quantizer."""
    if target == "xnnpack":
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
        from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack

        config = xnnpack.get_symmetric_quantization_config(is_per_channel=True)
        return XnnpackPartitioner(), xnnpack.XNNPACKQuantizer().set_global(config)
    if target == "tosa":
        from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
        from executorch.backends.arm.tosa.partitioner import TOSAPartitioner

        return TOSAPartitioner(TosaCompileSpec("TOSA-1.0+FP")), None
    from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
    from executorch.backends.arm.quantizer import EthosUQuantizer, get_symmetric_quantization_config

    spec = EthosUCompileSpec(target).dump_intermediate_artifacts_to(intermediates)
    return EthosUPartitioner(spec), EthosUQuantizer(spec).set_global(get_symmetric_quantization_config())


def _quantized(exported: Any, quantizer: Any, calibration: Iterable[tuple[Any, ...]]) -> Any:
    import executorch.kernels.quantized  # noqa: F401
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    observed = prepare_pt2e(exported.module(check_guards=False), quantizer)
    with torch.no_grad():
        for inputs in calibration:
            observed(*map(torch.as_tensor, inputs))
    return torch.export.export(convert_pt2e(observed), exported.example_inputs[0])


def quantize_with_executorch(exported: Any, calibration: Iterable[tuple[Any, ...]], target: str = "xnnpack") -> Any:
    """The int8 `ExportedProgram` that its compiler starts from."""
    with _quiet():
        return _quantized(exported, _backend(target)[1], calibration)


def export_with_executorch(
    exported: Any,
    target: str = "xnnpack",
    calibration: Iterable[tuple[Any, ...]] | None = None,
    intermediates: str | None = None,
) -> bytes:
    """In float, or in int8 if there is calibration data. Vela's files are kept in the folder `intermediates`."""
    with _quiet():
        from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower

        partitioner, quantizer = _backend(target, intermediates)
        if calibration is not None:
            exported = _quantized(exported, quantizer, calibration)
        config = EdgeCompileConfig(_check_ir_validity=False)
        edge = to_edge_transform_and_lower(exported, partitioner=[partitioner], compile_config=config)
        return bytes(edge.to_executorch().buffer)
