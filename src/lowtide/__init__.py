"""Lowtide compiles a PyTorch model to an ExecuTorch `.pte` file for a CPU or an edge accelerator, and runs it."""

import importlib
from typing import TYPE_CHECKING, Any

from lowtide.errors import LowtideError
from lowtide.forking import delaying_fork

if TYPE_CHECKING:
    from lowtide.c_export import export_c
    from lowtide.compiler import compile
    from lowtide.program import Program
    from lowtide.quantize.options import Quantization
    from lowtide.report import Report
    from lowtide.runtime.model import Model, load
    from lowtide.runtime.preprocessing import Preprocessing

__all__ = ["LowtideError", "Model", "Preprocessing", "Program", "Quantization", "Report", "compile", "export_c", "load"]

# Each is imported when it is first used, so that `import lowtide` is immediate.
_HOMES = {
    "compile": "compiler",
    "export_c": "c_export",
    "load": "runtime.model",
    "Model": "runtime.model",
    "Preprocessing": "runtime.preprocessing",
    "Program": "program",
    "Quantization": "quantize.options",
    "Report": "report",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with delaying_fork():
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
