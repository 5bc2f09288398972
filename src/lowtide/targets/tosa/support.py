"""What a consumer of TOSA can run. A node is supported if the TOSA that it would become is."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from lowtide.ir import Node, build, ops
from lowtide.ir.types import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOATS, INT8, INT16, INT32, DType
from lowtide.passes.frames import reads_pixels
from lowtide.passes.layout import channels_last
from lowtide.passes.lower import Refusal
from lowtide.passes.pooling import PoolLimits, check_pooling
from lowtide.targets.base import lacks
from lowtide.targets.tosa.emit import emit_node, leaf
from lowtide.targets.tosa.indices import host_conversion, indices_in_32_bits
from lowtide.targets.tosa.table import EMITTERS
from lowtide.targets.tosa.tensors import Inexpressible, Tensor, in_order

INTEGER_DTYPES = (BOOL, INT8, INT16, INT32)
ALL_DTYPES = (*INTEGER_DTYPES, FLOAT32, FLOAT16, BFLOAT16)

_AVOID_FLOATS = "move masks, indices, rounding and values of very unlike sizes, which stay in float, out of the model"

# The limits of TOSA's level 8K.
MAX_WINDOW = 8192
MAX_BYTES = 2**31 - 1
POOL_LIMITS = PoolLimits(
    max_size=MAX_WINDOW, max_stride=MAX_WINDOW, quantized_average="same scale", max_reduction=1 << 15
)


@dataclass(frozen=True)
class Support:
    name: str
    dtypes: tuple[DType, ...]
    pool_limits: PoolLimits = POOL_LIMITS
    check_operator: Callable[[Tensor], Refusal | None] = lambda tensor: None
    layout: Callable[[Node], ops.Order | None] = channels_last
    tune: Callable[[Tensor], Tensor] = lambda tensor: tensor  # gives a quicker form of an operator

    @property
    def has_floats(self) -> bool:
        return any(dtype in FLOATS for dtype in self.dtypes)

    def check(self, node: Node) -> Refusal | None:
        """For a node in the model's own layout."""
        if type(node.op) not in EMITTERS and not isinstance(node.op, ops.ArgReduce | ops.PoolIndices):
            return lacks("TOSA", node)
        if isinstance(node.op, ops.PoolIndices):
            return check_pooling(node, self.pool_limits)
        if refusal := self._check_types(node):
            return self._check_in_32_bits(node) or refusal
        return check_pooling(node, self.pool_limits) or self.check_laid_out(self._laid_out(node))

    def _check_in_32_bits(self, node: Node) -> Refusal | None:
        """A limit that narrowing the indices would not get round is the one to report."""
        narrowed = indices_in_32_bits(node)
        core = narrowed.inputs[0] if narrowed and host_conversion(narrowed) else narrowed
        return self.check(core) if core and core.inputs else None

    def check_laid_out(self, node: Node) -> Refusal | None:
        try:
            result = emit_node(node, [leaf(source) for source in node.inputs])
        except Inexpressible as error:
            return error.refusal
        refusals = (
            _check_level(tensor) or self.check_operator(tensor) for tensor in in_order([result]) if tensor.inputs
        )
        return next(filter(None, refusals), None)

    def _check_types(self, node: Node) -> Refusal | None:
        is_layer = isinstance(node.op, ops.Conv | ops.Linear) and node.quant  # its float bias becomes an integer
        for x in (*node.inputs[: 2 if is_layer else None], node):
            if x.dtype not in self.dtypes and not (reads_pixels(node) and x is not node):
                remedy = _AVOID_FLOATS if x.type.is_float and not self.has_floats else None
                return Refusal(f"{self.name} has no {x.dtype} tensors", remedy or "use float32 or int32")
            if not 0 < x.type.nbytes <= MAX_BYTES:
                return Refusal(f"a tensor has from 1 to {MAX_BYTES} bytes, and this one is {x.type}", "change its size")
        return None

    def _laid_out(self, node: Node) -> Node:
        order = self.layout(node)
        op = order and order != tuple(range(node.rank)) and node.op.permuted(order)
        if not order or not op:
            return node
        return Node(op, [build.transpose(x, order) if x.rank == node.rank else x for x in node.inputs], node.quant)


def _check_level(tensor: Tensor) -> Refusal | None:
    extents = [extent for name in ("pad", "stride", "kernel") for extent in tensor.attributes.get(name, ())]
    extents += [
        size * dilation
        for size, dilation in zip(kernel_of(tensor), tensor.attributes.get("dilation", ()), strict=False)
    ]
    if max(extents, default=0) > MAX_WINDOW:
        return Refusal(
            f"a window, stride or padding is at most {MAX_WINDOW}, and this one {max(extents)}", "shorten it"
        )
    return None


def kernel_of(tensor: Tensor) -> tuple[int, ...]:
    """The spatial sizes of a convolution's weights. Other operators have none."""
    if tensor.operator == "DEPTHWISE_CONV2D":
        return tensor.inputs[1].shape[:2]
    return tensor.inputs[1].shape[1:-1] if tensor.operator.startswith("CONV") else ()
