"""Runs a graph on this machine, in code generated for its processor and for the exact shapes."""

from lowtide.runtime.cpu.model import CpuModel

__all__ = ["CpuModel"]
