import os
from pathlib import Path
from typing import Annotated, Literal

import typer

from lowtide.cli.options import check_destination
from lowtide.errors import LowtideError

_DTYPES = ("float32", "float16", "bfloat16")


def command(
    flow: Annotated[
        list[str] | None, typer.Option(metavar="TARGET:PRECISION", help="Repeatable. Default: every installed flow.")
    ] = None,
    suite: Annotated[Literal["all", "pooling", "operators"], typer.Option(help="Which cases to run.")] = "all",
    cases: Annotated[int, typer.Option(min=1, help="How many random pooling cases.")] = 100,
    seed: Annotated[int, typer.Option(help="Chooses the pooling cases.")] = 0,
    dtype: Annotated[list[str] | None, typer.Option(help="For pooling cases; repeatable. Default: float32.")] = None,
    match: Annotated[str, typer.Option(metavar="TEXT", help="Only the variants whose names contain this.")] = "",
    no_rewrites: Annotated[bool, typer.Option("--no-rewrites", help="Delegate only what runs as it stands.")] = False,
    jobs: Annotated[int | None, typer.Option("--jobs", "-j", min=1, help="Default: one for each core.")] = None,
    timeout: Annotated[float, typer.Option(min=1, help="Seconds after which a case counts as hung.")] = 120,
    json_file: Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Write every outcome.")] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the matrix as a page.")] = None,
    markdown: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the matrix as a table.")] = None,
) -> None:
    """Run generated operator cases on each flow. Exits 1 if any is wrong, and prints a minimal test for it."""
    from lowtide.compiler import require_torch
    from lowtide.files import write_atomically
    from lowtide.testing.flows import Flow, installed_flows

    flows = list(dict.fromkeys(map(Flow.parse, flow))) if flow else installed_flows()
    if not set(dtype or ()) <= set(_DTYPES):
        raise LowtideError(f"--dtype takes {', '.join(_DTYPES)}")
    for path in (json_file, html, markdown):
        check_destination(path)
    require_torch()
    from lowtide.testing.cases import OPERATOR_CASES, pooling_cases
    from lowtide.testing.conformance import run_conformance
    from lowtide.testing.conformance.matrix import Matrix

    chosen = [] if suite == "operators" else pooling_cases(cases, seed, dtypes=dtype or _DTYPES[:1])
    chosen += [] if suite == "pooling" else OPERATOR_CASES.values()
    chosen = [case for case in chosen if match.lower() in case.name.lower()]
    outcomes = run_conformance(
        chosen, flows, rewrites=not no_rewrites, jobs=jobs or os.cpu_count() or 1, timeout=timeout
    )
    if not outcomes:
        raise LowtideError(f"no case matches {match!r} on these flows, so nothing ran")
    matrix = Matrix(outcomes, seed)
    print(matrix.to_text())
    for path, text in ((json_file, matrix.to_json), (html, matrix.to_html), (markdown, matrix.to_markdown)):
        if path:
            write_atomically(path, text().encode())
    raise typer.Exit(1 if any(outcome.status == "wrong" for outcome in outcomes) else 0)
