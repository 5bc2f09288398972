"""Draws the speed-ups that `benchmarks.inference --save` wrote: one panel a file, titled by its name."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

import matplotlib.pyplot as plt
import typer

from benchmarks.timing import geometric_mean


def _speed_ups(path: Path) -> dict[str, float]:
    return {
        name: min(time for engine, time in times.items() if not engine.startswith("Lowtide")) / times["Lowtide"]
        for name, times in json.loads(path.read_text()).items()
    }


def main(results: list[Path], output: Annotated[Path, typer.Option("-o")] = Path("docs/performance.svg")) -> None:
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "lowtide", "font.size": 9}
    panels = {path.stem: _speed_ups(path) for path in results}
    heights = [len(ratios) + 1 for ratios in panels.values()]
    figure, grid = plt.subplots(
        len(panels), squeeze=False, height_ratios=heights, figsize=(8, sum(heights) * 0.23), layout="constrained"
    )
    for (axes,), (title, ratios) in zip(grid, panels.items(), strict=True):
        axes.bar_label(axes.barh(list(ratios), list(ratios.values()), color="#2a7f9e"), fmt="%.2f", padding=2)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_title(f"{title}: {geometric_mean(ratios.values()):.2f} times the best peer", loc="left")
        axes.margins(x=0.08, y=0.02)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(output, metadata={"Date": None})


if __name__ == "__main__":
    typer.run(main)
