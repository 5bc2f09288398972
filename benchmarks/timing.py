"""Timing engines in turn, so that a noisy machine treats them alike."""

from __future__ import annotations

import math
import statistics
import time
import timeit
from collections.abc import Callable, Mapping

geometric_mean = statistics.geometric_mean
_CALLS_IN_A_TURN = 5


def _wait_until_idle() -> None:
    """Engines keep their threads spinning after a call, which would slow the next one down."""
    for _ in range(200):
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.001:
            return


def _turn(call: Callable[[], object], seconds: float) -> float:
    """The median of a run of calls, less its first third, in which threads wake and caches fill."""
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times[len(times) // 3 :])


def least_cpu_times(calls: Mapping[str, Callable[[], object]], rounds: int = 5) -> dict[str, float]:
    """For one thread on a busy machine: the least processor time of any call, with a few calls in each turn."""
    least = dict.fromkeys(calls, math.inf)
    for _ in range(rounds):
        for name, call in calls.items():
            least[name] = min(
                least[name], *timeit.repeat(call, timer=time.process_time, repeat=_CALLS_IN_A_TURN, number=1)
            )
    return least


def alternate(calls: Mapping[str, Callable[[], object]], rounds: int = 5, seconds: float = 0.1) -> dict[str, float]:
    """Seconds per call: the median, over the rounds, of each engine's turn."""
    turns: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            _wait_until_idle()
            turns[name].append(_turn(call, seconds))
    return {name: statistics.median(times) for name, times in turns.items()}
