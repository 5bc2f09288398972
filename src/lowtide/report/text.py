"""The report as text."""

from __future__ import annotations

from collections.abc import Iterator

from lowtide.report import groups, verdict
from lowtide.report.schema import Data
from lowtide.report.wording import byte_size, counted, layer_name, merged

_ESTIMATES = {"cycles": "cycles", "sram_bytes": "SRAM", "flash_bytes": "flash"}
_MOST_NAMES = 3
_MEMORY = {"weight_bytes": "weights", "activation_bytes": "live activations", "arena_bytes": "runtime arena"}


def estimates(values: dict[str, int]) -> str:
    def shown(key: str, value: int) -> str:
        label = _ESTIMATES.get(key, key.removesuffix("_bytes").replace("_", " "))
        return f"{label} {byte_size(value) if key.endswith('_bytes') else format(value, ',')}"

    return ", ".join(shown(key, value) for key, value in values.items())


def _state(buffers: list[Data]) -> str:
    names = merged(buffer["name"] for buffer in buffers)
    more = " and more" if len(names) > _MOST_NAMES else ""
    return f"State: {', '.join(names[:_MOST_NAMES])}{more} ({byte_size(sum(buffer['bytes'] for buffer in buffers))})"


def _accuracy_lines(data: Data) -> Iterator[str]:
    yield f"Accuracy: {verdict.measurement(data['accuracy'])}"
    culprits = [data["layers"][at] for at in verdict.leaders(data["layers"], "error_share")]
    if culprits and data["accuracy"]["traced"]:
        shares = (f"{layer['error_share']:.0%} from {layer_name(layer)}" for layer in culprits)
        yield f"Error: {', '.join(shares)}"
    yield from (f"Widened to {dtype}: the {tensor} of {layers}" for dtype, tensor, layers in groups.widened(data))


def _summary_lines(data: Data) -> Iterator[str]:
    yield f"Verdict: {verdict.sentence(data)}"
    fallbacks = [counted(len(data["fallbacks"]), "fallback")] * (data["target"] != "portable")
    counts = [verdict.calls(data), *fallbacks, counted(len(data["rewrites"]), "rewrite")]
    yield f"{data['target']}, {data['precision']}: {', '.join(counts)}"
    if data["accuracy"]:
        yield from _accuracy_lines(data)
    yield "Memory: " + ", ".join(f"{label} {byte_size(data['memory'][key])}" for key, label in _MEMORY.items())
    if data["state"]:
        yield _state(data["state"])
    if data["estimates"]:
        yield f"Estimates: {estimates(data['estimates'])}"
    if data["note"]:
        yield f"Note: {data['note']}"
    for group in groups.fallbacks(data):
        yield from (f"Fallback: {place}" for place in group.places)
        yield f"  limit: {group.limit}"
        yield f"  remedy: {group.answer}"


def _detail_lines(data: Data) -> Iterator[str]:
    yield from (f"{role} {names}: {type}" for role, names, type in groups.tensors(data))
    for numbers, part in groups.partitions(data):
        facts = [part["backend"], counted(part["operations"], "operation"), byte_size(part["payload_bytes"])]
        yield f"Partition {numbers}: {', '.join(filter(None, [*facts, estimates(part['estimates'])]))}"
    if data["host_kernels"]:
        yield f"Host kernels: {', '.join(f'{name} x{count}' for name, count in data['host_kernels'].items())}"
    for group in groups.rewrites(data):
        yield f"Rewrite: {'; '.join(group.places)}: {group.answer} ({group.limit})"


def _joined(lines: list[str]) -> str:
    """Names come from a file, which must not be able to steer a terminal."""
    return "\n".join(line if line.isprintable() else repr(line)[1:-1] for line in lines)


def summary(data: Data) -> str:
    return _joined(list(_summary_lines(data)))


def full(data: Data) -> str:
    return _joined([*_summary_lines(data), "", *_detail_lines(data)])
