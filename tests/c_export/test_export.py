"""Exported objects, linked into C programs. AArch64 runs under emulation, which shows correctness only."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support.c_programs import link_and_run, run_exported
from support.graphs import Builder, node_by_node, quantized, random_network
from support.networks import network
from support.oracle import arrays, assert_results_match, pytorch_results

import lowtide
from lowtide.c_export.processors import named_processor
from lowtide.ir import Graph, TensorType, build
from lowtide.ir.evaluate import evaluate
from lowtide.ir.types import INT64
from lowtide.kernels.emit.stages import emit_stage
from lowtide.kernels.link import compile_assembly
from lowtide.kernels.machine.neon import Neon
from lowtide.kernels.plan.groups import plan_stages
from lowtide.kernels.processor import host_processor
from lowtide.kernels.ssa.builder import module_text

ARM = "aarch64-linux-gnu"
NAMED = [named_processor(ARM, "cortex-a76"), named_processor(ARM, "cortex-a53")]
NAMED += [named_processor("x86_64-linux-gnu", cpu) for cpu in ("x86-64-v2", "x86-64-v3", "alderlake", "cascadelake")]
RUNNABLE = [it for it in NAMED if isinstance(it.isa, Neon) or it.features <= host_processor().features]


@pytest.mark.parametrize("processor", RUNNABLE, ids=str)
@pytest.mark.parametrize("seed", range(4))
def test_random_graphs(seed, processor, tmp_path):
    graph, inputs = random_network(seed + 10 * RUNNABLE.index(processor), layers=4, largest=24)
    assert_results_match(run_exported(graph, inputs, processor, tmp_path), evaluate(graph, inputs), 3e-5)


def convolutions():
    builder = Builder(3)
    x = builder.same_conv(builder.input(1, 3, 56, 56), 48, 3, stride=2)
    x = builder.same_conv(builder.inverted_residual(builder.same_conv(x, 64, 3)), 58, 3, stride=2)
    return builder.finish(builder.same_conv(x, 100, 1))


@pytest.mark.parametrize("processor", RUNNABLE, ids=str)
def test_int8_convolutions_are_within_a_step(processor, tmp_path):
    graph, inputs = convolutions()
    graph, inputs = node_by_node(quantized(graph, inputs), inputs)
    for ours, theirs in zip(run_exported(graph, inputs, processor, tmp_path), evaluate(graph, inputs), strict=True):
        assert np.abs(ours.astype(int) - theirs).max() <= 1


@pytest.mark.parametrize("processor", NAMED, ids=str)
@pytest.mark.parametrize("precision", ["float", "int8"])
def test_inner_loops_do_not_spill(precision, processor):
    graph, inputs = convolutions()
    loops = 0
    for stage in plan_stages(quantized(graph, inputs) if precision == "int8" else graph, processor):
        if stage.name.startswith(("conv", "depthwise", "winograd F")):
            text = emit_stage(stage, processor)
            assembly = compile_assembly(module_text({"void @f": text.body}, text.declarations, "f"), processor)
            for match in re.finditer(
                r"^(\.LBB\w+):[^\n]*\n((?:(?!\.LBB\w+:)[^\n]*\n)*?)\t(?:j|b\.|cb|tb)[^\n]*\1$", assembly, re.M
            ):
                # With 16 registers, the loop that stores results overlaps activations, and gains although they spill.
                is_exempt = processor.isa.registers == 16 and re.search(r"mm\d+, [-\d]*\(%r(?!sp)", match[2])
                if re.search("fmla|sdot|mla|fmadd|dpbusd|pmadd|pmul|mulps", match[2]) and not is_exempt:
                    loops += 1
                    assert not re.search(r"\b[qv]\d+.*\[sp\b|mm\d.*\(%rsp\)|\(%rsp\).*mm\d", match[2]), stage.name
    assert loops >= 6


@pytest.mark.parametrize(("triple", "cpu", "precision"), [(None, None, "float"), (ARM, "cortex-a76", "int8")])
def test_a_network_from_the_command_line(triple, cpu, precision, tmp_path):
    model, inputs = network("mobilenet_v3_small", size=64)
    program = lowtide.compile(model, inputs, precision=precision, calibration=[inputs] if precision == "int8" else None)
    program.save(tmp_path / "my model.pte")
    options = ["--triple", triple, "--cpu", cpu] if triple else []
    folder = tmp_path / "généré ici"
    command = [Path(sys.executable).with_name("lowtide"), "export", tmp_path / "my model.pte", "--name", "net"]
    subprocess.run([*command, *options, "-o", folder], check=True)
    actual = link_and_run(folder, arrays(inputs), list(program.outputs.values()), triple)
    assert_results_match(actual, pytorch_results(model, inputs), 0.1 if triple else 1e-4)
    symbols = subprocess.check_output([f"{triple}-nm" if triple else "nm", "net.o"], cwd=folder, text=True)
    kinds = [line.split()[-2:] for line in symbols.splitlines()]
    assert [name for kind, name in kinds if kind.isupper() and name not in ("memcpy", "memset")] == [
        "net_reset",
        "net_run",
    ]
    assert not [name for kind, name in kinds if kind in "bB"], "writable state would not be re-entrant"
    subprocess.run(["gcc", "-x", "c", "-std=c99", "-pedantic-errors", "-fsyntax-only", "net.h"], cwd=folder, check=True)


@pytest.mark.parametrize("processor", [NAMED[0], host_processor()], ids=str)
def test_a_division_by_zero_sets_the_status(processor, tmp_path):
    x, y = (build.placeholder(label, TensorType((3,), INT64)) for label in "xy")
    graph, a = Graph((x, y), (build.binary("floor_div", x, y),)), np.array([-(2**63), -7, 7])
    assert run_exported(graph, [a, np.array([-1, 2, 2])], processor, tmp_path)[0].tolist() == [-(2**63), -4, 3]
    with pytest.raises(subprocess.CalledProcessError) as failure:
        run_exported(graph, [a, np.array([1, 1, 0])], processor, tmp_path)
    assert f"#define NET_DIVISION_BY_ZERO {failure.value.returncode}\n" in (tmp_path / "net.h").read_text()


@pytest.mark.parametrize("processor", RUNNABLE[:3], ids=str)
def test_a_large_value_stays_in_its_windows(processor, tmp_path):
    builder = Builder(0)
    graph, (x,) = builder.finish(builder.same_conv(builder.input(1, 32, 16, 16), 33, 3))
    assert any("winograd" in stage.name for stage in plan_stages(graph, processor))
    x[0, 3, [2, 9, 13], [5, 10, 1]] = -9999, 1e6, np.nan
    np.testing.assert_allclose(run_exported(graph, [x], processor, tmp_path)[0], evaluate(graph, [x])[0], 1e-4, 1e-4)


def test_a_dynamic_program_can_be_fixed(tmp_path):
    model, x = torch.nn.AvgPool1d(2), torch.randn(2, 3, 10)
    file = lowtide.compile(model, (x,), dynamic_shapes=({0: torch.export.Dim("n", max=8)},)).to_bytes()
    lowtide.export_c(file, "net", tmp_path, shapes=[(5, 3, 10)])
    x, output = torch.randn(5, 3, 10), lowtide.load(file).outputs.popitem()[1].with_shape((5, 3, 5))
    assert_results_match(link_and_run(tmp_path, arrays([x]), [output]), pytorch_results(model, (x,)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "my net"}, "C identifier"),
        ({"name": "../net"}, "C identifier"),
        ({"triple": "riscv64-linux-gnu"}, "aarch64-linux-gnu"),
        ({"triple": "x86_64-linux-gnux32"}, "x86_64-linux-gnu"),
        ({"triple": ARM, "cpu": "haswell"}, "cortex-a76"),
        ({"triple": "aarch64-unknown-freebsd"}, "aarch64-linux-android"),
        ({"triple": ARM, "cpu": "cortex-a55,cortex-a76"}, "cannot tell"),
        ({"triple": "arm64-apple-ios", "cpu": "generic,apple-m1"}, "cannot ask"),
        ({"threads": 0}, "from 1 to"),
        ({"target": "portable"}, "--target cpu"),
    ],
)
def test_refusals_name_the_remedy(options, message, tmp_path):
    options = {"name": "net", "target": "cpu"} | options
    file = lowtide.compile(torch.nn.ReLU(), (torch.randn(3),), target=options.pop("target")).to_bytes()
    with pytest.raises(lowtide.LowtideError, match=message):
        lowtide.export_c(file, folder=tmp_path, **options)
    assert not list(tmp_path.iterdir())
