"""The samples that PyTorch tests its own operators and modules on, as cases.

Importing `torch.testing._internal` takes seconds and freezes `torch.backends`' flags, so it waits for the first use.
"""

from __future__ import annotations

import copy
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import chain, islice
from random import Random
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from lowtide.errors import VendorError

CATALOGUE_MODULES = ("torch.testing._internal.common_methods_invocations", "torch.testing._internal.common_modules")


class _Invocation(NamedTuple):
    make: Callable[[], Any]  # gives the function or the module to call
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    text: str = ""  # a module's own arguments


class _Model(torch.nn.Module):  # type: ignore[misc]
    """Calls `function` with fixed arguments, but for its first tensors, which are the model's inputs."""

    def __init__(self, function: Any, leaves: list[Any], nesting: Any, positions: Sequence[int], inputs: int) -> None:
        super().__init__()
        self.function, self.nesting, self.positions = function, nesting, positions
        self.leaves = [None if position in positions else leaf for position, leaf in enumerate(leaves)]
        for position in positions[inputs:]:
            self.register_buffer(f"held{position}", leaves[position])

    def forward(self, *inputs: torch.Tensor) -> Any:
        leaves = list(self.leaves)
        for position, tensor in zip(self.positions, [*inputs, *self.buffers(recurse=False)], strict=True):
            leaves[position] = tensor
        args, kwargs = pytree.tree_unflatten(leaves, self.nesting)
        return self.function(*args, **kwargs)


@dataclass(frozen=True)
class Sample:
    """Sample `index` of an entry of `op_db` or `module_db`.

    Targets treat weights and inputs differently. So with `constants`, every tensor but the first is a weight.
    """

    name: str
    dtype: str
    index: int
    constants: bool = False
    seed: int = 0

    @property
    def is_finite(self) -> bool:
        tensors = [leaf for leaf in pytree.tree_leaves(self.invocation) if isinstance(leaf, torch.Tensor)]
        return all(tensor.isfinite().all() for tensor in tensors if tensor.layout == torch.strided)

    @property
    def invocation(self) -> _Invocation:
        return _invocations(self.name, self.dtype, self.seed)[self.index]

    def build(self) -> tuple[Any, tuple[Any, ...]]:
        """The module and its inputs."""
        make, args, kwargs, _ = self.invocation
        leaves, nesting = pytree.tree_flatten((args, kwargs), is_leaf=lambda value: isinstance(value, torch.Size))
        positions = [position for position, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        for position in positions:
            leaves[position] = leaves[position].detach().clone()
        count = 1 if self.constants else len(positions)
        inputs = tuple(leaves[position] for position in positions[:count])
        with torch.random.fork_rng(devices=[]), torch.no_grad(), warnings.catch_warnings(action="ignore"):
            torch.manual_seed(self.seed)
            function = make()
            if isinstance(function, torch.nn.Module):
                _prepare(function, self.dtype, args, kwargs)
        return _Model(function, leaves, nesting, positions, count).eval(), inputs

    def is_valid(self) -> bool:
        """Whether PyTorch runs it."""
        try:
            model, inputs = self.build()
            with torch.no_grad(), warnings.catch_warnings(action="ignore"):
                model(*inputs)
        except Exception:
            return False
        return True

    def __str__(self) -> str:
        _, args, kwargs, text = self.invocation
        return f"{self.name}{text}({_arguments(args, kwargs)})" + (", with constants" if self.constants else "")


def _prepare(module: Any, dtype: str, args: Any, kwargs: Any) -> None:
    module.eval().to(getattr(torch, dtype))
    if isinstance(module, torch.nn.modules.lazy.LazyModuleMixin):
        module(*args, **kwargs)
    if "Norm" in type(module).__name__:  # ones and zeros would hide a mistake
        for tensor in module.state_dict().values():
            if tensor.is_floating_point():
                tensor.uniform_(0.5, 1.5)


class _Shown(str):
    def __repr__(self) -> str:
        return str(self)


def _arguments(args: Any, kwargs: dict[str, Any]) -> str:
    def shown(tensor: torch.Tensor) -> _Shown:
        return _Shown(f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}")

    args, kwargs = pytree.tree_map_only(torch.Tensor, shown, (args, kwargs))
    return ", ".join([*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())])


@cache
def catalogue() -> dict[str, Any]:
    """Each `OpInfo` and `ModuleInfo`, in the order of their names."""
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # it looks for CUDA as it is imported
    try:
        from torch.testing._internal.common_methods_invocations import op_db
        from torch.testing._internal.common_modules import module_db
    except ImportError as error:
        raise VendorError(f"PyTorch's samples need another package: pip install {error.name}") from error
    entries = {info.full_name: info for info in op_db} | {info.name: info for info in module_db}
    return {name: entries[name] for name in sorted(entries, key=str.lower)}


@lru_cache(maxsize=1)
def _invocations(name: str, dtype_name: str, seed: int) -> list[_Invocation]:
    from torch.testing._internal.common_utils import set_rng_seed

    info, dtype = catalogue()[name], getattr(torch, dtype_name)
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        set_rng_seed(seed)
        if hasattr(info, "module_cls"):
            return list(_module_invocations(info, dtype)) if dtype.is_floating_point else []
        if dtype not in info.supported_dtypes("cpu"):
            return []
        samples = info.sample_inputs("cpu", dtype, set_seed=False)
        return [_Invocation(lambda: info.op, (it.input, *it.args), it.kwargs) for it in samples]


def _module_invocations(info: Any, dtype: torch.dtype) -> Iterator[_Invocation]:
    for sample in info.module_inputs_func(info, device="cpu", dtype=dtype, requires_grad=False, training=False):
        if forward := sample.forward_input:
            given = sample.constructor_input

            def make(given: Any = given) -> Any:
                return info.module_cls(*copy.deepcopy(given.args), **copy.deepcopy(given.kwargs))

            yield _Invocation(make, forward.args, forward.kwargs, f"({_arguments(given.args, given.kwargs)})")


def sample_cases(
    dtypes: Sequence[str], each: int, seed: int, match: str = "", limit: int | None = None
) -> list[Sample]:
    """Up to `each` samples of every entry whose name contains `match`, in every dtype. A greater `each` only adds.

    With a `limit`, entries and dtypes are drawn at random until there are that many samples.
    """
    pairs = [(name, dtype) for name in catalogue() if match.lower() in name.lower() for dtype in dtypes]
    if limit:
        Random(seed).shuffle(pairs)
    drawn = (islice(filter(Sample.is_valid, _shuffled(name, dtype, seed)), each) for name, dtype in pairs)
    return list(islice(chain.from_iterable(drawn), limit))


def _shuffled(name: str, dtype: str, seed: int) -> Iterator[Sample]:
    random = Random(f"{name} {dtype} {seed}")
    count = len(_invocations(name, dtype, seed))
    for index in random.sample(range(count), count):
        yield Sample(name, dtype, index, random.random() < 0.5, seed)
