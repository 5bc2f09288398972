"""Runs Arm's Vela compiler."""

from __future__ import annotations

import csv
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from lowtide.errors import VendorError
from lowtide.formats.vela import Stream, StreamTensor
from lowtide.runtime import worker
from lowtide.targets.ethos_u.settings import Settings

_KIB = 1024
_NOWHERE = 2**64 - 1  # the offset of a tensor that Vela has not placed
TABULATE_LAYERS = "--verbose-performance"
READ_WEIGHTS_IN_PLACE = "--disable-buffering"
FOR_LINUX = ("--separate-io-regions", "--cop-format=COP2")


class Step(NamedTuple):
    """Vela's estimates for one operation of the NPU."""

    operator: int  # the number of the TOSA operator that it stems from
    cycles: int
    sram_bytes: int  # in use meanwhile


@dataclass(frozen=True)
class Compiled:
    stream: Stream
    estimates: dict[str, int]
    steps: list[Step]
    files: dict[str, bytes]  # all that Vela wrote, by the end of each name


def compile_tosa(tosa: bytearray, settings: Settings, extra_flags: Sequence[str] = ()) -> Compiled:
    with tempfile.TemporaryDirectory(prefix="lowtide-") as name:
        source = Path(name, "model.tosa")
        source.write_bytes(tosa)
        flags = [*settings.flags, "--output-format=raw", "--enable-debug-db", f"--output-dir={name}", *extra_flags]
        worker.call("Vela", _main, [*flags, str(source)])
        (summary,) = Path(name).glob("model_summary_*.csv")
        files = {path.name.removeprefix("model"): path.read_bytes() for path in Path(name).glob("model_*")}
        with np.load(Path(name, "model_vela.npz"), allow_pickle=False) as raw:
            stream, fast_scratch_bytes = _read_stream(raw), int(raw["scratch_fast_size"])
        estimates = _read_estimates(summary, stream) | {"fast_scratch_bytes": fast_scratch_bytes}
        return Compiled(stream, estimates, _read_steps(files["_debug.xml"]), files)


def _main(arguments: list[str]) -> None:
    from ethosu.vela.vela import main

    if status := main(arguments):
        raise VendorError(f"its exit status is {status}")


def _read_stream(raw: Any) -> Stream:
    def tensors(side: str) -> tuple[StreamTensor, ...]:
        columns = (raw[f"{side}_{name}"].tolist() for name in ("shape", "elem_size", "offset", "region"))
        return tuple(StreamTensor(tuple(shape), *rest) for shape, *rest in zip(*columns, strict=True))

    if any(tensor.offset == _NOWHERE for tensor in (*tensors("input"), *tensors("output"))):
        raise VendorError("Vela's output is unusable: it gives an input or an output no place in memory")
    # ExecuTorch's backend copies the inputs into the scratch memory, even under Linux, where they have their own.
    scratch = max([int(raw["scratch_shape"][0]), *(tensor.end for tensor in tensors("input"))])
    commands, weights = (raw[name].tobytes() for name in ("cmd_data", "weight_data"))
    return Stream(commands, weights, scratch, tensors("input"), tensors("output"))


def _read_steps(database: bytes) -> list[Step]:
    """Operations that are fused into another have a row too, without cycles.

    Vela names no source for some operations of its own making. Such a one counts towards the step before it.
    """
    tables = {table.get("name"): (table.text or "").strip() for table in ElementTree.fromstring(database)}
    sources, rows = (csv.DictReader(tables.get(name, "").splitlines()) for name in ("source", "perf"))
    operators = {source["id"]: key for source in sources if (key := int(source["ext_key"])) >= 0}
    steps, operator = [], min(operators.values(), default=0)
    for row in rows:
        if cycles := int(row["op_cycles"]):
            operator = operators.get(row["source_id"], operator)
            steps.append(Step(operator, cycles, int(row["staging_usage"])))
    return steps


def _read_estimates(path: Path, stream: Stream) -> dict[str, int]:
    (row,) = csv.DictReader(path.read_text().splitlines())
    return {
        "cycles": round(float(row["cycles_total"])),
        "sram_bytes": round(float(row["sram_memory_used"]) * _KIB),
        "flash_bytes": len(stream.weights) + len(stream.commands),
        "scratch_bytes": stream.scratch_size,
    }
