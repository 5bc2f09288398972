import json
from pathlib import Path
from typing import Annotated

import typer

from lowtide.cli.options import AsJson, MethodName, check_destination


def command(
    program: Annotated[Path, typer.Argument(help="A .pte file.")],
    as_json: AsJson = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a page that draws the graph.")] = None,
    method: MethodName = None,
) -> None:
    """Show what runs where in a .pte file, and why."""
    from lowtide.files import write_atomically
    from lowtide.runtime.model import read_report

    check_destination(html, program)
    report = read_report(program, method)
    if html:
        write_atomically(html, report.to_html().encode())
    print(json.dumps(report.to_dict(), indent=2) if as_json else f"Saved {html}" if html else report)
