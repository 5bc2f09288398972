"""The error after each layer, which shows where accuracy went."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise

import numpy as np

from lowtide.frontend.foreign import torch_runner
from lowtide.ir import Graph, Node
from lowtide.ir.evaluate import real_values
from lowtide.quantize.layer_errors import LayerError, LayerPairs, LayerValues

_GOOD = 35.0  # about what int8 leaves of a tensor, so no layer is to blame above it


def layer_errors(
    original: Graph,
    graph: Graph,
    inputs: Sequence[np.ndarray],
    stored_inputs: Sequence[np.ndarray],
    runner: Callable[[Graph], Callable[..., Sequence[np.ndarray]]],
    gains: Mapping[Node, np.ndarray],
) -> list[LayerError]:
    """Compare what `runner` computes for `graph` with what the evaluator computes for `original`."""
    pairs = LayerPairs(original, graph, gains)
    if not (originals := pairs.originals):
        return []
    expected = torch_runner(Graph(original.inputs, tuple(originals.values())))(*inputs)
    actual = runner(Graph(graph.inputs, tuple(originals)))(*stored_inputs)
    values = {
        node: LayerValues(real_values(ours, node.type), real_values(theirs, before.type), pairs.gain(node))
        for (node, before), ours, theirs in zip(originals.items(), actual, expected, strict=True)
    }
    return pairs.compare(values)


def format_layers(rows: Sequence[LayerError]) -> str:
    names = [f"{it.module or it.label} ({it.operator})" if it.label else str(it) for it, *_ in rows]
    width = max(map(len, ["layer", *names]))
    lines = [f"{'layer':{width}}  {'type':8}{'SNR dB':>8}{'drop dB':>9}{'max error':>11}{'clipped':>9}"]
    for name, row in zip(names, rows, strict=True):
        figures = f"{row.signal_to_noise:8.1f}{row.drop:9.1f}{row.largest_error:11.3g}{row.clipped:9.2%}"
        lines.append(f"{name:{width}}  {row.dtype:8}{figures}")
    lows = [min(max(low, 0.0), _GOOD) for low in accumulate((row.signal_to_noise for row in rows), min, initial=_GOOD)]
    losses = [before - after for before, after in pairwise(lows)]
    if any(losses):
        lines.append(f"The most accuracy is lost at {rows[losses.index(max(losses))].origin}.")
    return "\n".join(lines)
