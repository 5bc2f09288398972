"""Linking an exported object into a real C program, and running it."""

import shutil
import subprocess

import numpy as np
import pytest

from lowtide.c_export.header import header_text
from lowtide.c_export.interface import Interface, Method
from lowtide.c_export.object_file import object_file

_MAIN = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "net.h"

int main(void) {
    size_t in_bytes[] = {%s}, out_bytes[] = {%s};
    void *inputs[NET_INPUTS], *outputs[NET_OUTPUTS], *workspace = aligned_alloc(64, NET_WORKSPACE_BYTES);
    memset(workspace, 0xff, NET_WORKSPACE_BYTES);
    for (int i = 0; i < NET_INPUTS; i++)
        if (fread(inputs[i] = malloc(in_bytes[i]), 1, in_bytes[i], stdin) != in_bytes[i]) return 2;
    for (int i = 0; i < NET_OUTPUTS; i++) outputs[i] = malloc(out_bytes[i]);
    net_run((const void *const *)inputs, outputs, workspace);
    for (int i = 0; i < NET_OUTPUTS; i++) fwrite(outputs[i], 1, out_bytes[i], stdout);
    return NET_STATUS(workspace);
}
"""


# For each architecture but this machine's, its compiler and its emulator.
_FOREIGN = {"aarch64": ("aarch64-linux-gnu-gcc", "qemu-aarch64"), "armv7": ("arm-linux-gnueabihf-gcc", "qemu-arm")}


def require(*tools):
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        pytest.skip(f"needs {' and '.join(missing)}")


def link(folder, main, triple=None):
    """Gives the command that runs a source with `net.o` of a folder. Arm code runs under emulation."""
    (folder / "main.c").write_text(main)
    compiler, *emulator = _FOREIGN.get((triple or "").partition("-")[0], ["gcc"])
    require(compiler, *emulator)
    flags = ["-std=c11", "-Wall", "-Wextra", "-Werror", "-Wl,--fatal-warnings", *["-static"] * len(emulator)]
    subprocess.run([compiler, *flags, "main.c", "net.o", "-lm", "-o", "main"], cwd=folder, check=True)
    return [*emulator, "./main"]


def link_and_run(folder, inputs, output_types, triple=None, emulator=()):
    sides = (("INPUT", inputs), ("OUTPUT", output_types))
    sizes = tuple(", ".join(f"NET_{side}{at}_BYTES" for at in range(len(items))) for side, items in sides)
    command = link(folder, _MAIN % sizes, triple)
    command = [*emulator, command[-1]] if emulator else command
    data = subprocess.check_output(command, cwd=folder, input=b"".join(array.tobytes() for array in inputs))
    ends = np.cumsum([type.nbytes for type in output_types])
    parts = np.split(np.frombuffer(data, np.uint8), ends[:-1])
    return [part.view(type.dtype).reshape(type.sizes) for part, type in zip(parts, output_types, strict=True)]


def object_of(graph, processor):
    return object_file(Interface("net", {"net": Method(graph)}), processor)[0]


def run_exported(graph, inputs, processor, folder):
    interface = Interface("net", {"net": Method(graph)})
    code, workspace_bytes = object_file(interface, processor)
    (folder / "net.o").write_bytes(code)
    (folder / "net.h").write_text(header_text(interface, str(processor), workspace_bytes))
    return link_and_run(folder, inputs, [node.type for node in graph.outputs], processor.triple)
