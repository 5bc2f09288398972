"""Each platform's object is linked by lld. Those that QEMU can run are run."""

import platform
import re
import subprocess

import numpy as np
import pytest
import torch
from support.c_programs import link, link_and_run, require, run_exported
from support.graphs import node_by_node, quantized, random_network
from support.oracle import assert_results_match
from torch import nn

import lowtide
from lowtide.c_export.processors import PLATFORMS, named_processor, named_variants
from lowtide.ir.evaluate import evaluate
from lowtide.kernels.processor import host_processor

# All that an object may ask of the C library, or of the compiler's own.
LIBRARY = r"_?(mem(cpy|set|move)|bzero|(floor|ceil|trunc|rint|fma|fmod)f?|__aeabi_\w+|_+chkstk\w*|_fltused)"


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 32, 3, 1, 1), nn.GELU(), nn.Conv2d(32, 32, 3, 1, 1), nn.MaxPool2d(2), nn.Flatten()]
    model, x = nn.Sequential(*layers, nn.Linear(32 * 36, 10), nn.Softmax(1)).eval(), torch.randn(1, 3, 12, 12)
    return lowtide.compile(model, (x,)), x.numpy(), model(x).detach().numpy()


@pytest.mark.parametrize("triple", PLATFORMS)
def test_lld_links_it_and_it_needs_only_the_c_library(network, triple, tmp_path):
    require("lld")
    is_windows = "windows" in triple
    yielding = "SwitchToThread" if is_windows else "sched_yield"
    lowtide.export_c(network[0], "net", tmp_path, triple, threads=2)
    if "apple" in triple:
        system = "macos" if "macos" in triple else "ios-simulator" if "simulator" in triple else "ios"
        architecture = triple.partition("-")[0]
        flags = ["darwin", "-dylib", "-arch", architecture, "-platform_version", system, "14.0", "14.0"]
        flags, lenient = [*flags, "-u", "_net_run", "-fatal_warnings"], ["-undefined", "dynamic_lookup"]
    elif is_windows:
        flags, lenient = ["link", "/dll", "/noentry", "/nodefaultlib", "/export:net_run"], ["/force:unresolved"]
    else:
        flags = ["gnu", "-shared", "-z", "text", "-z", "max-page-size=16384", "--fatal-warnings", "-u", "net_run"]
        flags, lenient = [*flags, "--no-undefined"], ["-z", "undefs"]
    command = ["lld", "-flavor", *flags, "net.o"]
    errors = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    for symbol in re.findall(r"undefined symbol: (\S+)", errors):
        assert re.fullmatch(LIBRARY, symbol) or symbol.lstrip("_") == yielding
    subprocess.run([*command, *lenient], cwd=tmp_path, check=True)


@pytest.mark.parametrize("cpu", ["cortex-a9", "cortex-a7"])
@pytest.mark.parametrize("seed", range(3))
def test_32_bit_arm(seed, cpu, tmp_path):
    processor = named_processor("arm-linux-gnueabihf", cpu)
    graph, inputs = random_network(seed + 100 * (cpu == "cortex-a7"), layers=4, largest=20)
    assert_results_match(run_exported(graph, inputs, processor, tmp_path), evaluate(graph, inputs), 3e-5)
    graph, inputs = node_by_node(quantized(graph, inputs), inputs)
    for ours, theirs in zip(run_exported(graph, inputs, processor, tmp_path), evaluate(graph, inputs), strict=True):
        assert np.abs(ours.astype(float) - theirs).max() <= 1


@pytest.mark.parametrize(
    ("triple", "cpus", "emulated"),
    [
        ("x86_64-linux-gnu", "x86-64-v3,x86-64-v2,znver4", ["Nehalem", "Haswell"]),
        ("aarch64-linux-gnu", "generic,cortex-a76,neoverse-v2", ["cortex-a53", "cortex-a76", "max"]),
    ],
)
def test_an_object_chooses_the_best_variant_that_runs(network, triple, cpus, emulated, tmp_path):
    """An instruction that the emulated processor lacks would stop the program."""
    program, x, expected = network
    emulator = f"qemu-{triple.partition('-')[0]}"
    require(emulator)
    lowtide.export_c(program, "net", tmp_path, triple, cpus)
    for variant, model in enumerate(emulated):
        command = [emulator, "-cpu", model, "-d", "in_asm", "-D", "trace.txt"]
        results = link_and_run(tmp_path, [x], list(program.outputs.values()), triple, command)
        assert_results_match(results, [expected], 1e-4)
        assert set(re.findall(r"IN: run_task\.(\d)", (tmp_path / "trace.txt").read_text())) == {str(variant)}


CHOICE = r"""
#include <stdio.h>
#include "net.h"
static _Alignas(64) int64_t workspace[NET_WORKSPACE_BYTES / 8];
static float x[NET_INPUT0_ELEMENTS], y[NET_OUTPUT0_ELEMENTS];
int main(void) {
    int64_t shape[] = NET_INPUT0_SHAPE, found[NET_OUTPUT0_RANK];
    int64_t bytes = net_measure((const int64_t *[]){shape}, (int64_t *[]){found});
    net_run((const void *[]){x}, (const int64_t *[]){shape}, (void *[]){y}, workspace);
    printf("%d", (int)(workspace[1] & 0xFF));
    return bytes != NET_WORKSPACE_BYTES || found[0] != shape[0] || NET_STATUS(workspace);
}
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")
def test_this_machine_gets_its_best_variant_and_any_can_measure(tmp_path):
    """The workspace's second word ends in the variant's number."""
    require("qemu-x86_64")
    triple, cpus = "x86_64-linux-gnu", "x86-64-v2,x86-64-v3,alderlake,x86-64-v4,znver4"
    sizes = ({0: torch.export.Dim("n", max=50)},)
    program = lowtide.compile(
        nn.Sequential(nn.Linear(20, 40), nn.Linear(40, 3)), (torch.randn(5, 20),), dynamic_shapes=sizes
    )
    lowtide.export_c(program, "net", tmp_path, triple, cpus)
    variants, command = named_variants(triple, cpus), link(tmp_path, CHOICE)
    best = max(number for number, it in enumerate(variants) if it.features <= host_processor().features)
    assert int(subprocess.check_output(command, cwd=tmp_path)) == best
    assert int(subprocess.check_output(["qemu-x86_64", "-cpu", "Nehalem", *command], cwd=tmp_path)) == 0


def test_cmake_builds_a_program(network, tmp_path):
    require("cmake", "make")
    program, x, expected = network
    folder = tmp_path / "with space"
    lowtide.export_c(program, "net", folder)
    link_and_run(folder, [x], list(program.outputs.values()))
    lines = ["cmake_minimum_required(VERSION 3.13)", "project(app C)", 'include("with space/net.cmake")']
    lines += ['add_executable(app "with space/main.c")', "target_link_libraries(app PRIVATE net)"]
    (tmp_path / "CMakeLists.txt").write_text("\n".join(lines))
    for command in (["cmake", "-B", "build"], ["cmake", "--build", "build"]):
        subprocess.run(command, cwd=tmp_path, check=True)
    result = subprocess.check_output([tmp_path / "build/app"], input=x.tobytes())
    assert_results_match([np.frombuffer(result, np.float32).reshape(expected.shape)], [expected], 1e-4)
