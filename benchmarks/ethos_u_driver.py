"""Runs exported objects on Arm's own core driver, under QEMU: python -m benchmarks.ethos_u_driver CHECKOUT

QEMU has no Ethos-U, so the driver is given plain memory for its registers. When it waits for the NPU, the addresses
that it wrote there go to Lowtide's simulator, and then its interrupt handler is called.
"""

from __future__ import annotations

import re
import runpy
import subprocess
import tempfile
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer
from torch import nn

import lowtide

run_with_npu = runpy.run_path(str(Path(__file__).parents[1] / "examples/cortex_m/emulator.py"))["run_with_npu"]

_TARGETS = ("ethos-u55-128", "ethos-u65-256", "ethos-u85-256")  # in the order of their product numbers
_ENTRIES = ("reserve_driver", "invoke_v3", "release_driver")
_CALLS = 4
_MAIN = r"""
#include <stdio.h>
#include <stdlib.h>
#include "ethosu_driver.h"
#include "ethosu_interface.h"
#include "net.h"

void *simulated_reserve_driver(void);
void simulated_release_driver(void *);
int simulated_invoke_v3(void *, const void *, int, uint64_t *, const size_t *, int, void *);

static struct NPU_REG registers;
static struct ethosu_driver driver;
static _Alignas(32) char fast_memory[384 << 10], workspace[NET_WORKSPACE_BYTES];
static float x[NET_INPUT0_ELEMENTS], y[NET_OUTPUT0_ELEMENTS];

int ethosu_semaphore_give(void *semaphore) { return 0; }

int ethosu_semaphore_take(void *semaphore, uint64_t timeout) {
    struct ethosu_job *job = &driver.job;
    if (job->state != ETHOSU_JOB_RUNNING) return 0;
    uint64_t regions[NPU_REG_BASEP_ARRLEN];
    for (int at = 0; at < job->num_base_addr; at++) regions[at] = registers.BASEP[at].word[0];
    uintptr_t end = (uintptr_t)job->custom_data_ptr + job->custom_data_size;
    if (registers.QBASE.word[0] + registers.QSIZE.word != end || regions[2] != (uintptr_t)fast_memory) exit(3);
    void *npu = simulated_reserve_driver();
    registers.STATUS.cmd_end_reached = !simulated_invoke_v3(
        npu, job->custom_data_ptr, job->custom_data_size, regions, job->base_addr_size, job->num_base_addr, NULL);
    simulated_release_driver(npu);
    ethosu_irq_handler(&driver);
    return 0;
}

int main(void) {
    registers.CONFIG.product = PRODUCT, registers.CONFIG.macs_per_cc = __builtin_ctz(ETHOSU_MACS);
#ifdef ETHOSU85
    registers.CONFIG.cmd_stream_version = 1, registers.CONFIG.num_axi_sram = 1; /* which stands for two ports */
#endif
    registers.ID.arch_major_rev = NNX_ARCH_VERSION_MAJOR, registers.ID.arch_minor_rev = NNX_ARCH_VERSION_MINOR;
    registers.PROT.active_CPL = PRIVILEGE_LEVEL_PRIVILEGED;
    if (ethosu_init(&driver, &registers, fast_memory, sizeof fast_memory, 1, 1)) return 2;
    FILE *inputs = fopen("inputs", "rb"), *outputs = fopen("outputs", "wb");
    net_reset(workspace);
    while (fread(x, sizeof x, 1, inputs)) {
        net_run((const void *[]){x}, (void *[]){y}, workspace);
        if (NET_STATUS(workspace)) return 4;
        fwrite(y, sizeof y, 1, outputs);
    }
    return fclose(outputs);
}
"""


class Streaming(nn.Module):  # type: ignore[misc]
    """Has state, and a sort for the Cortex-M between two calls of the NPU."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second, self.head = nn.Conv2d(4, 32, 3), nn.Conv2d(32, 32, 3), nn.Linear(32, 6)
        self.register_buffer("last", torch.zeros(1, 4, 12, 12))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        features = self.second(self.first(x - self.last).relu()).mean((2, 3))
        self.last.copy_(x)
        return self.head(features.sort().values)


def _with_driver(checkout: Path, folder: Path, target: str) -> Path:
    """One object of the model, the driver and `main`, whose `simulated_` calls take the driver's names."""
    family, macs = re.findall(r"\d+", target)
    (folder / "main.c").write_text(_MAIN)
    (folder / "cmsis_compiler.h").write_text("#define __WFE()\n#define __SEV()\n")
    device = "u85" if family == "85" else "u55_u65"
    sources = [checkout / "src/ethosu_driver.c", checkout / f"src/ethosu_device_{device}.c", "main.c", "net.o"]
    flags = ["-mcpu=cortex-m55", "-mfloat-abi=hard", "-r", "-I.", f"-I{checkout}/include", f"-I{checkout}/src"]
    flags += [f"-DETHOSU{family}", f"-DETHOSU_ARCH=u{family}", f"-DETHOSU_MACS={macs}"]
    flags += [f"-DPRODUCT={_TARGETS.index(target)}", "-Wl,-z,noexecstack"]
    subprocess.run(["arm-none-eabi-gcc", *flags, *map(str, sources), "-o", "all.o"], cwd=folder, check=True)
    for old, new in (("ethosu", "arm"), ("simulated", "ethosu")):
        renames = [f"--redefine-sym={old}_{name}={new}_{name}" for name in _ENTRIES]
        subprocess.run(["arm-none-eabi-objcopy", *renames, "all.o"], cwd=folder, check=True)
    return folder / "all.o"


def main(checkout: Annotated[Path, typer.Argument(help="Of ethos-u-core-driver.", exists=True)]) -> None:
    torch.manual_seed(0)
    calls, is_right = [(torch.randn(1, 4, 12, 12),) for _ in range(_CALLS)], True
    for target in _TARGETS:
        program = lowtide.compile(Streaming().eval(), calls[0], target, "int8", calls)
        with tempfile.TemporaryDirectory() as name:
            lowtide.export_c(program, "net", folder := Path(name), cpu="cortex-m55")
            (folder / "inputs").write_bytes(b"".join(x.numpy().tobytes() for (x,) in calls))
            run_with_npu(folder, [_with_driver(checkout.resolve(), folder, target)], "cortex-m55")
            found = np.fromfile(folder / "outputs", np.float32)
        expected = np.concatenate([np.asarray(program(x)).reshape(-1) for (x,) in calls])
        print(f"{target}: {np.abs(found - expected).max():.1e} at most from lowtide.load's results")
        is_right &= np.allclose(found, expected, atol=1e-6)
    raise typer.Exit(not is_right)


if __name__ == "__main__":
    typer.run(main)
