"""The NPU and the memory system that Vela compiles for."""

from __future__ import annotations

import configparser
import importlib.resources
import os
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

from lowtide.errors import LowtideError

_SYSTEM, _MODE = "System_Config.", "Memory_Mode."
_PORT_BITS = {"u55": 64, "u65": 128, "u85": 128}
_LEAST_DECODED = 8  # weights that the decoder gives in a cycle
_MACS_PER_DECODED = 32  # of the larger NPUs, which have several decoders


@dataclass(frozen=True)
class Settings:
    """Vela's options of the same names. `config` is an absolute path, or one among the files that come with it."""

    accelerator_config: str
    system_config: str
    memory_mode: str
    config: str
    optimise: str
    arena_cache_size: int | None

    def __post_init__(self) -> None:
        for part, chosen in ((_SYSTEM, self.system_config), (_MODE, self.memory_mode)):
            offered = [name.removeprefix(part) for name in self._sections if name.startswith(part)]
            if chosen not in offered:
                raise LowtideError(f"Vela has no {part[:-1].lower()} {chosen!r}: choose from {', '.join(offered)}")
        if self.optimise not in ("Performance", "Size"):
            raise LowtideError(f"optimise must be 'Performance' or 'Size', not {self.optimise!r}")
        if self.arena_cache_size is not None and (type(self.arena_cache_size) is not int or self.arena_cache_size < 0):
            raise LowtideError(f"arena_cache_size must be a number of bytes, not {self.arena_cache_size!r}")

    @property
    def flags(self) -> list[str]:
        return [f"--{name.replace('_', '-')}={value}" for name, value in asdict(self).items() if value is not None]

    def arriving_bits(self, products: float) -> float:
        """How many bits the weights' memory delivers while one weight is decoded and used in so many products."""
        _, family, macs = self.accelerator_config.split("-")
        cycles = max(products / int(macs), 1 / max(_LEAST_DECODED, int(macs) / _MACS_PER_DECODED))
        port = self._value(_MODE + self.memory_mode, "const_mem_area", "Axi0")
        system = _SYSTEM + self.system_config
        memory = self._value(system, f"{port}_port", "Sram")
        try:
            clock, ports = (float(self._value(system, f"{memory}_{key}", "1")) for key in ("clock_scale", "ports_used"))
        except ValueError as error:
            raise LowtideError(f"cannot read the Vela configuration {self.config}: {error}") from error
        return cycles * _PORT_BITS[family] * clock * max(ports, 1)

    @cached_property
    def _sections(self) -> configparser.ConfigParser:
        sections = configparser.ConfigParser(interpolation=None)
        try:
            sections.read_string((importlib.resources.files("ethosu") / "config_files" / self.config).read_text())
        except (OSError, UnicodeError, configparser.Error) as error:
            raise LowtideError(f"cannot read the Vela configuration {self.config}: {error}") from error
        return sections

    def _value(self, section: str, key: str, default: str) -> str:
        """A section has the values of the one that it inherits from. Vela itself reports a missing one, or a loop."""
        for _ in self._sections:
            if self._sections.has_option(section, key):
                return self._sections.get(section, key)
            section = self._sections.get(section, "inherit", fallback=section)
        return default


def config_path(path: str | os.PathLike[str] | None) -> str:
    """The user's configuration file, or the one that comes with Vela."""
    return str(Path(path).absolute()) if path else "Arm/vela.ini"
