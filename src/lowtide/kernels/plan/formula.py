"""A group of fused elementwise nodes: a kernel's whole job, or the epilogue of one."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from lowtide.ir import Node, ops
from lowtide.ir.dims import Dim
from lowtide.ir.evaluate import real_values
from lowtide.ir.types import BFLOAT16, FLOAT32
from lowtide.kernels.place.views import View
from lowtide.kernels.plan.stage import Access, in_step
from lowtide.kernels.processor import Processor

# Roughly how many instructions a function takes, where that is more than a few.
_INSTRUCTIONS = dict.fromkeys(
    ["sigmoid", "tanh", "silu", "gelu_tanh", "mish", "exp", "expm1", "elu", "log", "log1p", "sin", "cos"], 20
)
_INSTRUCTIONS |= dict.fromkeys(
    ["gelu", "erf", "softplus", "pow", "asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh"], 40
)
_INSTRUCTIONS |= dict.fromkeys(["floor_div", "remainder", "trunc_div", "fmod"], 300)
_TOTAL_FUNCTIONS = {"add", "sub", "mul", "sigmoid", "tanh", "silu", "gelu", "gelu_tanh", "hardswish", "hardsigmoid"}
_QUANTIZED_VIEW = 5  # instructions that load or store a vector of it


@dataclass(frozen=True)
class Lookup:
    """The elements of `data` that `indices` name. Both have the result's shape; an index moves by `stride`."""

    data: View
    indices: View
    stride: Dim
    length: Dim

    @property
    def accesses(self) -> list[Access]:
        """Any index may turn up, so the data gains an axis that is read whole."""
        data, reaches = self.data.unstretched(), in_step(range(self.data.rank))
        choices = replace(data, shape=(*data.shape, self.length), strides=(*data.strides, self.stride))
        return [Access(self.indices.unstretched(), reaches), Access(choices, reaches, charged=data.nbytes)]


def _keeps_finite(node: Node) -> bool:
    is_total = isinstance(node.op, ops.Conv | ops.Linear | ops.Clamp | ops.Cast)
    return node.type.real.dtype == FLOAT32 and (is_total or getattr(node.op, "function", "") in _TOTAL_FUNCTIONS)


def scalar_of(node: Node) -> float | None:
    return real_values(node.data, node.type).item() if node.is_constant and node.data.size == 1 else None


@dataclass
class Formula:
    """Computes `nodes` in order and stores the last value in `output`.

    `seed` is the node whose value the kernel supplies. `operands` has everything else that the nodes read, but scalar
    constants, stretched to the output's shape.
    """

    output: View
    seed: Node | None = None
    nodes: list[Node] = field(default_factory=list)
    operands: dict[Node | None, View | Lookup] = field(default_factory=dict)

    @staticmethod
    def copy(output: View, source: View | Lookup) -> Formula:
        return Formula(output, operands={None: source})

    @cached_property
    def inputs(self) -> list[View]:
        parts = ([it.data, it.indices] if isinstance(it, Lookup) else [it] for it in self.operands.values())
        return [view for part in parts for view in part]

    @property
    def views(self) -> list[View]:
        return [self.output, *self.inputs]

    @property
    def _computed(self) -> list[Node]:
        return [self.seed, *self.nodes] if self.seed else self.nodes

    @cached_property
    def cost(self) -> int:
        """About how many instructions a vector takes."""
        arithmetic = sum(_INSTRUCTIONS.get(getattr(node.op, "function", ""), 1) for node in self.nodes)
        return arithmetic + sum(_QUANTIZED_VIEW if view.quant else 1 for view in self.views)

    @property
    def accesses(self) -> list[Access]:
        result = []
        for operand in self.operands.values():
            if isinstance(operand, Lookup):
                result += operand.accesses
            else:
                result.append(Access(operand.unstretched(), in_step(range(operand.rank))))
        return result

    @cached_property
    def integer_limits(self) -> tuple[int, int] | None:
        """Set when the formula only clamps and quantizes its seed. A kernel may then fold the output's scale and
        zero point into its own constants, and store steps."""
        quant = self.output.quant
        if not (quant and self.seed):
            return None
        chain = self._computed
        if any(node.quant != chain[-1].quant and (node.quant or node.dtype != FLOAT32) for node in chain):
            return None
        low, high = quant.limits
        for node in self.nodes:
            if node.op == ops.Cast(FLOAT32):
                continue
            if not isinstance(node.op, ops.Clamp):
                return None
            floor, ceiling = map(int, quant.quantize(np.array([node.op.low, node.op.high])))
            low, high = min(max(low, floor), ceiling), min(max(high, floor), ceiling)
        return low, high

    @property
    def folding(self) -> tuple[float, int]:
        """The factor and then the offset that a kernel folds into its constants: see `integer_limits`."""
        quant = self.output.quant if self.integer_limits else None
        return (1 / quant.scale, quant.zero_point) if quant else (1.0, 0)

    @cached_property
    def is_finite(self) -> bool:
        """Whether it starts from quantized values, and so can never meet a NaN."""
        computed = self._computed
        sources = [source for node in computed for source in node.inputs if source not in computed]
        has_finite_sources = all(it.quant or (it.is_constant and np.isfinite(it.data).all()) for it in sources)
        return bool(computed) and all(map(_keeps_finite, computed)) and has_finite_sources

    @cached_property
    def rounds_for_products(self) -> bool:
        """Whether it stores float32 values in bfloat16 only because products read them so, and ignore subnormals."""
        dtypes = [*(node.dtype for node in self._computed), *(view.dtype for view in self.inputs)]
        return self.output.dtype == BFLOAT16 and BFLOAT16 not in dtypes

    def cycles(self, processor: Processor) -> float:
        return self.output.usual_size / processor.isa.lanes * self.cost / processor.model.arithmetic_rate
