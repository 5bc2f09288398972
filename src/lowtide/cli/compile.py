from typing import Annotated

import typer

from lowtide.cli.options import CompileOptions, ImageOptions, short_name, spreading_options


@spreading_options
def command(
    models: Annotated[
        list[str], typer.Argument(help="A .pt2 file, or timm:NAME. For several methods, METHOD=MODEL for each.")
    ],
    options: CompileOptions,
    images: ImageOptions,
    output: Annotated[
        str,
        typer.Option("--output", "-o", metavar="FILE", help="Or a folder, or - . Default: the model's name, as .pte."),
    ] = ".",
) -> None:
    """Compile a model to a .pte file."""
    from lowtide.cli.destinations import STANDARD_OUTPUT, destination, messages, opened, require_binary
    from lowtide.cli.models import by_method, compile_models

    methods = by_method(models)
    name = short_name(next(iter(methods.values())))
    path = destination(output, f"{name}.pte", *methods.values(), options.calibration)
    require_binary(path)
    program = compile_models(methods, options, images)
    if path == STANDARD_OUTPUT:
        with opened(path) as stream:
            stream.write(program.to_bytes())
    else:
        program.save(path)
    print(program.report.summary(), f"Saved {path}", sep="\n", file=messages(path))
