"""Lowtide compiles a PyTorch model to an ExecuTorch `.pte` file for a CPU or an edge accelerator, and runs it."""

from lowtide.errors import LowtideError

__all__ = ["LowtideError"]
