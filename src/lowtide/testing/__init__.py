"""Tools for testing models and targets."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lowtide.testing.flows import Flow, installed_flows
    from lowtide.testing.tester import Tester

__all__ = ["Flow", "Tester", "installed_flows"]

# Every pytest run imports this package for its plugin, so nothing heavy is imported until it is used.
_HOMES = {"Flow": "flows", "installed_flows": "flows", "Tester": "tester"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
