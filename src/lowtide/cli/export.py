from pathlib import Path
from typing import Annotated

import typer

from lowtide.cli.options import source_path
from lowtide.errors import LowtideError


def command(
    program: Annotated[Path, typer.Argument(help="A .pte file for the cpu target or an Ethos-U.", parser=source_path)],
    name: Annotated[str, typer.Option(help="Of the files, and the prefix of the function and the macros.")] = "net",
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR")] = Path(),
    triple: Annotated[str | None, typer.Option(help="Such as aarch64-linux-gnu. Default: this machine's.")] = None,
    cpu: Annotated[
        str | None, typer.Option(help="Such as cortex-a76. With commas, the object chooses as it runs.")
    ] = None,
    shape: Annotated[
        list[str] | None, typer.Option(metavar="N,C,H,W", help="Fixes a dynamic program: once for each input.")
    ] = None,
    threads: Annotated[int, typer.Option(help="How many of the caller's threads enter NAME_run_thread.")] = 1,
    executorch: Annotated[bool, typer.Option("--executorch", help="Also write a backend and a .pte for it.")] = False,
    workspace_limit: Annotated[
        int | None, typer.Option(metavar="BYTES", help="For a Cortex-M: run layers row by row until they fit.")
    ] = None,
    array: Annotated[bool, typer.Option("--array", help="Write the file itself as a C array, and no code.")] = False,
) -> None:
    """Write an object file and a header for a C or C++ application."""
    from lowtide.c_export import export_array, export_c

    if output == Path("-"):
        raise LowtideError("export writes files into a folder, and not to standard output: give -o the folder's name")
    if array:
        print(f"Saved {export_array(program, name, output)}")
        return
    try:
        shapes = [[int(size) for size in text.split(",") if size] for text in shape or []]
    except ValueError as error:
        raise LowtideError(f"a shape is integers with commas between them, such as 1,3,224,224, not {shape}") from error
    paths = export_c(
        program, name, output, triple, cpu, shapes, threads, executorch, workspace_limit=workspace_limit, log=print
    )
    print("Saved {} and {}".format(*paths))
    if executorch:
        print(f"Saved {output / name}_backend.cpp and {output / name}.pte, for the ExecuTorch runtime")
