import os
from typing import Annotated, Literal

import typer

from lowtide.errors import LowtideError

_FLOATS = ("float32", "float16", "bfloat16")
_DTYPES = (*_FLOATS, "int64", "int32", "int16", "int8", "uint8", "bool")
_SAMPLE_DTYPES = (*_FLOATS, "int64", "bool")
_SAMPLE_FLOWS = ("cpu", "xnnpack")
_POOLING_CASES = 100


def command(
    flow: Annotated[
        list[str] | None,
        typer.Option(metavar="TARGET:PRECISION", help="Repeatable. Default: all; for pytorch, cpu and xnnpack."),
    ] = None,
    suite: Annotated[
        Literal["all", "pooling", "operators", "pytorch"],
        typer.Option(help="Which cases to run. all is pooling and operators; pytorch is PyTorch's own samples."),
    ] = "all",
    cases: Annotated[
        int | None, typer.Option(min=1, help="How many to draw. Default: 100 pooling cases, or all of the samples.")
    ] = None,
    samples: Annotated[int, typer.Option(min=1, help="For pytorch: how many of each operator in each dtype.")] = 3,
    seed: Annotated[int, typer.Option(help="Chooses the pooling cases and the samples.")] = 0,
    dtype: Annotated[
        list[str] | None,
        typer.Option(help="Repeatable. Default: float32 for pooling; the floats, int64 and bool for pytorch."),
    ] = None,
    match: Annotated[str, typer.Option(metavar="TEXT", help="Only the variants whose names contain this.")] = "",
    no_rewrites: Annotated[bool, typer.Option("--no-rewrites", help="Delegate only what runs as it stands.")] = False,
    jobs: Annotated[int | None, typer.Option("--jobs", "-j", min=1, help="Default: one for each core.")] = None,
    timeout: Annotated[float, typer.Option(min=1, help="Seconds after which a case counts as hung.")] = 120,
    json_file: Annotated[str | None, typer.Option("--json", metavar="FILE", help="Write every outcome.")] = None,
    html: Annotated[str | None, typer.Option(metavar="FILE", help="Write the matrix as a page.")] = None,
    markdown: Annotated[str | None, typer.Option(metavar="FILE", help="Write the matrix as a table.")] = None,
) -> None:
    """Run generated operator cases on each flow. Exits 1 if any is wrong, and prints a minimal test for it."""
    from lowtide.cli.destinations import destination, messages, write_text
    from lowtide.compiler import require_torch
    from lowtide.testing.flows import Flow, installed_flows

    names, dtypes = (flow or _SAMPLE_FLOWS, _DTYPES) if suite == "pytorch" else (flow or (), _FLOATS)
    flows = list(dict.fromkeys(map(Flow.parse, names))) or installed_flows()
    if not set(dtype or ()) <= set(dtypes):
        raise LowtideError(f"--dtype takes {', '.join(dtypes)}")
    wanted = {"json": json_file, "html": html, "md": markdown}
    paths = {suffix: destination(given, f"conformance.{suffix}") for suffix, given in wanted.items() if given}
    require_torch()
    from lowtide.testing.cases import OPERATOR_CASES, Case, Sample, pooling_cases, sample_cases
    from lowtide.testing.conformance import run_conformance
    from lowtide.testing.conformance.matrix import Matrix

    chosen: list[Case | Sample] = []
    if suite in ("all", "pooling"):
        chosen += pooling_cases(cases or _POOLING_CASES, seed, dtypes=dtype or _FLOATS[:1])
    if suite in ("all", "operators"):
        chosen += OPERATOR_CASES.values()
    if suite == "pytorch":
        chosen += sample_cases(dtype or _SAMPLE_DTYPES, samples, seed, match, cases)
    chosen = [case for case in chosen if match.lower() in case.name.lower()]
    outcomes = run_conformance(
        chosen, flows, rewrites=not no_rewrites, jobs=jobs or os.cpu_count() or 1, timeout=timeout
    )
    if not outcomes:
        raise LowtideError(f"no case matches {match!r} on these flows, so nothing ran")
    matrix = Matrix(outcomes, seed)
    print(matrix.to_text(), file=messages(*paths.values()))
    for suffix, path in paths.items():
        write_text(path, {"json": matrix.to_json, "html": matrix.to_html, "md": matrix.to_markdown}[suffix]())
    raise typer.Exit(1 if any(outcome.status == "wrong" for outcome in outcomes) else 0)
