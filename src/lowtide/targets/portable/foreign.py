"""ATen operators outside the IR that the stock runtime has a kernel for, taking the same arguments."""

from __future__ import annotations

from typing import NamedTuple

from lowtide.ir.types import BOOL, FLOAT32, FLOATS, INTEGERS, DType


class StockKernel(NamedTuple):
    name: str
    dtypes: tuple[DType, ...]  # of the first operand
    rank: int | None = None


_ANY = (*FLOATS, *INTEGERS, BOOL)
_NUMBERS = (*FLOATS, *INTEGERS)
_FUNCTIONS = ("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cosh", "log10", "log2", "sinh", "tan")

STOCK_KERNELS = {
    **{f"aten.{name}.default": StockKernel(f"{name}.out", _ANY) for name in _FUNCTIONS},
    **{
        f"aten.bitwise_{side}_shift.{operands}": StockKernel(f"bitwise_{side}_shift.{operands}_out", INTEGERS)
        for side in ("left", "right")
        for operands in ("Tensor", "Tensor_Scalar")
    },
    "aten._cdist_forward.default": StockKernel("_cdist_forward.out", FLOATS),
    "aten._pdist_forward.default": StockKernel("_pdist_forward.out", FLOATS),
    "aten._upsample_bilinear2d_aa.default": StockKernel("_upsample_bilinear2d_aa.out", (FLOAT32,)),
    "aten.cumsum.default": StockKernel("cumsum.out", _ANY),
    "aten.diagonal.default": StockKernel("diagonal_copy.out", _ANY),
    "aten.grid_sampler.default": StockKernel("grid_sampler_2d.out", (FLOAT32,), rank=4),
    "aten.grid_sampler_2d.default": StockKernel("grid_sampler_2d.out", (FLOAT32,), rank=4),
    "aten.index.Tensor": StockKernel("index.Tensor_out", _ANY),
    "aten.index_put.default": StockKernel("index_put.out", _ANY),
    "aten.logit.default": StockKernel("logit.out", (FLOAT32,)),
    "aten.masked_scatter.default": StockKernel("masked_scatter.out", _ANY),
    "aten.scatter.src": StockKernel("scatter.src_out", _ANY),
    "aten.scatter.value": StockKernel("scatter.value_out", _ANY),
    "aten.scatter_add.default": StockKernel("scatter_add.out", _ANY),
    "aten.topk.default": StockKernel("topk.values", _NUMBERS),
    "aten.tril.default": StockKernel("tril.out", _ANY),
    "aten.unfold.default": StockKernel("unfold_copy.out", _ANY),
}
