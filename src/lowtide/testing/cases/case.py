"""A test case. What runs is the source that it prints, so a printed case always reproduces."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

_INPUT_NAMES = "xyzw"
_VALUES = {
    "normal": "torch.randn({shape})",
    "negative": "(-0.5 - torch.rand({shape}))",
    "positive": "(0.5 + torch.rand({shape}))",
    "ones": "torch.ones({shape})",
    "ties": "torch.randint(-1, 2, {shape}).float()",
    "integers": "torch.randint(-9, 10, {shape})",
    "counts": "torch.randint(1, 4, {shape})",
    "indices": "torch.randint(0, 3, {shape})",
    "mask": "(torch.rand({shape}) > 0.4)",
    "nan": "torch.randn({shape}).flatten().index_fill(0, torch.arange(0, {size}, 5), torch.nan).view({shape})",
    "infinite": "(torch.randn({shape}) / (torch.rand({shape}) > 0.15))",
}


@dataclass(frozen=True)
class Data:
    """An input tensor. `values` is a key of `_VALUES`, and `dtype` converts them."""

    shape: tuple[int, ...]
    values: str = "normal"
    dtype: str | None = None
    channels_last: bool = False

    def __str__(self) -> str:
        size = " * ".join(map(str, self.shape)) or "1"
        text = _VALUES[self.values].format(shape=self.shape, size=size)
        text += f".to(torch.{self.dtype})" if self.dtype else ""
        return text + (".contiguous(memory_format=torch.channels_last)" if self.channels_last else "")


@dataclass(frozen=True)
class Call:
    """A layer such as `nn.MaxPool2d`, or a function such as `torch.mean`, with keyword arguments."""

    function: str
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def is_layer(self) -> bool:
        return self.function.startswith("nn.")

    def __str__(self) -> str:
        arguments = [f"{name}={value!r}" for name, value in self.options.items()]
        return f"{self.function}({', '.join(arguments if self.is_layer else ['x', *arguments])})"


@dataclass(frozen=True)
class Case:
    """Each step's result becomes `x`. A step is a call, or source over the inputs `x`, `y`, `z` and `w`.

    In source, `self.layer` is the module that `layer` constructs, and statements may precede the result, after `; `.
    `name` is the operator variant, which cases of one kind share.
    """

    name: str
    steps: tuple[Call | str, ...]
    inputs: tuple[Data, ...]
    layer: str | None = None
    seed: int = 0

    @property
    def dtype(self) -> str:
        """The floating-point dtype that the case computes in."""
        return next((data.dtype for data in self.inputs if data.dtype in ("float16", "bfloat16")), "float32")

    @property
    def is_finite(self) -> bool:
        return all(data.values not in ("nan", "infinite") for data in self.inputs)

    @property
    def has_indices(self) -> bool:
        return any(isinstance(step, Call) and step.options.get("return_indices") for step in self.steps)

    def source(self) -> str:
        """A script that defines `model` and `inputs`."""
        layers = [f"self.layer = {self.layer}"] if self.layer else []
        body = []
        for index, step in enumerate(self.steps):
            if isinstance(step, Call) and step.is_layer:
                layers.append(f"self.layer{index} = {step}")
                step = f"self.layer{index}(x)"
            *statements, result = str(step).split("; ")
            body += [*statements, f"return {result}" if index == len(self.steps) - 1 else f"x = {result}"]
        constructor = ["    def __init__(self):", *(f"        {line}" for line in ["super().__init__()", *layers]), ""]
        lines = [
            "import torch",
            "import torch.nn.functional as F",
            "from torch import nn",
            "",
            "",
            "class Model(nn.Module):",
            *(constructor if layers else []),
            f"    def forward(self, {', '.join(_INPUT_NAMES[: len(self.inputs)])}):",
            *(f"        {line}" for line in body),
            "",
            "",
            f"torch.manual_seed({self.seed})",
            "model = Model().eval()" + ("" if self.dtype == "float32" else f".to(torch.{self.dtype})"),
        ]
        if any("Norm" in layer for layer in layers):
            lines += [
                "for tensor in model.state_dict().values():",
                "    if tensor.is_floating_point() and tensor.ndim == 1:",
                "        tensor.uniform_(0.5, 1.5)",
            ]
        return "\n".join([*lines, f"inputs = ({', '.join(map(str, self.inputs))},)", ""])

    def build(self) -> tuple[Any, tuple[Any, ...]]:
        """The module and its inputs. PyTorch's random state is left as it was."""
        import torch

        namespace: dict[str, Any] = {"__name__": "case"}
        with torch.random.fork_rng(devices=[]):
            exec(compile(self.source(), "case.py", "exec"), namespace)
        return namespace["model"], namespace["inputs"]

    def is_valid(self) -> bool:
        """Whether PyTorch runs it, to results that are not empty."""
        from torch.utils._pytree import tree_leaves

        try:
            model, inputs = self.build()
            return all(result.numel() for result in tree_leaves(model(*inputs)))
        except (RuntimeError, ValueError, TypeError, IndexError, AssertionError):
            return False

    def __str__(self) -> str:
        types = ", ".join(f"{data.dtype or ''}{list(data.shape)}" for data in self.inputs)
        return f"{' -> '.join(map(str, self.steps)).replace('self.layer', self.layer or '')} on {types}"
