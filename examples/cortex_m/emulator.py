"""Builds firmware with Arm's GCC, and runs it on one of QEMU's boards."""

from __future__ import annotations

import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from lowtide.runtime.arm import driver

HERE = Path(__file__).resolve().parent
TOOLS = ("arm-none-eabi-gcc", "qemu-system-arm")


class Board(NamedTuple):
    machine: str
    boot: int
    ram: int


BOARDS = {
    "cortex-m4": Board("mps2-an386", 0, 0x21000000),
    "cortex-m7": Board("mps2-an500", 0, 0x60000000),
    "cortex-m33": Board("mps2-an505", 0x10000000, 0x80000000),
    "cortex-m55": Board("mps3-an547", 0, 0x60000000),  # the Corstone-300, without its NPU
}


def run_firmware(
    folder: Path, files: Sequence[Path | str], cpu: str, float_abi: str = "hard", pass_fds: Sequence[int] = ()
) -> str:
    """Links C sources and objects, runs them in `folder`, and returns what they print."""
    if not all(map(shutil.which, TOOLS)):
        sys.exit("Firmware needs Debian's qemu-system-arm, gcc-arm-none-eabi and libnewlib-arm-none-eabi, or the like.")
    board, image = BOARDS[cpu], folder.resolve() / "firmware.elf"
    build = ["arm-none-eabi-gcc", f"-mcpu={cpu}", f"-mfloat-abi={float_abi}", "-O1", f"-I{HERE}", f"-I{folder}"]
    build += ["--specs=rdimon.specs", "-nostartfiles", f"-Wl,--defsym=BOOT={board.boot},--defsym=RAM={board.ram}"]
    build += [f"-T{HERE / 'board.ld'}", "-Wl,--gc-sections,-z,noexecstack"]
    subprocess.run([*build, HERE / "board.c", *files, "-lm", "-o", image], check=True)
    emulate = ["qemu-system-arm", "-M", board.machine, "-display", "none", "-serial", "none", "-monitor", "none"]
    emulate += ["-semihosting", "-icount", "shift=0", "-kernel", str(image)]
    result = subprocess.run(
        emulate, cwd=folder, capture_output=True, text=True, timeout=300, check=False, pass_fds=pass_fds
    )
    if result.returncode:
        raise RuntimeError(f"the firmware ended with {result.returncode}: {result.stdout}{result.stderr}")
    return result.stdout


def run_with_npu(folder: Path, files: Sequence[Path | str], cpu: str, float_abi: str = "hard") -> str:
    """The same for firmware that calls the Ethos-U driver, whose calls Lowtide's simulator answers."""
    command = [sys.executable, "-m", driver.__name__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as simulator:
        assert simulator.stdin and simulator.stdout
        calls, replies = simulator.stdin.fileno(), simulator.stdout.fileno()
        flags = [f"-I{driver.FOLDER}", f'-DNPU_CALLS="/dev/fd/{calls}"', f'-DNPU_REPLIES="/dev/fd/{replies}"']
        return run_firmware(folder, [*files, HERE / "npu_driver.c", *flags], cpu, float_abi, (calls, replies))
