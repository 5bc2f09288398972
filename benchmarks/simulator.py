"""The Ethos-U simulator beside the TOSA reference model: python -m benchmarks.simulator [SUITE...]"""

from __future__ import annotations

import json
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any
from unittest import mock

import numpy as np
import typer

from lowtide.errors import CalibrationError, LowtideError, UnsupportedError
from lowtide.ir import Graph
from lowtide.targets.ethos_u import payload
from lowtide.testing.cases import OPERATOR_CASES, Call, Case, Data
from tests.support import networks, npu
from tests.support.oracle import arrays, graph_of
from tests.support.pooling import HARD_CASES
from tests.support.random_graphs import random_graph
from tests.support.random_layers import random_extreme, random_layers
from tests.support.windows import random_op, single_op

Built = tuple[Graph, list[np.ndarray]]
NETWORKS = (*networks.CONVOLUTIONAL, "efficientnet_b0", "shufflenet_v2_x1_0", "audio")
_OUTCOMES = ("equal", "different", "not delegated")


def _random_pool(seed: int) -> Built:
    random = np.random.default_rng(seed)
    op, shape = random_op(random)
    graph, values = single_op(op, random.normal(size=shape))
    return graph, [values]


def _generated(seed: int) -> Built:
    kinds = (*[random_layers] * 12, *[partial(random_graph, steps=3 + seed % 5)] * 6, *[_random_pool] * 4)
    return kinds[np.random.default_rng(seed).integers(len(kinds))](seed)


def _imported(build: Callable[[], tuple[Any, Any]]) -> Built:
    model, inputs = build()
    return graph_of(model, inputs), arrays(inputs)


def _corpus(path: Path) -> Iterator[Case]:
    """Rows of `layers`, each a class of `torch.nn` or `Mean` with its arguments, a `shape`, and perhaps `values`."""
    for row in json.loads(path.read_text()):
        calls = (Call("torch.mean" if name == "Mean" else f"nn.{name}", options) for name, options in row["layers"])
        yield Case(row.get("note", ""), tuple(calls), (Data(tuple(row["shape"]), row.get("values", "normal")),))


def _cases(suite: str, seeds: range, size: int) -> dict[str, Callable[[], Built]]:
    if suite in ("generated", "extremes"):
        return {f"seed {seed}": partial(_generated if suite == "generated" else random_extreme, seed) for seed in seeds}
    if suite in ("operators", "pooling") or suite.endswith(".json"):
        cases = {"operators": OPERATOR_CASES.values(), "pooling": HARD_CASES}.get(suite) or _corpus(Path(suite))
        return {f"{case.name}: {case}": partial(_imported, case.build) for case in cases if case.is_finite}
    names = NETWORKS if suite == "networks" else [suite]
    return {name: partial(_imported, partial(networks.network, name, 1, name != "audio" and size)) for name in names}


def _turn(family: str, number: int, count: int) -> list[npu.Setting]:
    every = npu.settings(family)
    return [every[(number * count + step) % len(every)] for step in range(min(count, len(every)))]


def _compare(name: str, built: Built, setting: npu.Setting, jostling_seed: int | None) -> str:
    try:
        graph = npu.quantized(*built, setting)
        calls = list(
            npu.calls(graph if jostling_seed is None else npu.jostled(graph, jostling_seed), built[1], setting)
        )
        problems = [problem for call in calls for problem in call.differences()]
    except (UnsupportedError, CalibrationError):
        calls, problems = [], []
    except LowtideError as error:
        calls, problems = [], [str(error)]
    for problem in problems:
        print(f"{name}, {setting}: {problem}", flush=True)
    return "different" if problems else "equal" if calls else "not delegated"


def main(
    suites: Annotated[
        list[str] | None,
        typer.Argument(
            help="generated, extremes, operators, pooling, networks, one network, or a .json file of pools."
        ),
    ] = None,
    family: Annotated[list[str] | None, typer.Option(help="u55, u65 or u85. By default all.")] = None,
    count: Annotated[int, typer.Option(help="How many cases to generate.")] = 2000,
    first: Annotated[int, typer.Option(help="The first seed.")] = 0,
    size: Annotated[int, typer.Option(help="The height and width of a network's input.")] = 64,
    settings: Annotated[int, typer.Option(help="How many settings each case meets; 60 is all of them.")] = 1,
) -> None:
    """Cases take each family's MAC counts, memory modes, precisions and `optimise` in turn. Any difference fails."""
    warnings.simplefilter("ignore")
    print(f"| Suite | NPU | {' | '.join(map(str.capitalize, _OUTCOMES))} |\n|---|---|--:|--:|--:|")
    differences = 0
    for suite in suites or ["generated", "pooling", "operators", "networks"]:
        counts: dict[str, Counter[str]] = {kind: Counter() for kind in family or npu.MACS}
        for number, (name, build) in enumerate(_cases(suite, range(first, first + count), size).items(), first):
            built, is_jostled = build(), suite == "generated" and number % 3 == 1
            with mock.patch.object(payload, "LEAST_CYCLES", 0):  # so that small layers take their other forms too
                for kind, found in counts.items():
                    found.update(
                        _compare(name, built, chosen, number if is_jostled else None)
                        for chosen in _turn(kind, number, settings)
                    )
        for kind, found in counts.items():
            cells = (Path(suite).name, kind.upper(), *(f"{found[key]:,}" for key in _OUTCOMES))
            print(f"| {' | '.join(cells)} |", flush=True)
            differences += found["different"]
    raise typer.Exit(bool(differences))


if __name__ == "__main__":
    typer.run(main)
