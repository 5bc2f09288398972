"""Runs exported graphs as real firmware under QEMU, on memory that starts as garbage and has guards around it."""

from __future__ import annotations

import runpy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from support.c_programs import require

from lowtide.c_export.firmware import Firmware, firmware_object
from lowtide.c_export.interface import Interface, Method
from lowtide.c_export.reading import read_interface
from lowtide.formats import pte
from lowtide.ir import Graph
from lowtide.micro.machine.cores import Core
from lowtide.program import Program

_EMULATOR = runpy.run_path(str(Path(__file__).parents[2] / "examples/cortex_m/emulator.py"))
TOOLS = _EMULATOR["TOOLS"]

_MAIN = r"""
#include <malloc.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#define GUARD 64
#define PAINTED 1024
static FILE *in, *out;

/* So many bytes past a multiple of 64. A tensor is aligned to its elements and no further. */
static char *guarded(int size, int shift) {
    char *start = memalign(64, size + 2 * GUARD + shift);
    memset(start, 0xA5, size + 2 * GUARD + shift);
    return start + GUARD + shift;
}
static void release(char *start, int size, int shift) {
    for (int i = 0; i < GUARD; i++)
        if (start[-1 - i] != (char)0xA5 || start[size + i] != (char)0xA5) puts("a guard was overwritten"), exit(1);
    free(start - GUARD - shift);
}
typedef void Run(const void *const *, void *const *, void *);
static void call(Run *run, char *workspace, int inputs, int count, const int (*sizes)[2]) {
    char *tensors[count + 1];
    for (int i = 0; i < count; i++) tensors[i] = guarded(sizes[i][0], sizes[i][1]);
    for (int i = 0; i < inputs; i++) fread(tensors[i], 1, sizes[i][0], in);
    volatile uint32_t *stack;
    __asm__ volatile("mov %0, sp" : "=r"(stack));
    for (int i = 1; i <= PAINTED; i++) stack[-i] = 0xDEADBEEF;
    run((const void *const *)tensors, (void *const *)tensors + inputs, workspace);
    int used = PAINTED;
    while (stack[-used] == 0xDEADBEEF) used--;
    printf("%d %d\n", *(int *)workspace, 4 * used);
    for (int i = inputs; i < count; i++) fwrite(tensors[i], 1, sizes[i][0], out);
    for (int i = 0; i < count; i++) release(tensors[i], sizes[i][0], sizes[i][1]);
}
int main(void) {
    char *workspace;
    in = fopen("inputs", "rb"), out = fopen("outputs", "wb");
    CASES
    return fclose(out);
}
"""


@dataclass(frozen=True)
class Case:
    """`calls` has the inputs of each. A graph's last inputs are `state`, which has their initial values.

    A program's calls may go to other `methods` than its first.
    """

    graph: Graph | Program
    calls: Sequence[Sequence[np.ndarray]]
    workspace_limit: int | None = None
    state: Sequence[np.ndarray] = ()
    methods: Sequence[str] = ()


@dataclass(frozen=True)
class Result:
    firmware: Firmware
    outputs: list[list[np.ndarray]]
    statuses: list[int]
    stack_bytes: int


class _Built(NamedTuple):
    firmware: Firmware
    called: list[Method]
    lines: list[str]


def _interface(name: str, case: Case) -> Interface:
    if isinstance(case.graph, Program):
        return read_interface(pte.read_methods(memoryview(case.graph.to_bytes())), name)
    state = {f"state{index}": initial for index, initial in enumerate(case.state)}
    return Interface(name, {name: Method(case.graph, (), list(state))}, state)


def _build(folder: Path, name: str, case: Case, core: Core) -> _Built:
    interface = _interface(name, case)
    firmware = firmware_object(interface, core, case.workspace_limit)
    (folder / f"{name}.o").write_bytes(firmware.linked.content)
    prefixes: Mapping[str, str] = {method.name: prefix for prefix, method in interface.methods.items()}
    called = [prefixes[method] for method in case.methods or [next(iter(prefixes))] * len(case.calls)]
    size = f"{firmware.workspace_bytes}, {32 if firmware.npu_bytes else 4}"  # with the least alignment that it needs
    lines = [f"extern void {name}_reset(void *); {name}_reset(workspace = guarded({size}));"]
    for prefix in called:
        method = interface.methods[prefix]
        tensors = [node for _, node in (*method.inputs, *method.outputs)]
        sizes = ", ".join(f"{{{node.type.nbytes}, {node.dtype.itemsize}}}" for node in tensors)
        counts = f"{len(method.inputs)}, {len(tensors)}"
        lines.append(f"extern Run {prefix}_run; call({prefix}_run, workspace, {counts}, (const int[][2]){{{sizes}}});")
    return _Built(firmware, [interface.methods[prefix] for prefix in called], [*lines, f"release(workspace, {size});"])


def run_cases(folder: Path, cases: Sequence[Case], core: Core) -> list[Result]:
    """All in one image."""
    require(*TOOLS)
    built = [_build(folder, f"net{number}", case, core) for number, case in enumerate(cases)]
    (folder / "main.c").write_text(_MAIN.replace("CASES", "\n".join(line for it in built for line in it.lines)))
    (folder / "inputs").write_bytes(b"".join(x.tobytes() for case in cases for call in case.calls for x in call))
    files = [folder / "main.c", *(folder / f"net{number}.o" for number in range(len(cases)))]
    cpu = "cortex-m55" if core.cpu == "cortex-m85" else core.cpu  # QEMU has no M85, whose instructions are the same
    run = _EMULATOR["run_with_npu" if any(it.firmware.npu_bytes for it in built) else "run_firmware"]
    printed = iter(run(folder, files, cpu, "hard" if core.has_hard_floats else "soft").splitlines())
    results = []
    with (folder / "outputs").open("rb") as file:
        for firmware, called, _ in built:
            outputs = [
                [np.frombuffer(file.read(it.type.nbytes), it.dtype).reshape(it.type.sizes) for _, it in method.outputs]
                for method in called
            ]
            statuses, stacks = zip(*(map(int, next(printed).split()) for _ in called), strict=True)
            results.append(Result(firmware, outputs, list(statuses), max(stacks)))
    return results
