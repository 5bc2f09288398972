"""The pytest plugin. It imports neither PyTorch nor NumPy unless a test uses it."""

from __future__ import annotations

import sys
from typing import Any

import pytest

from lowtide.errors import LowtideError
from lowtide.testing.flows import Flow, installed_flows
from lowtide.testing.session import SESSION


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("lowtide")
    group.addoption(
        "--flow",
        action="append",
        metavar="TARGET:PRECISION",
        help="a flow for the `flow` fixture; repeatable (default: every installed flow)",
    )
    group.addoption(
        "--flow-dtype",
        action="append",
        choices=["float32", "float16", "bfloat16"],
        help="a dtype for the `dtype` fixture; repeatable (default: float32 and float16)",
    )
    group.addoption("--no-rewrites", action="store_true", help="delegate only what a target runs as it stands")
    group.addoption("--lowtide-seed", type=int, default=0, metavar="N", help="gives every test other random numbers")


def pytest_configure(config: pytest.Config) -> None:
    SESSION.rewrites = not config.getoption("--no-rewrites")
    SESSION.dtypes = config.getoption("--flow-dtype")
    SESSION.seed = config.getoption("--lowtide-seed")
    try:
        flows = [Flow.parse(text) for text in dict.fromkeys(config.getoption("--flow") or ())]
    except LowtideError as error:
        raise pytest.UsageError(f"--flow: {error}") from None

    # As fixtures with parameters, these give way to a project's own `flow` or `dtype`.
    class Fixtures:
        @pytest.fixture(params=flows or installed_flows(), ids=str)
        def flow(self, request: pytest.FixtureRequest) -> Flow:
            """Each target and precision."""
            SESSION.reseed()
            return request.param

        @pytest.fixture(params=SESSION.dtypes or ["float32", "float16"])
        def dtype(self, request: pytest.FixtureRequest) -> Any:
            """Each floating-point dtype of PyTorch's that a model should be tested in."""
            import torch

            return getattr(torch, request.param)

    config.pluginmanager.register(Fixtures(), "lowtide-fixtures")


def _enter(place: str) -> None:
    SESSION.place = place
    if "lowtide.testing.tester" in sys.modules:
        SESSION.reseed()


def pytest_collectstart(collector: pytest.Collector) -> None:
    _enter(collector.nodeid)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    _enter(item.nodeid)
