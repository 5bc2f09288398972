"""Runs a graph on this machine, in code generated for its processor."""

from lowtide.runtime.cpu.model import CpuModel

__all__ = ["CpuModel"]
