"""How a model's arguments and results map to a graph's flat inputs and outputs."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from lowtide.errors import FormatError, InputError, LowtideError

# JSON-ready. One of ["tensor"], ["value", v], ["tuple", [tree]], ["list", [tree]] and ["dict", [[key, tree]]].
# Tensors are numbered in the order of a walk, and a value is one that the export fixed.
Tree: TypeAlias = list[Any]

TENSOR: Tree = ["tensor"]
COMPLEX: Tree = ["complex"]  # a result whose last axis has the two parts of complex numbers
DEFAULT_METHOD = "forward"
STATE_PREFIX = "self."  # of a state input's label, which no parameter's name can then equal
_PLAIN = (bool, int, float, str, type(None))
_NESTED = (tuple, list, dict)
_MAX_DEPTH = 32


@dataclass(frozen=True)
class StateTensor:
    """A buffer that some method writes, so that it keeps its value from one call to the next."""

    name: str
    initial: np.ndarray = field(compare=False)
    is_written: bool  # by this method


@dataclass(frozen=True)
class Signature:
    """The graph takes the arguments' tensors and then the `state`. It gives the results' and then the `written`."""

    parameters: dict[str, Tree]
    result: Tree
    state: tuple[StateTensor, ...] = ()  # those that are only read come first

    @property
    def written(self) -> list[StateTensor]:
        return [tensor for tensor in self.state if tensor.is_written]

    @classmethod
    def flat(cls, names: Sequence[str], output_count: int) -> Signature:
        """The signature of a function from tensors to a tensor, or to a tuple of them."""
        return cls(dict.fromkeys(names, TENSOR), TENSOR if output_count == 1 else ["tuple", [TENSOR] * output_count])

    @cached_property
    def input_names(self) -> list[str]:
        return _distinct(path for name, tree in self.parameters.items() for path in _tensor_paths(tree, name))

    @cached_property
    def output_names(self) -> list[str]:
        """A key where the model returns a dictionary, otherwise `output`, `output_0` and so on."""
        if self.result[0] == "dict":
            return _distinct(path for key, tree in self.result[1] for path in _tensor_paths(tree, str(key)))
        return _distinct(_tensor_paths(self.result, "output"))

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The tensors of a call. They may also be given flat: in order, or by their `input_names`."""
        names = self.input_names
        if len(args) + len(kwargs) == len(names) and not any(isinstance(arg, (*_PLAIN, *_NESTED)) for arg in args):
            rest = names[len(args) :]
            if all(name in kwargs for name in rest):
                return [*args, *(kwargs[name] for name in rest)]
        given = dict(zip(self.parameters, args, strict=False))
        takes = f"the program takes ({', '.join(self.parameters)})"
        if len(args) > len(self.parameters):
            raise InputError(f"{takes}, but {len(args)} inputs were given")
        for name in kwargs:
            if name in given or name not in self.parameters:
                raise InputError(f"{takes}, but {name!r} is {'given twice' if name in given else 'not one of those'}")
        given.update(kwargs)
        tensors: list[Any] = []
        for name, tree in self.parameters.items():
            if name in given:
                tensors.extend(_tensors(tree, given[name], name))
            elif any(_tensor_paths(tree, name)):
                raise InputError(f"{takes}, but {name!r} is missing")
        return tensors

    def unflatten(self, outputs: Sequence[Any]) -> Any:
        """The outputs, nested as the model nests them."""
        return _filled(self.result, iter(outputs))

    def to_json(self) -> dict[str, Any]:
        return {"parameters": [[name, tree] for name, tree in self.parameters.items()], "result": self.result}

    @classmethod
    def from_json(cls, data: Any) -> Signature:
        match data:
            case {"parameters": parameters, "result": result} if _is_tree(["dict", parameters]) and _is_tree(result):
                return cls({str(name): tree for name, tree in parameters}, result)
        raise FormatError("the program's signature is damaged")


def choose_method(names: Collection[str], name: str | None) -> str:
    """Without a name it is `forward`."""
    if (name := DEFAULT_METHOD if name is None else name) not in names:
        raise LowtideError(
            f"the program has no method {name!r}: choose {' or '.join(map(repr, names))}, "
            "with model.methods[NAME] or --method NAME"
        )
    return name


def _is_tree(tree: Any, depth: int = 0) -> bool:
    if depth > _MAX_DEPTH:
        return False
    match tree:
        case ["tensor" | "complex"]:
            return True
        case ["value", value]:
            return isinstance(value, _PLAIN)
        case ["tuple" | "list", list(items)]:
            return all(_is_tree(item, depth + 1) for item in items)
        case ["dict", list(pairs)] if all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            return all(isinstance(key, _PLAIN) and _is_tree(item, depth + 1) for key, item in pairs)
    return False


def _children(tree: Tree) -> list[tuple[Any, Tree]]:
    if tree[0] == "dict":
        return [(key, item) for key, item in tree[1]]
    return list(enumerate(tree[1])) if tree[0] in ("tuple", "list") else []


def _tensor_paths(tree: Tree, path: str) -> Iterator[str]:
    if tree in (TENSOR, COMPLEX):
        yield path
    for key, item in _children(tree):
        yield from _tensor_paths(item, f"{path}_{key}")


def _distinct(paths: Iterable[str]) -> list[str]:
    """Paths can coincide, as the first item of `x` and an `x_0` do. A repeat gets its position added."""
    names: dict[str, None] = {}
    for position, name in enumerate(paths):
        while name in names:
            name += f"_{position}"
        names[name] = None
    return list(names)


def _tensors(tree: Tree, given: Any, path: str) -> Iterator[Any]:
    children = _children(tree)
    match tree[0]:
        case "tensor":
            yield given
        case "value" if not (isinstance(given, _PLAIN) and given == tree[1]):
            raise InputError(f"{path} was fixed to {tree[1]!r} when the model was exported: compile again to change it")
        case "dict" if not (isinstance(given, Mapping) and set(given) == {key for key, _ in children}):
            raise InputError(f"{path} must be a dictionary with the keys {[key for key, _ in children]}")
        case "tuple" | "list" if not (isinstance(given, tuple | list) and len(given) == len(children)):
            raise InputError(f"{path} must be a {tree[0]} of {len(children)} items")
    for key, item in children:
        yield from _tensors(item, given[key], f"{path}[{key!r}]")


def _filled(tree: Tree, tensors: Iterator[Any]) -> Any:
    match tree[0]:
        case "tensor":
            return next(tensors)
        case "complex":
            pairs = np.ascontiguousarray(next(tensors))
            return pairs.view(np.result_type(pairs.dtype, np.complex64))[..., 0]
        case "value":
            return tree[1]
        case "dict":
            return {key: _filled(item, tensors) for key, item in tree[1]}
    items = [_filled(item, tensors) for item in tree[1]]
    return tuple(items) if tree[0] == "tuple" else items
