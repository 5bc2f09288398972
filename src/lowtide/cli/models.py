"""From a model's name on the command line to a program."""

from __future__ import annotations

import difflib
import importlib.util
import os
import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lowtide import compiler
from lowtide.cli.options import TIMM_PREFIX, CompileOptions, ImageOptions, sizes
from lowtide.datasets.array_files import read_arrays
from lowtide.datasets.images import is_images
from lowtide.errors import LowtideError
from lowtide.ir.signature import DEFAULT_METHOD
from lowtide.program import Program
from lowtide.runtime.preprocessing import Preprocessing
from lowtide.targets import get_target


class Exported(NamedTuple):
    program: Any
    preprocessing: Preprocessing | None


def export_model(name: str, options: CompileOptions, images: ImageOptions) -> Exported:
    get_target(options.target, options.precision, **options.target_options)  # a mistake should not wait for a download
    if options.calibration and not options.calibration.exists():
        raise LowtideError(f"cannot read {options.calibration}: No such file or directory")
    if name.startswith(TIMM_PREFIX):
        model, inputs = _pretrained(name.removeprefix(TIMM_PREFIX), options.input_shape)
        preprocessing = images.over(Preprocessing.of_model(model))
        return Exported(compiler.export(model, inputs), preprocessing)
    if options.input_shape:
        raise LowtideError("--input-shape is for timm:NAME; a .pt2 file has the shapes that it was exported with")
    preprocessing = images.over(None)
    return Exported(compiler.export(name), preprocessing)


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
    """With several methods, each array's name starts with its method's and a dot. Images serve them all."""
    if options.calibration is None or len(methods) == 1 or is_images(options.calibration):
        return dict.fromkeys(methods, options.calibration_files)
    grouped: dict[str, dict[str, Any]] = {}
    for key, array in read_arrays(options.calibration).items():
        method, _, name = key.partition(".")
        if method not in methods:
            raise LowtideError(
                f"{options.calibration} has the array {key!r}: name each METHOD.INPUT, with one of {list(methods)}"
            )
        grouped.setdefault(method, {})[name] = array
    return grouped


def compile_models(models: Mapping[str, str], options: CompileOptions, images: ImageOptions) -> Program:
    exported = {method: export_model(name, options, images) for method, name in models.items()}
    preprocessing = {method: it.preprocessing for method, it in exported.items()}
    return compiler.compile(
        {method: exported.pop(method).program for method in models},
        target=options.target,
        precision=options.precision,
        calibration=_calibration_by_method(models, options),
        rewrites=not options.no_rewrites,
        quantization=options.quantization,
        preprocessing=preprocessing,
        **options.target_options,
    )


def _pretrained(name: str, input_shape: str | None) -> tuple[Any, tuple[Any, ...]]:
    shape = input_shape and sizes("--input-shape", input_shape, "1,3,224,224")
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
    return model, (torch.zeros(shape or [1, *model.pretrained_cfg["input_size"]]),)
