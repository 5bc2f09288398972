from typing import Annotated

import typer

from lowtide.cli.options import (
    ClassNames,
    ImageOptions,
    InputFiles,
    MethodName,
    ProgramFile,
    Threads,
    spreading_options,
)


@spreading_options
def command(
    program: ProgramFile,
    images: ImageOptions,
    inputs: InputFiles = None,
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="FILE", help="A .npy, .npz or .json file, or - . Default: print."),
    ] = None,
    labels: ClassNames = None,
    threads: Threads = None,
    method: MethodName = None,
) -> None:
    """Run a .pte file on this machine, on arrays or on each of some images."""
    from lowtide.cli.destinations import destination
    from lowtide.cli.results import output_format, print_results, save_results
    from lowtide.datasets import read_inputs
    from lowtide.datasets.classes import read_class_names
    from lowtide.runtime.model import load_method

    path = None if output is None else destination(output, "outputs.npz", program, *inputs or ())
    class_names = read_class_names(labels) if labels else None
    model = load_method(program, method, threads)
    data = read_inputs(inputs or (), model.inputs, images.over(model.preprocessing))
    if path:
        save_results(path, output_format(path, model, data), model, data)
    else:
        print_results(model, data, class_names)
