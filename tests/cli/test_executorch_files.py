"""Files that ExecuTorch's own compiler wrote."""

import contextlib
import json
from random import Random

import numpy as np
import pytest
import torch
from executorch import exir
from PIL import Image
from torch import nn

import lowtide
from lowtide.errors import FormatError
from lowtide.runtime.model import read_report

pytestmark = pytest.mark.filterwarnings("ignore")


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.AvgPool2d(3, 2, 1), nn.Flatten(), nn.Linear(36, 20)).eval()


def quantized(exported, quantizer):
    import executorch.kernels.quantized  # noqa: F401
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    observed = prepare_pt2e(exported.module(check_guards=False), quantizer)
    for x in torch.randn(8, 1, 3, 8, 8):
        observed(x)
    return torch.export.export(convert_pt2e(observed), exported.example_inputs[0])


def save(folder, name, exported, edge, **config):
    torch.export.save(exported, folder / f"{name}.pt2")
    (folder / f"{name}.pte").write_bytes(edge.to_executorch(exir.ExecutorchBackendConfig(**config)).buffer)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It has a network for XNNPACK, which takes and gives int8."""
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
    from executorch.exir.passes.quantize_io_pass import QuantizeInputs, QuantizeOutputs

    folder, exported = tmp_path_factory.mktemp("executorch"), torch.export.export(network(), (torch.randn(1, 3, 8, 8),))
    quantizer = xnnpack.XNNPACKQuantizer().set_global(xnnpack.get_symmetric_quantization_config())
    edge = exir.to_edge(quantized(exported, quantizer))
    edge = edge.transform([QuantizeInputs(edge, [0]), QuantizeOutputs(edge, [0])])
    save(folder, "net", exported, edge.to_backend(XnnpackPartitioner()))
    np.save(folder / "x.npy", torch.randn(5, 3, 8, 8).numpy())
    return folder


def test_inspect_names_the_slow_host_kernels(command):
    report = json.loads(command("inspect", "net.pte", "--json").text)
    assert [it["backend"] for it in report["partitions"]] == ["XnnpackBackend"] * 2
    assert [(it["operator"], "very slow" in it["limit"]) for it in report["fallbacks"]] == [
        ("aten::avg_pool2d.out", True)
    ]
    assert "Fallback: aten::avg_pool2d.out" in command("inspect", "net.pte").text
    assert "avg_pool2d" in command("inspect", "net.pte", "--html", "-").text


def test_verify_and_bench(command):
    result = command("verify", "net.pt2", "x.npy", "--program", "net.pte", "--min-snr", "25")
    assert result.status == 0 and "The worst samples:\n  x.npy[" in result.text
    assert command("verify", "net.pt2", "x.npy", "--program", "net.pte", "--precision", "float").status == 1
    assert json.loads(command("bench", "net.pte", "--seconds", "0", "--json").text)["calls"] == 1
    for misplaced in (["net.pte"], ["net.pt2", "net.pte"]):
        assert "--program net.pte" in command("verify", *misplaced).text
    assert "cpu target" in command("bench", "net.pte", "--profile").text
    assert "did not write" in command("export", "net.pte").text


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(2))

    def forward(self, x, factor, image):
        self.total.add_(1)
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x * factor + self.total,)), factor, image.relu()


def test_run_with_state_branches_numbers_dynamic_sizes_and_channels_last(command, tmp_path):
    from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass

    x, image = torch.rand(3, 2), torch.randn(1, 3, 4, 5).to(memory_format=torch.channels_last)
    shapes = ({0: torch.export.Dim("rows", max=6)}, None, None)
    exported = torch.export.export(Counter(), (x, 2, image), dynamic_shapes=shapes)
    edge = exir.to_edge(exported, constant_methods={"get_length": 7})
    save(tmp_path, "counter", exported, edge, passes=[InitializedMutableBufferPass(["total"])])
    np.savez(tmp_path / "in.npz", x, image)
    assert command("run", tmp_path / "counter.pte", tmp_path / "in.npz", "-o", tmp_path / "out.npz").status == 0
    with np.load(tmp_path / "out.npz") as results:
        np.testing.assert_allclose(results["output_0"], (2 * x + 2).sin(), atol=1e-6)
        np.testing.assert_array_equal(results["output_1"], image.relu())
    assert command("verify", tmp_path / "counter.pt2", "--program", tmp_path / "counter.pte").status == 0
    assert command("bench", tmp_path / "counter.pte", "--seconds", "0").status == 0


class Bright(nn.Module):
    def forward(self, images):
        return (images.flatten() > 0.5).nonzero()


def test_dynamic_outputs_get_a_row_for_each_image_unless_their_shapes_differ(command, tmp_path):
    exported = torch.export.export(Bright(), (torch.rand(1, 1, 4, 4),))
    save(tmp_path, "bright", exported, exir.to_edge(exported))
    pictures = {"a": np.eye(4), "b": np.eye(4)[::-1], "c": np.ones((4, 4))}
    for name, pixels in pictures.items():
        Image.fromarray(np.uint8(255 * pixels)).save(tmp_path / f"{name}.png")
    found = {name: np.argwhere(pixels.ravel()) for name, pixels in pictures.items()}
    run = ("run", tmp_path / "bright.pte", "--mean=0", "--std=1")
    assert command(*run, tmp_path / "a.png", tmp_path / "b.png", "-o", tmp_path / "y.npy").status == 0
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), [found["a"], found["b"]])
    assert "save it to a .npz" in command(*run, tmp_path, "-o", tmp_path / "y.npy").text
    assert command(*run, tmp_path, "-o", tmp_path / "y.npz").status == 0
    np.testing.assert_array_equal(np.load(tmp_path / "y.npz")[f"{tmp_path}/c.png/output"], found["c"])


def test_an_ethos_u_file_runs_on_the_simulator(command, tmp_path):
    from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
    from executorch.backends.arm.quantizer import EthosUQuantizer, get_symmetric_quantization_config

    exported, spec = torch.export.export(network()[:1], (torch.randn(1, 3, 8, 8),)), EthosUCompileSpec("ethos-u55-128")
    edge = exir.to_edge_transform_and_lower(
        quantized(exported, EthosUQuantizer(spec).set_global(get_symmetric_quantization_config())),
        partitioner=[EthosUPartitioner(spec)],
    )
    save(tmp_path, "npu", exported, edge, extract_delegate_segments=False)
    assert command("verify", tmp_path / "npu.pt2", "--program", tmp_path / "npu.pte", "--min-snr", "25").status == 0
    (tmp_path / "npu.pte").write_bytes((tmp_path / "npu.pte").read_bytes().replace(b"EthosUBackend", b"CoreMLBackend"))
    assert "CoreMLBackend" in command("inspect", tmp_path / "npu.pte").text
    assert "'CoreMLBackend', which Lowtide cannot run" in command("bench", tmp_path / "npu.pte").text


def test_weights_in_another_file_are_named(command, tmp_path):
    exported = torch.export.export(nn.Linear(2, 2), (torch.ones(1, 2),))
    save(tmp_path, "apart", exported, exir.to_edge(exported), external_constants=True)
    assert "aten::addmm" in command("inspect", tmp_path / "apart.pte").text
    assert ".ptd file" in command("bench", tmp_path / "apart.pte").text


def test_inspect_withstands_damage(folder):
    file, random = (folder / "net.pte").read_bytes(), Random(0)
    for length in range(0, len(file), 41):
        with pytest.raises(FormatError, match="truncated"):
            read_report(file[:length])
    for _ in range(400):
        damaged = bytearray(file)
        damaged[random.randrange(len(file))] = random.randrange(256)
        with contextlib.suppress(lowtide.LowtideError):
            str(read_report(damaged))


def test_a_damaged_seal_does_not_pass_for_executorchs_file():
    with pytest.raises(FormatError, match="damaged"):
        read_report(lowtide.compile(nn.ReLU(), (torch.ones(2),), "portable").to_bytes().replace(b"LOWT", b"LOWX"))
