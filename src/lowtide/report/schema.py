"""The shape of a report's data. It comes from a file, so it is checked before anything reads it."""

from __future__ import annotations

from typing import Any, TypeAlias

from lowtide.errors import FormatError

Data: TypeAlias = dict[str, Any]

_ORIGIN: Data = {"operator": str, "module": str, "source": str}
_TENSOR = {"name": str, "type": str, "scale": float | None, "zero_point": int | None}
_COUNTS = ("weight_bytes", "result_bytes", "live_bytes", "multiply_adds", "cycles", "planned_bytes")
_ERRORS = ("snr_db", "drop_db", "clipped", "error_share", "weights_error_share")
FIGURES = (*_COUNTS, *_ERRORS)  # of a layer. Each is None where it is not known

_LAYER = (
    _ORIGIN
    | {"label": str, "op": str, "type": str, "precision": str, "partition": int | None, "inputs": [int]}
    | dict.fromkeys(_COUNTS, int | None)
    | dict.fromkeys(_ERRORS, float | None)
)
_ACCURACY: Data = {
    "snr_db": float,
    "outputs": {str: float},
    "samples": int,
    "held_out": bool,
    "traced": bool,
    "widened": [_ORIGIN | {"tensor": str, "dtype": str}],
}
_NODE = _ORIGIN | {"op": str, "detail": str, "type": str, "inputs": [int], "partition": int | None}
_EARLIEST = {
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
    "graph": [_NODE],
}
_SHAPE = _EARLIEST | {"graph": [_NODE | {"layer": int | None}], "layers": [_LAYER]}


def _has_shape(value: Any, shape: Any) -> bool:
    if isinstance(shape, list):
        return isinstance(value, list) and all(_has_shape(item, shape[0]) for item in value)
    if not isinstance(shape, dict):
        return isinstance(value, shape) and not (isinstance(value, int | float) and not abs(value) < 1 << 63)
    if not isinstance(value, dict):
        return False
    if str in shape:
        return all(_has_shape(item, shape[str]) for item in value.values())
    return value.keys() == shape.keys() and all(_has_shape(value[key], shape[key]) for key in shape)


def _refers_within(data: Data) -> bool:
    graph, layers = data["graph"], range(len(data["layers"]))
    return (
        all(0 <= source < position for position, node in enumerate(graph) for source in node["inputs"])
        and all(node["layer"] is None or node["layer"] in layers for node in graph)
        and all(source in layers for layer in data["layers"] for source in layer["inputs"])
        and all(0 <= fallback["node"] < len(graph) for fallback in data["fallbacks"])
    )


def _with_layers(data: Data) -> Data:
    """Where the layers were not recorded, each node stands for one, of which no figure is known."""
    layers = [
        {key: value for key, value in node.items() if key != "detail"}
        | {"label": "", "precision": node["type"].partition("[")[0]}
        | dict.fromkeys(FIGURES)
        for node in data["graph"]
    ]
    return data | {"graph": [node | {"layer": at} for at, node in enumerate(data["graph"])], "layers": layers}


def checked(data: Any) -> Data:
    """The data, with the keys that an older file lacks."""
    if isinstance(data, dict):
        data = {"accuracy": None, "state": []} | data
        if isinstance(data["accuracy"], dict):
            data["accuracy"] = {"traced": False} | data["accuracy"]
        if "layers" not in data and _has_shape(data, _EARLIEST):
            data = _with_layers(data)
    is_valid = _has_shape(data, _SHAPE) and _refers_within(data)
    if not is_valid or not (data["accuracy"] is None or _has_shape(data["accuracy"], _ACCURACY)):
        raise FormatError("the file is damaged: its report is malformed")
    return data
