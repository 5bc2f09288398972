"""What runs where, and why."""

from __future__ import annotations

import copy
from typing import Any

from lowtide.errors import FormatError
from lowtide.report import page, text

_ORIGIN: dict[str, Any] = {"operator": str, "module": str, "source": str}
_TENSOR = {"name": str, "type": str, "scale": float | None, "zero_point": int | None}
_ACCURACY: dict[str, Any] = {
    "snr_db": float,
    "outputs": {str: float},
    "samples": int,
    "held_out": bool,
    "widened": [_ORIGIN | {"tensor": str, "dtype": str}],
}
_SHAPE = {
    "target": str,
    "precision": str,
    "accuracy": dict | None,
    "note": str,
    "inputs": [_TENSOR],
    "outputs": [_TENSOR],
    "state": [{"name": str, "type": str, "bytes": int, "written": bool}],
    "partitions": [{"backend": str, "operations": int, "payload_bytes": int, "estimates": {str: int}}],
    "host_kernels": {str: int},
    "fallbacks": [_ORIGIN | {"limit": str, "remedy": str, "node": int}],
    "rewrites": [_ORIGIN | {"limit": str, "rules": [str]}],
    "memory": {"weight_bytes": int, "activation_bytes": int, "arena_bytes": int},
    "estimates": {str: int},
    "graph": [_ORIGIN | {"op": str, "detail": str, "type": str, "inputs": [int], "partition": int | None}],
}


def _has_shape(value: Any, shape: Any) -> bool:
    if isinstance(shape, list):
        return isinstance(value, list) and all(_has_shape(item, shape[0]) for item in value)
    if not isinstance(shape, dict):
        return isinstance(value, shape) and not (isinstance(value, int) and abs(value) >> 63)
    if not isinstance(value, dict):
        return False
    if str in shape:
        return all(_has_shape(item, shape[str]) for item in value.values())
    return value.keys() == shape.keys() and all(_has_shape(value[key], shape[key]) for key in shape)


class Report:
    """`str` gives it in full, and `summary` in a few lines that still name every fallback and each widened layer."""

    def __init__(self, data: dict[str, Any]) -> None:
        data = {"accuracy": None, "state": []} | data if isinstance(data, dict) else data  # older files lack these
        valid = _has_shape(data, _SHAPE) and all(
            0 <= source < position for position, node in enumerate(data["graph"]) for source in node["inputs"]
        )
        if not valid or not (data["accuracy"] is None or _has_shape(data["accuracy"], _ACCURACY)):
            raise FormatError("the file is damaged: its report is malformed")
        self._data = data

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self._data)

    def to_html(self) -> str:
        """One self-contained page that draws the graph, coloured by partition."""
        return page.render(self._data)

    def summary(self) -> str:
        return text.summary(self._data)

    def __str__(self) -> str:
        return text.full(self._data)

    __repr__ = summary
