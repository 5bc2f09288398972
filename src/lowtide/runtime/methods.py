"""The methods of a file, each made ready to run when that is first needed."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, cached_property, partial

from lowtide.forking import delaying_fork
from lowtide.formats import container, pte
from lowtide.report import Report
from lowtide.report.timing import Schedule
from lowtide.runtime.delegate import BACKENDS, CPU_BACKEND, OPENVINO_BACKEND, STOCK_BACKENDS, Delegate, Runner
from lowtide.runtime.manifest import Manifest, read_manifest
from lowtide.runtime.reading import Rereader, Source
from lowtide.runtime.sections import SECTIONS_SPEC, open_sections
from lowtide.runtime.state import State
from lowtide.runtime.steps import as_function, open_steps, sole_delegate
from lowtide.runtime.stock import StockProgram


class Method:
    """What a model's clones share. `checks_inputs` says whether the runner raises `InputError` for bad ones itself."""

    def __init__(self, manifest: Manifest, make_runner: Callable[[], Runner], checks_inputs: bool = False) -> None:
        self.manifest, self.checks_inputs = manifest, checks_inputs
        self.runner: Runner | None = None
        self.cpu_call: Delegate | None = None  # whose graph the report's page estimates the time of
        self._make_runner = make_runner

    # In Python 3.11 a `cached_property` holds a lock, which a fork must not copy.
    @delaying_fork()
    def open(self) -> Runner:
        self.runner = self._first_runner
        return self.runner

    @cached_property
    def _first_runner(self) -> Runner:
        runner = self._make_runner()
        del self._make_runner  # the runner keeps what it needs of the file
        return runner

    @property
    @delaying_fork()
    def report(self) -> Report:
        return self._report

    @cached_property
    def _report(self) -> Report:
        report = self.manifest.report
        return report.with_estimate(partial(_estimate, self.cpu_call, self.manifest)) if self.cpu_call else report


def _estimate(call: Delegate, manifest: Manifest) -> Schedule:
    from lowtide.runtime.cpu.layer_times import estimate

    return estimate(call.data, len(manifest.inputs))


def read_methods(file: memoryview, threads: int | None, source: Source | None) -> tuple[dict[str, Method], State]:
    """`source` is where the file can be read again."""
    programs = pte.read_methods(file)
    manifests = {name: read_manifest(program) for name, program in programs.items()}
    initial = {tensor.name: tensor.initial for manifest in manifests.values() for tensor in manifest.signature.state}
    if {call.backend for program in programs.values() for call in program.delegates} <= STOCK_BACKENDS:
        return _on_stock_runtime(file, manifests, threads), State(initial, lends_memory=True)
    if container.format_version(file) == 1 and _is_int8_for_openvino(programs, manifests):
        from lowtide.runtime.openvino import warn_of_saturation

        warn_of_saturation()
    checksum = container.stated_checksum(file)
    rereader = None if source is None else Rereader(source, checksum)
    methods = {}
    for name, manifest in manifests.items():
        program = as_function(programs[name], manifest.signature)
        if delegate := sole_delegate(program, threads):
            backend = BACKENDS[delegate.backend]
            if backend.caches and rereader:  # so that the file's weights are not held beside the cache's
                delegate = replace(delegate, source=partial(rereader.payload, name))
            delegate = replace(delegate, key=f"{checksum} {name}")
            if SECTIONS_SPEC in delegate.specs:
                methods[name] = Method(manifest, partial(open_sections, delegate))
            else:
                methods[name] = Method(manifest, delegate.open, backend.checks_inputs)
                holds_no_copy = not isinstance(source, bytearray | memoryview)
                methods[name].cpu_call = delegate if delegate.backend == CPU_BACKEND and holds_no_copy else None
        else:
            methods[name] = Method(manifest, partial(open_steps, program, threads))
    return methods, State(initial, lends_memory=False)


def _is_int8_for_openvino(programs: Mapping[str, pte.StoredProgram], manifests: Mapping[str, Manifest]) -> bool:
    calls = (call for program in programs.values() for call in program.delegates)
    is_for_cpu = any(call.backend == OPENVINO_BACKEND and call.specs.get("device") == b"CPU" for call in calls)
    return is_for_cpu and any(it.report.to_dict()["precision"] == "int8" for it in manifests.values())


def _on_stock_runtime(file: memoryview, manifests: Mapping[str, Manifest], threads: int | None) -> dict[str, Method]:
    @cache
    def program() -> StockProgram:
        return StockProgram(bytes(file), threads, {name: it.signature.state for name, it in manifests.items()})

    def runner(name: str) -> Runner:
        return partial(program().run, name)

    return {name: Method(manifest, partial(runner, name)) for name, manifest in manifests.items()}
