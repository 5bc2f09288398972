from typing import Annotated

import typer

from lowtide.cli.options import CompileOptions, InputFiles, ModelName, with_compile_options


@with_compile_options
def command(
    model: ModelName,
    options: CompileOptions,
    inputs: InputFiles = None,
    tolerance: Annotated[
        float | None, typer.Option(min=0, help="Float: the error allowed, as a fraction of an output's largest value.")
    ] = None,
    layers: Annotated[bool, typer.Option("--layers", help="Show each layer's error even if floats match.")] = False,
) -> None:
    """Compile, run and compare with PyTorch. Exits 1 on a mismatch.

    Without input files, a model runs on its first calibration sample, or else on the inputs that it was exported with.
    """
    from lowtide.cli.models import export_model, read_calibration
    from lowtide.cli.tensors import read_inputs, varied_inputs
    from lowtide.quantize.samples import samples

    calibration = read_calibration(options)
    exported = export_model(model, options)  # which says so if PyTorch is missing

    from lowtide.verification.layers import format_layers
    from lowtide.verification.reference import tensors_of
    from lowtide.verification.subject import Subject

    subject = Subject(exported, options.target, options.precision, options.target_options)
    if inputs:
        arrays, source = read_inputs(inputs, subject.inputs), ", ".join(map(str, inputs))
    elif calibration:
        arrays, source = (
            next(samples(calibration, subject.original.inputs[: len(subject.inputs)])),
            "the first calibration sample",
        )
    else:
        arrays, source = varied_inputs(tensors_of(exported.example_inputs), subject.inputs), "example inputs"
    arrays = subject.checked(arrays)
    subject.quantize(calibration, options.quantization)
    program = subject.compile(rewrites=not options.no_rewrites)
    print(program.report.summary())

    verdicts = subject.compare(program, arrays, tolerance, options.min_snr)
    problem = subject.accuracy.problem if subject.accuracy else ""
    passed = not problem and all(verdict.passed for verdict in verdicts)
    if layers or subject.quantizes or not passed:
        print(f"\n{format_layers(subject.layer_errors(arrays, rewrites=not options.no_rewrites))}")
    if problem:
        print(f"\n`compile` would refuse it: {problem}")
    print(f"\nAgainst PyTorch, on {source}:", *verdicts, "PASS" if passed else "FAIL", sep="\n")
    raise typer.Exit(0 if passed else 1)
