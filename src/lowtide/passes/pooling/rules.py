"""Which rewrites answer which obstacle, cheapest first."""

from __future__ import annotations

import functools
from collections.abc import Callable

from lowtide.ir.graph import Node
from lowtide.ir.rewrite import Rule
from lowtide.passes.pooling import averages, axes, indices, reductions, windows
from lowtide.passes.pooling.check import Obstacle, first_obstacle
from lowtide.passes.pooling.limits import PoolLimits

Answer = Callable[[Node, PoolLimits], Node | None]

_AXIS_BY_AXIS = (axes.separate_axes, windows.split_few_bins, averages.matrix_product, windows.split_bins)

ANSWERS: dict[Obstacle, tuple[Answer, ...]] = {
    Obstacle.INDICES: (indices.batch_indices, indices.compare_and_select),
    Obstacle.AXES: (
        axes.simplify_windows,
        axes.add_leading_axes,
        axes.fold_axes,
        averages.interleave_taps,
        axes.separate_axes,
    ),
    Obstacle.BINS: (axes.simplify_windows, *_AXIS_BY_AXIS),
    Obstacle.EMPTY: (windows.pad_explicitly,),
    Obstacle.DILATION: (
        averages.depthwise_convolution,
        axes.separate_axes,
        windows.shifted_maxima,
        averages.matrix_product,
    ),
    Obstacle.QUANTIZED: (axes.simplify_windows, axes.pool_as_reduction, averages.depthwise_convolution, *_AXIS_BY_AXIS),
    Obstacle.RESCALING: (axes.simplify_windows, averages.depthwise_convolution, windows.requantize_afterwards),
    Obstacle.DIVISOR: (
        axes.simplify_windows,
        averages.depthwise_convolution,
        averages.correct_divisor,
        windows.pad_explicitly,
        *_AXIS_BY_AXIS,
    ),
    Obstacle.COUNTED: (averages.depthwise_convolution, windows.pad_explicitly),
    Obstacle.PADDING: (windows.pad_explicitly, *_AXIS_BY_AXIS),
    Obstacle.STRIDE: (axes.simplify_windows, axes.separate_axes, windows.pool_rows, windows.subsample_afterwards),
    Obstacle.SIZE: (
        axes.pool_as_reduction,
        axes.separate_axes,
        windows.shifted_maxima,
        averages.matrix_product,
        averages.add_halves,
        windows.split_bins,
    ),
    Obstacle.BATCH: (axes.fold_batch,),
    Obstacle.LENGTH: (axes.halve_longest_axis,),
    Obstacle.KIND: (reductions.reduction_as_pool, reductions.negated_maximum, reductions.sum_from_mean),
    Obstacle.CELLS: (reductions.partial_sums,),
}


def pooling_rules(limits: PoolLimits) -> list[Rule]:
    """Rules for `passes.lower.lower`, which tries the next one when the target refuses a piece of a rewrite."""
    # Every rule asks about the same node in turn.
    obstacle_of = functools.lru_cache(maxsize=1)(lambda node: first_obstacle(node, limits))

    def guarded(obstacle: Obstacle, answer: Answer) -> Rule:
        @functools.wraps(answer)
        def rule(node: Node) -> Node | None:
            broken = obstacle_of(node)
            return answer(node, limits) if broken and broken[0] is obstacle else None

        return rule

    return [guarded(obstacle, answer) for obstacle, answers in ANSWERS.items() for answer in answers]
