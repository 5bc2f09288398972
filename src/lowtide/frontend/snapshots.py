"""Everything that a model's `forward` could change: seeing what it did change, and putting that back."""

from __future__ import annotations

import copy
import itertools
import operator
import random
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

SCALARS = (bool, int, float, complex, str, bytes, type(None), np.generic)
_REGISTRIES = ("_modules", "_parameters", "_buffers")  # a module's items appear as its attributes
_ITERATORS: tuple[type, ...] = (itertools.count, itertools.cycle, *(type(iter(kind())) for kind in (list, tuple)))
_LEAVES: tuple[type, ...] = (*SCALARS, torch.Tensor, np.ndarray, *_ITERATORS)
_LOOKAHEAD = 8


@dataclass
class Place:
    """One mutable thing: its items as they were, and how to read and replace them."""

    path: str
    items: dict[Any, Any]
    read: Callable[[], dict[Any, Any]]
    write: Callable[[dict[Any, Any]], Any]
    spell: str  # formats the path and a key as an item's path
    owner: tuple[Place, Any] | None  # for a sequence, the named item that holds it

    def path_of(self, key: Any) -> str:
        return self.spell.format(self.path, key).lstrip(".")


class Snapshot:
    """Attributes, containers and plain objects, and the class attributes, closures and globals of each `forward`.

    Tensors are held by reference. `preserved` keeps their values too.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self.places: list[Place] = []
        self.leaves: dict[str, Any] = {}
        self.homes: dict[str, tuple[Place, Any]] = {}  # the named item that is or holds each leaf
        self._versions: dict[str, int] = {}  # how often each tensor has been written in place
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []
        self._iterators: list[tuple[Place, Any, Any]] = []
        self._seen: dict[int, Any] = {}
        self._waiting: deque[tuple[str, Any, Any]] = deque([("", model, None)])
        while self._waiting:
            self._visit(*self._waiting.popleft())

    def changes(self, later: Snapshot) -> list[str]:
        """The paths of the leaves that are new, gone, replaced or written."""
        return [
            path
            for path in self.leaves | later.leaves
            if not _is_same(self.leaves.get(path, ...), later.leaves.get(path, ...))
            or self._versions.get(path) != later._versions.get(path)
        ]

    def restore(self) -> None:
        for place, key, spare in self._iterators:
            if _upcoming(place.items[key]) != _upcoming(spare):  # an iterator cannot be wound back
                place.items[key] = copy.copy(spare)
        for place in self.places:
            now = place.read()
            if list(now) != list(place.items) or not all(map(operator.is_, now.values(), place.items.values())):
                place.write(place.items)
        for array, values in self._arrays:
            if not _is_same(array, values):
                array[...] = values

    def _visit(self, path: str, value: Any, home: Any) -> None:
        if has_values(value) and not value.is_inference():
            self._versions[path] = value._version
        if isinstance(value, _LEAVES):
            self.leaves[path], self.homes[path] = self._leaf(value, home), home
        elif id(value) not in self._seen and not isinstance(value, ModuleType):
            self._seen[id(value)] = value
            for place in _places(path, value, home):
                self._enter(place, is_module=isinstance(value, torch.nn.Module))
            self._waiting.extend((name, part, home) for name, part in _fixed_parts(path, value))

    def _leaf(self, value: Any, home: Any) -> Any:
        if isinstance(value, np.ndarray) and value.flags.writeable:
            self._arrays.append((value, value.copy()))
            return self._arrays[-1][1]
        if isinstance(value, _ITERATORS):
            if home[0].items[home[1]] is value:
                self._iterators.append((*home, copy.copy(value)))
            return _upcoming(value)
        return value

    def _enter(self, place: Place, is_module: bool) -> None:
        self.places.append(place)
        for key, item in place.items.items():
            if is_module and key in _REGISTRIES and isinstance(item, dict):
                self._enter(_place(place.path, item, "{}.{}"), is_module=False)
            elif not isinstance(item, FunctionType) or is_module:  # hooks and tables of functions are left closed
                self._waiting.append((place.path_of(key), item, place.owner or (place, key)))


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return (a.shape, a.dtype) == (b.shape, b.dtype) and a.tobytes() == b.tobytes()
    return a is b or (isinstance(a, SCALARS) and type(a) is type(b) and bool(a == b))


def _upcoming(iterator: Any) -> str:
    items = itertools.islice(copy.copy(iterator), _LOOKAHEAD)
    return repr([item if isinstance(item, SCALARS) else id(item) for item in items])


def _is_users(kind: type) -> bool:
    """Loggers, locks and PyTorch's own objects belong to the process, and not to the model."""
    package = str(kind.__module__).partition(".")[0]
    return kind is SimpleNamespace or (package not in sys.stdlib_module_names and package != "torch")


def _place(path: str, holder: Any, spell: str, owner: Any = None) -> Place:
    def read() -> dict[Any, Any]:
        if not isinstance(holder, dict):
            return dict(enumerate(holder))
        base: Any = OrderedDict if isinstance(holder, OrderedDict) else dict  # a subclass may load its items on demand
        return dict(base.items(holder))

    def write(items: dict[Any, Any]) -> None:
        holder.clear()
        if isinstance(holder, dict):
            for key, item in items.items():
                holder[key] = item
        else:
            (holder.update if isinstance(holder, set) else holder.extend)(items.values())

    return Place(path, read(), read, write, spell, owner)


