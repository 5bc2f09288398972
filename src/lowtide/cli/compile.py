from pathlib import Path
from typing import Annotated

import typer

from lowtide.cli.options import CompileOptions, check_destination, with_compile_options


@with_compile_options
def command(
    models: Annotated[
        list[str], typer.Argument(help="A .pt2 file, or timm:NAME. For several methods, METHOD=MODEL for each.")
    ],
    options: CompileOptions,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Default: the model's name, as .pte.")] = None,
) -> None:
    """Compile a model to a .pte file."""
    from lowtide.cli.models import TIMM_PREFIX, by_method, compile_models

    methods = by_method(models)
    first = next(iter(methods.values()))
    output = output or Path(Path(first.removeprefix(TIMM_PREFIX)).name.removesuffix(".pt2") + ".pte")
    check_destination(output, *methods.values(), options.calibration)
    program = compile_models(methods, options)
    program.save(output)
    print(program.report.summary())
    print(f"Saved {output}")
