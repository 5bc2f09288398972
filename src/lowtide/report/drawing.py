"""The report's graph as SVG. It flows downwards, a row for each depth, and long edges bow out to the side."""

from __future__ import annotations

import math
from collections import defaultdict
from html import escape

from lowtide.report.text import Data, origin

WIDTH, HEIGHT = 208, 34
COLUMN, ROW = WIDTH + 14, HEIGHT + 16
BOW = 150
COLOURS = 6


def colour_class(partition: int | None) -> str:
    return "host" if partition is None else f"part{partition % COLOURS}"


def _positions(nodes: list[Data]) -> list[tuple[float, int]]:
    """Each node's centre, across, and its top."""
    depths: list[int] = []
    rows = defaultdict(list)
    for index, node in enumerate(nodes):
        depths.append(max((depths[source] + 1 for source in node["inputs"]), default=0))
        rows[depths[-1]].append(index)
    columns = [0.0] * len(nodes)
    for depth in sorted(rows):
        above = {i: sum(columns[s] for s in nodes[i]["inputs"]) / (len(nodes[i]["inputs"]) or 1) for i in rows[depth]}
        for place, index in enumerate(sorted(above, key=above.__getitem__)):
            columns[index] = place - (len(above) - 1) / 2
    return [(column * COLUMN, depth * ROW) for column, depth in zip(columns, depths, strict=True)]


def _edge(start: tuple[float, int], end: tuple[float, int]) -> str:
    (x0, y0), (x1, y1) = start, end
    if y1 - y0 == ROW:
        middle = y0 + (HEIGHT + ROW) / 2
        return f"M{x0:g} {y0 + HEIGHT}C{x0:g} {middle:g} {x1:g} {middle:g} {x1:g} {y1}"
    side = -1 if x0 + x1 < 0 else 1
    x0, x1, y0, y1 = x0 + side * WIDTH / 2, x1 + side * WIDTH / 2, y0 + HEIGHT // 2, y1 + HEIGHT // 2
    reach = side * (max(side * x0, side * x1) + min(16 * math.sqrt((y1 - y0) / ROW), BOW))
    return f"M{x0:g} {y0}C{reach:.0f} {y0} {reach:.0f} {y1} {x1:g} {y1}"


def _clipped(label: str, length: int) -> str:
    return label if len(label) <= length else f"…{label[1 - length :]}"


def _box(index: int, node: Data, x: float, y: int) -> str:
    style = "input" if node["op"] == "input" else colour_class(node["partition"])
    layer = _clipped(node["module"], max(28 - len(node["op"]), 8))
    tip = "\n".join([node["detail"], node["type"], *([origin(node)] if node["operator"] else [])])
    return (
        f'<g id="node{index}" class="{style}" transform="translate({x - WIDTH / 2:g} {y})">'
        f'<title>{escape(tip)}</title><rect width="{WIDTH}" height="{HEIGHT}" rx="6"/>'
        f'<text x="8" y="14"><tspan class="op">{escape(node["op"])}</tspan> {escape(layer)}</text>'
        f'<text x="8" y="28" class="type">{escape(node["type"].partition("(")[0][:34])}</text></g>'
    )


def draw(nodes: list[Data]) -> str:
    positions = _positions(nodes)
    half = max((abs(x) for x, _ in positions), default=0) + WIDTH / 2 + BOW * 0.8
    height = max((y for _, y in positions), default=0) + HEIGHT + 8
    edges = "".join(
        f'<path d="{_edge(positions[source], position)}"/>'
        for node, position in zip(nodes, positions, strict=True)
        for source in node["inputs"]
    )
    boxes = "\n".join(_box(index, node, *positions[index]) for index, node in enumerate(nodes))
    frame = f'width="{2 * half:g}" viewBox="{-half:g} -4 {2 * half:g} {height}"'
    return f'<svg {frame} role="img" aria-label="The graph"><g class="edges">{edges}</g>\n{boxes}</svg>'
