"""The report as text."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, TypeAlias

from lowtide.ir.graph import Origin

Data: TypeAlias = dict[str, Any]

_ESTIMATES = {"cycles": "cycles", "sram_bytes": "SRAM", "flash_bytes": "flash"}
_MOST_NAMES = 3
_MEMORY = {"weight_bytes": "weights", "activation_bytes": "live activations", "arena_bytes": "runtime arena"}


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def byte_size(count: int) -> str:
    for unit, size in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"


def origin(entry: Data) -> str:
    return str(Origin(entry["operator"], entry["module"], entry["source"]))


def headline(data: Data) -> str:
    delegated = sum(partition["operations"] for partition in data["partitions"])
    calls = f"{counted(delegated, 'operation')} in {counted(len(data['partitions']), 'delegate call')}"
    kernels = counted(sum(data["host_kernels"].values()), "host kernel call")
    if data["target"] == "portable":
        return kernels
    return f"{calls}, {kernels}, {counted(len(data['fallbacks']), 'fallback')}"


def memory(data: Data) -> str:
    return ", ".join(f"{label} {byte_size(data['memory'][key])}" for key, label in _MEMORY.items())


def state(buffers: list[Data]) -> str:
    more = f" and {len(buffers) - _MOST_NAMES:,} more" if len(buffers) > _MOST_NAMES else ""
    names = ", ".join(buffer["name"] for buffer in buffers[:_MOST_NAMES])
    return f"State: {names}{more} ({byte_size(sum(buffer['bytes'] for buffer in buffers))})"


def estimates(values: dict[str, int]) -> str:
    def shown(key: str, value: int) -> str:
        label = _ESTIMATES.get(key, key.removesuffix("_bytes").replace("_", " "))
        return f"{label} {byte_size(value) if key.endswith('_bytes') else format(value, ',')}"

    return ", ".join(shown(key, value) for key, value in values.items())


def accuracy(measured: Data) -> str:
    worst = min(measured["outputs"], key=measured["outputs"].get, default="")
    where = f" at worst, in {worst}," if len(measured["outputs"]) > 1 else ""
    samples = counted(measured["samples"], "held-out sample" if measured["held_out"] else "calibration sample")
    return f"Accuracy: {measured['snr_db']:.1f} dB{where} against float, on {samples}"


def _widened_lines(widened: list[Data]) -> Iterator[str]:
    alike = defaultdict(list)
    for entry in widened:
        alike[entry["tensor"], entry["dtype"]].append(entry["module"] or origin(entry))
    for (tensor, dtype), layers in alike.items():
        yield f"Widened to {dtype}: the {tensor} of {', '.join(dict.fromkeys(layers))}"


def _summary_lines(data: Data) -> Iterator[str]:
    yield f"{data['target']}, {data['precision']}: {headline(data)}, {counted(len(data['rewrites']), 'rewrite')}"
    if data["accuracy"]:
        yield accuracy(data["accuracy"])
        yield from _widened_lines(data["accuracy"]["widened"])
    yield f"Memory: {memory(data)}"
    if data["state"]:
        yield state(data["state"])
    if data["estimates"]:
        yield f"Estimates: {estimates(data['estimates'])}"
    if data["note"]:
        yield f"Note: {data['note']}"
    alike = defaultdict(list)
    for fallback in data["fallbacks"]:
        alike[fallback["limit"], fallback["remedy"]].append(origin(fallback))
    for (limit, remedy), layers in alike.items():
        yield from (f"Fallback: {layer}" for layer in dict.fromkeys(layers))
        yield f"  limit: {limit}"
        yield f"  remedy: {remedy}"


def _detail_lines(data: Data) -> Iterator[str]:
    for side in ("input", "output"):
        yield from (f"{side.title()} {tensor['name']}: {tensor['type']}" for tensor in data[f"{side}s"])
    yield from (f"State {it['name']}: {it['type']}{'' if it['written'] else ', only read'}" for it in data["state"])
    for number, part in enumerate(data["partitions"]):
        facts = [part["backend"], counted(part["operations"], "operation"), byte_size(part["payload_bytes"])]
        yield f"Partition {number}: {', '.join(filter(None, [*facts, estimates(part['estimates'])]))}"
    if data["host_kernels"]:
        yield f"Host kernels: {', '.join(f'{name} x{count}' for name, count in data['host_kernels'].items())}"
    for rewrite in data["rewrites"]:
        yield f"Rewrite: {origin(rewrite)}: {', '.join(rewrite['rules'])} ({rewrite['limit']})"


def _joined(lines: list[str]) -> str:
    """Names come from a file, which must not be able to steer a terminal."""
    return "\n".join(line if line.isprintable() else repr(line)[1:-1] for line in lines)


def summary(data: Data) -> str:
    return _joined(list(_summary_lines(data)))


def full(data: Data) -> str:
    return _joined([*_summary_lines(data), "", *_detail_lines(data)])
