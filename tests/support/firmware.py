"""Runs exported graphs as real firmware under QEMU, on memory that starts as garbage and has guards around it."""

from __future__ import annotations

import runpy
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lowtide.c_export.firmware import Firmware, firmware_object
from lowtide.c_export.interface import Interface, Method
from lowtide.ir import Graph
from lowtide.micro.machine.cores import Core

run_firmware = runpy.run_path(str(Path(__file__).parents[2] / "examples/cortex_m/emulator.py"))["run_firmware"]

_MAIN = r"""
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#define GUARD 64
#define PAINTED 4096
static FILE *in, *out;

/* A tensor is aligned to its elements and no further. */
static char *guarded(int size, int shift) {
    char *start = malloc(size + 2 * GUARD + shift);
    memset(start, 0xA5, size + 2 * GUARD + shift);
    return start + GUARD + shift;
}
static void check(const char *start, int size) {
    for (int i = 0; i < GUARD; i++)
        if (start[-1 - i] != (char)0xA5 || start[size + i] != (char)0xA5) puts("a guard was overwritten"), exit(1);
}
typedef void Run(const void *const *, void *const *, void *);
static void test(Run *run, void (*reset)(void *), int bytes, int calls, int inputs, int count, const int (*sizes)[2]) {
    char *tensors[count + 1], *workspace = guarded(bytes, 0);
    for (int i = 0; i < count; i++) tensors[i] = guarded(sizes[i][0], sizes[i][1]);
    reset(workspace);
    for (int call = 0; call < calls; call++) {
        for (int i = 0; i < inputs; i++) fread(tensors[i], 1, sizes[i][0], in);
        volatile uint32_t *stack;
        __asm__ volatile("mov %0, sp" : "=r"(stack));
        for (int i = 1; i <= PAINTED; i++) stack[-i] = 0xDEADBEEF;
        run((const void *const *)tensors, (void *const *)tensors + inputs, workspace);
        int used = PAINTED;
        while (stack[-used] == 0xDEADBEEF) used--;
        printf("%d %d\n", *(int *)workspace, 4 * used);
        for (int i = inputs; i < count; i++) fwrite(tensors[i], 1, sizes[i][0], out);
    }
    for (int i = 0; i < count; i++) check(tensors[i], sizes[i][0]);
    check(workspace, bytes);
}
int main(void) {
    in = fopen("inputs", "rb"), out = fopen("outputs", "wb");
    CASES
    return fclose(out);
}
"""


@dataclass(frozen=True)
class Case:
    """`calls` has the inputs of each. The graph's last inputs are `state`, which has their initial values."""

    graph: Graph
    calls: Sequence[Sequence[np.ndarray]]
    workspace_limit: int | None = None
    state: Sequence[np.ndarray] = ()


@dataclass(frozen=True)
class Result:
    firmware: Firmware
    outputs: list[list[np.ndarray]]
    statuses: list[int]
    stack_bytes: int


def _interface(name: str, case: Case) -> Interface:
    state = {f"state{index}": initial for index, initial in enumerate(case.state)}
    return Interface(name, {name: Method(case.graph, (), list(state))}, state)


def run_cases(folder: Path, cases: Sequence[Case], core: Core) -> list[Result]:
    """All in one image."""
    lines, built = [], []
    for number, case in enumerate(cases):
        name = f"net{number}"
        interface = _interface(name, case)
        method, firmware = interface.methods[name], firmware_object(interface, core, case.workspace_limit)
        (folder / f"{name}.o").write_bytes(firmware.content)
        tensors = [node for _, node in (*method.inputs, *method.outputs)]
        sizes = ", ".join(f"{{{node.type.nbytes}, {node.dtype.itemsize}}}" for node in tensors)
        lines.append(
            f"extern Run {name}_run; extern void {name}_reset(void *); test({name}_run, {name}_reset, "
            f"{firmware.workspace_bytes}, {len(case.calls)}, {len(method.inputs)}, {len(tensors)}, "
            f"(const int[][2]){{{sizes}}});"
        )
        built.append((firmware, [node for _, node in method.outputs]))
    (folder / "main.c").write_text(_MAIN.replace("CASES", "\n".join(lines)))
    (folder / "inputs").write_bytes(b"".join(x.tobytes() for case in cases for call in case.calls for x in call))
    files = [folder / "main.c", *(folder / f"net{number}.o" for number in range(len(cases)))]
    cpu = "cortex-m55" if core.cpu == "cortex-m85" else core.cpu  # QEMU has no M85, whose instructions are the same
    printed = iter(run_firmware(folder, files, cpu, "hard" if core.has_hard_floats else "soft").splitlines())
    results = []
    with (folder / "outputs").open("rb") as file:
        for case, (firmware, nodes) in zip(cases, built, strict=True):
            outputs = [
                [np.frombuffer(file.read(node.type.nbytes), node.dtype).reshape(node.type.sizes) for node in nodes]
                for _ in case.calls
            ]
            statuses, stacks = zip(*(map(int, next(printed).split()) for _ in case.calls), strict=True)
            results.append(Result(firmware, outputs, list(statuses), max(stacks)))
    return results
