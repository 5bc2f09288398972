"""Seeded random cases over the whole pooling family."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from random import Random
from typing import Any

from lowtide.testing.cases.case import Call, Case, Data

Drawn = tuple[Call, tuple[int, ...]]  # a call and the shape of its input

_LONGEST_AXIS = {1: 70, 2: 24, 3: 10}


def pooling_cases(
    count: int,
    seed: int = 0,
    *,
    dtypes: Sequence[str] = ("float32",),
    indices: bool = True,
    non_finite: bool = False,
) -> list[Case]:
    """Cases that PyTorch accepts. A longer list begins with the shorter one."""
    return list(itertools.islice(filter(Case.is_valid, _candidates(Random(seed), dtypes, indices, non_finite)), count))


def _candidates(random: Random, dtypes: Sequence[str], indices: bool, non_finite: bool) -> Iterator[Case]:
    while True:
        (draw,) = random.choices(list(_FAMILIES), list(_FAMILIES.values()))
        call, shape = draw(random, random.choice((1, 2, 2, 3)))
        if indices and "Max" in call.function and random.random() < 0.2:
            call.options["return_indices"] = True
        values = random.choice(["normal"] * 4 + ["negative", "ties"] + ["nan", "infinite"] * non_finite)
        if call.options.get("norm_type", 2) != 2:
            values = "positive"
        dtype = random.choice(dtypes)
        data = Data(shape, values, None if dtype == "float32" else dtype, len(shape) == 4 and random.random() < 0.1)
        yield Case(_variant(call), (call,), (data,), seed=random.randrange(1 << 16))


def _variant(call: Call) -> str:
    features = ("padding", "dilation", "ceil_mode", "divisor_override", "return_indices")
    return " ".join([call.function.partition(".")[2], *(name for name in features if name in call.options)])


def _shape(random: Random, shortest: Sequence[int]) -> tuple[int, ...]:
    batch = random.choice([(), (1,), (1,), (2,), (3,)])
    longest = _LONGEST_AXIS[len(shortest)]
    lengths = [random.randint(low, max(longest, low + 3)) for low in shortest]
    return (*batch, random.choice((1, 2, 3, 4, 5, 8, 17)), *lengths)


def _spelled(random: Random, values: Sequence[int]) -> Any:
    """One of the ways to write a value for each axis."""
    short = [values[0], values[0], [values[0]]] if len(set(values)) == 1 else []
    return random.choice([tuple(values), list(values), *short])


def _per_axis(random: Random, count: int, draw: Callable[[], int]) -> list[int]:
    return [draw()] * count if random.random() < 0.5 else [draw() for _ in range(count)]


def _sliding(random: Random, count: int, kind: str) -> Drawn:
    large = random.random() < 0.12 and count < 3
    sizes = _per_axis(random, count, lambda: random.randint(6, 20) if large else random.choice((1, 2, 2, 3, 3, 4, 5)))
    options: dict[str, Any] = {"kernel_size": _spelled(random, sizes)}
    if random.random() < 0.75:
        options["stride"] = _spelled(random, _per_axis(random, count, lambda: random.choice((1, 1, 2, 2, 3, 4, 5))))
    else:
        options |= random.choice([{}, {"stride": None}, {"stride": []}])
    pads, dilations = [0] * count, [1] * count
    if kind != "LP" and random.random() < 0.55:
        pads = [random.choice((size // 2, random.randint(0, size // 2))) for size in sizes]
    if kind == "Max" and random.random() < 0.3:
        dilations = _per_axis(random, count, lambda: random.randint(1, 3))
    if any(pads):
        options["padding"] = _spelled(random, pads)
    if max(dilations) > 1:
        options["dilation"] = _spelled(random, dilations)
    if random.random() < 0.35:
        options["ceil_mode"] = True
    spans = [dilation * (size - 1) + 1 - 2 * pad for size, dilation, pad in zip(sizes, dilations, pads, strict=True)]
    shape = _shape(random, [max(span - ("ceil_mode" in options), 1) for span in spans])
    return Call(f"nn.{kind}Pool{count}d", options), shape


def _maximum(random: Random, count: int) -> Drawn:
    return _sliding(random, count, "Max")


def _average(random: Random, count: int) -> Drawn:
    call, shape = _sliding(random, count, "Avg")
    if random.random() < 0.4:
        call.options["count_include_pad"] = False
    if count > 1 and random.random() < 0.2:
        call.options["divisor_override"] = random.randint(1, 9)
    return call, shape


def _power_average(random: Random, count: int) -> Drawn:
    call, shape = _sliding(random, count, "LP")
    call.options["norm_type"] = random.choice((1, 2, 2, 3, 1.5))
    return call, shape


def _adaptive(random: Random, count: int) -> Drawn:
    sizes = _per_axis(random, count, lambda: random.choice((1, 1, 2, 3, 4, 5, 6, 7, 11)))
    spelled = sizes[0] if len(set(sizes)) == 1 else tuple(None if random.random() < 0.15 else size for size in sizes)
    call = Call(f"nn.Adaptive{random.choice(('Avg', 'Max'))}Pool{count}d", {"output_size": spelled})
    return call, _shape(random, [1] * count)


def _reduction(random: Random, count: int) -> Drawn:
    shape = _shape(random, [1] * count)
    axes = [
        axis - random.choice((0, len(shape)))
        for axis in random.sample(range(len(shape)), random.randint(1, len(shape)))
    ]
    options = {"dim": axes[0] if len(axes) == 1 and random.random() < 0.5 else axes, "keepdim": random.random() < 0.5}
    return Call(f"torch.{random.choice(('mean', 'mean', 'sum', 'amax', 'amin'))}", options), shape


_FAMILIES: dict[Callable[[Random, int], Drawn], int] = {
    _maximum: 6, _average: 6, _adaptive: 4, _reduction: 3, _power_average: 1,
}  # fmt: skip