def _named(path: str, spell: str, read: Callable[[], dict[str, Any]], assign: Any, remove: Any) -> Place:
    def write(items: dict[str, Any]) -> None:
        for name in read().keys() - items.keys():
            remove(name)
        for name, item in items.items():
            assign(name, item)

    return Place(path, read(), read, write, spell, None)


def _attributes(path: str, holder: Any, names: Callable[[], list[str]], spell: str = "{}.{}") -> Place:
    def read() -> dict[str, Any]:
        found = {}
        for name in names():
            with suppress(AttributeError, ValueError):  # an empty slot or cell
                found[name] = getattr(holder, name)
        return found

    assign = setattr if isinstance(holder, type) else object.__setattr__
    return _named(path, spell, read, partial(assign, holder), partial(delattr, holder))


def _class_data(kind: type) -> list[str]:
    data = {name: item for name, item in vars(kind).items() if not name.startswith(("__", "_abc"))}
    return [name for name, item in data.items() if not hasattr(type(item), "__get__")]


def _slots(kind: type) -> list[str]:
    members = (item for base in kind.__mro__ for item in vars(base).values())
    return [item.__name__ for item in members if isinstance(item, MemberDescriptorType) and "__" not in item.__name__]


def _places(path: str, value: Any, home: Any) -> Iterator[Place]:
    if isinstance(value, dict):
        yield _place(path, value, "{}[{!r}]")
    elif isinstance(value, list | deque | set):
        yield _place(path, value, "{}[{}]", home)
    elif isinstance(value, np.random.Generator):
        yield _attributes(path, value.bit_generator, lambda: ["state"], "{}[{}]")
    elif type(value) is random.Random:
        yield _named(path, "{}[{}]", lambda: {"state": value.getstate()}, lambda _, state: value.setstate(state), None)
    elif isinstance(value, CellType):
        yield _attributes(path, value, lambda: ["cell_contents"], "{}")
    elif isinstance(value, FunctionType):
        scope, used = value.__globals__, value.__code__.co_names

        def read() -> dict[str, Any]:
            return {name: scope[name] for name in used if name in scope and not isinstance(scope[name], type)}

        yield _named("", "{1}", read, scope.__setitem__, scope.__delitem__)
    elif isinstance(value, type):
        if issubclass(value, torch.nn.Module) and _is_users(value):
            yield _attributes(value.__name__, value, partial(_class_data, value))
    elif isinstance(value, torch.nn.Module) or _is_users(type(value)):
        if isinstance(getattr(value, "__dict__", None), dict):
            yield _place(path, vars(value), "{}.{}")
        if hasattr(type(value), "__slots__"):
            yield _attributes(path, value, partial(_slots, type(value)))


def _fixed_parts(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """What the value holds and cannot be made to let go of."""
    if isinstance(value, tuple):
        yield from ((f"{path}[{index}]", item) for index, item in enumerate(value))
    elif isinstance(value, FunctionType):
        yield from zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        yield f"{value.__qualname__}.__defaults__", value.__defaults__
    elif isinstance(value, MethodType):
        yield from ((path, value.__self__), (path, value.__func__))
    elif isinstance(value, torch.nn.Module):
        yield from (("", kind) for kind in type(value).__mro__ if _is_users(kind))
    elif isinstance(value, type) and issubclass(value, torch.nn.Module) and "forward" in vars(value):
        yield "", vars(value)["forward"]


def has_values(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided and not value.is_meta


def is_identical(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Equality, with NaN equal to NaN."""
    return bool(torch.equal(a, b) or ((a == b) | ((a != a) & (b != b))).all())


def keep_values(leaves: Iterable[Any]) -> Callable[[], None]:
    """A function that gives the tensors among these their present values again."""
    tensors = {id(leaf): leaf for leaf in leaves if has_values(leaf)}
    kept = [(tensor, tensor.data, tensor.data.clone()) for tensor in tensors.values()]

    def restore() -> None:
        for tensor, memory, values in kept:
            if not tensor.is_set_to(memory):
                tensor.data = memory
            if not is_identical(memory, values):
                memory.copy_(values)

    return restore


def keep_buffers(model: torch.nn.Module) -> Callable[[], None]:
    """A function that undoes both writes into the model's buffers and assignments to them."""
    restore_values = keep_values(model.buffers())
    registries = [(module._buffers, dict(module._buffers)) for module in model.modules()]

    def restore() -> None:
        for registry, buffers in registries:
            registry.update((name, buffer) for name, buffer in buffers.items() if buffer is not None)
        restore_values()

    return restore


@contextmanager
def preserved(model: torch.nn.Module, safe: Iterable[torch.Tensor] = ()) -> Iterator[Callable[[], None]]:
    """Leave the model as it was, whatever calling it does. Gives a function that also does so meanwhile.

    The tensors that are `safe` from being written are not copied.
    """
    snapshot, skipped = Snapshot(model), set(map(id, safe))
    restore_values = keep_values(leaf for leaf in snapshot.leaves.values() if id(leaf) not in skipped)

    def restore() -> None:
        snapshot.restore()
        restore_values()

    try:
        yield restore
    finally:
        restore()
