from pathlib import Path
from typing import Annotated

import typer

from lowtide.cli.options import CompileOptions, ModelName, check_destination, with_compile_options


@with_compile_options
def command(
    model: ModelName,
    options: CompileOptions,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Default: the model's name, as .pte.")] = None,
) -> None:
    """Compile a model to a .pte file."""
    from lowtide.cli.models import TIMM_PREFIX, compile_model

    output = output or Path(Path(model.removeprefix(TIMM_PREFIX)).name.removesuffix(".pt2") + ".pte")
    check_destination(output, model, options.calibration)
    program = compile_model(model, options)
    program.save(output)
    print(program.report.summary())
    print(f"Saved {output}")
