"""The Toom-Cook transforms on one axis, in few operations."""

from __future__ import annotations

from collections.abc import Sequence

from lowtide.kernels.plan.winograd.transform import Transform
from lowtide.kernels.ssa.values import SsaValue


def transform_filter(transform: Transform, taps: Sequence[SsaValue]) -> list[SsaValue]:
    """The filter's polynomial at each point, before `scales`."""
    return [
        *(_by_parity([(point**power, tap) for power, tap in enumerate(taps)]) for point in transform.points),
        taps[-1],
    ]


def transform_cells(transform: Transform, cells: Sequence[SsaValue]) -> list[SsaValue]:
    return [_by_parity(list(zip(transform.others(point), cells, strict=False))) for point in (*transform.points, None)]


def transform_products(transform: Transform, products: Sequence[SsaValue]) -> list[SsaValue]:
    at = dict(zip(transform.points, products, strict=False))
    results = []
    for power in range(transform.outputs):
        terms = [(float(transform.last_factor), products[-1])] if power == transform.outputs - 1 else []
        for point, value in at.items():
            if point > 0 and -point in at:
                terms.append((point**power, value - at[-point] if power % 2 else value + at[-point]))
            elif point >= 0 and point**power:
                terms.append((point**power, value))
        results.append(_weighted_sum(terms))
    return results


def _by_parity(terms: Sequence[tuple[float, SsaValue]]) -> SsaValue:
    """A weighted sum, as its even and its odd terms: opposite points then share both halves."""
    halves = []
    for half in ([term for term in terms[start::2] if abs(term[0]) > 1e-12] for start in (0, 1)):
        if half:
            unit = min((weight for weight, _ in half), key=lambda weight: abs(abs(weight) - 1))
            halves.append((unit, _weighted_sum([(weight / unit, value) for weight, value in half])))
    return _weighted_sum(halves)


def _weighted_sum(terms: Sequence[tuple[float, SsaValue]]) -> SsaValue:
    (weight, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
    total = total if weight == 1 else total * weight
    for weight, value in rest:
        total = total + value if weight == 1 else total - value if weight == -1 else _add(total, weight, value)
    return total


def _add(total: SsaValue, weight: float, value: SsaValue) -> SsaValue:
    return value.fma(weight, total) if value.is_float else total + value * weight
