"""From a model's name on the command line to a program."""

from __future__ import annotations

import difflib
import importlib.util
import os
import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from lowtide import compiler
from lowtide.cli.options import CompileOptions
from lowtide.cli.tensors import read_tensors
from lowtide.errors import LowtideError
from lowtide.ir.signature import DEFAULT_METHOD
from lowtide.program import Program
from lowtide.targets import get_target

TIMM_PREFIX = "timm:"


def export_model(name: str, options: CompileOptions) -> Any:
    get_target(options.target, options.precision, **options.target_options)  # a mistake should not wait for a download
    if name.startswith(TIMM_PREFIX):
        return compiler.export(*_pretrained(name.removeprefix(TIMM_PREFIX), options.input_shape))
    if options.input_shape:
        raise LowtideError("--input-shape is for timm:NAME; a .pt2 file has the shapes that it was exported with")
    return compiler.export(name)


def read_calibration(options: CompileOptions) -> Any:
    return None if options.calibration is None else read_tensors(options.calibration)


def by_method(arguments: Sequence[str]) -> dict[str, str]:
    """The models that METHOD=MODEL names. One without a method is `forward`."""
    models: dict[str, str] = {}
    for argument in arguments:
        method, _, model = argument.partition("=")
        if not (model and method.isidentifier()) or Path(argument).is_file():
            method, model = DEFAULT_METHOD, argument
        if method in models:
            raise LowtideError(f"two models are given for the method {method!r}: name each, as in METHOD={model}")
        models[method] = model
    return models


def _calibration_by_method(methods: Collection[str], options: CompileOptions) -> Any:
    """With several methods, each array's name starts with its method's and a dot."""
    arrays = read_calibration(options)
    if arrays is None or len(methods) == 1:
        return dict.fromkeys(methods, arrays)
    grouped: dict[str, dict[str, Any]] = {}
    for key, array in arrays.items():
        method, _, name = key.partition(".")
        if method not in methods:
            raise LowtideError(f"name each array in {options.calibration} METHOD.INPUT, with one of {list(methods)}")
        grouped.setdefault(method, {})[name] = array
    return grouped


def compile_models(models: Mapping[str, str], options: CompileOptions) -> Program:
    calibration = _calibration_by_method(models, options)
    return compiler.compile(
        {method: export_model(name, options) for method, name in models.items()},
        target=options.target,
        precision=options.precision,
        calibration=calibration,
        rewrites=not options.no_rewrites,
        quantization=options.quantization,
        **options.target_options,
    )


def _pretrained(name: str, input_shape: str | None) -> tuple[Any, tuple[Any, ...]]:
    sizes = input_shape.replace("x", ",").split(",") if input_shape else []
    if sizes and not (len(sizes) == 4 and all(size.strip().isdecimal() and int(size) for size in sizes)):
        raise LowtideError(f"--input-shape takes four sizes, such as 1,3,224,224, not {input_shape!r}")
    if not importlib.util.find_spec("timm"):
        raise LowtideError("timm:NAME needs timm: pip install 'lowtide[timm]'")
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    if not sys.stderr.isatty():
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    import timm
    import torch

    from lowtide.frontend.quiet import first_line

    if not timm.is_model(name):
        similar = difflib.get_close_matches(name.partition(".")[0], timm.list_models())
        raise LowtideError(f"timm has no model {name!r}" + (f": there are {', '.join(similar)}" if similar else ""))
    try:
        model = timm.create_model(name, pretrained=True).eval()
    except Exception as error:  # The hub's client has errors of many kinds.
        raise LowtideError(f"cannot get the weights of timm:{name}: {first_line(error)}") from error
    shape = list(map(int, sizes)) or [1, *model.pretrained_cfg["input_size"]]
    return model, (torch.zeros(shape),)
