import json
from typing import Annotated

import typer

from lowtide.cli.options import AsJson, MethodName, ProgramFile


def command(
    program: ProgramFile,
    as_json: AsJson = False,
    html: Annotated[str | None, typer.Option(metavar="FILE", help="Write the report as a page.")] = None,
    method: MethodName = None,
) -> None:
    """Show what runs where in a .pte file, and why."""
    from lowtide.cli.destinations import destination, messages, write_text
    from lowtide.runtime.model import read_report

    page = None if html is None else destination(html, f"{program.stem}.html", program)
    report = read_report(program, method)
    if page:
        write_text(page, report.to_html(program.name))
    text = json.dumps(report.to_dict(), indent=2) if as_json else f"Saved {page}" if page else report
    print(text, file=messages(page))
