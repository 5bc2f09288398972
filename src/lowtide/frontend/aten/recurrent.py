"""LSTM, GRU and plain recurrent layers, as scans over time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from lowtide.frontend.aten.arithmetic import add, binary, sub
from lowtide.frontend.aten.movement import select, transpose
from lowtide.frontend.aten.products import linear
from lowtide.frontend.aten.table import TrainingMode, imports
from lowtide.ir import Graph, Node, build, control

State = Sequence[Node]
# From the projected input, the projected hidden state and the state, to the next state. The hidden state is first.
Cell = Callable[[Node, Node, State], State]


class _Weights(NamedTuple):
    input: Node
    hidden: Node
    input_bias: Node | None = None
    hidden_bias: Node | None = None
    projection: Node | None = None


def _weights(parameters: Sequence[Node], has_biases: bool) -> _Weights:
    if has_biases:
        return _Weights(*parameters)
    input, hidden, *projection = parameters
    return _Weights(input, hidden, None, None, *projection)


def _gates(x: Node, count: int) -> list[Node]:
    size = x.shape[-1] // count
    return [build.slice_axis(x, x.rank - 1, index * size, size) for index in range(count)]


def _lstm(from_input: Node, from_hidden: Node, state: State) -> State:
    functions = ("sigmoid", "sigmoid", "tanh", "sigmoid")
    admit, retain, candidate, emit = map(build.unary, functions, _gates(add(from_hidden, from_input), 4))
    memory = add(binary("mul", retain, state[1]), binary("mul", admit, candidate))
    return [binary("mul", emit, build.unary("tanh", memory)), memory]


def _gru(from_input: Node, from_hidden: Node, state: State) -> State:
    inputs, hiddens = _gates(from_input, 3), _gates(from_hidden, 3)
    reset, update = (build.unary("sigmoid", add(inputs[gate], hiddens[gate])) for gate in (0, 1))
    candidate = build.unary("tanh", add(inputs[2], binary("mul", reset, hiddens[2])))
    return [add(candidate, binary("mul", update, sub(state[0], candidate)))]


def _tanh(from_input: Node, from_hidden: Node, state: State) -> State:
    return [build.unary("tanh", add(from_hidden, from_input))]


def _relu(from_input: Node, from_hidden: Node, state: State) -> State:
    return [build.clamp(add(from_hidden, from_input), 0)]


def _step(cell: Cell, from_input: Node, state: State, weights: _Weights) -> State:
    hidden, *rest = cell(from_input, linear(state[0], weights.hidden, weights.hidden_bias), state)
    return [linear(hidden, weights.projection) if weights.projection else hidden, *rest]


def _stacked(parts: Sequence[Node]) -> Node:
    return build.reshape(build.concat(parts, 0), (len(parts), *parts[0].shape))


def _sweep(cell: Cell, x: Node, state: State, weights: _Weights, backward: bool) -> tuple[Node, State]:
    """One direction of one layer. The input is projected for all steps at once."""
    from_input = linear(x, weights.input, weights.input_bias)
    computed = {
        name: it
        for name in ("hidden", "hidden_bias", "projection")
        if (it := getattr(weights, name)) and not it.is_constant
    }
    carried, others = control.stand_ins(state), control.stand_ins(list(computed.values()))
    (step,) = control.stand_ins([from_input], sliced=True)
    following = _step(cell, step, carried, weights._replace(**dict(zip(computed, others, strict=True))))
    body = Graph((*carried, step, *others), (*following, following[0]))
    *final, outputs = control.scan(body, state, [from_input], list(computed.values()), backward=backward)
    return outputs, final


def layers(
    cell: Cell,
    x: Node,
    initial: Node | State,
    parameters: Sequence[Node],
    has_biases: bool,
    depth: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Node]:
    if training and dropout and depth > 1:
        raise TrainingMode
    initial = [initial] if isinstance(initial, Node) else initial
    directions = 1 + bidirectional
    width = len(parameters) // (depth * directions)
    x = transpose(x, 0, 1) if batch_first else x
    finals = []
    for layer in range(depth):
        outputs = []
        for index in range(layer * directions, (layer + 1) * directions):
            weights = _weights(parameters[index * width : (index + 1) * width], has_biases)
            state = [select(part, 0, index) for part in initial]
            output, final = _sweep(cell, x, state, weights, backward=index % directions == 1)
            outputs.append(output)
            finals.append(final)
        x = build.concat(outputs, 2)
    return [transpose(x, 0, 1) if batch_first else x, *map(_stacked, zip(*finals, strict=True))]


def single_step(cell: Cell, x: Node, state: Node | State, *parameters: Node) -> Node | State:
    weights = _Weights(*parameters)
    from_input = linear(x, weights.input, weights.input_bias)
    if isinstance(state, Node):
        return _step(cell, from_input, [state], weights)[0]
    return _step(cell, from_input, state, weights)


for _name, _cell in {"lstm": _lstm, "gru": _gru, "rnn_tanh": _tanh, "rnn_relu": _relu}.items():
    imports(f"{_name}.input", stepwise=True)(partial(layers, _cell))
    imports(f"{_name}_cell", stepwise=True)(partial(single_step, _cell))
