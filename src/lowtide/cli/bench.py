import json
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from lowtide.cli.options import (
    AsJson,
    CompileOptions,
    ImageOptions,
    InputFiles,
    MethodName,
    Threads,
    is_model,
    short_name,
    source_path,
    spreading_options,
)
from lowtide.errors import LowtideError

_WARM_UP_SECONDS = 0.2


@spreading_options
def command(
    model: Annotated[str, typer.Argument(help="A .pte file, or a model to compile first: .pt2 or timm:NAME.")],
    options: CompileOptions,
    images: ImageOptions,
    inputs: InputFiles = None,
    threads: Threads = None,
    seconds: Annotated[float, typer.Option(min=0, help="How long to measure for.")] = 2.0,
    profile: Annotated[bool, typer.Option("--profile", help="cpu: each kernel's time and share of the peak.")] = False,
    html: Annotated[
        str | None, typer.Option(metavar="FILE", help="cpu: write the report as a page, with each layer's time.")
    ] = None,
    as_json: AsJson = False,
    method: MethodName = None,
) -> None:
    """Time a program on this machine. Without input files, it runs on random data."""
    import numpy as np

    from lowtide.cli.destinations import destination, messages, write_text
    from lowtide.datasets import read_inputs
    from lowtide.datasets.made_up import random_inputs
    from lowtide.runtime.cpu.layer_times import measured
    from lowtide.runtime.cpu.payloads import read_cpu_method
    from lowtide.runtime.cpu.profile import format_profile, profile_program
    from lowtide.runtime.model import load_method
    from lowtide.runtime.reading import Source, without_pipe

    page = None if html is None else destination(html, f"{short_name(model)}.html", model)
    source: Source
    if is_model(model):
        from lowtide.cli.models import by_method, compile_models

        source = compile_models(by_method([model]), options, images).to_bytes()
    elif options != CompileOptions():
        raise LowtideError(f"{model} is compiled already, so the options for compiling would have no effect")
    else:
        source = without_pipe(source_path(model))  # a profile reads it again
    start = time.perf_counter()
    program = load_method(source, method, threads)
    loading = time.perf_counter() - start
    if program.is_foreign and (profile or page):
        raise LowtideError("--profile and --html take a program for the cpu target: compile the model with Lowtide")
    if inputs:
        arrays = next(read_inputs(inputs, program.inputs, images.over(program.preprocessing)).read()).arrays
    else:
        arrays = random_inputs(program.inputs, is_largest=program.is_foreign)
    _times(lambda: program(*arrays), _WARM_UP_SECONDS)
    times = _times(lambda: program(*arrays), seconds)
    figures = {"median": statistics.median(times), "fastest": min(times), "slowest": max(times), "load": loading}
    steps = []
    if profile or page:
        payload, signature = read_cpu_method(source, method)
        state = [np.array(tensor.initial, order="C") for tensor in signature.state]
        steps = profile_program(payload, [*arrays, *state], threads, seconds)
    if page:
        write_text(page, program.report.with_profile(measured(steps, arrays, threads)).to_html(Path(model).name))
    say = partial(print, file=messages(page))
    if as_json:
        extras = {"calls": len(times)} | ({"steps": list(map(asdict, steps))} if profile else {})
        say(json.dumps({f"{name}_ms": 1000 * value for name, value in figures.items()} | extras))
        return
    say(program.report.summary())
    if profile:
        say(format_profile(steps))
    say(f"{len(times)} calls: " + ", ".join(f"{name} {1000 * value:.4g} ms" for name, value in figures.items()))


def _times(call: Callable[[], object], seconds: float) -> list[float]:
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or not times:
        call()
        times.append(time.perf_counter() - start)
    return times
