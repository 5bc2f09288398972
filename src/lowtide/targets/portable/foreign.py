"""ATen operators outside the IR that the stock runtime has a kernel for, taking the same arguments."""

from __future__ import annotations

from typing import NamedTuple

from lowtide.ir.types import BOOL, FLOAT32, FLOATS, INT32, INT64, INTEGERS, DType


class StockKernel(NamedTuple):
    name: str
    dtypes: tuple[DType, ...]  # of the first operand
    sums_in: DType | None = None  # what PyTorch sums floats in. The kernel sums in its operands' dtype


_ANY = (*FLOATS, *INTEGERS, BOOL)

STOCK_KERNELS = {
    "aten._cdist_forward.default": StockKernel("_cdist_forward.out", FLOATS, FLOAT32),
    "aten._pdist_forward.default": StockKernel("_pdist_forward.out", FLOATS, FLOAT32),
    "aten.grid_sampler_2d.default": StockKernel("grid_sampler_2d.out", FLOATS, FLOAT32),
    "aten.index_put.default": StockKernel("index_put.out", _ANY),
    "aten.masked_scatter.default": StockKernel("masked_scatter.out", _ANY),
    "aten.repeat_interleave.Tensor": StockKernel("repeat_interleave.Tensor_out", (INT64, INT32)),
}
