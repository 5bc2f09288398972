import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.arm import U55, U85
from support.oracle import graph_of
from torch import nn

import lowtide
from lowtide import compiler
from lowtide.errors import FormatError, VendorError
from lowtide.formats import pte, vela
from lowtide.ir import Graph, Quant, TensorType, build
from lowtide.ir.evaluate import evaluate
from lowtide.ir.signature import Signature
from lowtide.ir.types import INT8, INT16
from lowtide.runtime import worker
from lowtide.targets import get_target
from lowtide.targets.placement import place

X = torch.randn(1, 3, 8, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def exported():
    torch.manual_seed(0)
    return torch.export.export(nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.MaxPool2d(2)).eval(), (X,))


def for_npu(exported, **options):
    return lowtide.compile(exported, target=U55, calibration=[(X,)], **options)


def payload_of(program):
    (call,) = (call for call in pte.read_program(memoryview(program.to_bytes())).calls if hasattr(call, "backend"))
    return bytes(call.data)


def test_the_payload_is_what_executorch_packs_from_the_same_tosa(exported, tmp_path):
    from executorch.backends.arm.arm_vela import vela_compile

    program = for_npu(exported, intermediates=tmp_path)
    flags = [f"--accelerator-config={U55}", "--config=Arm/vela.ini", "--output-format=raw"]
    flags += ["--system-config=Ethos_U55_High_End_Embedded", "--memory-mode=Shared_Sram"]
    assert payload_of(program) == vela_compile((tmp_path / "partition0.tosa").read_bytes(), flags).processed_bytes


class Crossed(nn.Module):
    """Vela reads the inputs and writes the outputs in an order of its own."""

    def forward(self, a, b, c):
        return torch.cat([a, b.sigmoid()], 1), c.tanh()


def test_under_linux_the_arguments_follow_each_other_in_regions_of_their_own(tmp_path):
    from executorch.backends.arm.arm_vela import vela_compile

    inputs = (X, X.flip(3) * 2, X[:, :, :5, :1] + 1)
    options = {"target": U85, "calibration": [inputs]}
    program = lowtide.compile(Crossed(), inputs, linux=True, intermediates=tmp_path, **options)
    np.testing.assert_equal(program(*inputs), lowtide.compile(Crossed(), inputs, **options)(*inputs))

    flags = [f"--accelerator-config={U85}", "--config=Arm/vela.ini", "--output-format=raw", "--memory-mode=Sram_Only"]
    flags += ["--system-config=Ethos_U85_SYS_DRAM_Mid", "--separate-io-regions", "--cop-format=COP2"]
    packed = vela_compile((tmp_path / "partition0.tosa").read_bytes(), flags).processed_bytes
    ours, theirs = (vela.read_stream(memoryview(data)) for data in (payload_of(program), packed))
    assert (ours.commands, ours.weights) == (theirs.commands, theirs.weights) and ours.is_for_linux
    places = [(tensor.region, tensor.offset) for tensor in ours.inputs + ours.outputs]
    assert places == sorted(places) and {region for region, _ in places} == {3, 4}
    assert ours.inputs + ours.outputs != theirs.inputs + theirs.outputs
    assert ours.scratch_size >= ours.inputs[-1].end


def test_a_damaged_payload_is_a_format_error(exported):
    payload = payload_of(for_npu(exported))
    stream = vela.read_stream(memoryview(payload))
    assert [tensor.nbytes for tensor in stream.inputs + stream.outputs] == [3 * 8 * 8, 16 * 3 * 3]
    assert vela.write_stream(stream) == payload
    for length in range(0, len(payload), 7):
        with pytest.raises(FormatError):
            vela.read_stream(memoryview(payload[:length]))


def test_a_saved_file_runs_and_its_report_says_on_what(exported):
    model = lowtide.load(for_npu(exported).to_bytes())
    assert "not Arm's, not cycle-accurate, and not hardware" in " ".join(str(model.report).split())
    np.testing.assert_allclose(model(X), exported.module()(X).detach(), atol=0.05)


@pytest.mark.parametrize("name", [U55, U85])
def test_each_step_of_the_npu_belongs_to_its_layer(name):
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.SiLU(), nn.Conv2d(8, 64, 5, padding=2), nn.SiLU(), nn.MaxPool2d(2))
    target = get_target(name)
    graph = compiler.quantize_model(graph_of(model.eval(), (X,)), target, "int8", [(X,)])[0]
    (part,) = place(graph, target).delegate_calls
    payload = target.emit(part.graph, 0)
    assert sum(cycles for _, cycles, _ in payload.steps) == payload.estimates["cycles"]
    assert max(payload.steps, key=lambda step: step[1])[0].module == "2"
    assert {"0", "4"} < {origin.module for origin, _, _ in payload.steps}
    assert 0 < max(size for _, _, size in payload.steps) <= payload.estimates["sram_bytes"]


