"""The instructions that CMSIS-NN takes for a program's layers, for `benchmarks.cortex_m --cmsis-nn CHECKOUT`.

It calls the library's own wrappers on the shapes of the convolutions, linear layers, additions and pools. Other layers,
and all movement of data, cost it nothing. It needs clang, which builds the library better than GCC does.
"""

from __future__ import annotations

import math
import re
import shutil
import subprocess
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from lowtide.ir import Graph, Node, Sliding, ops

MAIN = r"""
#include <stdio.h>
#include <stdlib.h>
#include "arm_nnfunctions.h"
#include "board.h"
#define DIMS(...) (&(cmsis_nn_dims){__VA_ARGS__})
#define FULL {-128, 127}
static int8_t x[1 << 21], w[1 << 21], y[1 << 21], scratch[1 << 18];
static int32_t bias[4096], multipliers[4096], shifts[4096];
static cmsis_nn_context context = {scratch, sizeof scratch};
static cmsis_nn_per_channel_quant_params scales = {multipliers, shifts};
static void check(arm_cmsis_nn_status status) { if (status) printf("status %d", status), exit(1); }
int main(void) {
    for (int i = 0; i < 1 << 16; i++) x[i] = w[i] = rand();
    for (int i = 0; i < 4096; i++) multipliers[i] = 1500000000, shifts[i] = -8;
    start_counting();
    CALLS
    printf("%lu", instructions_counted());
}
"""


def _dims(*sizes: int) -> str:
    return f"DIMS({', '.join(map(str, sizes))})"


def _image(node: Node) -> tuple[int, ...]:
    """Batch, rows, pixels and channels."""
    batch, channels, *lengths = node.type.sizes
    return batch, *(1, *lengths)[-2:], channels


def _windows(rows: Sliding, pixels: Sliding) -> str:
    return f"{{{pixels.stride}, {rows.stride}}}, {{{pixels.pad[0]}, {rows.pad[0]}}}"


def _calls(graph: Graph) -> Iterator[str]:
    for node in graph.operations:
        op, x = node.op, node.inputs[0]
        if isinstance(op, ops.Conv):
            *_, rows, pixels = (Sliding(1), *op.windows)
            outputs, height, width, depth = _image(node.inputs[1])
            shape = f"{_windows(rows, pixels)}, {{{pixels.dilation}, {rows.dilation}}}, FULL"
            if depth == 1 and op.groups > 1:
                call = (
                    f"depthwise_conv_wrapper_s8(&context, &(cmsis_nn_dw_conv_params){{128, -128, {outputs // op.groups}"
                )
                weight = _dims(1, height, width, outputs)
            else:
                call = "convolve_wrapper_s8(&context, &(cmsis_nn_conv_params){128, -128"
                weight = _dims(outputs, height, width, depth)
            tensors = f"{_dims(*_image(x))}, x, {weight}, w, {_dims(1, 1, 1, outputs)}, bias, {_dims(*_image(node))}, y"
            yield f"{call}, {shape}}}, &scales, {tensors})"
        elif isinstance(op, ops.Linear):
            (outputs, depth), count = node.inputs[1].type.sizes, math.prod(x.type.sizes[:-1])
            options = "&(cmsis_nn_fc_params){128, 0, -128, FULL}, &(cmsis_nn_per_tensor_quant_params){1500000000, -8}"
            tensors = (
                f"{_dims(count, 1, 1, depth)}, x, {_dims(depth, 1, 1, outputs)}, w, {_dims(1, 1, 1, outputs)}, bias"
            )
            yield f"fully_connected_s8(&context, {options}, {tensors}, {_dims(count, 1, 1, outputs)}, y)"
        elif op == ops.Binary("add") and x.shape == node.inputs[1].shape:
            each = "128, 1500000000, -1"
            yield f"elementwise_add_s8(x, w, {each}, {each}, 20, y, -128, 1500000000, -19, -128, 127, {node.type.size})"
        elif isinstance(op, ops.Pool | ops.Reduce) and node.rank in (3, 4) and op.axes == tuple(range(2, node.rank)):
            given = op.windows[2:] if isinstance(op, ops.Pool) else (None,) * len(op.axes)
            lengths = x.type.sizes[2:]
            windows = [
                it if isinstance(it, Sliding) else Sliding(size) for it, size in zip(given, lengths, strict=True)
            ]
            *_, rows, pixels = (Sliding(1), *windows)
            tensors = f"{_dims(*_image(x))}, x, {_dims(1, rows.size, pixels.size, 1)}, {_dims(*_image(node))}, y"
            name = "max_pool_s8" if op.kind == "max" else "avgpool_s8"
            yield f"{name}(&context, &(cmsis_nn_pool_params){{{_windows(rows, pixels)}, FULL}}, {tensors})"


@cache
def _library(checkout: Path, cpu: str) -> list[Path]:
    folder = checkout / "build" / cpu
    if not folder.exists():
        folder.mkdir(parents=True)
        kinds = "Convolution", "FullyConnected", "Pooling", "NNSupport", "BasicMath", "Transpose"
        sources = [path for kind in kinds for path in checkout.glob(f"Source/{kind}Functions/*.c")]
        sources = [path for path in sources if re.search("_s8|_q7", path.stem)]
        command = [
            shutil.which("clang-19") or "clang",
            "--target=arm-none-eabi",
            f"-mcpu={cpu}",
            "-mfloat-abi=hard",
            "-Ofast",
        ]
        command += ["-w", "-fshort-enums", "-ffunction-sections", "-I/usr/include/newlib", f"-I{checkout / 'Include'}"]
        subprocess.run([*command, "-c", *sources], cwd=folder, check=True)
    return list(folder.glob("*.o"))


def firmware_files(graph: Graph, checkout: Path, cpu: str, folder: Path) -> list[Path]:
    """The sources and objects of firmware that prints the count. Its headers go into `folder`."""
    shutil.copytree(checkout / "Include", folder, dirs_exist_ok=True)
    (folder / "main.c").write_text(MAIN.replace("CALLS", "\n".join(f"check(arm_{call});" for call in _calls(graph))))
    return [folder / "main.c", *_library(checkout.resolve(), cpu)]
