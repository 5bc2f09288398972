"""The many spellings of an operator's name, and which operators each stage holds."""

from __future__ import annotations

import difflib
from collections import Counter
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.ao.quantization.fx._decomposed  # registers quantized_decomposed
from torch import fx

from lowtide.errors import HarnessError
from lowtide.ir import Node, ops

DELEGATE_CALL = "higher_order.executorch_call_delegate"

_NAMESPACES = ("aten", "quantized_decomposed", "higher_order")
_EDGE_PREFIXES = ("executorch_exir_dialects_edge__ops_", "executorch.exir.dialects.edge._ops.")
_ALIASES = {
    "executorch_call_delegate": DELEGATE_CALL,
    "dim_order_ops._to_dim_order_copy": "aten._to_copy",
    "dim_order_ops._clone_dim_order": "aten.clone",
}


@dataclass(frozen=True)
class Name:
    """A namespace, an operator or one of its overloads, with dots between."""

    path: str
    is_edge: bool = False

    def count(self, operators: Counter[str]) -> int:
        return sum(count for name, count in operators.items() if f"{name}.".startswith(f"{self.path}."))


def parse_name(name: Any) -> Name:
    """Raises `HarnessError` for a name that no operator has."""
    text = name if isinstance(name, str) else _text_of(name)
    is_edge = text.startswith(_EDGE_PREFIXES)
    path = text.replace("::", ".")
    for prefix in ("torch.ops.", *_EDGE_PREFIXES):
        path = path.removeprefix(prefix)
    for candidate in _dotted(path) if is_edge and "." not in path else [path, f"aten.{path}"]:
        for alias, meaning in _ALIASES.items():
            if candidate in (alias, f"{alias}.default"):
                return Name(meaning, is_edge)
        if _exists(candidate):
            return Name(candidate, is_edge)
    known = {op.replace("::", ".") for op in torch._C._dispatch_get_all_op_names()} | {DELEGATE_CALL}
    hint = "".join(f": did you mean {guess!r}?" for guess in difflib.get_close_matches(path, known, n=1))
    raise HarnessError(f"there is no operator {text!r}{hint}")


def _text_of(operator: Any) -> str:
    if isinstance(operator, torch._ops.HigherOrderOperator):
        return f"higher_order.{operator.name()}"
    if type(operator).__name__ == "EdgeOpOverload":
        return _EDGE_PREFIXES[1] + operator.__name__
    return operator.name if isinstance(operator, torch._ops._OpNamespace) else str(operator)


def _dotted(flat: str) -> Iterable[str]:
    """The readings of a name whose dots became underscores."""
    yield flat
    for namespace in (*_NAMESPACES, "dim_order_ops"):
        if flat.startswith(f"{namespace}_"):
            rest = flat[len(namespace) + 1 :]
            yield f"{namespace}.{rest}"
            yield from (f"{namespace}.{rest[:i]}.{rest[i + 1 :]}" for i in range(1, len(rest)) if rest[i] == "_")


def _exists(path: str) -> bool:
    match path.split("."):
        case [namespace]:
            return namespace in _NAMESPACES
        case ["higher_order", name]:
            return path == DELEGATE_CALL or name in torch._ops._higher_order_ops
        case [namespace, name, *overload] if len(overload) < 2 and namespace.isidentifier():
            packet = getattr(getattr(torch.ops, namespace), name, None)
            return isinstance(packet, torch._ops.OpOverloadPacket) and set(overload) <= set(packet.overloads())
    return False


@dataclass(frozen=True)
class Operators:
    """What a stage's graph holds outside its delegates."""

    calls: Counter[str]
    # Quantizing a delegate's inputs and dequantizing its outputs. As in ExecuTorch, only an edge name finds them.
    boundary: Counter[str] = field(default_factory=Counter)

    def count(self, name: Name) -> int:
        return name.count(self.calls) + (name.count(self.boundary) if name.is_edge else 0)

    def __str__(self) -> str:
        return ", ".join(f"{count} x {name}" for name, count in sorted(self.calls.items())) or "no operator"


def model_calls(exported: Any, labels: Container[str] | None = None) -> list[fx.Node]:
    """The model's operator calls, or those with these labels."""
    graphs = (module.graph for module in exported.graph_module.modules() if isinstance(module, fx.GraphModule))
    calls = (call for graph in graphs for call in graph.nodes if isinstance(call.target, torch._ops.OpOverload))
    return [call for call in calls if labels is None or call.name in labels]


def as_exported(calls: Iterable[fx.Node]) -> Counter[str]:
    return Counter(str(call.target) for call in calls)


def as_edge(calls: Iterable[fx.Node]) -> Counter[str]:
    """Each call answers to its own name, and to those of the core operators that ExecuTorch turns it into."""
    names: Counter[str] = Counter()
    for call in calls:
        core = _core_operators(call)
        copies = Counter(f"{op.overloadpacket}_copy.{op._overloadname}" for op in core if op.is_view)
        own = Counter() if call.target.overloadpacket in {op.overloadpacket for op in core} else as_exported([call])
        names += Counter(map(str, core)) + copies + own
    return names


def _core_operators(call: Any) -> list[Any]:
    from torch._decomp import core_aten_decompositions
    from torch.fx.experimental.proxy_tensor import make_fx

    sources = call.all_input_nodes
    if not sources or call.target.namespace != "aten" or not all("val" in source.meta for source in sources):
        return [call.target]

    def on_values(*values: Any) -> Any:
        args, kwargs = fx.map_arg((call.args, call.kwargs), dict(zip(sources, values, strict=True)).__getitem__)
        return call.target(*args, **kwargs)

    trace = make_fx(torch.func.functionalize(on_values), core_aten_decompositions(), tracing_mode="symbolic")
    graph = trace(*(source.meta["val"] for source in sources)).graph
    return [node.target for node in graph.nodes if isinstance(node.target, torch._ops.OpOverload)]


def quantization_calls(nodes: Iterable[Node]) -> Counter[str]:
    """The calls that PT2E would use for these tensors: a pair for an activation, a dequantization for a weight."""
    names: Counter[str] = Counter()
    for node in nodes:
        if node.quant:
            kind = "tensor" if node.quant.axis is None else "channel"
            names[f"quantized_decomposed.dequantize_per_{kind}.default"] += 1
            names[f"quantized_decomposed.quantize_per_{kind}.default"] += not node.is_constant
    return +names


def conversion_calls(nodes: Iterable[Node]) -> Counter[str]:
    """The stock kernels that the casts among these nodes quantize and dequantize with."""
    names: Counter[str] = Counter()
    for node in nodes:
        if isinstance(node.op, ops.Cast):
            names["quantized_decomposed.quantize_per_tensor.default"] += bool(node.quant)
            names["quantized_decomposed.dequantize_per_tensor.default"] += bool(node.inputs[0].quant)
    return +names
