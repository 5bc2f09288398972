"""PyTorch's higher-order operators for control flow: `cond`, `while_loop`, `scan` and `map`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from torch import fx

from lowtide.errors import UnsupportedError
from lowtide.frontend.aliasing import MutableTensor
from lowtide.frontend.items import SYMBOLIC, Item, as_node
from lowtide.ir import Graph, Node, build, control
from lowtide.ir.types import BOOL

Run: TypeAlias = Callable[[fx.GraphModule, list[Any]], Any]


def _as_value(node: Node, example: Any) -> Item | MutableTensor:
    return Item.of(node, example) if isinstance(example, SYMBOLIC) else MutableTensor(node)


def _flag(node: Node) -> Node:
    return build.cast(build.reshape(node, ()), BOOL)


class _Body:
    """A block, imported as a graph. It takes the `changing` inputs, and those `operands` that are computed."""

    def __init__(self, run: Run, block: fx.GraphModule, changing: Sequence[Node], operands: Sequence[Any]) -> None:
        outside = {at: as_node(it) for at, it in enumerate(operands) if isinstance(it, Item | MutableTensor)}
        computed = {at: node for at, node in outside.items() if not node.is_constant}
        inside = dict(zip(computed, control.stand_ins(list(computed.values())), strict=True))
        examples = [node.meta.get("val") for node in block.graph.find_nodes(op="placeholder")]
        given = [*changing, *((outside | inside).get(at, operand) for at, operand in enumerate(operands))]
        values = [_as_value(x, it) if isinstance(x, Node) else x for x, it in zip(given, examples, strict=True)]
        results = run(block, values)
        self.inputs, self.captured = (*changing, *inside.values()), list(computed.values())
        self.results = [as_node(it) for it in (results if isinstance(results, list) else [results]) if it is not None]
        self.values = values
        self.written = {at for at, it in enumerate(values) if isinstance(it, MutableTensor) and it.is_written}

    def graph(self, outputs: Sequence[Node]) -> Graph:
        return Graph(self.inputs, tuple(outputs))


def _loop_body(run: Run, block: fx.GraphModule, changing: Sequence[Node], operands: Sequence[Any]) -> _Body:
    body = _Body(run, block, changing, operands)
    if body.written:
        raise UnsupportedError("its body writes into a tensor from outside: carry that tensor, and clone() it first")
    return body


def _cond(run: Run, predicate: Any, then: fx.GraphModule, otherwise: fx.GraphModule, operands: list[Any]) -> list[Node]:
    flag = _flag(as_node(predicate))
    if flag.is_constant:
        return [as_node(it) for it in run(then if flag.data else otherwise, operands) if it is not None]
    branches = [_Body(run, block, (), operands) for block in (then, otherwise)]
    written, count = sorted(branches[0].written | branches[1].written), len(branches[0].results)
    bodies = tuple(it.graph([*it.results, *(as_node(it.values[at]) for at in written)]) for it in branches)
    results = control.call(control.Cond(0, bodies), [flag, *branches[0].captured])
    for at, value in zip(written, results[count:], strict=True):
        operands[at].write(value)
    return results[:count]


def _while(run: Run, test: fx.GraphModule, step: fx.GraphModule, carried: list[Any], others: list[Any]) -> list[Node]:
    first = list(map(as_node, carried))
    asking, stepping = (_loop_body(run, block, control.stand_ins(first), others) for block in (test, step))
    bodies = (asking.graph(list(map(_flag, asking.results))), stepping.graph(stepping.results))
    return control.call(control.While(0, bodies), [*first, *stepping.captured])


def _scan(run: Run, step: fx.GraphModule, carried: list[Any], sliced: list[Any], others: list[Any]) -> list[Node]:
    first, sequences = list(map(as_node, carried)), list(map(as_node, sliced))
    if not sequences:
        raise UnsupportedError("it has no tensor to step through: give it one as long as the loop, or use while_loop")
    body = _loop_body(run, step, [*control.stand_ins(first), *control.stand_ins(sequences, sliced=True)], others)
    return control.scan(body.graph(body.results), first, sequences, body.captured)


CONTROL_FLOW: dict[str, Callable[..., list[Node]]] = {
    "cond": _cond,
    "while_loop": _while,
    "scan": _scan,
    "map_impl": lambda run, step, sliced, others: _scan(run, step, [], sliced, others),
}


def import_flow(name: str, run: Run, args: Sequence[Any], examples: Sequence[Any]) -> list[Any]:
    """The values of the call's results. `examples` are PyTorch's."""
    results = iter(CONTROL_FLOW[name](run, *args))
    return [None if example is None else _as_value(next(results), example) for example in examples]
