"""The table of importers.

An importer takes an operator's arguments as the exported graph has them, with nodes for tensors and dimensions for
sizes, and returns a node or a sequence of nodes. One with a keyword-only parameter `result` also gets the type that
PyTorch gives the result. The caller casts to that dtype, and turns in-place forms into their plain ones.

An importer need not mind 16-bit floats: `rounding.py` widens its operands where its steps would round them.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import torch

from lowtide.frontend.aten.rounding import rounding_once

Function = TypeVar("Function", bound=Callable[..., Any])


class Declined(Exception):
    """The importer does not cover these arguments, so the call is treated as having no importer."""


class TrainingMode(Exception):
    """The call behaves as it does only in training."""


@dataclass(frozen=True)
class Importer:
    function: Callable[..., Any]
    takes_result: bool
    stepwise: bool

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> Any:
        keywords = {**kwargs, "result": result} if self.takes_result else dict(kwargs)
        return self.function(*args, **keywords) if self.stepwise else rounding_once(self.function, args, keywords)


IMPORTERS: dict[str, Importer] = {}

_IGNORED = (
    "aten._assert_tensor_metadata", "aten._assert_scalar", "aten._assert_async", "aten.sym_constrain_range",
    "aten.sym_constrain_range_for_size", "aten._linalg_check_errors",
)  # fmt: skip


def operator_key(name: str) -> str:
    return name.replace("::", ".") if "::" in name else f"aten.{name}"


def imports(*names: str, stepwise: bool = False) -> Callable[[Function], Function]:
    """Register an importer for `name`, `name.overload` or `namespace::name`. The default namespace is `aten`.

    `stepwise` marks an operator whose steps PyTorch rounds too, so that its 16-bit weights can stay as they are.
    """

    def register(function: Function) -> Function:
        importer = Importer(function, "result" in inspect.signature(function).parameters, stepwise)
        for name in names:
            IMPORTERS[operator_key(name)] = importer
        return function

    return register


@dataclass(frozen=True)
class Operator:
    """What the walk needs to know about an overload. For an in-place one, `target` is its plain form."""

    target: Any
    importer: Importer | None
    in_place: bool
    may_alias: bool
    mutates: bool
    random: bool
    ignored: bool


@cache
def describe(target: Any) -> Operator:
    schema = target._schema
    alias = schema.arguments[0].alias_info if schema.arguments else None
    in_place = alias is not None and alias.is_write and len(schema.returns) == 1
    packet, overload = str(target.overloadpacket), target._overloadname
    if in_place:
        packet = packet.replace(".__i", ".__") if packet.endswith("__") else packet.removesuffix("_")
        in_place = torch.Tag.inplace_view not in target.tags  # `unsqueeze_` and its like write no element
        plain = getattr(getattr(torch.ops, target.namespace), packet.partition(".")[2], None)
        target = getattr(plain, overload, target)
    writes_elsewhere = any(argument.is_out for argument in schema.arguments)
    return Operator(
        target,
        None if writes_elsewhere else IMPORTERS.get(f"{packet}.{overload}") or IMPORTERS.get(packet),
        in_place,
        # Outside training a dropout returns its input, though its schema does not say so.
        may_alias=alias is not None or (packet.endswith(("dropout", "type_as")) and len(schema.returns) == 1),
        mutates=target._schema.is_mutable,
        random=torch.Tag.nondeterministic_seeded in target.tags,
        ignored=packet in _IGNORED,
    )
