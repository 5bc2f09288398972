"""The Cortex-M cores that code can be made for."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import NamedTuple

from lowtide.errors import LowtideError
from lowtide.micro.machine.dsp import Dsp
from lowtide.micro.machine.helium import Helium


class _Design(NamedTuple):
    architecture: str
    float_unit: str  # LLVM's name for the least that the core has if it has any
    isa: Dsp


_DESIGNS = {
    "cortex-m4": _Design("thumbv7em", "vfp4d16sp", Dsp()),
    "cortex-m7": _Design("thumbv7em", "fp-armv8d16sp", Dsp()),
    "cortex-m33": _Design("thumbv8m.main", "fp-armv8d16sp", Dsp()),
    "cortex-m55": _Design("thumbv8.1m.main", "fp-armv8d16sp", Helium()),
    "cortex-m85": _Design("thumbv8.1m.main", "fp-armv8d16sp", Helium()),
}


@dataclass(frozen=True)
class Core:
    """With the soft float ABI, code uses no float instructions."""

    cpu: str
    has_hard_floats: bool = True

    @property
    def isa(self) -> Dsp:
        return _DESIGNS[self.cpu].isa

    @property
    def triple(self) -> str:
        """LLVM reads its parts by position, so all four are there."""
        return f"{_DESIGNS[self.cpu].architecture}-unknown-none-eabi{'hf' * self.has_hard_floats}"

    @property
    def features(self) -> str:
        """A core's name switches on all of its options, so those that it may lack are switched off."""
        features = ["-mve.fp", "-fpregs", "-vfp2sp", "-fp64", "-pacbti", "+dsp"]
        features += [f"+{_DESIGNS[self.cpu].float_unit}"] * self.has_hard_floats
        return ",".join(features + ["+mve"] * isinstance(self.isa, Helium))

    def __str__(self) -> str:
        return f"{self.cpu} ({self.isa.name}, {'hard' if self.has_hard_floats else 'soft'} float ABI)"


def is_microcontroller(triple: str | None, cpu: str | None) -> bool:
    return triple.startswith("thumb") if triple else (cpu or "").startswith("cortex-m")


def named_core(triple: str | None, cpu: str | None) -> Core:
    """Without a triple, the float ABI is hard. Without a core, it is the triple's first."""
    match = re.fullmatch(r"([\w.]+)(?:-unknown)?-none-eabi(hf)?", triple or "")
    names = [name for name, design in _DESIGNS.items() if not triple or (match and design.architecture == match[1])]
    if not names:
        known = ", ".join(dict.fromkeys(design.architecture for design in _DESIGNS.values()))
        raise LowtideError(f"cannot export for {triple!r}: give one of {known}, followed by -none-eabihf or -none-eabi")
    if cpu and cpu not in names:
        raise LowtideError(f"{cpu!r} is not a known {triple or 'Cortex-M'} core: choose from {', '.join(names)}")
    return Core(cpu or names[0], not match or bool(match[2]))
