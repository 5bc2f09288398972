"""Runs Arm's Vela compiler."""

from __future__ import annotations

import configparser
import csv
import importlib.resources
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lowtide.errors import LowtideError, VendorError
from lowtide.formats.vela import Stream, StreamTensor
from lowtide.runtime import worker

_KIB = 1024
ESTIMATE_LAYERS = "--verbose-performance"
READ_WEIGHTS_IN_PLACE = "--disable-buffering"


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
        sections = configparser.ConfigParser()
        try:
            sections.read_string((importlib.resources.files("ethosu") / "config_files" / self.config).read_text())
        except (OSError, UnicodeError, configparser.Error) as error:
            raise LowtideError(f"cannot read the Vela configuration {self.config}: {error}") from error
        for part, chosen in (("System_Config.", self.system_config), ("Memory_Mode.", self.memory_mode)):
            offered = [name.removeprefix(part) for name in sections if name.startswith(part)]
            if chosen not in offered:
                raise LowtideError(f"Vela has no {part[:-1].lower()} {chosen!r}: choose from {', '.join(offered)}")
        if self.optimise not in ("Performance", "Size"):
            raise LowtideError(f"optimise must be 'Performance' or 'Size', not {self.optimise!r}")
        if self.arena_cache_size is not None and (type(self.arena_cache_size) is not int or self.arena_cache_size < 0):
            raise LowtideError(f"arena_cache_size must be a number of bytes, not {self.arena_cache_size!r}")

    @property
    def flags(self) -> list[str]:
        return [f"--{name.replace('_', '-')}={value}" for name, value in vars(self).items() if value is not None]


def config_path(path: str | os.PathLike[str] | None) -> str:
    """The user's configuration file, or the one that comes with Vela."""
    return str(Path(path).absolute()) if path else "Arm/vela.ini"


@dataclass(frozen=True)
class Compiled:
    stream: Stream
    estimates: dict[str, int]
    files: dict[str, bytes]  # all that Vela wrote, by the end of each name


def compile_tosa(tosa: bytearray, settings: Settings, extra_flags: Sequence[str] = ()) -> Compiled:
    with tempfile.TemporaryDirectory(prefix="lowtide-") as name:
        source = Path(name, "model.tosa")
        source.write_bytes(tosa)
        flags = [*settings.flags, "--output-format=raw", f"--output-dir={name}", *extra_flags]
        worker.call("Vela", _main, [*flags, str(source)])
        (summary,) = Path(name).glob("model_summary_*.csv")
        files = {path.name.removeprefix("model"): path.read_bytes() for path in Path(name).glob("model_*")}
        stream = _read_stream(Path(name, "model_vela.npz"))
        return Compiled(stream, _read_estimates(summary, stream), files)


def _main(arguments: list[str]) -> None:
    from ethosu.vela.vela import main

    if status := main(arguments):
        raise VendorError(f"its exit status is {status}")


def _read_stream(path: Path) -> Stream:
    with np.load(path, allow_pickle=False) as raw:

        def tensors(side: str) -> tuple[StreamTensor, ...]:
            columns = (raw[f"{side}_{name}"].tolist() for name in ("shape", "elem_size", "offset", "region"))
            return tuple(StreamTensor(tuple(shape), *rest) for shape, *rest in zip(*columns, strict=True))

        scratch = int(raw["scratch_shape"][0])
        return Stream(
            raw["cmd_data"].tobytes(), raw["weight_data"].tobytes(), scratch, tensors("input"), tensors("output")
        )


def _read_estimates(path: Path, stream: Stream) -> dict[str, int]:
    (row,) = csv.DictReader(path.read_text().splitlines())
    return {
        "cycles": round(float(row["cycles_total"])),
        "sram_bytes": round(float(row["sram_memory_used"]) * _KIB),
        "flash_bytes": len(stream.weights) + len(stream.commands),
        "scratch_bytes": stream.scratch_size,
    }
