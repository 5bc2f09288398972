"""Code for other processors than this one: it compiles, and uses only what they have."""

import ctypes
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support.c_programs import require
from support.graphs import Builder
from support.kernels import IS_X86, assert_kernels_match_oracle
from support.oracle import assert_results_match
from support.sweep import ARCHITECTURES, KERNEL_SIZES, KINDS, processors, swept

from lowtide.c_export.processors import named_processor
from lowtide.ir import Sliding, build
from lowtide.ir.evaluate import evaluate
from lowtide.ir.serialize import encode_graph
from lowtide.ir.types import FLOAT16, FLOAT32, INT32
from lowtide.kernels.abi import RUN_TASK
from lowtide.kernels.generate import generate
from lowtide.kernels.link import compile_assembly
from lowtide.kernels.machine.neon import arm_features
from lowtide.kernels.machine.x86 import AVX512, x86_features
from lowtide.kernels.plan.winograd.choice import choose_tiling
from lowtide.kernels.processor import host_processor
from lowtide.kernels.ssa.builder import module_text


def mixed_graph():
    """A convolution, and operations that newer instruction sets have instructions for."""
    builder = Builder(0)
    x = builder.same_conv(builder.input(1, 18, 9, 9), 34, 3)
    y = build.binary("mul", builder.input(3, 37), 50)
    whole = build.cast(y, INT32)
    quotient = build.binary("floor_div", whole, build.binary("or", whole, 5))
    return builder.finish(x, quotient, build.unary("round", y), build.cast(build.cast(y, FLOAT16), FLOAT32))


def assembly(graph, processor):
    plan = generate(graph, processor, threads=1)
    return compile_assembly(module_text(plan.functions, plan.declarations, RUN_TASK), processor)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_named_processor_compiles_a_sweep_of_shapes(architecture):
    command = [sys.executable, "-m", "support.sweep", architecture, str(len(KINDS))]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    cases = result.stdout.splitlines()
    assert result.returncode == 0, f"{cases[-1:]}: {result.stderr[-2000:]}"
    assert {case.split()[0] for case in cases} == {processor.cpu for processor in processors(architecture)}


@pytest.mark.parametrize("seed", [seed for seed in range(1000, 1063) if seed % 3])
def test_the_sweep_is_right_under_another_tuning(seed):
    graph, inputs, _ = swept(seed)
    host = host_processor()
    assert_kernels_match_oracle(graph, inputs, replace(host, cpu="sapphirerapids" if IS_X86 else "cortex-a55"))


@pytest.mark.parametrize("height", KERNEL_SIZES)
def test_every_kernel_size_has_a_tiling_or_goes_without(height):
    for width in KERNEL_SIZES:
        host, windows = host_processor(), (Sliding(height), Sliding(width))
        tiling = choose_tiling(host, (1, 64, 40, 40), 64, windows, host.isa.float_microkernel)
        assert tiling is None or (tiling.down.taps, tiling.across.taps) == (height, width)


@pytest.mark.skipif(not IS_X86, reason="needs an x86-64 interpreter")
@pytest.mark.parametrize("cpu", ["Skylake-Server", "Nehalem"])
def test_a_machine_that_hides_features_runs_without_them(cpu, tmp_path):
    """QEMU has no AVX-512, whatever the processor that it names."""
    require("qemu-x86_64")
    graph, inputs = mixed_graph()
    (tmp_path / "graph").write_bytes(encode_graph(graph))
    np.savez(tmp_path / "inputs", *inputs)
    run = "numpy.savez('outputs', *CpuModel(open('graph', 'rb').read()).run(*numpy.load('inputs.npz').values()))"
    command = [sys.executable, "-c", f"import numpy; from lowtide.runtime.cpu import CpuModel; {run}"]
    environment = os.environ | {"OPENBLAS_CORETYPE": "Nehalem"}  # NumPy's own kernels must suit the emulator too
    subprocess.run(["qemu-x86_64", "-cpu", cpu, *command], cwd=tmp_path, env=environment, check=True)
    assert_results_match(list(np.load(tmp_path / "outputs.npz").values()), evaluate(graph, inputs))


@pytest.mark.parametrize(
    ("hidden", "lost"), [("avx512vl", "avx512"), ("fma", "avx512 fma"), ("avx", "avx f"), ("sse4.1", "sse4 avx f")]
)
def test_a_hidden_feature_takes_those_that_imply_it(hidden, lost):
    reported = set(f"sse3 ssse3 sse4.1 sse4.2 avx f16c fma avx2 avxvnni {AVX512} avx512vnni".split())
    assert x86_features(reported - {hidden}) == {name for name in reported if not name.startswith(tuple(lost.split()))}


@pytest.mark.parametrize("cpu", ["cortex-a510", "cortex-a710", "cortex-x3", "neoverse-v1"])
def test_arm_code_has_no_scalable_vectors(cpu):
    """Most phones switch them off."""
    text = assembly(mixed_graph()[0], named_processor("aarch64-linux-android", cpu))
    assert "fmla" in text and not re.search(r"\bz\d+\.[bhsd]\b|\bptrue\b", text)


@pytest.mark.parametrize("system", ["linux-android", "linux-android29", "apple-ios", "windows-msvc", "linux-gnu"])
def test_arm_code_leaves_the_platform_register_alone(system):
    text = assembly(mixed_graph()[0], named_processor(f"aarch64-{system}", "cortex-a76"))
    assert {"17", "19"} <= (used := set(re.findall(r"\b[xw](\d+)\b", text))) and "18" not in used


@pytest.mark.parametrize(
    ("cpu", "products"), [("cortex-a72", ""), ("cortex-a76", "dotprod"), ("max", "dotprod i8mm bf16")]
)
def test_linux_on_arm_takes_the_products_from_the_kernel(cpu, products, tmp_path, monkeypatch):
    """`getauxval` is answered by an emulated processor."""
    require("aarch64-linux-gnu-gcc", "qemu-aarch64")
    source = "#include <stdio.h>\n#include <stdlib.h>\n#include <sys/auxv.h>\nint main(int count, char **words) {"
    (tmp_path / "ask.c").write_text(source + 'printf("%lu", getauxval(atol(words[1]))); }')
    subprocess.run(["aarch64-linux-gnu-gcc", "-static", "ask.c", "-o", "ask"], cwd=tmp_path, check=True)

    def getauxval(key):
        return int(subprocess.check_output(["qemu-aarch64", "-cpu", cpu, tmp_path / "ask", str(key)]))

    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(getauxval=getauxval))
    assert arm_features("aarch64-unknown-linux-gnu") == {"neon", *products.split()}
