from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from lowtide.cli.options import (
    TIMM_PREFIX,
    ClassNames,
    CompileOptions,
    ImageOptions,
    InputFiles,
    MethodName,
    ModelName,
    source_path,
    spreading_options,
)
from lowtide.errors import LowtideError

if TYPE_CHECKING:
    from lowtide.datasets import DataSet
    from lowtide.ir import TensorType
    from lowtide.runtime.model import Model
    from lowtide.runtime.preprocessing import Preprocessing
    from lowtide.verification.boundary import Boundary
    from lowtide.verification.original import Original


@spreading_options
def command(
    model: ModelName,
    options: CompileOptions,
    images: ImageOptions,
    inputs: InputFiles = None,
    program: Annotated[
        Path | None,
        typer.Option(metavar="FILE.pte", help="Check this file, instead of compiling the model.", parser=source_path),
    ] = None,
    method: MethodName = None,
    labels: ClassNames = None,
    tolerance: Annotated[
        float | None, typer.Option(min=0, help="Float: the error allowed, as a fraction of an output's largest value.")
    ] = None,
    layers: Annotated[bool, typer.Option("--layers", help="Show each layer's error even if floats match.")] = False,
) -> None:
    """Run a model's program and compare it with PyTorch, on one input or a whole data set. Exits 1 on a mismatch."""
    from lowtide.datasets.classes import read_class_names

    if files := [it for it in (Path(model), *(inputs or ())) if it.suffix.lower() == ".pte"]:
        raise LowtideError(f"to check a compiled program, give its model and then --program {files[0]}")
    class_names = read_class_names(labels) if labels else None
    if program:
        if layers:
            raise LowtideError("a saved program does not show its layers: leave out --program, or --layers")
        passed = _verify_file(model, program, method, options, images, inputs, class_names, tolerance)
    elif method:
        raise LowtideError("--method chooses among the methods of --program")
    else:
        passed = _compile_and_verify(model, options, images, inputs, class_names, tolerance, layers)
    print("PASS" if passed else "FAIL")
    raise typer.Exit(0 if passed else 1)


def _compile_and_verify(
    model: str,
    options: CompileOptions,
    images: ImageOptions,
    inputs: list[Path] | None,
    class_names: list[str] | None,
    tolerance: float | None,
    shows_layers: bool,
) -> bool:
    from lowtide.cli.models import export_model

    exported, preprocessing = export_model(model, options, images)  # which says so if PyTorch is missing

    from lowtide.verification.layers import format_layers
    from lowtide.verification.scores import Scores
    from lowtide.verification.subject import Subject
    from lowtide.verification.verdicts import Standard

    subject = Subject(exported, options.target, options.precision, options.target_options)
    data = _data(subject, subject.inputs, inputs, options, preprocessing)
    files = options.calibration_files
    subject.quantize(files and files.batches(subject.inputs, preprocessing), options.quantization)
    program = subject.compile(rewrites=not options.no_rewrites)
    print(program.report.summary())

    scores = Scores(data, class_names)
    verdicts = subject.compare(
        program, subject.boundary, data, Standard(subject.precision, tolerance, options.min_snr), scores
    )
    problem = subject.accuracy.problem if subject.accuracy else ""
    passed = not problem and all(verdict.passed for verdict in verdicts)
    if shows_layers or subject.quantizes or not passed:
        print(f"\n{format_layers(subject.layer_errors(scores.worst_inputs, rewrites=not options.no_rewrites))}")
    if problem:
        print(f"\n`compile` would refuse it: {problem}")
    print(f"\nAgainst PyTorch, on {data.description}:", *verdicts, *scores.lines(), sep="\n")
    return passed


def _verify_file(
    model: str,
    path: Path,
    method: str | None,
    options: CompileOptions,
    images: ImageOptions,
    inputs: list[Path] | None,
    class_names: list[str] | None,
    tolerance: float | None,
) -> bool:
    from lowtide.cli.models import export_model
    from lowtide.runtime.model import load_method
    from lowtide.targets import TARGETS, get_target

    # These describe the file or the standard that it is held to. The others only steer a compile.
    telling = {name: getattr(options, name) for name in ("precision", "min_snr", "channels_last_io", "input_shape")}
    if options != CompileOptions(**telling):
        raise LowtideError(f"{path} is compiled already, so the options for compiling would have no effect")
    program = load_method(path, method)
    facts = program.report.to_dict()
    if model.startswith(TIMM_PREFIX) and not options.input_shape:
        options = replace(options, input_shape=_image_shape(program))
    exported, preprocessing = export_model(model, CompileOptions(input_shape=options.input_shape), ImageOptions())
    preprocessing = images.over(program.preprocessing or preprocessing)

    from lowtide.verification.original import Original
    from lowtide.verification.scores import Scores
    from lowtide.verification.verdicts import Standard

    # The target decides which operators the import keeps whole, and so whether it succeeds.
    original = Original(exported, get_target(facts["target"] if facts["target"] in TARGETS else "cpu", None))
    boundary = original.boundary_with(program, options.channels_last_io)
    data = _data(original, _accepted(original, boundary), inputs, options, preprocessing)
    print(program.report.summary())
    scores = Scores(data, class_names)
    standard = Standard(options.precision or facts["precision"], tolerance, options.min_snr)
    verdicts = original.compare(program, boundary, data, standard, scores)
    print(f"\n{path} against PyTorch, on {data.description}:", *verdicts, *scores.lines(), sep="\n")
    return all(verdict.passed for verdict in verdicts)


def _image_shape(program: Model) -> str | None:
    """That of the program's input, with the channels first."""
    match [type.max_sizes for type in program.inputs.values()]:
        case [(batch, height, width, 1 | 3 as channels)] if height not in (1, 3):
            return f"{batch},{channels},{height},{width}"
        case [(_, _, _, _) as sizes]:
            return ",".join(map(str, sizes))
    return None


def _accepted(original: Original, boundary: Boundary) -> dict[str, TensorType]:
    """What both the model and its program take, where only one of them has dynamic sizes."""
    ports = zip(original.inputs, boundary.inputs, strict=True)
    return {name: port.accepted if port.stored.is_static else port.own for name, port in ports}


def _data(
    original: Original,
    types: dict[str, TensorType],
    inputs: list[Path] | None,
    options: CompileOptions,
    preprocessing: Preprocessing | None,
) -> DataSet:
    """The input files, or else calibration data, or else the inputs that the model was exported with."""
    from lowtide.datasets import DataSet, read_data_set
    from lowtide.datasets.made_up import random_inputs, varied_inputs
    from lowtide.verification.reference import tensors_of

    if inputs:
        return read_data_set(inputs, types, preprocessing)
    if files := options.calibration_files:
        data = files.data_set(types, preprocessing)
        if data.has_images:
            return replace(data, description=f"the calibration data, {data.description}")
        return DataSet.of_one_call("the first calibration sample", next(data.read()).arrays)
    if types != original.inputs:
        return DataSet.of_one_call("random inputs", random_inputs(types))
    return DataSet.of_one_call("example inputs", varied_inputs(tensors_of(original.exported.example_inputs), types))
