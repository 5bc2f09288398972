"""A loaded program."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np

from lowtide.errors import FormatError, InputError, LowtideError
from lowtide.forking import delaying_fork
from lowtide.ir.signature import DEFAULT_METHOD, TENSOR, choose_method
from lowtide.ir.types import TensorType
from lowtide.report import Report
from lowtide.report.methods import MethodsReport
from lowtide.runtime.delegate import Runner
from lowtide.runtime.inputs import checked_inputs
from lowtide.runtime.loaded import LoadedFile
from lowtide.runtime.methods import Method
from lowtide.runtime.preprocessing import Preprocessing
from lowtide.runtime.reading import Source, read_file, read_foreign_file, without_pipe


class Model:
    """Call it as the PyTorch model is called, with NumPy arrays or torch tensors. It returns new NumPy arrays."""

    def __init__(
        self,
        file: memoryview,
        threads: int | None = None,
        source: Source | None = None,  # where the file can be read again; it must not be a pipe
    ) -> None:
        if threads is not None and (type(threads) is not int or threads < 1):
            raise LowtideError(f"threads must be a positive integer or None, not {threads!r}")
        self._file = LoadedFile(file, threads, source)
        self._state = self._file.state
        self._name: str | None = None  # of the one method that this stands for
        self._shortcut: Runner | None = None  # a runner that checks inputs itself, once it has run one call
        self._returns_tensor = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_shortcut": None}

    @property
    def _methods(self) -> dict[str, Method]:
        return self._file.methods

    @property
    def _method(self) -> Method:
        return self._methods[choose_method(self._methods, self._name)]

    @property
    def methods(self) -> dict[str, Self]:
        """For each method, a model that calls it. They all have this model's state."""
        models = {name: copy.copy(self) for name in self._methods}
        for name, model in models.items():
            model._name = name
        return models

    @property
    def inputs(self) -> dict[str, TensorType]:
        return {spec.label: spec.type for spec in self._method.manifest.inputs}

    @property
    def outputs(self) -> dict[str, TensorType]:
        manifest = self._method.manifest
        return dict(zip(manifest.signature.output_names, manifest.outputs, strict=True))

    @property
    def preprocessing(self) -> Preprocessing | None:
        """How an image becomes the input, if that was known at compile time."""
        return self._method.manifest.preprocessing

    @property
    def is_foreign(self) -> bool:
        """Whether ExecuTorch wrote the file. It then does not say which axes of a dynamic tensor may be smaller."""
        return self._file.is_foreign

    @property
    def report(self) -> Report:
        if self._name is not None or list(self._methods) == [DEFAULT_METHOD]:
            return self._method.report
        return MethodsReport({name: method.report for name, method in self._methods.items()})

    def reset(self) -> None:
        """Give the state the values that it had at compile time."""
        self._state.reset()

    def clone(self) -> Self:
        """A model that shares this one's code and weights, and has a copy of its state."""
        other = copy.copy(self)
        other._state = self._state.clone()
        return other

    def run(self, /, *args: Any, **kwargs: Any) -> list[np.ndarray]:
        """The outputs as a flat list, in the order of `outputs`."""
        method = self._method
        manifest, signature = method.manifest, method.manifest.signature
        arrays = checked_inputs(signature.flatten(args, kwargs), manifest.inputs)
        runner = method.runner or method.open()
        results = self._state.call(runner, signature, arrays) if signature.state else runner(*arrays)
        if [result.dtype for result in results] != [type.dtype for type in manifest.outputs]:
            raise FormatError("the file is damaged: its program gives other outputs than its manifest states")
        self._returns_tensor = signature.result == TENSOR
        if method.checks_inputs and not signature.state:
            self._shortcut = runner
        return results

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        results = None
        if self._shortcut and not kwargs:
            try:  # noqa: SIM105  (`suppress` would cost more than a small kernel does)
                results = self._shortcut(*args)
            except InputError:
                pass
        if results is None:
            results = self.run(*args, **kwargs)
        return results[0] if self._returns_tensor else self._method.manifest.signature.unflatten(results)

    def __repr__(self) -> str:
        def described(name: str) -> str:
            manifest = self._methods[name].manifest
            inputs = ", ".join(f"{spec.label}: {spec.type}" for spec in manifest.inputs)
            outputs = ", ".join(map(str, manifest.outputs)) or "None"
            return f"{'' if name == DEFAULT_METHOD else name}({inputs}) -> {outputs}"

        return f"<{type(self).__name__} {'; '.join(map(described, [self._name] if self._name else self._methods))}>"


def chosen(model: Model, method: str | None) -> Model:
    """The method of that name, or `forward`."""
    return model.methods[choose_method(model.methods, method)]


def read_report(source: Source, method: str | None = None) -> Report:
    """Of Lowtide's file or ExecuTorch's. Nothing is generated or run, so no vendor's package is needed."""
    with _naming_file(source):
        model = _unopened(source, None, takes_foreign=True)
        return (model if method is None else chosen(model, method)).report


@delaying_fork()
def load(source: Source, threads: int | None = None) -> Model:
    """Open a `.pte` file that Lowtide wrote, given its path or its bytes. By default it uses every core it may."""
    with _naming_file(source):
        return _opened(_unopened(source, threads, takes_foreign=False))


@delaying_fork()
def load_method(source: Source, method: str | None, threads: int | None = None) -> Model:
    """One method, of Lowtide's file or ExecuTorch's. The others are not made ready."""
    with _naming_file(source):
        return _opened(chosen(_unopened(source, threads, takes_foreign=True), method))


def _unopened(source: Source, threads: int | None, takes_foreign: bool) -> Model:
    source = without_pipe(source)
    if takes_foreign and (file := read_foreign_file(source)):
        return Model(file, threads)
    return Model(read_file(source, keeps_graphs=False), threads, source)


def _opened(model: Model) -> Model:
    """Now, so that the first call is as quick as the others."""
    for name in [model._name] if model._name else model._methods:
        model._methods[name].open()
    return model


@contextmanager
def _naming_file(source: Source) -> Iterator[None]:
    try:
        yield
    except FormatError as error:
        if isinstance(source, str | os.PathLike):
            raise FormatError(f"{source}: {error}") from error
        raise
