"""From a stage to its kernel: the type of its plan selects the emitter."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lowtide.kernels.emit.attention import emit_attention
from lowtide.kernels.emit.byte_depthwise import emit_byte_depthwise
from lowtide.kernels.emit.control import emit_guarded, emit_loop
from lowtide.kernels.emit.depthwise import emit_depthwise
from lowtide.kernels.emit.kernel import Kernel
from lowtide.kernels.emit.maps import emit_iota, emit_map, emit_pad
from lowtide.kernels.emit.packed import PACKED_EMITTERS
from lowtide.kernels.emit.pool_indices import emit_pool_indices
from lowtide.kernels.emit.pooling import emit_pool
from lowtide.kernels.emit.products import emit_product
from lowtide.kernels.emit.reductions import emit_arg_reduce, emit_reduce
from lowtide.kernels.emit.rows import emit_normalize, emit_scatter, emit_softmax
from lowtide.kernels.emit.text import KernelText
from lowtide.kernels.emit.unfolding import emit_unfold
from lowtide.kernels.emit.unfused import UNFUSED_EMITTERS
from lowtide.kernels.emit.winograd.inputs import emit_input_transform
from lowtide.kernels.emit.winograd.live import emit_live
from lowtide.kernels.emit.winograd.outputs import emit_output_transform
from lowtide.kernels.plan.attention import AttentionPlan
from lowtide.kernels.plan.byte_depthwise import ByteDepthwisePlan
from lowtide.kernels.plan.control import GuardedPlan, LoopPlan
from lowtide.kernels.plan.depthwise import DepthwisePlan
from lowtide.kernels.plan.maps import IotaPlan, MapPlan, PadPlan
from lowtide.kernels.plan.pooling import PoolIndicesPlan, PoolPlan
from lowtide.kernels.plan.products import ProductPlan
from lowtide.kernels.plan.reductions import ArgReducePlan, ReducePlan
from lowtide.kernels.plan.rows import NormalizePlan, ScatterPlan, SoftmaxPlan
from lowtide.kernels.plan.stage import Stage
from lowtide.kernels.plan.unfolding import UnfoldPlan
from lowtide.kernels.plan.winograd.stages import InputTransformPlan, LivePlan, OutputTransformPlan
from lowtide.kernels.processor import Processor

_EMITTERS: dict[type, Callable[[Kernel, Any], None]] = {
    ArgReducePlan: emit_arg_reduce,
    AttentionPlan: emit_attention,
    ByteDepthwisePlan: emit_byte_depthwise,
    DepthwisePlan: emit_depthwise,
    InputTransformPlan: emit_input_transform,
    GuardedPlan: lambda kernel, plan: emit_guarded(kernel, plan, emit_stage),
    LoopPlan: lambda kernel, plan: emit_loop(kernel, plan, emit_stage),
    IotaPlan: emit_iota,
    LivePlan: emit_live,
    MapPlan: emit_map,
    NormalizePlan: emit_normalize,
    OutputTransformPlan: emit_output_transform,
    PadPlan: emit_pad,
    PoolIndicesPlan: emit_pool_indices,
    PoolPlan: emit_pool,
    ProductPlan: emit_product,
    ReducePlan: emit_reduce,
    ScatterPlan: emit_scatter,
    SoftmaxPlan: emit_softmax,
    UnfoldPlan: emit_unfold,
    **PACKED_EMITTERS,
    **UNFUSED_EMITTERS,
}


def emit_stage(stage: Stage, processor: Processor) -> KernelText:
    kernel = Kernel(stage, processor)
    _EMITTERS[type(stage.plan)](kernel, stage.plan)
    text = KernelText(kernel.body(), kernel.declarations, kernel.operands, [*kernel.sizes])
    vars(kernel).clear()  # it and its values refer to one another, and the collector may be paused
    return text
