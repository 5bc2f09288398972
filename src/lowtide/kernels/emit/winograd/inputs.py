"""The transform of the input's tiles."""

from __future__ import annotations

from lowtide.ir.dims import Dim, upper_bound
from lowtide.ir.types import INT16, UINT8
from lowtide.kernels.emit import formats
from lowtide.kernels.emit.kernel import Kernel, VectorSite
from lowtide.kernels.emit.sweeps import clamped_cell
from lowtide.kernels.emit.winograd.arithmetic import transform_cells
from lowtide.kernels.place.views import View
from lowtide.kernels.plan.winograd.stages import InputTransformPlan
from lowtide.kernels.plan.winograd.transform import Transform
from lowtide.kernels.ssa.values import Index, SsaValue

Cells = list[tuple[Index, SsaValue | None]]


def _cells(kernel: Kernel, tile: Index, tiles: Dim, transform: Transform, pad: int, length: Dim) -> Cells:
    """Each cell of a tile on one axis, clamped to the image, and for those that can be padding, whether it is data."""
    result: Cells = []
    overhang = upper_bound((tiles - 1) * transform.outputs - length)
    for step in range(-pad, transform.size - pad):
        cell = tile * transform.outputs + step
        result.append((cell, None) if 0 <= step < -overhang else clamped_cell(kernel, cell, length))
    return result


def _masked(value: SsaValue, inside: SsaValue | None) -> SsaValue:
    return value if inside is None else inside.select(value, 0)


def _words(stored: SsaValue, x: View) -> SsaValue:
    """Quantized cells less their zero point, in 16 bits."""
    assert x.quant
    words = stored.convert("zext" if x.dtype == UINT8 else "sext", "i16")
    return words - x.quant.zero_point if x.quant.zero_point else words


def emit_input_transform(kernel: Kernel, plan: InputTransformPlan) -> None:
    planes, output, x, (down, across, _) = plan.planes, plan.output, plan.planes.x, plan.tiling
    top, left = (window.pad[0] for window in planes.windows)
    _, tile_rows, tile_columns = output.shape[:3]

    def emit_tile(
        image: Index, tile: Index, rows: Cells, columns: Cells, frame: Index, channel: Index, count: int
    ) -> None:
        def read(row: Index, column: Index) -> SsaValue:
            site = VectorSite({(0,): image, (1,): channel, (2,): row, (3,): column}, 1, count)
            if output.dtype == INT16:
                return _words(kernel.get_stored(x, site, frame * planes.frame_stride), x)
            return kernel.get(x, site, frame * planes.frame_stride)

        lines = []
        for row, row_inside in rows:
            line = transform_cells(across, [_masked(read(row, column), inside) for column, inside in columns])
            lines.append([_masked(value, row_inside) for value in line])
        for column, values in enumerate(zip(*lines, strict=True)):
            for row, value in enumerate(transform_cells(down, values)):
                position = {(0, 1, 2): tile, (3,): row * across.size + column, (4,): frame * x.shape[1] + channel}
                kernel.put_stored(output, VectorSite(position, 4, count), formats.narrow_operand(value, output.dtype))

    image_span, row_span, channels = map(kernel.span, ("images", "rows", "channels"))
    for image in kernel.over(image_span):
        for tile_row in kernel.over(row_span):
            rows = _cells(kernel, tile_row, tile_rows, down, top, x.shape[2])
            for tile_column in kernel.loop(0, tile_columns):
                columns = _cells(kernel, tile_column, tile_columns, across, left, x.shape[3])
                tile = (image * tile_rows + tile_row) * tile_columns + tile_column
                for frame in kernel.loop(0, planes.frames):
                    for channel, count in kernel.tiles(x.shape[1], kernel.lanes, channels):
                        emit_tile(image, tile, rows, columns, frame, channel, count)
