from pathlib import Path
from typing import Annotated

import typer

from lowtide.cli.options import InputFiles, MethodName, Threads, check_destination


def command(
    program: Annotated[Path, typer.Argument(help="A .pte file.")],
    inputs: InputFiles = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A .npy file, or .npz for several outputs. Default: print.")
    ] = None,
    threads: Threads = None,
    method: MethodName = None,
) -> None:
    """Run a .pte file on this machine."""
    from lowtide.cli.tensors import check_output_file, read_inputs, write_outputs
    from lowtide.runtime.model import chosen, load

    check_destination(output, program, *inputs or ())
    model = chosen(load(program, threads), method)
    if output:
        check_output_file(output, list(model.outputs))
    results = dict(zip(model.outputs, model.run(*read_inputs(inputs or (), model.inputs)), strict=True))
    if output:
        write_outputs(output, results)
        return
    for name, array in results.items():
        print(f"{name}: {array.dtype.name}{list(array.shape)}\n{array}")