def test_options_reach_vela(exported):
    shared, dedicated = (
        lowtide.compile(exported, target="ethos-u65-256", calibration=[(X,)], memory_mode=mode).report.to_dict()[
            "estimates"
        ]
        for mode in ("Sram_Only", "Dedicated_Sram_384KB")
    )
    assert shared.pop("fast_scratch_bytes") == 0 < min(shared.values())
    assert dedicated["fast_scratch_bytes"] == dedicated["sram_bytes"] > 0
    assert shared["cycles"] < dedicated["cycles"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory_mode": "Shared"}, "no memory_mode 'Shared': choose from Sram_Only"),
        ({"system_config": "Fast"}, "no system_config 'Fast'"),
        ({"config": "absent.ini"}, "cannot read the Vela configuration"),
        ({"optimise": "speed"}, "'Performance' or 'Size'"),
        ({"arena_cache_size": -1}, "number of bytes"),
        ({"linux": True}, "only an Ethos-U85"),
        ({"intermediates": True}, "path of a folder"),
    ],
)
def test_a_bad_option_names_the_choices(options, message):
    with pytest.raises(lowtide.LowtideError, match=message):
        get_target(U55, **options)


@pytest.mark.parametrize(("target", "ending"), [("tosa", ".tosa"), (U55, "_vela.npz"), ("vgf", ".vgf")])
def test_tools_are_silent_repeatable_and_take_any_path(exported, tmp_path, monkeypatch, capfd, target, ending):
    folder = tmp_path / "a földer"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    options = {"target": target, "precision": "int8", "calibration": [(X,)]}
    program = lowtide.compile(exported, intermediates=folder / "kept files", **options)
    np.testing.assert_allclose(program(X), exported.module()(X).detach(), atol=0.05)
    assert program.to_bytes() == lowtide.compile(exported, **options).to_bytes()
    assert (folder / "kept files" / f"partition0{ending}").stat().st_size
    assert [path.name for path in folder.iterdir()] == ["kept files"]
    assert capfd.readouterr() == ("", "")


def test_a_failure_in_vela_names_the_layer():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Upsample(scale_factor=3), nn.Conv2d(4, 4, 1)).eval()
    unchecked = replace(get_target(U55), check=get_target("tosa", "int8").check)
    graph = compiler.quantize_model(graph_of(model, (X,)), unchecked, "int8", [(X,)])[0]
    with pytest.raises(VendorError, match=r"(?s)Vela failed.*first fails on aten.upsample_nearest2d.vec in 1 "):
        compiler.emit(place(graph, unchecked), Signature.flat(["x"], 1), "int8")


def test_a_crash_is_an_error_and_the_next_call_works():
    with pytest.raises(VendorError, match=r"A tool crashed \(Aborted\)"):
        worker.call("A tool", os.abort)
    assert worker.call("A tool", os.getppid) == os.getpid()


def test_threads_share_a_tosa_program(exported):
    program = lowtide.load(lowtide.compile(exported, target="tosa").to_bytes())
    inputs = [X * factor for factor in range(6)]
    with ThreadPoolExecutor(3) as pool:
        for x, y in zip(inputs, pool.map(program, inputs), strict=True):
            np.testing.assert_allclose(y, exported.module()(x).detach(), atol=1e-5)


@pytest.mark.parametrize("target", [U55, U85])
def test_a_sum_of_8_and_16_bits_costs_one_pass_more_than_one_of_16_bits(target):
    def added(left):
        quants = left, Quant(INT16, (0.0004,))
        inputs = [
            build.placeholder(name, TensorType((1, 32, 32, 16), q.dtype, q))
            for name, q in zip("ab", quants, strict=True)
        ]
        graph = Graph(tuple(inputs), (build.binary("add", *inputs, Quant(INT8, (0.15,), 3)),))
        placement = place(graph, get_target(target, "int8"))
        return graph, compiler.serialize(compiler.emit(placement, Signature.flat(["a", "b"], 1), "int8"))

    (graph, mixed), (_, alike) = added(Quant(INT8, (0.05,), -20)), added(Quant(INT16, (0.0002,)))
    assert mixed.report.to_dict()["estimates"]["cycles"] < 2.5 * alike.report.to_dict()["estimates"]["cycles"]
    numbers = np.random.default_rng(0)
    arrays = [numbers.integers(*node.quant.limits, node.shape, node.dtype) for node in graph.inputs]
    np.testing.assert_allclose(mixed(*arrays), evaluate(graph, arrays)[0], rtol=0, atol=1)
